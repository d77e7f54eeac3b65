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
use super::format::names::random_id;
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
}

struct Held {
    things: Vec<Leased>,
    /// `None` until it has been stored.
    renewal_due: Option<Instant>,
}

/// Ends the lease when dropped.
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
        let mut due = Vec::new();
        let released = {
            let mut table = self.table.lock();
            for (token, held) in &mut table.held {
                if held.renewal_due.is_none_or(|due| due <= Instant::now()) {
                    due.extend(held.things.iter().map(|thing| (thing.clone(), *token)));
                    held.renewal_due = Some(self.next_renewal());
                }
            }
            std::mem::take(&mut table.released)
        };
        if !due.is_empty() {
            self.catalog.store_leases(&due).await?;
        }
        if !released.is_empty() {
            self.catalog.release_leases(&released).await?;
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        let held = table.held.remove(&self.token);
        if held.is_some_and(|held| held.renewal_due.is_some()) {
            table.released.push(self.token);
        }
    }
}
