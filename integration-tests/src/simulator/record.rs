//! The account that a run keeps of itself.

use std::cell::RefCell;
use std::fmt::Arguments;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::Counters;

#[derive(Default)]
pub(super) struct Record {
    pub counters: RefCell<Counters>,
    trace: RefCell<DefaultHasher>,
}

impl Record {
    /// Logs a step, and makes it part of what a replay must repeat.
    pub fn note(&self, step: Arguments<'_>) {
        let step = step.to_string();
        step.hash(&mut *self.trace.borrow_mut());
        tracing::info!("{step}");
    }

    /// Notes a step, and counts it under `name`.
    pub fn count(&self, name: &str, details: Arguments<'_>) {
        self.note(format_args!("{name} {details}"));
        *self
            .counters
            .borrow_mut()
            .entry(format!("run.{name}"))
            .or_default() += 1;
    }

    pub fn trace_hash(&self) -> u64 {
        self.trace.borrow().finish()
    }
}
