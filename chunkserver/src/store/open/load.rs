//! Reading the checkpoint that a root names.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::format::{Item, Listed, Record, RecordReader, Root, Span, Summary};
use crate::queue::Class;
use crate::store::engine::{Engine, ScrubPosition};
use crate::store::errors::closed;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::index::IndexLoader;
use crate::store::journal::LostRanges;
use crate::store::read::{Seen, Sources, Walker};
use crate::store::segments::Segment;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// Where recovery goes on from the end of a checkpoint.
#[derive(Default)]
pub struct Head {
    pub summary: Summary,
    pub lost: LostRanges,
    pub listed: Vec<Listed>,
    /// The segments that may have gained stripes, and from where.
    pub unsettled: BTreeMap<SegmentId, u64>,
}

/// What the records so far say, apart from the chunks.
#[derive(Default)]
struct Tables {
    head: Head,
    segments: BTreeMap<SegmentId, Segment>,
    holes: BTreeMap<SegmentId, Span>,
}

pub fn malformed() -> Error {
    let message =
        "the checkpoint is malformed; nothing was changed. See salvage, and recover --accept-loss";
    Error::new(ErrorKind::DataLoss, message)
}

/// Gives the engine the checkpoint's segments, and returns its chunks to be made an index.
pub async fn load(shared: &Arc<Shared>, root: &Root) -> Result<(Head, IndexLoader)> {
    let chain = shared
        .step(|engine| add_chain(engine, root))
        .ok_or_else(malformed)?;
    // One task reads and verifies the stripes while this one takes their records apart.
    let (sender, mut payloads) = mpsc::channel(2);
    let reader = AbortOnDropHandle::new(shared.tasks.spawn(read_chain(
        shared.clone(),
        chain,
        sender,
    )));
    let mut tables = Tables::default();
    let mut chunks = IndexLoader::default();
    let mut records = RecordReader::default();
    while let Some(pieces) = payloads.recv().await {
        for piece in pieces {
            records.feed(&piece);
            while let Some(record) = records.next().map_err(|_| malformed())? {
                let taken = match record {
                    Record::Keyed(kind, bytes) => chunks.add(kind, bytes),
                    Record::Item(item) => tables.add(item, &mut chunks),
                    Record::Unknown => Some(()),
                };
                taken.ok_or_else(malformed)?;
            }
        }
    }
    reader
        .await
        .ok()
        .flatten()
        .unwrap_or_else(|| Err(closed()))?;
    let head = shared
        .step(|engine| tables.install(engine))
        .filter(|_| records.is_empty());
    Ok((head.ok_or_else(malformed)?, chunks))
}

/// Adds the checkpoint's own segments to the table. `None` if one does not fit the pool.
fn add_chain(engine: &mut Engine, root: &Root) -> Option<Vec<SegmentId>> {
    let segments = root.checkpoint.iter().map(|record| {
        let segment = Segment::from_record(record)?;
        let id = Some(segment.id()).filter(|&id| engine.segments().get(id).is_none())?;
        engine.add_checkpoint_segment(segment);
        Some(id)
    });
    segments.collect()
}

/// Sends the payload of each stripe, and notes the members that are damaged.
async fn read_chain(
    shared: Arc<Shared>,
    chain: Vec<SegmentId>,
    payloads: mpsc::Sender<Vec<Bytes>>,
) -> Result<()> {
    for id in chain {
        let (sources, length) = shared.look(|engine| {
            let segment = engine.segments().get(id).expect("just added");
            (Sources::new(engine, segment.layout()), segment.length())
        });
        let mut walker = Walker::all(&shared.config, sources, 0..length, Class::Client);
        while let Some(mut stripe) = walker.next().await {
            let Some(pieces) = stripe.payload(0) else {
                let may_pass = stripe
                    .seen
                    .iter()
                    .any(|seen| matches!(seen, Seen::Missing | Seen::ReadError));
                let kind = if may_pass {
                    ErrorKind::Unavailable
                } else {
                    ErrorKind::DataLoss
                };
                let what = "the checkpoint cannot be read, and nothing was changed (if its \
                            drives are gone for good, see salvage and recover --accept-loss)";
                return Err(shared.look(|engine| engine.drives().error(kind, what)));
            };
            for (member, seen) in stripe.seen.iter().enumerate() {
                if matches!(seen, Seen::Lacking | Seen::ReadError) {
                    shared.step(|engine| {
                        engine.note_damage(&walker.sources.layout, member, stripe.range.start)
                    });
                }
            }
            payloads.send(pieces).await.map_err(|_| closed())?;
        }
    }
    Ok(())
}

impl Tables {
    /// `None` if the item is malformed.
    fn add(&mut self, item: Item, index: &mut IndexLoader) -> Option<()> {
        let head = &mut self.head;
        match item {
            Item::Summary(summary) => {
                head.summary = summary;
                head.lost = LostRanges::default();
                head.listed = Vec::new();
                index.totals = None;
            }
            Item::Lost(lost) => head
                .lost
                .add(EntryNumber(lost.first), EntryNumber(lost.last)),
            Item::Listed(listed) => head.listed.push(listed),
            Item::Segment(record) => {
                let id = SegmentId(record.id);
                self.remove(id);
                self.segments.insert(id, Segment::from_record(&record)?);
                self.head
                    .unsettled
                    .extend(record.scan_from.map(|offset| (id, offset)));
                self.holes.extend(
                    record
                        .holes
                        .filter(|span| span.start < span.end)
                        .map(|span| (id, span)),
                );
            }
            Item::RemovedSegment(id) => self.remove(SegmentId(id)),
            Item::Totals(totals) => index.totals = Some(totals),
            Item::Usage(usage) => drop(index.usage.insert(SegmentId(usage.segment), usage)),
            Item::Runs(runs) => index.runs = runs,
            Item::Bucket(bucket) => drop(index.buckets.insert(bucket.name, bucket.counts)),
        }
        Some(())
    }

    fn remove(&mut self, id: SegmentId) {
        self.segments.remove(&id);
        self.head.unsettled.remove(&id);
        self.holes.remove(&id);
    }

    /// `None` if a segment has the id of one of the checkpoint's own.
    fn install(self, engine: &mut Engine) -> Option<Head> {
        engine.reports_mut().scrub = ScrubPosition::of_summary(&self.head.summary);
        engine.reports_mut().follows_crash = self.head.summary.is_running;
        for (id, segment) in self.segments {
            if engine.segments().is_checkpoint(id) {
                return None;
            }
            engine.add_recorded_segment(segment);
        }
        self.holes
            .into_iter()
            .for_each(|(id, span)| engine.note_hole(id, span.start..span.end));
        Some(self.head)
    }
}
