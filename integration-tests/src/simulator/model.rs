//! The reference model: for each key, every state that a write gave it or may have given it.
//!
//! One client at a time writes a key, so its states are in order. Two marks move up that order:
//! reads may not return a state below the first, and a restart none below the second.

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use chunkserver::{ChunkInfo, FlushToken, Version};

/// Every write stores its state's number under this name, so a `stat` tells which one it found.
pub(super) const STATE_ATTRIBUTE: &str = "state";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// In flight, cut off, or failed in a way that leaves its effect open.
    Unknown,
    Acknowledged,
    /// A restart or a flush has shown that it did not last.
    Lost,
    /// The store said that it did not happen.
    Refused,
}

struct State {
    /// `None` if the key is absent.
    content: Option<Bytes>,
    fate: Fate,
    /// The store's first description of it. Later ones must be the same.
    info: Option<ChunkInfo>,
}

pub(super) struct History {
    pub key: String,
    /// Whether a client is writing the key.
    pub busy: bool,
    /// The last state that a buffered write has proposed.
    pub last_buffered: usize,
    /// How many of its writes have been refused for their conditions.
    pub conditions_failed: usize,
    states: Vec<State>,
    visible: usize,
    durable: usize,
}

/// How far back a read may go.
#[derive(Clone, Copy, Debug)]
pub(super) enum Floor {
    Visible,
    /// Buffered writes may have been lost.
    Durable,
    /// Anything may have been lost.
    None,
}

/// The marks of a key when a read began.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    visible: usize,
    durable: usize,
}

/// A buffered write that no flush has accounted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Buffered {
    pub key: usize,
    pub state: usize,
    pub token: FlushToken,
}

impl History {
    pub fn new(key: String) -> Self {
        let absent = State {
            content: None,
            fate: Fate::Acknowledged,
            info: None,
        };
        Self {
            key,
            busy: false,
            last_buffered: 0,
            conditions_failed: 0,
            states: vec![absent],
            visible: 0,
            durable: 0,
        }
    }

    pub fn marks(&self) -> Marks {
        let (visible, durable) = (self.visible, self.durable);
        Marks { visible, durable }
    }

    pub fn content(&self, state: usize) -> Option<Bytes> {
        self.states[state].content.clone()
    }

    /// The length that the last write has given the key, or tried to.
    pub fn last_length(&self) -> Option<usize> {
        self.states.last()?.content.as_ref().map(Bytes::len)
    }

    pub fn next_state(&self) -> usize {
        self.states.len()
    }

    /// From now on the key may be found with `content`.
    pub fn propose(&mut self, content: Option<Bytes>) -> usize {
        self.states.push(State {
            content,
            fate: Fate::Unknown,
            info: None,
        });
        self.states.len() - 1
    }

    pub fn acknowledge(&mut self, state: usize, durable: bool) {
        self.states[state].fate = Fate::Acknowledged;
        self.visible = self.visible.max(state);
        if durable {
            self.make_durable(state);
        }
    }

    pub fn make_durable(&mut self, state: usize) {
        self.durable = self.durable.max(state);
        self.visible = self.visible.max(state);
    }

    pub fn refuse(&mut self, state: usize) -> Result<()> {
        let seen = self.states[state].info.is_some();
        ensure!(!seen, "{}: state {state} was read, then refused", self.key);
        self.states[state].fate = Fate::Refused;
        Ok(())
    }

    /// Only for a restart, when no read is in flight that could have found the state earlier.
    pub fn lose(&mut self, state: usize) {
        self.states[state].fate = Fate::Lost;
    }

    /// Buffered writes may be gone.
    pub fn forget_buffered(&mut self) {
        self.visible = self.durable;
    }

    /// What was found after a restart must stay, and what came after it must never show.
    pub fn settle(&mut self, found: usize) {
        (self.visible, self.durable) = (found, found);
        for state in &mut self.states[found + 1..] {
            if state.fate != Fate::Refused {
                state.fate = Fate::Lost;
            }
        }
    }

    /// The states that a read may find if it began at `marks`.
    pub fn candidates(&self, marks: Marks, floor: Floor) -> Vec<usize> {
        let lowest = match floor {
            Floor::Visible => marks.visible,
            Floor::Durable => marks.durable,
            Floor::None => 0,
        };
        let possible = |&state: &usize| match self.states[state].fate {
            Fate::Unknown | Fate::Acknowledged => true,
            Fate::Lost => matches!(floor, Floor::None),
            Fate::Refused => false,
        };
        (lowest..self.states.len()).filter(possible).collect()
    }

    /// Whether a read that began at `marks` may have found a state that was not durable.
    pub fn may_be_buffered(&self, marks: Marks) -> bool {
        self.last_buffered > marks.durable
    }

    /// Whether the key has just one possible state, come what may.
    pub fn is_settled(&self) -> bool {
        self.candidates(self.marks(), Floor::Durable).len() == 1
    }

    /// Checks what a read found, and says which state that is.
    pub fn identify(
        &mut self,
        marks: Marks,
        floor: Floor,
        found: Option<&ChunkInfo>,
    ) -> Result<usize> {
        let label = found.map(|info| info.attributes.get(STATE_ATTRIBUTE));
        let fits = |&state: &usize| match label {
            None => self.states[state].content.is_none(),
            Some(label) => label == Some(&state.to_string()),
        };
        let state = self.candidates(marks, floor).into_iter().find(fits);
        let state = state.ok_or_else(|| {
            let possible = self.describe(marks, floor);
            anyhow!("{}: found {found:?}, not one of {possible}", self.key)
        })?;
        if let Some(info) = found {
            self.check_info(state, info)?;
        }
        Ok(state)
    }

    /// Every state that a read may have found if it [identified](Self::identify) `state`.
    pub fn lookalikes(&self, marks: Marks, floor: Floor, state: usize) -> Vec<usize> {
        let is_absent = |state: usize| self.states[state].content.is_none();
        let mut states = self.candidates(marks, floor);
        states.retain(|&other| other == state || (is_absent(other) && is_absent(state)));
        states
    }

    pub fn check_info(&mut self, state: usize, info: &ChunkInfo) -> Result<()> {
        let State {
            content,
            info: known,
            ..
        } = &mut self.states[state];
        if let Some(known) = known {
            ensure!(known == info, "{known:?} has turned into {info:?}");
            return Ok(());
        }
        let right = content.as_ref().is_some_and(|content| {
            (info.length, info.crc32c) == (content.len() as u64, chunkserver_ec::crc32c(content))
        });
        ensure!(
            right && info.key == self.key,
            "{}: {info:?} has the wrong key, length or CRC for state {state}",
            self.key
        );
        *known = Some(info.clone());
        Ok(())
    }

    /// A version that the key once had and can never have again.
    pub fn dead_version(&self) -> Option<Version> {
        let mut older = self.states[..self.durable].iter().rev();
        older.find_map(|state| Some(state.info.as_ref()?.version))
    }

    pub fn describe(&self, marks: Marks, floor: Floor) -> String {
        let describe = |number: usize| {
            let State { content, fate, .. } = &self.states[number];
            let length = content.as_ref().map(Bytes::len);
            format!("state {number} ({fate:?}, length {length:?})")
        };
        let states = self.candidates(marks, floor).into_iter().map(describe);
        format!("[{}]", states.collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::{Floor, History};

    fn candidates(history: &History, floor: Floor) -> Vec<usize> {
        history.candidates(history.marks(), floor)
    }

    #[test]
    fn a_crash_may_take_buffered_and_unanswered_writes_but_only_once() {
        let mut history = History::new("key".into());
        for durable in [true, false] {
            let state = history.propose(Some("bytes".into()));
            history.acknowledge(state, durable);
        }
        let refused = history.propose(None);
        history.refuse(refused).unwrap();
        assert!(
            history
                .identify(history.marks(), Floor::Durable, None)
                .is_err()
        );
        history.propose(None);
        assert_eq!(candidates(&history, Floor::Visible), [2, 4]);
        history.forget_buffered();
        assert_eq!(candidates(&history, Floor::Visible), [1, 2, 4]);
        history.settle(2);
        assert_eq!(candidates(&history, Floor::Durable), [2]);
        assert_eq!(candidates(&history, Floor::None), [0, 1, 2, 4]);
    }
}
