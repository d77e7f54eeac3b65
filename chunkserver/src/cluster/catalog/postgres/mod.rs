//! The catalog in PostgreSQL. The tables are in the numbered `.sql` files.

mod address;
mod backlog;
mod blobs;
mod buckets;
mod chunks;
mod connection;
mod dialer;
mod driver;
mod garbage;
mod leases;
mod libpq;
mod listing;
mod log;
mod nodes;
mod repairs;
mod restore;
mod rows;
mod schema;
mod session;
mod standing;
mod start;
mod summary;
mod transaction;
mod unclaimed;

pub use address::Address;
pub use session::Postgres;

impl super::Catalog for Postgres {}
