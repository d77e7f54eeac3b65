//! The capacity and state of every zone of a drive, in about one byte for each.

use std::collections::BTreeMap;

use crate::device::{Zone, ZoneState};

/// Stands in for a `Vec<Zone>`, which takes 24 bytes for each of a large pool's millions of zones.
#[derive(Clone, Default)]
pub(super) struct ZoneList {
    conditions: Vec<Condition>,
    /// Of the active zones only.
    write_pointers: BTreeMap<u32, u64>,
    /// In order. Most drives have one run, or two if the last zone is smaller.
    capacity_runs: Vec<CapacityRun>,
}

/// A `ZoneState` without its write pointer.
#[derive(Clone, Copy)]
enum Condition {
    Conventional,
    Empty,
    Active,
    Full,
    ReadOnly,
    Offline,
}

/// Consecutive zones of one capacity.
#[derive(Clone, Copy)]
struct CapacityRun {
    first_zone: u32,
    capacity: u64,
}

impl ZoneList {
    /// An empty list with room for exactly `zones`.
    pub(super) fn with_room_for(zones: u32) -> Self {
        Self {
            conditions: Vec::with_capacity(zones as usize),
            ..Self::default()
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.conditions.len() as u32
    }

    pub(super) fn push(&mut self, Zone { capacity, state }: Zone) {
        let index = self.len();
        if self.capacity_runs.last().map(|run| run.capacity) != Some(capacity) {
            self.capacity_runs.push(CapacityRun {
                first_zone: index,
                capacity,
            });
        }
        self.conditions.push(Condition::Empty);
        self.set_state(index, state);
    }

    pub(super) fn get(&self, index: u32) -> Option<Zone> {
        let state = match self.conditions.get(index as usize)? {
            Condition::Conventional => ZoneState::Conventional,
            Condition::Empty => ZoneState::Empty,
            Condition::Active => ZoneState::Active {
                write_pointer: self.write_pointers[&index],
            },
            Condition::Full => ZoneState::Full,
            Condition::ReadOnly => ZoneState::ReadOnly,
            Condition::Offline => ZoneState::Offline,
        };
        let runs = &self.capacity_runs;
        let run = runs[runs.partition_point(|run| run.first_zone <= index) - 1];
        Some(Zone::new(run.capacity, state))
    }

    /// Panics if there is no such zone.
    pub(super) fn set_state(&mut self, index: u32, state: ZoneState) {
        self.conditions[index as usize] = match state {
            ZoneState::Conventional => Condition::Conventional,
            ZoneState::Empty => Condition::Empty,
            ZoneState::Active { .. } => Condition::Active,
            ZoneState::Full => Condition::Full,
            ZoneState::ReadOnly => Condition::ReadOnly,
            ZoneState::Offline => Condition::Offline,
        };
        match state {
            ZoneState::Active { write_pointer } => self.write_pointers.insert(index, write_pointer),
            _ => self.write_pointers.remove(&index),
        };
    }

    pub(super) fn into_zones(self) -> impl ExactSizeIterator<Item = Zone> {
        (0..self.len()).map(move |index| self.get(index).expect("the index is in range"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;

    fn states() -> impl Strategy<Value = ZoneState> {
        use ZoneState::{Active, Conventional, Empty, Full, Offline, ReadOnly};
        prop_oneof![
            select(vec![Conventional, Empty, Full, ReadOnly, Offline]),
            any::<u64>().prop_map(|write_pointer| Active { write_pointer }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_list_gives_back_what_a_vector_would(
            mut zones in vec((0..3u64, states()).prop_map(|(n, s)| Zone::new(n << 32, s)), 1..30),
            changes in vec((any::<Index>(), states()), 0..30),
        ) {
            let mut list = ZoneList::default();
            zones.iter().for_each(|&zone| list.push(zone));
            for (index, state) in changes {
                let index = index.index(zones.len());
                zones[index].state = state;
                list.set_state(index as u32, state);
            }
            let active = zones.iter().filter(|zone| matches!(zone.state, ZoneState::Active { .. }));
            prop_assert_eq!(list.write_pointers.len(), active.count());
            prop_assert_eq!(list.get(list.len()), None);
            prop_assert_eq!(list.into_zones().collect::<Vec<_>>(), zones);
        }
    }
}
