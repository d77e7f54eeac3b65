//! Tools for a pool that no store has open.

mod accept_loss;
mod check;
#[cfg(test)]
mod group_tests;
mod left_out;
mod lenient;
mod options;
mod rebuild_index;
mod reconcile;
mod remnant;
mod salvage;
mod sorter;

pub use accept_loss::{LossReport, accept_loss, assess_loss};
pub use check::check;
pub use options::Tools;
pub use salvage::Salvage;
