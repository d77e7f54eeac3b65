//! Reading what was written after the checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

use super::evidence::Evidence;
use super::load::Head;
use crate::Result;
use crate::format::{HEADER_BYTES, Header, Kind, Listed, Root};
use crate::queue::Class;
use crate::store::chunk::Entry;
use crate::store::drives::Drives;
use crate::store::errors::closed;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::read::{Seen, Sources, Walker};
use crate::store::segments::{Layout, Segment};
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
    /// The same for the case that no chunk lies in the broken stripes that are new. Such a stripe
    /// then ends only the members whose zones are not written past it.
    pub valid_beside_broken: Vec<u64>,
    /// A stripe may have been acknowledged, and too few of its members could be read to tell.
    pub is_undecided: bool,
}

/// What the first blocks of a drive's listed zones hold.
#[derive(Default)]
struct Search {
    headers: Vec<Header>,
    /// Some could not be read or are damaged headers, or the drive is an old copy of itself.
    is_incomplete: bool,
    /// Some are written and hold no header, as after a torn write.
    is_garbled: bool,
}

async fn search_drive(shared: &Shared, listed: &Listed) -> Search {
    let drive = shared.look(|engine| {
        let drive = engine.drives().get(listed.drive)?;
        Some((drive.queue().cloned(), drive.is_stale()))
    });
    // The checkpoint that took a drive out of the table may still list its zones.
    let Some((queue, is_stale)) = drive.filter(|_| !listed.zones.is_empty()) else {
        return Search::default();
    };
    let Some(queue) = queue else {
        return Search {
            is_incomplete: true,
            ..Search::default()
        };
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
    let headers: Vec<_> = headers.collect();
    let mut blocks = reads.iter().flatten();
    let is_damaged = blocks.any(|(bytes, _)| Header::is_damaged(bytes, shared.config.pool));
    Search {
        is_incomplete: is_stale || is_damaged || reads.iter().any(Result::is_err),
        is_garbled: headers.len() < reads.len(),
        headers,
    }
}

/// Whether all members of a new segment could lie where the searches have not seen them.
fn may_hide_segment(drives: &Drives, root: &Root, listed: &[Listed], searches: &[Search]) -> bool {
    let m = drives.config().m();
    let members_where = |test: fn(&Search) -> bool| {
        let found = listed
            .iter()
            .zip(searches)
            .filter(|(_, search)| test(search));
        drives.reach(found.filter_map(|(listed, _)| drives.get(listed.drive)))
    };
    // While a segment can have no more than m members out of sight, a block that is nothing like a
    // header counts as torn.
    members_where(|search| search.is_incomplete) > m
        && members_where(|search| search.is_incomplete || search.is_garbled)
            >= root.log_width_min as usize
}

/// Adds the segments that were opened in listed zones since the checkpoint to the table, and to
/// the head's unsettled ones. Returns whether there may be another that cannot be found.
pub async fn find_new_segments(shared: &Arc<Shared>, root: &Root, head: &mut Head) -> bool {
    let searches = join_all(
        head.listed
            .iter()
            .map(|listed| search_drive(shared, listed)),
    )
    .await;
    let may_hide =
        shared.look(|engine| may_hide_segment(engine.drives(), root, &head.listed, &searches));
    let config = &shared.config;
    let is_new = |header: &Header| {
        (header.pool, header.kind, header.offset) == (config.pool, Kind::Log, 0)
            && header.segment >= head.summary.next_segment
    };
    for header in searches
        .into_iter()
        .flat_map(|search| search.headers)
        .filter(is_new)
    {
        let layout = Layout::of_header(&header);
        shared.step(|engine| {
            if layout.is_sound() && engine.segments().get(layout.id).is_none() {
                head.unsettled.insert(layout.id, 0);
                engine.add_unrecorded_segment(Segment::new(layout, header.lifetime, 0));
            }
        });
    }
    may_hide
}

/// Scans segments from the given offsets: enough at once to keep all drives busy, each in a task
/// of its own.
pub async fn scan_logs(
    shared: &Arc<Shared>,
    root_number: u64,
    starts: &BTreeMap<SegmentId, u64>,
) -> Result<BTreeMap<SegmentId, ScannedLog>> {
    let at_once = 2 * shared.look(|engine| engine.drives().count()) / shared.config.width();
    let scans = futures::stream::iter(starts.clone()).map(|(id, from)| async move {
        let scan = AbortOnDropHandle::new(shared.tasks.spawn(scan_log(
            shared.clone(),
            root_number,
            id,
            from,
        )));
        Ok((id, scan.await.ok().flatten().ok_or_else(closed)?))
    });
    scans
        .buffer_unordered(at_once.clamp(1, 16))
        .try_collect()
        .await
}

/// How much of a member's zone is written. It is 0 if the drive is missing.
fn written_bytes(sources: &Sources, member: usize) -> u64 {
    let zone = sources.zone(member);
    zone.map_or(0, |(queue, zone)| queue.geometry().written_bytes(zone))
}

async fn scan_log(shared: Arc<Shared>, root_number: u64, id: SegmentId, from: u64) -> ScannedLog {
    let (sources, recorded_length) = shared.look(|engine| {
        let segment = engine.segments().get(id).expect("it was loaded");
        (Sources::new(engine, segment.layout()), segment.length())
    });
    // What a failed drive lacks proves nothing, and no write has counted on it since it failed.
    let sources = sources.without_last_resorts();
    let layout = sources.layout.clone();
    let mut evidence = shared.look(|engine| Evidence::new(engine, &layout, root_number));
    let valid = Vec::from_iter(layout.members.iter().map(|member| member.valid));
    let mut log = ScannedLog {
        entries: Vec::new(),
        end: from,
        broken: Vec::new(),
        watermark: EntryNumber::default(),
        valid_beside_broken: valid.clone(),
        valid,
        is_undecided: false,
    };
    let mut walker =
        Walker::all(&shared.config, sources, from..u64::MAX, Class::Client).within_write_pointers();
    while let Some(mut stripe) = walker.next().await {
        let range = stripe.range.clone();
        let is_decodable = stripe.is_decodable();
        evidence.add(&stripe);
        let Some(header) = &stripe.header else { break };
        log.end = range.end;
        log.watermark = log.watermark.max(EntryNumber(header.watermark));
        let is_new_and_broken = !is_decodable && range.start >= recorded_length;
        for member in (0..layout.members.len()).filter(|&at| stripe.seen[at] != Seen::Whole) {
            log.valid[member] = range.start.min(log.valid[member]);
            if !is_new_and_broken || written_bytes(&walker.sources, member) < range.end {
                log.valid_beside_broken[member] = range.start.min(log.valid_beside_broken[member]);
            }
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
    log.is_undecided = evidence.is_undecided();
    log
}
