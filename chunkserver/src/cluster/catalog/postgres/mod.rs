//! The catalog in PostgreSQL. The tables are in the numbered `.sql` files.

mod blobs;
mod chunks;
mod connection;
mod garbage;
mod leases;
mod listing;
mod nodes;
mod repairs;
mod rows;
mod schema;
mod session;
mod standing;
mod transaction;

pub use connection::Address;
pub use session::Postgres;

impl super::Catalog for Postgres {}
