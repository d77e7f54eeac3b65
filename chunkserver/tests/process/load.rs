//! Clients that keep changing chunks, and remember what the server owes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use chunkserver::{Client, ClientOptions, DeleteOptions, Error, ErrorKind, GetOptions, PutOptions};
use rand::{Rng, RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::harness::{Daemon, noise, wait_until};

const WRITERS: u64 = 4;
const KEYS_PER_WRITER: usize = 12;

/// One key, which only one writer changes.
struct Slot {
    key: String,
    acknowledged: Option<Bytes>,
    /// The outcome of a request that got no reply, and so may or may not have happened.
    unanswered: Option<Option<Bytes>>,
}

struct Writer {
    random: Xoshiro256PlusPlus,
    slots: Vec<Slot>,
}

impl Writer {
    /// Makes one durable change: a put, a buffered put and its flush, an append or a delete.
    async fn change(&mut self, client: &Client) -> Result<(), Error> {
        let slot = &mut self.slots[self.random.random_range(0..KEYS_PER_WRITER)];
        let length_max = 1 << self.random.random_range(8..20);
        let length = self.random.random_range(0..length_max);
        let data = Bytes::from(noise(self.random.next_u64(), length));
        match (self.random.random_range(0..6), &slot.acknowledged) {
            (0, Some(_)) => {
                slot.unanswered = Some(None);
                client.delete(&slot.key, DeleteOptions::new()).await?;
            }
            (1, Some(old)) => {
                slot.unanswered = Some(Some([&old[..], &data].concat().into()));
                client
                    .append(&slot.key, old.len() as u64, data, PutOptions::new())
                    .await?;
            }
            (choice, _) => {
                slot.unanswered = Some(Some(data.clone()));
                let options = PutOptions::new().buffered(choice == 2);
                if let Some(token) = client.put(&slot.key, data, options).await?.token {
                    client.flush(Some(token)).await?;
                }
            }
        }
        slot.acknowledged = slot.unanswered.take().unwrap();
        Ok(())
    }

    async fn verify(&mut self, client: &Client) {
        for slot in &mut self.slots {
            let found = match client.get(&slot.key, GetOptions::new()).await {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                found => Some(found.expect(&slot.key)),
            };
            let unanswered = slot.unanswered.take();
            assert!(
                found == slot.acknowledged || Some(&found) == unanswered.as_ref(),
                "{} has {:?} bytes, which are not the {:?} acknowledged",
                slot.key,
                found.map(|data| data.len()),
                slot.acknowledged.as_ref().map(Bytes::len),
            );
            slot.acknowledged = found;
        }
    }
}

pub struct Load {
    runtime: Runtime,
    idle: Vec<Writer>,
    running: Vec<JoinHandle<(Writer, Option<Error>)>>,
    stopping: Arc<AtomicBool>,
    acknowledged: Arc<AtomicU64>,
}

impl Load {
    pub fn new() -> Self {
        let writer = |writer| Writer {
            random: Xoshiro256PlusPlus::seed_from_u64(writer),
            slots: (0..KEYS_PER_WRITER)
                .map(|index| Slot {
                    key: format!("load/{writer}/{index}"),
                    acknowledged: None,
                    unanswered: None,
                })
                .collect(),
        };
        Self {
            runtime: Runtime::new().unwrap(),
            idle: (0..WRITERS).map(writer).collect(),
            running: Vec::new(),
            stopping: Arc::default(),
            acknowledged: Arc::default(),
        }
    }

    fn connect(&self, daemon: &Daemon) -> Client {
        let client = Client::connect(&daemon.url, ClientOptions::new());
        self.runtime.block_on(client).unwrap()
    }

    /// Starts the writers. Each goes on until it is stopped or meets an error.
    pub fn start(&mut self, daemon: &Daemon, pause: Duration) {
        self.stopping.store(false, Ordering::Relaxed);
        let client = self.connect(daemon);
        for mut writer in self.idle.drain(..) {
            let stopping = self.stopping.clone();
            let acknowledged = self.acknowledged.clone();
            let client = client.clone();
            self.running.push(self.runtime.spawn(async move {
                while !stopping.load(Ordering::Relaxed) {
                    if let Err(error) = writer.change(&client).await {
                        return (writer, Some(error));
                    }
                    acknowledged.fetch_add(1, Ordering::Relaxed);
                    tokio::time::sleep(pause).await;
                }
                (writer, None)
            }));
        }
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Ordering::Relaxed)
    }

    /// Waits for `count` more acknowledgements, and asserts that no writer has met an error.
    #[track_caller]
    pub fn advance(&mut self, count: u64) {
        let goal = self.acknowledged() + count;
        let failed = || self.running.iter().any(JoinHandle::is_finished);
        wait_until("writes are acknowledged", || {
            failed() || self.acknowledged() >= goal
        });
        if failed() {
            panic!("writers failed: {:?}", self.stop());
        }
    }

    /// Returns the errors that writers met.
    pub fn stop(&mut self) -> Vec<Error> {
        self.stopping.store(true, Ordering::Relaxed);
        wait_until("the writers stop", || {
            self.running.iter().all(JoinHandle::is_finished)
        });
        let mut errors = Vec::new();
        for task in self.running.drain(..) {
            let (writer, error) = self.runtime.block_on(task).unwrap();
            self.idle.push(writer);
            errors.extend(error);
        }
        errors
    }

    /// Asserts that every key is as its last acknowledged change left it, or an unanswered one.
    pub fn verify(&mut self, daemon: &Daemon) {
        assert!(self.running.is_empty());
        let client = self.connect(daemon);
        let checks = self.idle.iter_mut().map(|writer| writer.verify(&client));
        self.runtime.block_on(futures::future::join_all(checks));
    }
}
