//! The statement that admits a server, after a restart, a failover or a takeover.

use prost::Message;
use tokio_postgres::types::ToSql;

use super::connection::server;
use super::session::Postgres;
use crate::cluster::catalog::{Start, StartKind};
use crate::cluster::format::log::LogState;

/// The entries of the outbox are numbered anew, because a dump brings those of another server.
/// The scrubs find the puts that this server lacks.
pub const START: &str = concat!(
    "with renumbered as (update outbox set entry = default),
    entered as (insert into outbox default values),
    moved as (delete from home where $5 and address <> all($7)),
    listed as (insert into home select unnest($7::text[]) on conflict (address) do update set listed = now()),
    scrubbed as (update nodes set scrub_due = now(), scrubbed_to = null, scrub_round = scrub_round + 1,
        is_suspect = is_suspect or $6),
    hurried as (delete from turns)
    update log set revision = revision + 1, state = $1, published = $2, collectable = $3, floor = 0,
        first_number = setval('numbers', greatest($4, nextval('numbers'))), tables = catalog_tables(), server = ",
    server!()
);

/// The parameters of [`START`].
pub struct StartColumns {
    state: Vec<u8>,
    published: i64,
    collectable: i64,
    first_number: i64,
    takes_over: bool,
    has_loss: bool,
    addresses: Vec<String>,
}

impl StartColumns {
    pub fn new(catalog: &Postgres, state: &LogState, start: Option<Start>) -> Self {
        let kind = start.map_or(StartKind::Plain, |start| start.kind);
        Self {
            state: state.encode_to_vec(),
            published: state.published as i64,
            collectable: state.collectable() as i64,
            first_number: start.map_or(state.head.highest, |start| start.first_number),
            takes_over: kind != StartKind::Plain,
            has_loss: kind == StartKind::TakeoverWithLoss,
            addresses: catalog.addresses.clone(),
        }
    }

    pub fn parameters(&self) -> [&(dyn ToSql + Sync); 7] {
        [
            &self.state,
            &self.published,
            &self.collectable,
            &self.first_number,
            &self.takes_over,
            &self.has_loss,
            &self.addresses,
        ]
    }
}
