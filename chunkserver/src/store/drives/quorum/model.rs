//! An exhaustive search of the root protocol, on a few drives.
//!
//! A store opens with any set of drives, writes each root to one drive at a time, and may crash
//! between any two writes. Its drive table gains or loses one drive with a root. At any open, the
//! roots of one drive may have rotted. No open may adopt a root that does not descend from the last
//! one which a store has counted as durable.

use std::collections::{BTreeSet, HashSet};

use super::quorum;

const M: usize = 1;
const DRIVES: usize = 4;
const EPOCHS_MAX: u8 = 3;
/// How many checkpoints all epochs write together.
const CHECKPOINTS_MAX: u8 = 2;

/// A set of drives, or of checkpoints, with a bit for each.
type Set = u8;

/// The protocol, and ways to break it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rules {
    Sound,
    DurableOnOneDrive,
    NoClaim,
    NewTableOnly,
    RotIsIgnored,
}

/// The fields are in the order by which a drive tells its newest root.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Root {
    /// An epoch, and a count within it.
    number: (u8, u8),
    claimed_epoch: u8,
    table: Set,
    /// The checkpoints that it includes.
    history: Set,
}

/// The root that `format` writes.
const FIRST: Root = Root {
    number: (0, 0),
    claimed_epoch: 0,
    table: 0b111,
    history: 0,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Publishing {
    root: Root,
    old_table: Set,
    written: Set,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    /// By drive, its newest root and the greatest claim of any of its roots.
    drives: [Option<(Root, u8)>; DRIVES],
    store: Option<Publishing>,
    /// What the last root included that a store has acted on.
    promised: Set,
    checkpoints: u8,
}

fn members(set: Set) -> impl Iterator<Item = usize> {
    (0..DRIVES).filter(move |drive| set >> drive & 1 == 1)
}

fn is_quorum(drives: Set, table: Set) -> bool {
    members(drives & table).count() >= quorum(members(table).count(), M)
}

impl State {
    fn publishing(self, root: Root, old_table: Set) -> Self {
        let store = Some(Publishing {
            root,
            old_table,
            written: 0,
        });
        Self { store, ..self }
    }

    /// The root that an open with these drives would adopt, with its claim. The `rotten` ones show
    /// only the first root, and the remains of others.
    fn adopted(&self, present: Set, rotten: Set, rules: Rules) -> Option<Root> {
        let label = |drive: usize| match rotten >> drive & 1 {
            0 => self.drives[drive],
            _ => Some((FIRST, 0)),
        };
        let labels = || members(present).filter_map(label);
        let newest = labels().map(|(root, _)| root).max()?;
        let claimed_epoch = labels().map(|(_, claim)| claim).max()? + 1;
        let voters = match rules {
            Rules::RotIsIgnored => present,
            _ => present & !rotten,
        };
        is_quorum(voters, newest.table).then_some(Root {
            claimed_epoch,
            ..newest
        })
    }

    /// What a running store can do next.
    fn steps(self, store: Publishing, rules: Rules) -> Vec<Self> {
        let Publishing {
            root,
            old_table,
            written,
        } = store;
        let write = |drive: usize| {
            let mut next = self;
            let (old, claim) = self.drives[drive].unwrap_or((root, 0));
            next.drives[drive] = Some((old.max(root), claim.max(root.claimed_epoch)));
            next.store = Some(Publishing {
                written: written | 1 << drive,
                ..store
            });
            next
        };
        let mut steps: Vec<_> = members((root.table | old_table) & !written)
            .map(write)
            .collect();
        let is_claim = root.number.0 < root.claimed_epoch;
        let is_durable = match rules {
            Rules::DurableOnOneDrive => written != 0,
            Rules::NoClaim if is_claim => true,
            Rules::NewTableOnly => is_quorum(written, root.table),
            _ => is_quorum(written, root.table) && is_quorum(written, old_table),
        };
        if is_durable && is_claim {
            let number = (root.claimed_epoch, 0);
            steps.push(self.publishing(Root { number, ..root }, root.table));
        } else if is_durable {
            let promised = Self {
                promised: root.history,
                ..self
            };
            steps.push(Self {
                store: None,
                ..promised
            });
            steps.extend(promised.next_checkpoints(root, rules));
        }
        steps
    }

    fn next_checkpoints(self, last: Root, rules: Rules) -> Vec<Self> {
        // A table that changes by one drive shares a drive between its quorums in any case.
        let changes_max = if rules == Rules::NewTableOnly {
            DRIVES
        } else {
            1
        };
        let tables = (0..1 << DRIVES).filter(|&table: &Set| {
            members(table).count() > 2 * M
                && members(table ^ last.table).count() <= changes_max
                && self.checkpoints < CHECKPOINTS_MAX
        });
        let mut next = self;
        next.checkpoints += 1;
        let start = |table| {
            let root = Root {
                number: (last.number.0, last.number.1 + 1),
                table,
                history: last.history | 1 << self.checkpoints,
                ..last
            };
            next.publishing(root, last.table)
        };
        tables.map(start).collect()
    }
}

/// Returns how many states there are, or `None` if an open can undo what was durable.
fn search(rules: Rules) -> Option<usize> {
    let start = State {
        drives: std::array::from_fn(|drive| (drive < 3).then_some((FIRST, 0))),
        store: None,
        promised: 0,
        checkpoints: 0,
    };
    let mut seen = HashSet::from([start]);
    let mut waiting = vec![start];
    while let Some(state) = waiting.pop() {
        let mut next = Vec::new();
        if let Some(store) = state.store {
            next = state.steps(store, rules);
            next.push(State {
                store: None,
                ..state
            });
        } else {
            let adopted = (0..1 << DRIVES).flat_map(|present| {
                let rotten = members(present & FIRST.table).map(|drive| 1 << drive);
                let rotten = rotten.chain([0]);
                rotten.filter_map(move |rotten| state.adopted(present, rotten, rules))
            });
            for root in adopted.collect::<BTreeSet<_>>() {
                if root.history & state.promised != state.promised {
                    return None;
                } else if root.claimed_epoch <= EPOCHS_MAX {
                    next.push(state.publishing(root, root.table));
                }
            }
        }
        waiting.extend(next.into_iter().filter(|&state| seen.insert(state)));
    }
    Some(seen.len())
}

#[test]
fn no_open_undoes_a_durable_root() {
    let states = search(Rules::Sound).expect("the protocol is sound");
    assert!(states > 10_000, "only {states} states were searched");
}

#[test]
fn the_search_finds_each_way_to_break_the_protocol() {
    for rules in [
        Rules::DurableOnOneDrive,
        Rules::NoClaim,
        Rules::NewTableOnly,
        Rules::RotIsIgnored,
    ] {
        assert_eq!(search(rules), None);
    }
}

#[test]
fn a_quorum_outlives_m_drives_and_meets_every_other() {
    for m in 1..16 {
        for voters in 2 * m + 1..200 {
            let size = quorum(voters, m);
            assert!(2 * size > voters && size > m && size <= voters - m);
        }
    }
}
