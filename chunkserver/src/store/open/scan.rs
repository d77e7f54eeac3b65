//! Reading what was written after the checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

use super::load::Head;
use crate::Result;
use crate::format::{HEADER_BYTES, Header, Kind, Listed, Root};
use crate::queue::Class;
use crate::store::chunk::Entry;
use crate::store::errors::closed;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::pool::{Drive, Layout, Member, Pool, Segment};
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

/// What the first blocks of a drive's listed zones hold.
#[derive(Default)]
struct Search {
    headers: Vec<Header>,
    /// Some could not be read, or the drive is an old copy of itself.
    is_incomplete: bool,
    /// Some are written and hold no header, as after a torn write or after damage.
    is_garbled: bool,
}

async fn search_drive(shared: &Shared, listed: &Listed) -> Search {
    let drive = shared.look(|engine| {
        let drive = engine.pool().drives().get(listed.drive)?;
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
    Search {
        is_incomplete: is_stale || reads.iter().any(Result::is_err),
        is_garbled: headers.len() < reads.len(),
        headers,
    }
}

/// Whether all members of a new segment could lie where the searches have not seen them.
fn may_hide_segment(pool: &Pool, root: &Root, listed: &[Listed], searches: &[Search]) -> bool {
    let m = pool.config().m;
    let members_where = |test: fn(&Search) -> bool| {
        let found = listed
            .iter()
            .zip(searches)
            .filter(|(_, search)| test(search));
        pool.drives()
            .reach(found.filter_map(|(listed, _)| pool.drives().get(listed.drive)))
    };
    // While a segment can have no more than m members out of sight, a bad header counts as torn.
    members_where(|search| search.is_incomplete) > m
        && members_where(|search| search.is_incomplete || search.is_garbled)
            >= root.log_width_min as usize
}

/// Adds the segments that were opened in listed zones since the checkpoint to the pool, and to
/// the head's unsettled ones. Returns whether there may be another that cannot be found.
pub async fn find_new_segments(shared: &Arc<Shared>, root: &Root, head: &mut Head) -> bool {
    let searches = join_all(
        head.listed
            .iter()
            .map(|listed| search_drive(shared, listed)),
    )
    .await;
    let may_hide =
        shared.look(|engine| may_hide_segment(engine.pool(), root, &head.listed, &searches));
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
            if layout.fits(config) && engine.pool().segment(layout.id).is_none() {
                head.unsettled.insert(layout.id, 0);
                engine
                    .pool_mut()
                    .add_segment(Segment::new(layout, header.lifetime, 0));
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
    let at_once = 2 * shared.look(|engine| engine.pool().drives().count()) / shared.config.width();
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

/// How far to believe a member that lacks a stripe.
struct Witness {
    is_stale: bool,
    /// The write pointer of its zone, if its drive holds the adopted root.
    written_bytes: Option<u64>,
}

fn witnesses(pool: &Pool, layout: &Layout, root_number: u64) -> Vec<Witness> {
    let witness = |member: &Member| {
        let drive = pool.drives().of(member);
        let current =
            drive.filter(|drive| drive.held_root().load(Ordering::Relaxed) == root_number);
        let queue = current.and_then(Drive::queue).zip(member.place);
        Witness {
            is_stale: drive.is_some_and(Drive::is_stale),
            written_bytes: queue.map(|(queue, place)| queue.geometry().written_bytes(place.zone)),
        }
    };
    layout.members.iter().map(witness).collect()
}

/// Whether a stripe that cannot be decoded may nevertheless have been acknowledged.
fn may_be_acknowledged(stripe: &Scanned, layout: &Layout, witnesses: &[Witness]) -> bool {
    let members = || stripe.seen.iter().zip(&layout.members).zip(witnesses);
    let absent = stripe
        .seen
        .iter()
        .filter(|&&seen| seen == Seen::Absent)
        .count();
    let is_beyond_parity = absent > layout.members.len() - layout.data_shards;
    // An acknowledgement waits for every member that no checkpoint has ended, so one of those
    // that lacks the stripe proves that there was none. With more than m absent no stripe can be
    // decoded, and one bad CRC must not decide against what the absent drives hold.
    let is_disproved = members().any(|((&seen, member), witness)| {
        let is_short = witness
            .written_bytes
            .is_some_and(|bytes| bytes < stripe.range.end);
        seen == Seen::Lacking
            && member.valid > stripe.range.start
            && !witness.is_stale
            && (is_short || !is_beyond_parity)
    });
    let may_hold = members().filter(|&((&seen, member), witness)| {
        (seen != Seen::Lacking || witness.is_stale) && member.place.is_some()
    });
    !is_disproved && may_hold.count() >= layout.data_shards
}

async fn scan_log(shared: Arc<Shared>, root_number: u64, id: SegmentId, from: u64) -> ScannedLog {
    let sources = shared.look(|engine| {
        Sources::new(
            engine.pool(),
            engine.pool().segment(id).expect("it was loaded").layout(),
        )
    });
    let layout = sources.layout.clone();
    let witnesses = shared.look(|engine| witnesses(engine.pool(), &layout, root_number));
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
        log.is_undecided |= !is_decodable && may_be_acknowledged(&stripe, &layout, &witnesses);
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
