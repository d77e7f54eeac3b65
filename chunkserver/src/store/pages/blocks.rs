//! Reading the blocks of a part, through the cache or past it.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::future::join_all;

use super::sink::scratch_error;
use crate::device::BLOCK_BYTES;
use crate::format::{Block, BlockCursor, BlockPlace, HEADER_BYTES};
use crate::queue::Class;
use crate::runtime::memory::Use;
use crate::store::chunk::StripeRange;
use crate::store::index::{BlockKind, Home, Part, Runs};
use crate::store::read::{Fetch, FetchOptions, Sources, Unreadable, memory_bytes};
use crate::store::shared::Shared;
use crate::store::times::Times;
use crate::{Error, ErrorKind, Result};

const WAY_OUT: &str = "if no drive can be brought back, see salvage and recover --accept-loss";

pub fn malformed() -> Error {
    let message = "a page of the index is malformed; see salvage and recover --accept-loss";
    Error::new(ErrorKind::DataLoss, message)
}

/// Does some work on the runs. If it fails and a merge has replaced them meanwhile, it begins again.
pub async fn on_runs<T, F>(shared: &Shared, work: impl Fn(Arc<Runs>) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let latest = || shared.look(|engine| engine.index().runs().clone());
    loop {
        let runs = latest();
        match work(runs.clone()).await {
            Err(_) if !Arc::ptr_eq(&runs, &latest()) => {}
            outcome => return outcome,
        }
    }
}

/// Gives the blocks of parts, and keeps what it has read ahead.
pub struct BlockReader {
    pub shared: Arc<Shared>,
    /// A merge reads each block once, so it keeps them out of the cache. It can wait for the drives too.
    is_sweep: bool,
    /// How much the next read of a page takes in all.
    ahead_bytes: u64,
    /// A part, an offset in it, and the bytes from there on.
    ahead: Option<(Arc<Part>, u64, Vec<u8>)>,
}

impl BlockReader {
    /// A reader's reads grow up to this, as long as it goes on.
    const AHEAD_BYTES_MAX: u64 = 512 << 10;

    pub fn new(shared: &Arc<Shared>, ahead_bytes: u64) -> Self {
        Self {
            shared: shared.clone(),
            is_sweep: false,
            ahead_bytes,
            ahead: None,
        }
    }

    pub fn for_sweep(shared: &Arc<Shared>, ahead_bytes: u64) -> Self {
        Self {
            is_sweep: true,
            ..Self::new(shared, ahead_bytes)
        }
    }

    /// The block that an entry of a directory points at.
    pub async fn child(
        &mut self,
        part: &Arc<Part>,
        entry: &BlockCursor,
        kind: BlockKind,
    ) -> Result<Arc<Block>> {
        let place = BlockPlace::of_value(entry.value()).ok_or_else(malformed)?;
        self.block(part, place, kind).await
    }

    pub async fn top(&mut self, part: &Arc<Part>) -> Result<Arc<Block>> {
        self.block(part, part.record.top, BlockKind::Directory)
            .await
    }

    async fn block(
        &mut self,
        part: &Arc<Part>,
        place: BlockPlace,
        kind: BlockKind,
    ) -> Result<Arc<Block>> {
        let key = (part.segment(), place.offset);
        if self.is_sweep {
            tokio::task::yield_now().await;
            return Box::pin(self.read(part, place, kind)).await;
        } else if let Some(block) = self.shared.cache.get(kind, key) {
            return Ok(block);
        }
        let shared = self.shared.clone();
        Box::pin(shared.cache.load(kind, key, self.read(part, place, kind))).await
    }

    async fn read(
        &mut self,
        part: &Arc<Part>,
        place: BlockPlace,
        kind: BlockKind,
    ) -> Result<Arc<Block>> {
        let decode = |bytes: &[u8]| {
            Block::decode(bytes).map(Arc::new).ok_or_else(|| {
                self.shared
                    .step(|engine| engine.expose_segment(part.segment()));
                malformed()
            })
        };
        if let Some(bytes) = self.read_ahead(part, place) {
            return decode(bytes);
        } else if place.length == 0 || place.end() > part.bytes() {
            return Err(malformed());
        }
        let class = match self.is_sweep {
            true => Class::Background,
            false => Class::Client,
        };
        let end = place
            .offset
            .saturating_add(self.ahead_bytes)
            .min(part.bytes());
        // What lies after the block may be unreadable, and not needed.
        if kind == BlockKind::Page
            && end > place.end()
            && let Ok(bytes) = read(&self.shared, part, place.offset..end, class).await
        {
            let block = decode(&bytes[..place.length as usize]);
            self.ahead = Some((part.clone(), place.offset, bytes));
            let grown = (4 * self.ahead_bytes).min(Self::AHEAD_BYTES_MAX);
            self.ahead_bytes = self.ahead_bytes.max(grown);
            return block;
        }
        if kind == BlockKind::Page {
            self.ahead_bytes = self.ahead_bytes.max(2 * place.length);
        }
        decode(&read(&self.shared, part, place.offset..place.end(), class).await?)
    }

    fn read_ahead(&self, part: &Arc<Part>, place: BlockPlace) -> Option<&[u8]> {
        let (_, offset, bytes) = self
            .ahead
            .as_ref()
            .filter(|ahead| Arc::ptr_eq(&ahead.0, part))?;
        let start = place.offset.checked_sub(*offset)? as usize;
        bytes.get(start..)?.get(..place.length as usize)
    }
}

/// The stripes that hold a range of a part. All are full but the last.
fn stripes(
    part: &Part,
    data_shards: usize,
    range: Range<u64>,
) -> impl Iterator<Item = StripeRange> {
    let shard_bytes = u64::from(part.record.shard_bytes);
    let stripe_bytes = shard_bytes * data_shards as u64;
    (range.start / stripe_bytes..range.end.div_ceil(stripe_bytes)).map(move |number| {
        let start = number * stripe_bytes;
        let payload_bytes = stripe_bytes.min(part.bytes() - start) as usize;
        let within = |at: u64| (at.clamp(start, start + stripe_bytes) - start) as usize;
        StripeRange {
            offset: number * (HEADER_BYTES as u64 + shard_bytes),
            shard_bytes: (payload_bytes.div_ceil(data_shards)).next_multiple_of(BLOCK_BYTES),
            rotation: 0,
            payload: within(range.start)..within(range.end),
        }
    })
}

async fn read(
    shared: &Arc<Shared>,
    part: &Part,
    range: Range<u64>,
    class: Class,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
    if let Home::Scratch(file) = &part.home {
        bytes.resize(bytes.capacity(), 0);
        let read = file.read_exact_at(&mut bytes, range.start);
        return read.map(|()| bytes).map_err(scratch_error);
    }
    let sources = shared.look(|engine| {
        let layout = match &part.home {
            Home::Detached(layout) => layout,
            _ => engine.segments().get(part.segment())?.layout(),
        };
        Some(Sources::new(engine, layout))
    });
    let sources = Arc::new(sources.ok_or_else(malformed)?);
    let options = FetchOptions {
        class,
        memory: Use::Read,
        skips_gaps: false,
    };
    let fetches = stripes(part, sources.layout.data_shards, range).map(|stripe| {
        let memory = shared
            .memory
            .overdraw(Use::Read, memory_bytes(&sources, &stripe));
        let mut fetch = Fetch::start(shared, sources.clone(), stripe, None, options);
        async move { (fetch.finish(&mut Times::default()).await, memory) }
    });
    for (pieces, _memory) in join_all(Vec::from_iter(fetches)).await {
        match pieces {
            Ok(pieces) => (pieces.iter()).for_each(|piece| bytes.extend_from_slice(&piece.bytes)),
            Err(why) => return Err(unreadable(shared, part, why)),
        }
    }
    shared.events.count("index_read");
    Ok(bytes)
}

fn unreadable(shared: &Arc<Shared>, part: &Part, why: Unreadable) -> Error {
    let id = part.segment();
    shared.events.count("index_read_failed");
    shared.step(|engine| {
        let holes = engine.segments().holes().of(id);
        let is_new = !holes.iter().any(|hole| hole.contains(&why.stripe.start));
        if is_new && !why.for_now {
            engine.note_hole(id, why.stripe);
        }
        let kind = match why.for_now {
            true => ErrorKind::Unavailable,
            false => ErrorKind::DataLoss,
        };
        let what = format!("a page of the index cannot be read ({WAY_OUT})");
        engine.drives().error(kind, &what)
    })
}
