//! Benchmarks of the work that must not grow with the pool. They print figures, and judge none.
//! `small` judges the same work by its counts, in pools that every test run can afford.
//!
//! Writing a full pool takes days, so its tables are synthesised. That needs the engine, which is
//! why these are tests of this crate. `docs/internals/benchmarks.md` has the command.

mod benchmarks;
mod small;
mod synthetic;
