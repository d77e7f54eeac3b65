//! Reading the checkpoint that a root names.

use std::sync::Arc;

use prost::Message;

use super::is_well_formed;
use crate::format::{Chunk, Item, Listed, RecordReader, Root, Summary};
use crate::queue::Class;
use crate::store::read::{Seen, Sources, Walker};
use crate::store::shared::Shared;
use crate::store::state::{Segment, State};
use crate::{Error, ErrorKind, Result};

/// What a checkpoint tells recovery, besides the state.
#[derive(Default)]
pub(in crate::store) struct Loaded {
    pub summary: Summary,
    pub listed: Vec<Listed>,
    /// The segments that may have gained stripes, and from where.
    pub unsettled: Vec<(u64, u64)>,
}

fn malformed() -> Error {
    Error::new(
        ErrorKind::DataLoss,
        "the checkpoint is malformed; nothing was changed. See salvage, and recover --accept-loss",
    )
}

pub(in crate::store) async fn load_checkpoint(shared: &Arc<Shared>, root: &Root) -> Result<Loaded> {
    let (mut loaded, mut records) = (Loaded::default(), RecordReader::default());
    for record in &root.checkpoint {
        let mut segment = Segment::from_record(record, &shared.shape).ok_or_else(malformed)?;
        segment.is_checkpoint = true;
        let sources = shared.step(|state| {
            let sources = Sources::new(state, &segment.layout);
            state.add_segment(segment);
            sources
        });
        let mut walker = Walker::all(&shared.shape, sources, 0..record.length, Class::Client);
        while let Some(mut stripe) = walker.next().await {
            let Some(pieces) = stripe.payload(0) else {
                let is_open = stripe
                    .seen
                    .iter()
                    .any(|seen| matches!(seen, Seen::Absent | Seen::ReadError));
                let what = "the checkpoint cannot be read, and nothing was changed (if its \
                            drives are gone for good, see salvage and recover --accept-loss)";
                return Err(shared.state().drive_error(
                    if is_open {
                        ErrorKind::Unavailable
                    } else {
                        ErrorKind::DataLoss
                    },
                    what,
                ));
            };
            pieces.iter().for_each(|piece| records.feed(piece));
            shared.step(|state| {
                while let Some(record) = records.next().map_err(|_| malformed())? {
                    record
                        .item
                        .map_or(Some(()), |item| take(state, &mut loaded, item))
                        .ok_or_else(malformed)?;
                }
                Ok::<_, Error>(())
            })?;
        }
    }
    let is_whole =
        records.is_empty() && shared.state().catalog.index.chunks() == loaded.summary.chunks;
    if is_whole {
        Ok(loaded)
    } else {
        Err(malformed())
    }
}

fn take(state: &mut State, loaded: &mut Loaded, item: Item) -> Option<()> {
    match item {
        Item::Summary(summary) => {
            loaded.summary = summary;
            state.log.watermark = summary.number;
            let scrub = &mut state.scrub;
            (scrub.next, scrub.scrubbed_micros, scrub.demanded) = (
                summary.scrub_next,
                summary.scrubbed_micros,
                summary.scrub_demanded,
            );
        }
        Item::Lost(lost) => state.log.mark_lost(lost.first, lost.last),
        Item::Listed(listed) => loaded.listed.push(listed),
        Item::Segment(record) => {
            loaded
                .unsettled
                .extend(record.scan_from.map(|from| (record.id, from)));
            state.add_segment(Segment::from_record(&record, &state.shape)?);
            if let Some(holes) = record.holes.filter(|holes| holes.start < holes.end) {
                state.note_hole(record.id, holes.start..holes.end);
            }
        }
        Item::Chunk(bytes) => state.set_chunk(&Chunk::decode(bytes).ok().filter(is_well_formed)?),
    }
    Some(())
}
