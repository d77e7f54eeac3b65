//! Benchmarks of the work that must not grow with the pool. They print figures, and judge none.
//!
//! Writing a full pool takes days, so its tables are synthesised. That needs the engine, which is
//! why these are ignored tests of this crate. `docs/internals/benchmarks.md` has the command.

mod benchmarks;
mod drives;
mod synthetic;
