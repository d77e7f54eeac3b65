//! Clusters of real processes. They need what `packaging/trial-cluster` needs, so they are ignored
//! by default; `.ci/run cluster` runs them.
#![cfg(feature = "daemon")]

mod catalog;
mod clock;
mod garbage;
mod growth;
mod history;
mod hosts;
mod ledger;
mod link;
mod quotas;
mod records;
mod restores;
mod round_trips;
mod urls;
