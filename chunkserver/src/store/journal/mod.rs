//! Transactions that have their numbers and are not yet durable.
//!
//! They become durable strictly in order, each as a whole. Readers see one earlier only if it was
//! acknowledged as buffered; conditions see them all.

mod keys;
mod lost;
mod pending;
#[cfg(test)]
mod tests;
mod transaction;

pub use keys::View;
pub use lost::LostRanges;
pub use pending::Journal;
pub use transaction::{Transaction, Waiter};
