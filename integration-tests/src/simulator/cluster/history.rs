//! The model of the keys that one client writes, and that all clients read.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bytes::Bytes;

/// The chunks of one writer, by key.
pub type State = BTreeMap<String, Bytes>;

/// Each write makes a state. Only the last can be in doubt, since the writer settles it before it goes on.
pub struct History {
    /// `None` for a write that has not happened.
    states: Vec<Option<State>>,
    /// The newest that was acknowledged or read. No later read may show an older one.
    floor: usize,
}

impl Default for History {
    fn default() -> Self {
        Self {
            states: vec![Some(State::new())],
            floor: 0,
        }
    }
}

impl History {
    pub fn floor(&self) -> usize {
        self.floor
    }

    /// The newest state that is certain.
    pub fn settled(&self) -> &State {
        self.states[self.floor]
            .as_ref()
            .expect("the floor has happened")
    }

    pub fn begin_write(&mut self, state: State) {
        self.states.push(Some(state));
    }

    pub fn acknowledge(&mut self) {
        self.floor = self.states.len() - 1;
    }

    /// Notes that the last write has not happened.
    pub fn void(&mut self) -> Result<()> {
        let last = self.states.len() - 1;
        ensure!(
            self.floor < last,
            "a reader has seen a write that then had not happened"
        );
        self.states[last] = None;
        Ok(())
    }

    /// Whether what is `seen` fits the last write.
    pub fn is_last(&self, seen: impl Fn(&State) -> bool) -> bool {
        self.states
            .last()
            .and_then(Option::as_ref)
            .is_some_and(seen)
    }

    /// Checks a read that began when the floor was at `from`. False if it fits no state since.
    pub fn observe(&mut self, from: usize, seen: impl Fn(&State) -> bool) -> bool {
        let mut since = (from..).zip(&self.states[from..]);
        let found = since.find(|(_, state)| state.as_ref().is_some_and(&seen));
        found
            .inspect(|(index, _)| self.floor = self.floor.max(*index))
            .is_some()
    }
}
