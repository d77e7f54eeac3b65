//! Writing a new blob.

use std::sync::Arc;

use chunkserver_ec::Codec;

use super::reader::Reader;
use super::streams::{Streams, Written, rebuild};
use crate::api::clock::to_micros;
use crate::cluster::catalog::{AddedBlob, Blob, Rewrite};
use crate::cluster::format::extents::Extent;
use crate::cluster::format::layout::{
    CELL_BYTES, CELL_DATA_BYTES, Footer, Layout, MIRRORED_BYTES_MAX,
};
use crate::cluster::format::names::{NodeId, random_id};
use crate::cluster::memory::StripeMemory;
use crate::cluster::nodes::{Node, View};
use crate::cluster::shared::Shared;
use crate::{Error, ErrorKind, Lifetime, Result};

/// How often shards are placed, while the catalog refuses the nodes that were chosen.
const PLACEMENTS_MAX: usize = 5;
/// The CRCs that a cell gets when it is sealed.
const SEAL_BYTES: usize = CELL_BYTES - CELL_DATA_BYTES;

/// A whole blob that is durable, and not yet in the catalog.
pub struct NewBlob {
    pub layout: Layout,
    pub crc32c: u32,
    pub written: Written,
}

impl NewBlob {
    pub fn extent(&self) -> Extent {
        Extent {
            blob: Some(self.layout.blob),
            offset: 0,
            length: self.layout.length,
            crc32c: self.crc32c,
        }
    }

    /// One that has fewer data shards than it should, because hosts were away or slow, is to be
    /// rewritten.
    pub fn added(&self, shared: &Shared) -> AddedBlob {
        let layout = self.layout;
        let is_narrow =
            layout.length > MIRRORED_BYTES_MAX && layout.data_shards < shared.view().data_shards;
        AddedBlob {
            layout,
            written: self.written.shards.clone(),
            rewrite: if is_narrow {
                Rewrite::AfterRest
            } else {
                Rewrite::Never
            },
        }
    }
}

/// Takes a blob's bytes, and sends them on stripe by stripe. It takes its memory as they come.
pub struct Writer<'a> {
    shared: &'a Shared,
    lifetime: Lifetime,
    is_for_client: bool,
    length_hint: u64,
    length: u64,
    /// The bytes that have not been sent, in pieces of a cell.
    pieces: Vec<Vec<u8>>,
    memory: StripeMemory,
    /// The CRC of the bytes that have been sent.
    crc32c: u32,
    stripes_sent: u64,
    /// `None` while the blob may still turn out small.
    open: Option<(Layout, Codec, Streams)>,
}

impl<'a> Writer<'a> {
    pub fn new(shared: &'a Shared, length_hint: u64, lifetime: Lifetime) -> Self {
        Self {
            shared,
            lifetime,
            is_for_client: false,
            length_hint,
            length: 0,
            pieces: Vec::new(),
            memory: StripeMemory::default(),
            crc32c: 0,
            stripes_sent: 0,
            open: None,
        }
    }

    /// A client waits for the blob, so it is written narrow rather than on a node that lags.
    pub fn for_client(mut self) -> Self {
        self.is_for_client = true;
        self
    }

    /// To be raced against a wait for the client. Resolves once the client is too slow while
    /// others wait for memory.
    pub fn forfeited(&self) -> impl Future<Output = Error> + Send + '_ {
        let cell_bytes = self.pieces.last().map_or(0, Vec::len);
        self.memory.forfeited(cell_bytes)
    }

    pub async fn write(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            self.make_room(data.len()).await;
            let piece = self.pieces.last_mut().expect("one has been added");
            let (taken, rest) = data.split_at(data.len().min(CELL_DATA_BYTES - piece.len()));
            piece.extend_from_slice(taken);
            data = rest;
            self.length += taken.len() as u64;
            if self.length > MIRRORED_BYTES_MAX {
                self.open().await?;
            }
            if (self.open.as_ref())
                .is_some_and(|(layout, ..)| self.length.is_multiple_of(layout.stripe_bytes()))
            {
                self.send_stripe().await?;
            }
        }
        Ok(())
    }

    /// Lets the last piece take as many of `coming_bytes` as fit in its cell.
    async fn make_room(&mut self, coming_bytes: usize) {
        let mut piece = (self.pieces)
            .pop_if(|piece| piece.len() < CELL_DATA_BYTES)
            .unwrap_or_default();
        let capacity_for = |more_bytes: u64| {
            let room_bytes = (CELL_DATA_BYTES - piece.len()) as u64;
            piece.len() + more_bytes.min(room_bytes) as usize + SEAL_BYTES
        };
        if piece.capacity() < capacity_for(coming_bytes as u64) {
            // A short blob's memory goes by its hint, for as long as that holds.
            let hinted_bytes = (self.length_hint.checked_sub(self.length))
                .filter(|&bytes| bytes >= coming_bytes as u64);
            let capacity = capacity_for(hinted_bytes.unwrap_or(u64::MAX));
            self.take_memory(capacity - piece.capacity()).await;
            piece.reserve_exact(capacity - piece.len());
        }
        self.pieces.push(piece);
    }

    async fn take_memory(&mut self, bytes: usize) {
        let view = self.shared.view();
        let width = match &self.open {
            Some((layout, ..)) => layout.width(),
            None => view.data_shards + view.parity_shards,
        };
        let memory = &self.shared.memory;
        self.memory.grow(memory, bytes, width * CELL_BYTES).await;
    }

    async fn open(&mut self) -> Result<()> {
        if self.open.is_some() {
            return Ok(());
        }
        let Self {
            shared, lifetime, ..
        } = *self;
        let plan = Plan {
            is_striped: self.length > MIRRORED_BYTES_MAX,
            length: self.length.max(self.length_hint),
            avoids_lag: self.is_for_client,
        };
        let attempt = || async move {
            let (layout, nodes) = plan.place(&shared.view())?;
            let indexes = Vec::from_iter(0..layout.width());
            let streams = Streams::open(shared, layout, &indexes, nodes, lifetime).await?;
            Ok((layout, layout.codec()?, streams))
        };
        self.open = Some(until_placed(shared, attempt).await?);
        self.memory.restart_clock();
        Ok(())
    }

    async fn send_stripe(&mut self) -> Result<()> {
        let stripe_bytes: usize = self.pieces.iter().map(Vec::len).sum();
        let Some(&(layout, ..)) = self.open.as_ref().filter(|_| stripe_bytes > 0) else {
            return Ok(());
        };
        let cell_bytes = stripe_bytes.div_ceil(layout.data_shards) + SEAL_BYTES;
        self.take_memory(layout.parity_shards * cell_bytes).await;
        let (_, codec, streams) = self.open.as_mut().expect("it has been opened");
        let pieces = std::mem::take(&mut self.pieces);
        let cells = layout.encode(codec, self.stripes_sent, pieces, &mut self.crc32c);
        let cells = std::mem::take(&mut self.memory).hand_to(cells);
        self.stripes_sent += 1;
        streams.send(cells, layout.parity_shards).await
    }

    /// Returns once every shard is durable, or `None` if there were no bytes. `footer` says what
    /// the blob is for. The shards of nodes that have failed meanwhile are rebuilt on others.
    pub async fn finish(mut self, footer: Footer) -> Result<Option<NewBlob>> {
        if self.length == 0 {
            return Ok(None);
        }
        self.open().await?;
        self.send_stripe().await?;
        let (layout, _, streams) = self.open.expect("it has been opened");
        let footer = Footer {
            blob: layout.blob.as_bytes().into(),
            length: self.length,
            data_shards: layout.data_shards as u32,
            parity_shards: layout.parity_shards as u32,
            crc32c: self.crc32c,
            written_micros: to_micros(self.shared.clock.read().host),
            ..footer
        };
        let layout = footer.layout();
        let (mut written, failed) = streams.finish(&footer).await;
        if let Some((_, error)) = failed.first() {
            let blob = Blob {
                layout,
                shards: written.shards.shards.clone(),
                is_dead: false,
            };
            let indexes = Vec::from_iter(failed.iter().map(|(shard, _)| shard.index));
            let excluded = Vec::from_iter(failed.iter().map(|(shard, _)| shard.node));
            let shared = self.shared;
            let memory_bytes = shared.bytes_to_read(layout.length);
            let _memory = shared.memory.take_for_write(memory_bytes).await;
            let attempt = || async {
                let mut reader = Reader::of(shared, &blob)?;
                rebuild(shared, &blob, &mut reader, &indexes, &excluded, false).await
            };
            let rebuilt = until_placed(shared, attempt).await;
            written.add(rebuilt.map_err(|_| error.clone())?);
        }
        Ok(Some(NewBlob {
            layout,
            crc32c: self.crc32c,
            written,
        }))
    }
}

/// What is known of a blob when its shards are placed.
#[derive(Clone, Copy)]
struct Plan {
    is_striped: bool,
    length: u64,
    avoids_lag: bool,
}

impl Plan {
    /// Nodes that lag get shards only if the others cannot take the blob with all its parity.
    fn place(self, view: &View) -> Result<(Layout, Vec<Arc<Node>>)> {
        let nodes = view.members.values().map(|member| &member.node);
        let lagging = nodes.filter(|node| self.avoids_lag && node.lag.holds_up(self.length));
        let lagging = Vec::from_iter(lagging.map(|node| node.id));
        self.place_without(view, &lagging)
            .or_else(|_| self.place_without(view, &[]))
    }

    fn place_without(self, view: &View, excluded: &[NodeId]) -> Result<(Layout, Vec<Arc<Node>>)> {
        let width = view.width_without(excluded)?;
        let layout = Layout {
            blob: random_id(&view.random),
            length: self.length,
            data_shards: if self.is_striped { width } else { 1 },
            parity_shards: view.parity_shards,
        };
        let shard_bytes = layout.length / layout.data_shards as u64;
        let nodes = view.place(layout.width(), shard_bytes, &[], excluded)?;
        Ok((layout, nodes))
    }
}

/// Repeats `attempt` with a new view, if the catalog has refused its intent. That happens when a
/// node has begun to leave since the view was made.
async fn until_placed<T, F>(shared: &Shared, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    for _ in 1..PLACEMENTS_MAX {
        let view = shared.view();
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Aborted => {}
            outcome => return outcome,
        }
        shared.view_renewed(&view).await;
    }
    attempt().await
}
