//! Leases tell other gateways what this one is using: blobs, intents, repairs and held names.
//!
//! A lease is stored with the next renewal, so most reads and writes end before theirs costs
//! anything. What a lease keeps must therefore outlast that wait by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::catalog::Catalog;
use super::names::random_id;
use crate::Result;

#[derive(Clone)]
pub struct Leases {
    table: Arc<Mutex<Table>>,
    lease_time: Duration,
}

#[derive(Default)]
struct Table {
    /// By token: the names, and when they are to be stored again if they have been.
    held: BTreeMap<Uuid, (Vec<Vec<u8>>, Option<Instant>)>,
    released: Vec<Uuid>,
}

/// Ends the lease when dropped.
pub struct Lease {
    table: Arc<Mutex<Table>>,
    token: Uuid,
}

const ROWS_AT_ONCE: usize = 5000;

const STORE: &str = "
    insert into leases select name, token, now() + make_interval(secs => $3)
    from unnest($1::bytea[], $2::uuid[]) held (name, token)
    on conflict (name, token) do update set expires = excluded.expires";

impl Leases {
    pub fn new(lease_time: Duration) -> Self {
        Self {
            table: Arc::default(),
            lease_time,
        }
    }

    /// The names must differ from each other.
    pub fn take(&self, names: impl IntoIterator<Item = Vec<u8>>) -> Lease {
        let token = random_id();
        self.table
            .lock()
            .held
            .insert(token, (Vec::from_iter(names), None));
        Lease {
            table: self.table.clone(),
            token,
        }
    }

    /// Takes a lease that all gateways see once this returns.
    pub async fn take_now(&self, catalog: &Catalog, name: &[u8]) -> Result<Lease> {
        let lease = self.take([name.into()]);
        self.table
            .lock()
            .held
            .entry(lease.token)
            .and_modify(|held| held.1 = Some(self.next_renewal()));
        catalog
            .run(
                STORE,
                &[
                    &vec![name],
                    &vec![lease.token],
                    &self.lease_time.as_secs_f64(),
                ],
            )
            .await?;
        Ok(lease)
    }

    fn next_renewal(&self) -> Instant {
        Instant::now() + self.lease_time / 6
    }

    /// Stores the leases that are due, and removes those that have ended.
    pub async fn renew(&self, catalog: &Catalog) -> Result<()> {
        let (mut names, mut tokens) = (Vec::new(), Vec::new());
        let released = {
            let mut table = self.table.lock();
            for (token, (held, due)) in table
                .held
                .iter_mut()
                .filter(|(_, held)| held.1.is_none_or(|due| due <= Instant::now()))
            {
                names.extend(held.iter().cloned());
                tokens.resize(names.len(), *token);
                *due = Some(self.next_renewal());
            }
            std::mem::take(&mut table.released)
        };
        for (names, tokens) in names.chunks(ROWS_AT_ONCE).zip(tokens.chunks(ROWS_AT_ONCE)) {
            catalog
                .run(STORE, &[&names, &tokens, &self.lease_time.as_secs_f64()])
                .await?;
        }
        if !released.is_empty() {
            catalog
                .run("delete from leases where token = any($1)", &[&released])
                .await?;
        }
        Ok(())
    }
}

pub async fn is_held(catalog: &Catalog, name: &[u8]) -> Result<bool> {
    Ok(!catalog
        .read(
            "select from leases where name = $1 and expires > now() limit 1",
            &[&name],
        )
        .await?
        .is_empty())
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        if let Some((_, Some(_))) = table.held.remove(&self.token) {
            table.released.push(self.token);
        }
    }
}
