//! Reading what was written after the checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;

use super::load::Loaded;
use crate::format::{Entry, HEADER_BYTES, Header, Kind};
use crate::queue::Class;
use crate::store::read::{Seen, Sources, Walker};
use crate::store::shared::Shared;
use crate::store::state::{Layout, Member, Segment, WHOLE};

/// What the tail of one segment holds.
pub(super) struct ScannedTail {
    pub segment: u64,
    /// Each with the end of its stripe.
    pub entries: Vec<(Entry, u64)>,
    /// The end of the last stripe that was found.
    pub end: u64,
    /// Stripes before that which cannot be decoded.
    pub broken: Vec<Range<u64>>,
    pub watermark: u64,
    /// For each member, where it is first not known to be whole.
    pub valid: Vec<u64>,
    /// A stripe may have been acknowledged, and too few of its members could be read to tell.
    pub is_undecided: bool,
}

/// Adds to the table the segments that were opened in listed zones since the checkpoint.
/// Returns their ids, and how many drives could not be searched.
pub(super) async fn find_new_segments(shared: &Arc<Shared>, loaded: &Loaded) -> (Vec<u64>, usize) {
    // The checkpoint that took a drive out of the table may still list its zones.
    let lists = loaded
        .listed
        .iter()
        .filter(|listed| shared.state().drives.contains_key(&listed.drive));
    let searches = lists.map(|listed| async move {
        let Some(queue) = shared
            .state()
            .drives
            .get(&listed.drive)
            .and_then(|drive| drive.queue.clone())
        else {
            return (Vec::new(), listed.zones.is_empty());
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
            .filter_map(|(bytes, _)| Header::decode(bytes))
            .map(|(header, _)| header);
        (headers.collect(), reads.iter().all(Result::is_ok))
    });
    let searches = join_all(searches).await;
    let unsearched = searches
        .iter()
        .filter(|(_, is_complete)| !is_complete)
        .count();
    let shape = &shared.shape;
    let is_new = |header: &Header| {
        (
            header.pool,
            header.kind,
            header.offset,
            header.members.len(),
        ) == (shape.pool, Kind::Log, 0, header.data_shards + shape.m)
            && header.segment >= loaded.summary.next_segment
            && header.data_shards <= shape.k
    };
    let headers: BTreeMap<u64, Header> = searches
        .into_iter()
        .flat_map(|(headers, _)| headers)
        .filter(is_new)
        .map(|header| (header.segment, header))
        .collect();
    shared.step(|state| {
        for header in headers.values() {
            let members = header
                .members
                .iter()
                .map(|&place| Member {
                    place,
                    valid: WHOLE,
                })
                .collect();
            let layout = Layout {
                id: header.segment,
                nonce: header.nonce,
                data_shards: header.data_shards,
                members,
            };
            state.add_segment(Segment::new(layout, header.lifetime, 0));
        }
    });
    (headers.into_keys().collect(), unsearched)
}

pub(super) async fn scan_tail(shared: &Arc<Shared>, segment: u64, from: u64) -> ScannedTail {
    let sources = shared.step(|state| {
        Sources::new(
            state,
            &state.segments.get(segment).expect("it was loaded").layout,
        )
    });
    let layout = sources.layout.clone();
    let valid = layout.members.iter().map(|member| member.valid).collect();
    let mut tail = ScannedTail {
        segment,
        entries: Vec::new(),
        end: from,
        broken: Vec::new(),
        watermark: 0,
        valid,
        is_undecided: false,
    };
    let mut walker =
        Walker::all(&shared.shape, sources, from..u64::MAX, Class::Client).within_write_pointers();
    while let Some(mut stripe) = walker.next().await {
        let range = stripe.range.clone();
        // An acknowledgement waits for every member that no checkpoint has ended, so one of
        // those that lacks the stripe proves that there was none.
        let is_disproved = stripe
            .seen
            .iter()
            .zip(&layout.members)
            .any(|(&seen, member)| seen == Seen::Lacking && member.valid > range.start);
        let lacking = stripe
            .seen
            .iter()
            .filter(|&&seen| seen == Seen::Lacking)
            .count();
        let could_stand = stripe.seen.len()
            - lacking
            - layout
                .members
                .iter()
                .filter(|member| member.place.is_none())
                .count()
            >= layout.data_shards;
        let is_decodable = stripe.is_decodable();
        tail.is_undecided |= !is_decodable && !is_disproved && could_stand;
        let Some(header) = &stripe.header else { break };
        (tail.end, tail.watermark) = (range.end, tail.watermark.max(header.watermark));
        for (valid, _) in tail
            .valid
            .iter_mut()
            .zip(&stripe.seen)
            .filter(|(_, seen)| **seen != Seen::Whole)
        {
            *valid = range.start.min(*valid);
        }
        if !is_decodable {
            tail.broken.push(range.clone());
        }
        tail.entries.extend(
            stripe
                .entries()
                .into_iter()
                .flatten()
                .map(|entry| (entry, range.end)),
        );
    }
    tail
}
