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

use super::catalog::{Catalog, Leased};
use super::format::names::{IntentId, random_id};
use crate::Result;
use crate::runtime::random::Random;

pub struct HeldLeases {
    catalog: Arc<dyn Catalog>,
    table: Arc<Mutex<Table>>,
    lease_time: Duration,
    random: Random,
}

#[derive(Default)]
struct Table {
    /// By token.
    held: BTreeMap<Uuid, Held>,
    released: Vec<Uuid>,
    /// The intents of writes that were given up. If they only expired, a start of the catalog
    /// meanwhile would leave their shards unclaimed.
    abandoned: Vec<IntentId>,
}

struct Held {
    things: Vec<Leased>,
    /// `None` until it has been stored.
    renewal_due: Option<Instant>,
    is_committed: bool,
}

/// Ends the lease when dropped, and cancels its intents unless they have been committed.
pub struct Lease {
    table: Arc<Mutex<Table>>,
    token: Uuid,
}

impl HeldLeases {
    pub fn new(catalog: Arc<dyn Catalog>, lease_time: Duration, random: Random) -> Self {
        Self {
            catalog,
            table: Arc::default(),
            lease_time,
            random,
        }
    }

    /// The things must differ from each other.
    pub fn take(&self, things: impl IntoIterator<Item = Leased>) -> Lease {
        self.hold(Vec::from_iter(things), None)
    }

    /// Takes a lease that all gateways see once this returns.
    pub async fn take_now(&self, thing: Leased) -> Result<Lease> {
        let lease = self.hold(vec![thing.clone()], Some(self.next_renewal()));
        self.catalog.store_leases(&[(thing, lease.token)]).await?;
        Ok(lease)
    }

    fn hold(&self, things: Vec<Leased>, renewal_due: Option<Instant>) -> Lease {
        let token = random_id(&self.random);
        self.table.lock().held.insert(
            token,
            Held {
                things,
                renewal_due,
                is_committed: false,
            },
        );
        Lease {
            table: self.table.clone(),
            token,
        }
    }

    fn next_renewal(&self) -> Instant {
        Instant::now() + self.lease_time / 6
    }

    /// Stores the leases that are due, and removes those that have ended.
    pub async fn renew(&self) -> Result<()> {
        self.store_due().await?;
        let released = std::mem::take(&mut self.table.lock().released);
        if !released.is_empty() {
            self.catalog.release_leases(&released).await?;
        }
        let abandoned = self.table.lock().abandoned.clone();
        if !abandoned.is_empty() {
            self.catalog.cancel_intents(&abandoned).await?;
            self.table.lock().abandoned.drain(..abandoned.len());
        }
        Ok(())
    }

    /// A lease that could not be stored stays due.
    async fn store_due(&self) -> Result<()> {
        let now = Instant::now();
        let next_renewal = self.next_renewal();
        let mut due = Vec::new();
        for (token, held) in &mut self.table.lock().held {
            if *held.renewal_due.get_or_insert(now) <= now {
                due.extend(held.things.iter().map(|thing| (thing.clone(), *token)));
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        self.catalog.store_leases(&due).await?;
        let mut table = self.table.lock();
        for (_, token) in due {
            if let Some(held) = table.held.get_mut(&token) {
                held.renewal_due = Some(next_renewal);
            }
        }
        Ok(())
    }
}

impl Lease {
    pub fn note_committed(&self) {
        if let Some(held) = self.table.lock().held.get_mut(&self.token) {
            held.is_committed = true;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        let Some(held) = table.held.remove(&self.token) else {
            return;
        };
        if held.renewal_due.is_some() {
            table.released.push(self.token);
        }
        for thing in held.things.iter().filter(|_| !held.is_committed) {
            if let Leased::Intent(intent) = thing {
                table.abandoned.push(*intent);
            }
        }
    }
}
