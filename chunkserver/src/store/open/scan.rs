//! Reading what was written after the checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

use super::load::Head;
use crate::Result;
use crate::format::{HEADER_BYTES, Header, Kind, Listed};
use crate::queue::Class;
use crate::store::chunk::Entry;
use crate::store::errors::closed;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::pool::{Layout, Segment};
use crate::store::read::{Scanned, Seen, Sources, Walker};
use crate::store::shared::Shared;

/// What one segment holds after the checkpoint.
pub struct ScannedLog {
    /// Each with the end of its stripe.
    pub entries: Vec<(Entry, u64)>,
    /// The end of the last stripe that was found.
    pub end: u64,
    /// Stripes before that end which cannot be decoded.
    pub broken: Vec<Range<u64>>,
    pub watermark: EntryNumber,
    /// For each member, where it is first not known to be whole.
    pub valid: Vec<u64>,
    /// A stripe may have been acknowledged, and too few of its members could be read to tell.
    pub is_undecided: bool,
}

/// The first headers of a drive's listed zones, and whether all of those zones could be read.
async fn search_drive(shared: &Shared, listed: &Listed) -> (Vec<Header>, bool) {
    let queue =
        shared.look(|engine| Some(engine.pool().drives().get(listed.drive)?.queue().cloned()));
    let queue = match queue {
        Some(Some(queue)) => queue,
        Some(None) => return (Vec::new(), listed.zones.is_empty()),
        // The checkpoint that took a drive out of the table may still list its zones.
        None => return (Vec::new(), true),
    };
    let geometry = queue.geometry();
    let written = listed
        .zones
        .iter()
        .filter(|&&zone| geometry.written_bytes(zone) >= HEADER_BYTES as u64);
    let reads =
        join_all(written.map(|&zone| queue.read(zone, 0, HEADER_BYTES, Class::Client))).await;
    let headers = reads
        .iter()
        .flatten()
        .filter_map(|(bytes, _)| Some(Header::decode(bytes)?.0));
    (headers.collect(), reads.iter().all(Result::is_ok))
}

/// Adds the segments that were opened in listed zones since the checkpoint to the pool, and to
/// the head's unsettled ones. Returns how many drives could not be searched.
pub async fn find_new_segments(shared: &Arc<Shared>, head: &mut Head) -> usize {
    let searches = join_all(
        head.listed
            .iter()
            .map(|listed| search_drive(shared, listed)),
    )
    .await;
    let unsearched = searches
        .iter()
        .filter(|(_, is_complete)| !is_complete)
        .count();
    let config = &shared.config;
    let is_new = |header: &Header| {
        (header.pool, header.kind, header.offset) == (config.pool, Kind::Log, 0)
            && header.segment >= head.summary.next_segment
    };
    for header in searches
        .into_iter()
        .flat_map(|(headers, _)| headers)
        .filter(is_new)
    {
        let layout = Layout::of_header(&header);
        shared.step(|engine| {
            if layout.fits(config) && engine.pool().segment(layout.id).is_none() {
                head.unsettled.insert(layout.id, 0);
                engine
                    .pool_mut()
                    .add_segment(Segment::new(layout, header.lifetime, 0));
            }
        });
    }
    unsearched
}

/// Scans segments from the given offsets: enough at once to keep all drives busy, each in a task
/// of its own.
pub async fn scan_logs(
    shared: &Arc<Shared>,
    starts: &BTreeMap<SegmentId, u64>,
) -> Result<BTreeMap<SegmentId, ScannedLog>> {
    let at_once = 2 * shared.look(|engine| engine.pool().drives().count()) / shared.config.width();
    let scans = futures::stream::iter(starts.clone()).map(|(id, from)| async move {
        let scan = AbortOnDropHandle::new(shared.tasks.spawn(scan_log(shared.clone(), id, from)));
        Ok((id, scan.await.ok().flatten().ok_or_else(closed)?))
    });
    scans
        .buffer_unordered(at_once.clamp(1, 16))
        .try_collect()
        .await
}

/// Whether a stripe that cannot be decoded may nevertheless have been acknowledged.
fn may_be_acknowledged(stripe: &Scanned, layout: &Layout) -> bool {
    let members = || stripe.seen.iter().zip(&layout.members);
    // An acknowledgement waits for every member that no checkpoint has ended, so one of those
    // that lacks the stripe proves that there was none.
    let is_disproved =
        members().any(|(&seen, member)| seen == Seen::Lacking && member.valid > stripe.range.start);
    let may_hold =
        members().filter(|&(&seen, member)| seen != Seen::Lacking && member.place.is_some());
    !is_disproved && may_hold.count() >= layout.data_shards
}

async fn scan_log(shared: Arc<Shared>, id: SegmentId, from: u64) -> ScannedLog {
    let sources = shared.look(|engine| {
        Sources::new(
            engine.pool(),
            engine.pool().segment(id).expect("it was loaded").layout(),
        )
    });
    let layout = sources.layout.clone();
    let mut log = ScannedLog {
        entries: Vec::new(),
        end: from,
        broken: Vec::new(),
        watermark: EntryNumber::default(),
        valid: layout.members.iter().map(|member| member.valid).collect(),
        is_undecided: false,
    };
    let mut walker =
        Walker::all(&shared.config, sources, from..u64::MAX, Class::Client).within_write_pointers();
    while let Some(mut stripe) = walker.next().await {
        let (range, is_decodable) = (stripe.range.clone(), stripe.is_decodable());
        log.is_undecided |= !is_decodable && may_be_acknowledged(&stripe, &layout);
        let Some(header) = &stripe.header else { break };
        (log.end, log.watermark) = (range.end, log.watermark.max(EntryNumber(header.watermark)));
        for (valid, _) in log
            .valid
            .iter_mut()
            .zip(&stripe.seen)
            .filter(|(_, seen)| **seen != Seen::Whole)
        {
            *valid = range.start.min(*valid);
        }
        if !is_decodable {
            log.broken.push(range.clone());
        }
        log.entries.extend(
            stripe
                .entries()
                .into_iter()
                .flatten()
                .map(|entry| (entry, range.end)),
        );
    }
    log
}
