//! Reading a blob stripe by stripe. Parity stands in for a shard that is late, missing or wrong.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use chunkserver_ec::Codec;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, timeout};

use crate::cluster::catalog::Blob;
use crate::cluster::format::layout::{Cell, Footer, Layout};
use crate::cluster::format::names;
use crate::cluster::nodes::{Node, unavailable};
use crate::cluster::shared::Shared;
use crate::{ChunkDownload, Error, ErrorKind, GetOptions, Result};

/// A shard is late once the waits for it exceed this, plus twice those for a typical shard.
const LATENESS: Duration = Duration::from_millis(200);
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// One shard on one node.
pub struct Source {
    pub index: usize,
    pub node: Arc<Node>,
    pub key: String,
    /// It is tried last.
    is_suspect: bool,
    /// The stream, what is left of its last piece, and the stripe that comes next.
    open: Option<(Box<dyn ChunkDownload>, Bytes, u64)>,
    failure: Option<Error>,
}

pub struct Reader {
    pub layout: Layout,
    codec: Codec,
    sources: Vec<Source>,
    /// How many shards lie on nodes that this gateway has not learned of yet.
    unreachable_shards: usize,
    /// By shard, the time that stripes have waited for it.
    waits: Vec<Duration>,
}

impl Source {
    pub fn new(index: usize, node: Arc<Node>, key: String, is_suspect: bool) -> Self {
        Self {
            index,
            node,
            key,
            is_suspect,
            open: None,
            failure: None,
        }
    }

    /// 0 for a shard that is expected to come in good time.
    fn doubt(&self) -> u8 {
        match self.is_suspect || self.node.probe().is_err() {
            true => 2,
            false => self.node.is_slow().into(),
        }
    }

    /// Whether the node itself has said that the shard is gone, or has given wrong bytes.
    pub fn is_damage(error: &Error) -> bool {
        matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::DataLoss | ErrorKind::OutOfRange
        )
    }

    fn is_damaged(&self) -> bool {
        self.failure.as_ref().is_some_and(Self::is_damage) && self.node.probe().is_ok()
    }

    pub async fn footer(&mut self, layout: Layout) -> Result<Footer> {
        let options = GetOptions::new().offset(layout.in_shard(0..layout.stripes()).end);
        let link = self.node.link()?;
        let tail = link.get(&self.key, options);
        Footer::verify(&self.node.watch(tail).await?)
    }

    /// Reads the cell of the first of `stripes`, and keeps a stream open for the others.
    pub async fn cell(&mut self, layout: Layout, stripes: Range<u64>) -> Result<Cell> {
        let node = self.node.clone();
        node.watch(self.read_cell(layout, stripes)).await
    }

    async fn fetch(&mut self, layout: Layout, stripes: Range<u64>) -> (usize, Option<Cell>) {
        let outcome = self.cell(layout, stripes).await;
        (
            self.index,
            outcome.map_err(|error| self.failure = Some(error)).ok(),
        )
    }

    async fn read_cell(&mut self, layout: Layout, stripes: Range<u64>) -> Result<Cell> {
        let stripe = stripes.start;
        let all = layout.in_shard(stripes.clone());
        let (mut download, mut rest, _) = match self.open.take() {
            Some(open) => open,
            None => {
                let options = GetOptions::new()
                    .offset(all.start)
                    .length(all.end - all.start);
                (
                    self.node.link()?.get_stream(&self.key, options).await?,
                    Bytes::new(),
                    stripe,
                )
            }
        };
        let length = (layout.in_shard(stripe..stripe + 1).end - all.start) as usize;
        let mut joined = BytesMut::new();
        while joined.len() + rest.len() < length {
            joined.reserve(if rest.is_empty() {
                0
            } else {
                length - joined.len()
            });
            joined.extend_from_slice(&rest);
            rest = download
                .try_next()
                .await?
                .ok_or_else(|| Error::new(ErrorKind::DataLoss, "a shard is too short"))?;
        }
        let mut sealed = rest.split_to(length - joined.len());
        if !joined.is_empty() {
            joined.extend_from_slice(&sealed);
            sealed = joined.freeze();
        }
        match stripe + 1 == stripes.end {
            // Reading to the end lets the stream close without a reset.
            true => drop(download.try_next().await),
            false => self.open = Some((download, rest, stripe + 1)),
        }
        layout.verify(stripe, self.index, sealed)
    }
}

impl Reader {
    pub fn new(layout: Layout, sources: Vec<Source>) -> Result<Self> {
        Ok(Self {
            layout,
            codec: layout.codec()?,
            sources,
            unreachable_shards: 0,
            waits: vec![Duration::ZERO; layout.width()],
        })
    }

    pub fn of(shared: &Shared, blob: &Blob) -> Result<Self> {
        let view = shared.view();
        let sources = blob.shards.iter().filter_map(|shard| {
            let member = view.members.get(&shard.node)?;
            let key = shared.names.shard(blob.layout.blob, shard.intent);
            let is_suspect = shard.is_lost || member.is_written_off;
            Some(Source::new(
                shard.index,
                member.node.clone(),
                key,
                is_suspect,
            ))
        });
        let mut reader = Self::new(blob.layout, sources.collect())?;
        reader.unreachable_shards = blob.shards.len() - reader.sources.len();
        Ok(reader)
    }

    /// Has the shards repaired that were found damaged since the last call.
    pub async fn report_damage(&mut self, shared: &Shared) {
        for source in &mut self.sources {
            if source.is_damaged()
                && !shared.gate.is_read_only
                && !std::mem::replace(&mut source.is_suspect, true)
                && let Some(shard) = names::parse_shard(&source.key)
            {
                // If this fails, the next read or scrub finds the damage.
                let _ = shared.catalog.note_lost(source.node.id, &[shard]).await;
            }
        }
    }

    /// The bytes from the start of `range` to the end of their stripe, or of `range`.
    pub async fn read(&mut self, range: Range<u64>) -> Result<Vec<Bytes>> {
        let layout = self.layout;
        let first = layout.place(range.start);
        let last = layout.place(range.end.min((first.stripe + 1) * layout.stripe_bytes()) - 1);
        let stripes = first.stripe..layout.place(range.end - 1).stripe + 1;
        let cells = self
            .cells(stripes, &Vec::from_iter(first.shard..=last.shard))
            .await?;
        let mut pieces = Vec::from_iter(cells.iter().map(Cell::data));
        pieces[last.shard - first.shard].truncate(last.in_cell + 1);
        pieces[0] = pieces[0].slice(first.in_cell..);
        Ok(pieces)
    }

    /// The cells of the shards `wanted` in the first of `stripes`. The others are to be read next.
    pub async fn cells(&mut self, stripes: Range<u64>, wanted: &[usize]) -> Result<Vec<Cell>> {
        for source in &mut self.sources {
            source.open.take_if(|open| open.2 != stripes.start);
        }
        let has_old_failures = self.sources.iter().any(|source| source.failure.is_some());
        let mut found = self.gather(stripes.clone(), wanted).await;
        let is_short = found.iter().flatten().count() < self.layout.data_shards
            && wanted.iter().any(|&index| found[index].is_none());
        if is_short && has_old_failures {
            // A shard that failed in an earlier stripe may have this one.
            self.sources.iter_mut().for_each(|source| {
                source.failure = None;
                source.open = None;
            });
            found = self.gather(stripes, wanted).await;
        }
        let present = Vec::from_iter(
            found
                .iter()
                .enumerate()
                .filter_map(|(index, cell)| Some((index, &cell.as_ref()?.0[..]))),
        );
        let missing = Vec::from_iter(
            wanted
                .iter()
                .copied()
                .filter(|&index| found[index].is_none()),
        );
        if !missing.is_empty() && present.len() < self.layout.data_shards {
            return Err(self.shortage(present.len()));
        }
        let mut rebuilt = Vec::from_iter(missing.iter().map(|_| vec![0; present[0].1.len()]));
        if !missing.is_empty() {
            let mut targets = Vec::from_iter(
                missing
                    .into_iter()
                    .zip(rebuilt.iter_mut().map(Vec::as_mut_slice)),
            );
            self.codec
                .reconstruct(&present, &mut targets)
                .expect("there are enough cells of one length");
        }
        let mut rebuilt = rebuilt.into_iter().map(|cell| Cell(cell.into()));
        Ok(wanted
            .iter()
            .filter_map(|&index| found[index].clone().or_else(|| rebuilt.next()))
            .collect())
    }

    /// Fetches the wanted cells, or as many others as stand in for them. Returns them by shard.
    async fn gather(&mut self, stripes: Range<u64>, wanted: &[usize]) -> Vec<Option<Cell>> {
        let layout = self.layout;
        let started = Instant::now();
        let waits = &mut self.waits;
        let mut unused = Vec::from_iter(
            self.sources
                .iter_mut()
                .filter(|source| source.failure.is_none()),
        );
        unused.sort_by_cached_key(|source| {
            (
                source.doubt(),
                !wanted.contains(&source.index),
                source.open.is_none(),
            )
        });
        let is_direct = unused
            .iter()
            .filter(|source| wanted.contains(&source.index) && source.doubt() == 0)
            .count()
            == wanted.len();
        let mut needed = if is_direct {
            wanted.len()
        } else {
            layout.data_shards
        };
        let mut found = vec![None; layout.width()];
        let mut unused = unused.into_iter();
        let mut fetches = FuturesUnordered::new();
        let mut asked = Vec::new();
        let mut pending = Vec::<(usize, Arc<Node>)>::new();
        let mut late = Vec::new();
        loop {
            let count = found.iter().flatten().count();
            if count >= layout.data_shards || wanted.iter().all(|&index| found[index].is_some()) {
                break;
            }
            while count
                + pending
                    .iter()
                    .filter(|(index, _)| !late.contains(index))
                    .count()
                < needed
                && let Some(source) = unused.next()
            {
                asked.push(source.index);
                pending.push((source.index, source.node.clone()));
                fetches.push(source.fetch(layout, stripes.clone()));
            }
            match timeout(REVIEW_INTERVAL, fetches.next()).await {
                Ok(None) => break,
                Ok(Some((index, cell))) => {
                    pending.retain(|(other, _)| *other != index);
                    waits[index] += started.elapsed();
                    needed = if cell.is_some() {
                        needed
                    } else {
                        layout.data_shards
                    };
                    found[index] = cell;
                }
                Err(_) => {}
            }
            let wait = |index: usize| {
                waits[index]
                    + started.elapsed() * pending.iter().any(|(other, _)| *other == index).into()
            };
            let mut all = Vec::from_iter(asked.iter().map(|&index| wait(index)));
            all.sort_unstable();
            let typical = if all.len() > 1 {
                all[(all.len() - 1) / 2]
            } else {
                Duration::ZERO
            };
            for (index, _) in &pending {
                if wait(*index) > LATENESS + 2 * typical && !late.contains(index) {
                    late.push(*index);
                    needed = layout.data_shards;
                }
            }
        }
        // A late node counts as slow only if the others were quicker in the end.
        let beaten = pending.iter().filter(|(index, _)| late.contains(index));
        beaten.for_each(|(_, node)| node.note_slow());
        if !late.is_empty() {
            waits.fill(Duration::ZERO);
        }
        found
    }

    fn shortage(&self, count: usize) -> Error {
        let Layout {
            blob, data_shards, ..
        } = self.layout;
        let mut failed = self
            .sources
            .iter()
            .filter(|source| source.failure.is_some());
        let elsewhere = failed.clone().filter(|source| !source.is_damaged());
        let is_lost = count + elsewhere.clone().count() + self.unreachable_shards < data_shards;
        let cause = elsewhere.chain(&mut failed).find_map(|source| {
            Some(format!(
                "; node {}: {}",
                source.node.id,
                source.failure.as_ref()?
            ))
        });
        let message = format!(
            "{count} shards of blob {blob} can be read, and it needs {data_shards}{}",
            cause.unwrap_or_default()
        );
        if is_lost {
            Error::new(ErrorKind::DataLoss, message)
        } else {
            unavailable(message)
        }
    }

    pub async fn footer(&mut self) -> Result<Footer> {
        self.sources.sort_by_cached_key(Source::doubt);
        for source in self
            .sources
            .iter_mut()
            .filter(|source| source.failure.is_none())
        {
            match source.footer(self.layout).await {
                Ok(footer) => return Ok(footer),
                Err(error) => source.failure = Some(error),
            }
        }
        Err(self.shortage(0))
    }
}
