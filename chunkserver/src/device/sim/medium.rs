//! What a simulated drive holds, and what of it a power loss can take.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::blocks::{self, Block};
use super::faults::Events;
use super::{Rng, SimSpec};
use crate::device::{BLOCK_BYTES, ZoneState};

/// A zone that has been touched.
#[derive(Clone, Default)]
pub(super) struct ZoneData {
    /// Everything below the write pointer.
    pub blocks: Vec<Block>,
    /// What it held before its last reset, which reads past the pointer may show.
    stale: Vec<Block>,
    pub finished: bool,
    /// `ReadOnly` or `Offline`.
    pub broken: Option<ZoneState>,
    /// Blocks that fail every read until they are written, or the zone is reset.
    pub unreadable: BTreeSet<usize>,
}

impl ZoneData {
    pub(super) fn pointer(&self) -> u64 {
        (self.blocks.len() * BLOCK_BYTES) as u64
    }

    /// What the medium might show where a write did not arrive.
    fn garbage(&self, index: usize, rng: &mut Rng) -> Block {
        match (rng.random_range(0..4), self.stale.get(index)) {
            (0, _) => blocks::noise(rng),
            (2.., Some(stale)) => stale.clone(),
            _ => Arc::new([0; BLOCK_BYTES]),
        }
    }

    /// Keeps a random part of the blocks from `durable` on, and may garble some of those.
    fn damage_tail(&mut self, durable: usize, rng: &mut Rng, events: &mut Events) {
        if durable < self.blocks.len() && rng.random_bool(0.3) {
            let kept = rng.random_range(durable..self.blocks.len());
            self.blocks.truncate(kept);
            events.count("TornTail");
        }
        if durable < self.blocks.len() && rng.random_bool(0.3) {
            let first = rng.random_range(durable..self.blocks.len());
            let density = *[0.0, 0.3, 1.0].choose(rng).expect("a density");
            for index in first..self.blocks.len() {
                if index == first || rng.random_bool(density) {
                    self.blocks[index] = self.garbage(index, rng);
                }
            }
            events.count("GarbledTail");
        }
    }

    /// May make one of the blocks from `durable` on unreadable.
    fn tear_sector(&mut self, durable: usize, rng: &mut Rng, events: &mut Events) {
        if durable < self.blocks.len() && rng.random_bool(0.3) {
            let torn = rng.random_range(durable..self.blocks.len());
            self.unreadable.insert(torn);
            events.count("TornSector");
        }
    }
}

/// A change that no flush has covered yet, with what it takes to undo it.
#[derive(Clone)]
enum Change {
    Write { from_block: usize },
    Reset { before: ZoneData },
    Finish,
}

#[derive(Clone, Default)]
pub(super) struct Medium {
    pub zones: BTreeMap<u32, ZoneData>,
    /// Each zone's unflushed changes, oldest first, with their numbers.
    cache: BTreeMap<u32, Vec<(u64, Change)>>,
    /// How many changes there have been.
    pub changes: u64,
}

impl Medium {
    pub(super) fn state(&self, spec: &SimSpec, zone: u32) -> ZoneState {
        match self.zones.get(&zone) {
            Some(ZoneData {
                broken: Some(state),
                ..
            }) => *state,
            _ if zone < spec.conventional_zones => ZoneState::Conventional,
            Some(data) if data.finished || data.pointer() == spec.capacity(zone) => ZoneState::Full,
            Some(data) if !data.blocks.is_empty() => ZoneState::Active {
                write_pointer: data.pointer(),
            },
            _ => ZoneState::Empty,
        }
    }

    pub(super) fn active_zones(&self, spec: &SimSpec) -> Vec<u32> {
        let is_active = |zone: &u32| matches!(self.state(spec, *zone), ZoneState::Active { .. });
        self.zones.keys().copied().filter(is_active).collect()
    }

    pub(super) fn used_zones(&self) -> impl Iterator<Item = (u32, u64)> {
        let pointers = self
            .zones
            .iter()
            .map(|(&zone, data)| (zone, data.pointer()));
        pointers.filter(|&(_, pointer)| pointer > 0)
    }

    pub(super) fn zone(&mut self, zone: u32) -> &mut ZoneData {
        self.zones.entry(zone).or_default()
    }

    pub(super) fn read(&self, zone: u32, offset: u64, into: &mut [u8], past: PastPointer) {
        let data = self.zones.get(&zone);
        let first = offset as usize / BLOCK_BYTES;
        for (index, output) in (first..).zip(into.chunks_mut(BLOCK_BYTES)) {
            let stale = data.filter(|_| past.show_stale);
            let block = data.and_then(|data| data.blocks.get(index));
            match block.or_else(|| stale?.stale.get(index)) {
                Some(block) => output.copy_from_slice(&block[..]),
                None => output.fill(past.filler),
            }
        }
    }

    pub(super) fn append(&mut self, zone: u32, blocks: Vec<Block>) {
        let data = self.zone(zone);
        let from_block = data.blocks.len();
        data.blocks.extend(blocks);
        let written = from_block..data.blocks.len();
        data.unreadable.retain(|block| !written.contains(block));
        self.record(zone, Change::Write { from_block });
    }

    /// Moves the pointer over garbage, and puts `blocks` on another zone's data: at the same
    /// offset if it has one, since that is the hardest to notice.
    pub(super) fn misdirect(&mut self, zone: u32, blocks: Vec<Block>, rng: &mut Rng) {
        let data = self.zone(zone);
        let start = data.blocks.len();
        let garbage = (start..start + blocks.len()).map(|index| data.garbage(index, rng));
        let garbage = garbage.collect();
        self.append(zone, garbage);
        let others: Vec<_> = self.used_zones().filter(|used| used.0 != zone).collect();
        if let Some(&(victim, _)) = others.choose(rng) {
            let victim = &mut self.zone(victim).blocks;
            let start = start % victim.len();
            for (place, block) in victim[start..].iter_mut().zip(blocks) {
                *place = block;
            }
        }
    }

    pub(super) fn reset(&mut self, zone: u32, keep_stale: bool) {
        let data = self.zone(zone);
        let before = std::mem::take(data);
        if keep_stale {
            let older = before.stale.iter().skip(before.blocks.len());
            data.stale = before.blocks.iter().chain(older).cloned().collect();
        }
        self.record(zone, Change::Reset { before });
    }

    pub(super) fn finish(&mut self, zone: u32) {
        if !std::mem::replace(&mut self.zone(zone).finished, true) {
            self.record(zone, Change::Finish);
        }
    }

    fn record(&mut self, zone: u32, change: Change) {
        self.changes += 1;
        let changes = self.cache.entry(zone).or_default();
        changes.push((self.changes, change));
    }

    /// Makes the first `covered` changes durable.
    pub(super) fn flush(&mut self, covered: u64) {
        self.cache.retain(|_, changes| {
            changes.retain(|(number, _)| *number > covered);
            !changes.is_empty()
        });
    }

    /// Damages unflushed writes as a failed flush may, and returns the zones that had any.
    pub(super) fn fail_flush(
        &mut self,
        spec: &SimSpec,
        rng: &mut Rng,
        events: &mut Events,
    ) -> Vec<u32> {
        let mut suspect = Vec::new();
        for (&zone, changes) in &self.cache {
            let data = self.zones.get_mut(&zone).expect("a changed zone");
            if let Some(durable) = first_unflushed_block(changes) {
                data.finished |= data.pointer() == spec.capacity(zone);
                if rng.random() {
                    data.blocks.truncate(durable);
                }
                data.damage_tail(durable, rng, events);
                suspect.push(zone);
            }
        }
        suspect
    }

    /// Each zone keeps its own prefix of its unflushed changes, the last of them perhaps damaged.
    pub(super) fn lose_cache(&mut self, spec: &SimSpec, rng: &mut Rng, events: &mut Events) {
        for (zone, mut changes) in std::mem::take(&mut self.cache) {
            let data = self.zone(zone);
            let kept = rng.random_range(0..=changes.len());
            for (_, change) in changes.drain(kept..).rev() {
                undo(data, change, events);
            }
            if let Some(durable) = first_unflushed_block(&changes) {
                data.damage_tail(durable, rng, events);
                if spec.tears_sectors {
                    data.tear_sector(durable, rng, events);
                }
            }
        }
        // No drive comes back with more active zones than it has slots.
        let slots = spec.active_slots().map_or(usize::MAX, |max| max as usize);
        for zone in self.active_zones(spec).into_iter().skip(slots) {
            self.zone(zone).finished = true;
        }
    }
}

/// What a read shows past the write pointer.
#[derive(Clone, Copy, Default)]
pub(super) struct PastPointer {
    pub show_stale: bool,
    pub filler: u8,
}

fn undo(data: &mut ZoneData, change: Change, events: &mut Events) {
    match change {
        Change::Write { from_block } => {
            data.blocks.truncate(from_block);
            events.count("LostWrite");
        }
        Change::Reset { before } => {
            let broken = data.broken;
            *data = ZoneData { broken, ..before };
            events.count("UndoneReset");
        }
        Change::Finish => {
            data.finished = false;
            events.count("UndoneFinish");
        }
    }
}

/// Where the unflushed writes since the zone's last reset begin.
fn first_unflushed_block(changes: &[(u64, Change)]) -> Option<usize> {
    let mut first = None;
    for (_, change) in changes {
        match change {
            Change::Write { from_block } => first = first.or(Some(*from_block)),
            Change::Reset { .. } => first = None,
            Change::Finish => {}
        }
    }
    first
}
