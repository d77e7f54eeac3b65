//! Reading stretches of the runs for steps that list chunks.

use std::sync::Arc;

use tokio::sync::OwnedRwLockReadGuard;

use super::blocks::{BlockReader, malformed, on_runs};
use super::cursor::Scan;
use super::lookup::find;
use crate::format::{PageValue, Slot};
use crate::store::chunk::Chunk;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::index::{Encoded, Fetched, KeyPin, Listed, Run, Runs, Stretch, Unread};
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// A stretch has this many chunks at least, if there are as many, and at most.
const STRETCH_CHUNKS_MIN: usize = 4;
const STRETCH_CHUNKS_MAX: usize = 2048;
/// A stretch ends once its records take this much.
const STRETCH_BYTES_MAX: usize = 2 << 20;
/// A stretch also ends after this many entries, so that a merge which frees its parts costs little.
const STRETCH_ENTRIES_MAX: usize = 1 << 16;
/// A call fails once this many new runs have set it back.
const SETBACKS_MAX: u32 = 8;
/// A [`GroupReader`] gives this many chunks at a time.
const BATCH_CHUNKS: usize = 256;

/// The place just after a chunk.
fn after((slot, chunk): &Listed) -> Listed {
    (*slot, Encoded::of_key(&format!("{}\0", chunk.key())))
}

/// Reads what the steps of one call turn out to need.
pub struct RangeReader {
    shared: Arc<Shared>,
    pub fetched: Fetched,
    /// How many chunks the call is likely to want in one place.
    wanted: usize,
    /// Where the last stretch ended, and how many chunks it was to have.
    last: Option<(Listed, usize)>,
    /// A call that a new run has set back keeps the next one out for a while, or it might never end.
    gate: Option<OwnedRwLockReadGuard<()>>,
    setbacks: u32,
}

impl RangeReader {
    pub fn new(shared: &Arc<Shared>, wanted: usize) -> Self {
        Self {
            shared: shared.clone(),
            fetched: Fetched::default(),
            wanted: wanted.clamp(STRETCH_CHUNKS_MIN, STRETCH_CHUNKS_MAX),
            last: None,
            gate: None,
            setbacks: 0,
        }
    }

    /// Repeats a step until it has all that it needs.
    pub async fn step<T>(
        &mut self,
        mut step: impl FnMut(&mut Engine, &Fetched) -> Result<T, Unread>,
    ) -> Result<T> {
        loop {
            match self.shared.pin_step(|engine| step(engine, &self.fetched)) {
                Ok(done) => return Ok(done),
                Err(unread) => self.fetch(unread).await?,
            }
        }
    }

    /// Call this before waiting for anything else, which might itself wait for a new run.
    pub fn open_gate(&mut self) {
        self.gate = None;
        self.setbacks = 0;
    }

    pub async fn fetch(&mut self, unread: Unread) -> Result<()> {
        let wanted = match self.last.take() {
            Some((until, wanted)) if until == unread.from => (8 * wanted).min(STRETCH_CHUNKS_MAX),
            _ => self.wanted,
        };
        let shared = &self.shared;
        let asked = &unread;
        let read = on_runs(shared, |runs| async move {
            Ok((
                runs.tables,
                read_stretch(shared, &runs, asked, wanted).await?,
            ))
        });
        let (tables, stretch) = Box::pin(read).await?;
        self.last = stretch.until.clone().map(|until| (until, wanted));
        if self.fetched.add(tables, unread.from, stretch) {
            return Ok(());
        }
        self.setbacks += 1;
        if self.setbacks > SETBACKS_MAX {
            let message = "the index changes faster than this range of keys can be read; \
                           ask for fewer keys, or raise index_limit";
            return Err(Error::new(ErrorKind::Unavailable, message));
        } else if self.gate.is_none() {
            shared.events.count("listing_held_back_run");
            self.gate = Some(shared.run_gate.clone().read_owned().await);
        }
        Ok(())
    }
}

async fn read_stretch(
    shared: &Arc<Shared>,
    runs: &Runs,
    Unread { from, end }: &Unread,
    wanted: usize,
) -> Result<Stretch> {
    // Each run is taken to have its share of the chunks, and a half more to be sure.
    let reader = |run: &Run| {
        let ahead_bytes = 3 * wanted as u64 * run.bytes() / runs.entries.max(1) / 2;
        BlockReader::new(shared, ahead_bytes.min(STRETCH_BYTES_MAX as u64))
    };
    let mut scan = Scan::seek(runs, &from.0.address(from.1.key_bytes()), reader).await?;
    let mut chunks = Vec::new();
    let mut bytes = 0;
    let mut entries = 0;
    let until = loop {
        let Some(entry) = scan
            .entry()?
            .filter(|entry| entry.slot.group == from.0.group)
        else {
            break None;
        };
        if let Some(end) = end.as_deref().filter(|end| entry.key >= end.as_bytes()) {
            break Some((entry.slot, Encoded::of_key(end)));
        }
        entries += 1;
        if entries > STRETCH_ENTRIES_MAX {
            let key = str::from_utf8(entry.key).map_err(|_| malformed())?;
            break Some((entry.slot, Encoded::of_key(key)));
        }
        // A table can have replaced any number of them, and they would fill the memory.
        let is_replaced = || shared.look(|engine| engine.index().recent(entry.key).is_some());
        let chunk = match entry.value {
            PageValue::Removed => None,
            _ if is_replaced() => None,
            PageValue::Bare => Some(find(shared, runs, entry.key).await?),
            PageValue::Fields(fields) => Some(Encoded::of_page(entry.key, fields)),
        };
        if let Some(chunk) = chunk {
            let chunk = chunk.ok_or_else(malformed)?;
            bytes += chunk.key_bytes().len() + chunk.fields().len();
            chunks.push((entry.slot, chunk));
            if chunks.len() >= wanted || bytes >= STRETCH_BYTES_MAX {
                break chunks.last().map(after);
            }
        }
        scan.advance().await?;
        tokio::task::consume_budget().await;
    };
    Ok(Stretch { chunks, until })
}

/// Goes through the chunks of a group, such as a segment's. It gives each chunk that stays in its
/// slot all the while, and may give others.
pub struct GroupReader {
    ranges: RangeReader,
    next: Option<Listed>,
    batch: std::vec::IntoIter<(u64, KeyPin)>,
}

impl GroupReader {
    pub fn new(shared: &Arc<Shared>, slot: Slot) -> Self {
        Self::from_key(shared, slot, "")
    }

    /// In the order in which they lie.
    pub fn of_segment(shared: &Arc<Shared>, id: SegmentId) -> Self {
        Self::new(shared, Slot::first_of(id.0))
    }

    /// Whether one of the chunks passes a test.
    pub async fn any(mut self, test: impl Fn(&Chunk) -> bool) -> Result<bool> {
        while let Some((chunk, _)) = self.next().await? {
            if test(&chunk) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn from_key(shared: &Arc<Shared>, slot: Slot, key: &str) -> Self {
        Self {
            ranges: RangeReader::new(shared, STRETCH_CHUNKS_MAX),
            next: Some((slot, Encoded::of_key(key))),
            batch: Vec::new().into_iter(),
        }
    }

    /// The next chunk as it is now, and the pin of its key.
    pub async fn next(&mut self) -> Result<Option<(Chunk, KeyPin)>> {
        while let Some((_, pin)) = self.next_pin().await? {
            if let Some(chunk) = pin.chunk() {
                return Ok(Some((chunk, pin)));
            }
        }
        Ok(None)
    }

    /// The position of the next chunk in the group, and the pin of its key.
    pub async fn next_pin(&mut self) -> Result<Option<(u64, KeyPin)>> {
        loop {
            if let Some(next) = self.batch.next() {
                return Ok(Some(next));
            }
            let Some(from) = self.next.take() else {
                return Ok(None);
            };
            tokio::task::consume_budget().await;
            self.ranges.fetched.forget_before(&from);
            let batch = self.ranges.step(|engine, fetched| {
                let listed = engine.index().listed(from.clone(), None, fetched);
                let listed: Vec<_> = listed.take(BATCH_CHUNKS).collect::<Result<_, _>>()?;
                let next = listed.get(BATCH_CHUNKS - 1).map(after);
                let pin = |(slot, chunk): Listed| (slot.position, engine.pin_listed(chunk));
                Ok((next, Vec::from_iter(listed.into_iter().map(pin))))
            });
            let batch = batch.await;
            self.ranges.open_gate();
            let (next, batch) = batch?;
            self.next = next;
            self.batch = batch.into_iter();
        }
    }
}
