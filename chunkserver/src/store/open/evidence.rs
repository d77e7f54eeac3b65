//! Judging whether a stripe that cannot be decoded may have been acknowledged.
//!
//! An acknowledgement waits for every member that no checkpoint has ended. So one such member that
//! a stripe never reached proves that there was none. A bad CRC proves nothing: it may be damage.

use std::ops::Range;
use std::sync::atomic::Ordering;

use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::read::{Scanned, Seen};
use crate::store::segments::{Layout, Member};

/// What is known of how far a member was written.
struct Witness {
    member: Member,
    is_stale: bool,
    holds_adopted_root: bool,
    /// A full zone has none, and nor has an emulated one that was opened again. It counts as 0 in a
    /// zone that still holds an older segment.
    write_pointer: Option<u64>,
    /// The end of the last stripe of which it shows a trace.
    traced_end: u64,
}

/// A stripe that the members which could not be read might complete.
struct Doubt {
    range: Range<u64>,
    seen: Vec<Seen>,
}

/// What the scan of one segment has shown so far.
pub struct Evidence {
    parity_shards: usize,
    /// By member.
    witnesses: Vec<Witness>,
    doubts: Vec<Doubt>,
}

impl Witness {
    fn new(engine: &Engine, member: &Member, root_number: u64) -> Self {
        let drive = engine.drives().at(member.place);
        let zone = drive.and_then(Drive::queue).zip(member.place);
        let write_pointer = zone.and_then(|(queue, place)| {
            let geometry = queue.geometry();
            Some(geometry.written_bytes(place.zone)).filter(|&bytes| bytes < geometry.zone_bytes)
        });
        let held_root = drive.map(|drive| drive.held_root().load(Ordering::Relaxed));
        Self {
            member: *member,
            is_stale: drive.is_some_and(Drive::is_stale),
            holds_adopted_root: held_root == Some(root_number),
            write_pointer,
            traced_end: 0,
        }
    }

    /// Whether the member, or the original that it is a copy of, may hold a stripe unseen.
    fn may_hide(&self, seen: Seen) -> bool {
        match seen {
            Seen::Whole => false,
            Seen::Lacking => self.is_stale,
            Seen::NotAsked | Seen::Missing | Seen::ReadError => self.member.place.is_some(),
        }
    }

    /// Whether the member shows that nobody was told of a stripe which it lacks. If the stripe
    /// `is_out_of_reach` whatever the member holds, only the strongest evidence counts.
    fn disproves(&self, stripe: &Range<u64>, is_out_of_reach: bool) -> bool {
        let was_never_written = match self.write_pointer {
            Some(pointer) => pointer < stripe.end && (self.holds_adopted_root || !is_out_of_reach),
            None => self.traced_end <= stripe.start && !is_out_of_reach,
        };
        was_never_written && self.member.valid > stripe.start && !self.is_stale
    }
}

impl Evidence {
    pub fn new(engine: &Engine, layout: &Layout, root_number: u64) -> Self {
        let witness = |member| Witness::new(engine, member, root_number);
        Self {
            parity_shards: layout.code().parity_shards,
            witnesses: layout.members.iter().map(witness).collect(),
            doubts: Vec::new(),
        }
    }

    /// Takes in the next stripe.
    pub fn add(&mut self, stripe: &Scanned) {
        for (witness, &has_trace) in self.witnesses.iter_mut().zip(&stripe.has_trace) {
            if has_trace {
                witness.traced_end = stripe.range.end;
            }
        }
        for (witness, &is_unreset) in self.witnesses.iter_mut().zip(&stripe.is_unreset) {
            if is_unreset {
                witness.write_pointer = Some(0);
            }
        }
        let members = self.witnesses.iter().zip(&stripe.seen);
        let hiding = members.filter(|&(witness, &seen)| witness.may_hide(seen));
        if !stripe.is_decodable() && stripe.is_decodable_with(hiding.count()) {
            self.doubts.push(Doubt {
                range: stripe.range.clone(),
                seen: stripe.seen.clone(),
            });
        }
    }

    /// Whether a stripe may have been acknowledged, and too few of its members could be read to
    /// tell. Later stripes are evidence too, so this is for the end of the scan.
    pub fn is_undecided(&self) -> bool {
        !self.doubts.iter().all(|doubt| self.is_disproved(doubt))
    }

    fn is_disproved(&self, doubt: &Doubt) -> bool {
        let missing = doubt.seen.iter().filter(|&&seen| seen == Seen::Missing);
        let is_out_of_reach = missing.count() > self.parity_shards;
        let mut members = self.witnesses.iter().zip(&doubt.seen);
        members.any(|(witness, &seen)| {
            seen == Seen::Lacking && witness.disproves(&doubt.range, is_out_of_reach)
        })
    }
}
