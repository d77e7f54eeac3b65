//! The model of the keys that one client writes, and that all clients read.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::time::Instant;

/// The chunks of one writer, by key.
pub type State = BTreeMap<String, Bytes>;

/// Each write makes a state. Only the last can be in doubt, since the writer settles it before it goes on.
pub struct History {
    /// `None` for a write that has not happened.
    states: Vec<Option<State>>,
    /// The newest that was acknowledged or read. No later read may show an older one.
    floor: usize,
    /// By state, when its write was acknowledged, and the bytes that it put.
    acknowledgements: BTreeMap<usize, (Instant, Option<Bytes>)>,
    /// The state that the last restore of the catalog gave.
    restored: usize,
}

impl Default for History {
    fn default() -> Self {
        Self {
            states: vec![Some(State::new())],
            floor: 0,
            acknowledgements: BTreeMap::new(),
            restored: 0,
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

    /// Notes that the client has been told of the last write's success.
    pub fn note_answer(&mut self, put: Option<Bytes>) {
        self.acknowledge();
        self.acknowledgements
            .insert(self.floor, (Instant::now(), put));
    }

    pub fn last_acknowledgement(&self) -> Option<Instant> {
        Some(self.acknowledgements.last_key_value()?.1.0)
    }

    /// Goes back to the newest state that fits what is `seen`, and returns the acknowledged puts
    /// that came later. `None` if no state fits that has all writes acknowledged before `sure_before`.
    pub fn rewind(
        &mut self,
        sure_before: Instant,
        seen: impl Fn(&State) -> bool,
    ) -> Option<Vec<Bytes>> {
        let sure = (self.acknowledgements.iter()).rfind(|(_, (time, _))| *time < sure_before);
        let first = sure.map_or(self.restored, |(index, _)| *index);
        let found = (first..self.states.len())
            .rfind(|&index| self.states[index].as_ref().is_some_and(&seen))?;
        let lost = std::mem::take(&mut self.acknowledgements).split_off(&(found + 1));
        self.states.push(self.states[found].clone());
        self.acknowledge();
        self.restored = self.floor;
        Some(lost.into_values().filter_map(|(_, put)| put).collect())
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
