//! The table of leases.

use async_trait::async_trait;
use uuid::Uuid;

use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{Leased, Leases};

const STORED_AT_ONCE: usize = 5000;

const STORE: &str = "
    insert into leases select name, token, now() + make_interval(secs => $3)
    from unnest($1::bytea[], $2::uuid[]) held (name, token)
    on conflict (name, token) do update set expires = excluded.expires";

/// The statements that look for leases spell these names too.
fn name(what: &Leased) -> Vec<u8> {
    match what {
        Leased::Intent(id) => id.to_be_bytes().into(),
        Leased::Blob(id) => id.as_bytes().into(),
        Leased::Repair(id) => [&b"repair"[..], id.as_bytes()].concat(),
        Leased::Name(name) => name.as_bytes().into(),
    }
}

#[async_trait]
impl Leases for Postgres {
    async fn store_leases(&self, leases: &[(Leased, Uuid)]) -> Result<()> {
        for leases in leases.chunks(STORED_AT_ONCE) {
            let names = Vec::from_iter(leases.iter().map(|lease| name(&lease.0)));
            let tokens = Vec::from_iter(leases.iter().map(|lease| lease.1));
            self.change(STORE, &[&names, &tokens, &self.lease_seconds()])
                .await?;
        }
        Ok(())
    }

    async fn release_leases(&self, tokens: &[Uuid]) -> Result<()> {
        self.change("delete from leases where token = any($1)", &[&tokens])
            .await
    }

    async fn is_leased(&self, what: &Leased) -> Result<bool> {
        let sql = "select from leases where name = $1 and expires > now() limit 1";
        Ok(!self.read(sql, &[&name(what)]).await?.is_empty())
    }
}
