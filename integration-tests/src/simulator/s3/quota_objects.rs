//! What the clients know of the objects that they have put under a quota.

use std::cell::RefCell;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// Its put or its delete is under way, or has got no reply.
    InDoubt,
    Stored,
    Absent,
}

pub struct Object {
    pub path: String,
    pub length: usize,
    pub state: State,
    /// Its put was acknowledged, so nothing can store it again after a delete.
    pub was_stored: bool,
}

/// All objects that have been put, in the order in which their puts began.
#[derive(Default)]
pub struct QuotaObjects(pub RefCell<Vec<Object>>);

impl QuotaObjects {
    pub fn states(&self) -> Vec<State> {
        self.0.borrow().iter().map(|object| object.state).collect()
    }

    /// What those objects count for that `counts` chooses, by their state `earlier` and now. One
    /// that is newer than `earlier` has none there.
    pub fn sum(
        &self,
        earlier: &[State],
        record_bytes: usize,
        counts: impl Fn(Option<State>, State) -> bool,
    ) -> usize {
        let objects = self.0.borrow();
        let chosen = (objects.iter().enumerate())
            .filter(|(number, object)| counts(earlier.get(*number).copied(), object.state));
        chosen.map(|(_, object)| object.length + record_bytes).sum()
    }

    pub fn set(&self, number: usize, state: State) {
        let object = &mut self.0.borrow_mut()[number];
        object.state = state;
        object.was_stored |= state == State::Stored;
    }
}
