//! Counting space when a segment may have only so many members in one failure domain.

use crate::placeable_segments;

/// How many members of `segments` segments one domain can take. Its drives have `zones` each.
fn room(zones: &[u64], segments: u64, members_max: usize) -> u64 {
    let on_drives: u64 = zones.iter().map(|&zones| zones.min(segments)).sum();
    on_drives.min(segments * members_max as u64)
}

/// Like [`placeable_segments`], with at most `members_max` members of a segment in one of
/// `domains`. A domain is given as the zones of each of its drives.
pub fn placeable_in_domains(domains: &[Vec<u64>], width: usize, members_max: usize) -> u64 {
    let fits = |segments: u64| {
        let rooms = domains
            .iter()
            .map(|zones| room(zones, segments, members_max));
        rooms.sum::<u64>() >= segments * width as u64
    };
    let (mut enough, mut too_many) = (0, placeable_segments(&domains.concat(), width));
    if fits(too_many) {
        return too_many;
    }
    while too_many - enough > 1 {
        let middle = enough.midpoint(too_many);
        *(if fits(middle) {
            &mut enough
        } else {
            &mut too_many
        }) = middle;
    }
    enough
}

/// How many members of the next segment a domain must take so that none of its space is stranded,
/// when `placeable` segments fit.
pub(crate) fn quota(zones: &[u64], placeable: u64, members_max: usize) -> usize {
    let room = |segments| room(zones, segments, members_max);
    (room(placeable) - room(placeable.saturating_sub(1))) as usize
}
