//! Chunks whose bytes follow from a number, and clients that keep writing and reading them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use chunkserver::{Chunks, Client, GetOptions, PutOptions};
use integration_tests::trial::{Trial, until};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::task::JoinSet;

/// Short graces, so that repair and garbage collection happen within a test.
pub const HASTY: &str = "--repair-grace 2s --garbage-grace 3s";

pub fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes.into()
}

/// Mirrored, part of a stripe, or several stripes.
pub fn content(number: u64) -> Bytes {
    noise(
        number,
        [100, 300_000, 40_000, 2_200_000][number as usize % 4],
    )
}

pub async fn put(chunks: &dyn Chunks, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        chunks
            .put(&number.to_string(), content(number), PutOptions::new())
            .await
            .unwrap();
    }
}

pub async fn verify(chunks: &dyn Chunks, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        let found = chunks
            .get(&number.to_string(), GetOptions::new())
            .await
            .unwrap();
        assert!(found == content(number), "{number} has other bytes");
    }
}

/// Waits until every change so far is in the log on the nodes.
pub async fn until_logged(trial: &Trial) {
    let behind = "select from outbox union all select from records, log where number > published";
    until("the log has caught up", async || {
        trial.sql(&format!("select exists ({behind})")) == "f"
    })
    .await;
}

/// Puts may fail. A read of an acknowledged chunk may not.
pub struct Load {
    acknowledged: Arc<Mutex<Vec<u64>>>,
    tasks: JoinSet<()>,
}

impl Load {
    pub fn start(clients: &[Client]) -> Self {
        let mut load = Self {
            acknowledged: Arc::default(),
            tasks: JoinSet::new(),
        };
        for (client, writer) in clients.iter().cycle().cloned().zip(0..4) {
            let acknowledged = load.acknowledged.clone();
            load.tasks.spawn(async move {
                let mut random = Xoshiro256PlusPlus::seed_from_u64(writer);
                for number in writer * 1_000_001.. {
                    if client
                        .put(&number.to_string(), content(number), PutOptions::new())
                        .await
                        .is_ok()
                    {
                        acknowledged.lock().unwrap().push(number);
                    }
                    let earlier = acknowledged.lock().unwrap().choose(&mut random).copied();
                    verify(&client, earlier).await;
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            });
        }
        load
    }

    /// Waits for so many more acknowledgements, and asserts that no read has failed.
    pub async fn advance(&mut self, count: usize) {
        let goal = self.acknowledged.lock().unwrap().len() + count;
        until("writes are acknowledged", async || {
            self.tasks.try_join_next().transpose().unwrap();
            self.acknowledged.lock().unwrap().len() >= goal
        })
        .await;
    }

    pub async fn stop(mut self) -> Vec<u64> {
        self.advance(0).await;
        self.tasks.shutdown().await;
        self.acknowledged.lock().unwrap().clone()
    }
}
