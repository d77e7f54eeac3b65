//! A history of concurrent calls under faults, checked for linearizability by `porcupine-rs`.
//!
//! Clients share a *pair* of keys, and move on to a new pair every second. Each change gives its
//! chunk the attribute `change`, which stands for its version in the model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use chunkserver::{
    Batch, ChunkInfo, Chunks, Client, Compose, Condition, DeleteOptions, ErrorKind, GetOptions,
    PutOptions,
};
use futures::TryStreamExt;
use integration_tests::trial::{Trial, until};
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::ledger::{HASTY, noise};
use crate::link::Link;

const CLIENTS: u64 = 8;
/// Longer than every time-out of a gateway, and than its leases and the garbage grace together.
const OUTAGE: Duration = Duration::from_secs(13);

/// The change that made a chunk, and the put that its bytes are from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Value {
    change: u64,
    put: u64,
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Read(Option<Value>),
    /// It may expect the key to be absent, or to be as a change has left it.
    Put {
        change: u64,
        expected: Option<Option<u64>>,
    },
    Delete,
    /// To the other key of the pair.
    Rename {
        change: u64,
    },
}

#[derive(Clone, Debug)]
struct Event {
    pair: u64,
    side: usize,
    call: Call,
    /// `None` if the call may or may not have happened.
    succeeded: Option<bool>,
}

#[derive(Clone, Debug)]
struct Pair;

impl Model for Pair {
    type State = [Option<Value>; 2];
    type Op = Event;
    type Metadata = ();

    fn init() -> Self::State {
        [None; 2]
    }

    fn step(
        before: &Self::State,
        &Event {
            side,
            call,
            succeeded,
            ..
        }: &Event,
    ) -> (bool, Self::State) {
        let (mut after, old) = (*before, before[side]);
        after[side] = None;
        let succeeds = match call {
            Call::Read(found) => return (found == old, *before),
            Call::Put { change, expected } => {
                after[side] = Some(Value {
                    change,
                    put: change,
                });
                expected.is_none_or(|expected| expected == old.map(|old| old.change))
            }
            Call::Delete => old.is_some(),
            Call::Rename { change } => {
                after[1 - side] = old.map(|old| Value { change, ..old });
                old.is_some()
            }
        };
        (
            succeeded.is_none_or(|succeeded| succeeded == succeeds),
            if succeeds { after } else { *before },
        )
    }
}

fn bytes_of(put: u64) -> bytes::Bytes {
    noise(put, [50, 200_000][put as usize % 2])
}

fn number(chunk: &ChunkInfo, name: &str) -> u64 {
    chunk.attributes[name].parse().unwrap()
}

struct Recorder {
    client: Client,
    began: Instant,
    history: Vec<Operation<Pair>>,
}

impl Recorder {
    fn now(&self) -> i64 {
        self.began.elapsed().as_nanos() as i64
    }

    fn record(&mut self, call_time: i64, event: Event) {
        let return_time = event.succeeded.map_or(i64::MAX, |_| self.now());
        self.history.push(Operation {
            client_id: None,
            call_time,
            return_time,
            op: event,
            metadata: None,
        });
    }

    /// Returns `None` if the read has failed, which lost data is no excuse for.
    async fn read(&mut self, pair: u64, side: usize) -> Option<Option<ChunkInfo>> {
        let (key, call_time) = (format!("{pair}/{side}"), self.now());
        let read = async {
            let download = self.client.get_stream(&key, GetOptions::new()).await?;
            let chunk = download.chunk().clone();
            assert!(
                download.map_ok(Vec::from).try_concat().await? == bytes_of(number(&chunk, "put")),
                "{key} has wrong bytes"
            );
            Ok(chunk)
        };
        let outcome: chunkserver::Result<_> = read.await;
        let found = match outcome {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                assert!(
                    [ErrorKind::Unavailable, ErrorKind::Aborted].contains(&error.kind()),
                    "{key}: {error}"
                );
                return None;
            }
            found => found.ok(),
        };
        let value = found.as_ref().map(|chunk| Value {
            change: number(chunk, "change"),
            put: number(chunk, "put"),
        });
        self.record(
            call_time,
            Event {
                pair,
                side,
                call: Call::Read(value),
                succeeded: Some(true),
            },
        );
        Some(found)
    }

    /// Changes a key, which was last seen as `seen`.
    async fn change(
        &mut self,
        pair: u64,
        side: usize,
        seen: Option<ChunkInfo>,
        change: u64,
        choice: u32,
    ) {
        let ([key, other], call_time) = (
            [side, 1 - side].map(|side| format!("{pair}/{side}")),
            self.now(),
        );
        let (call, outcome) = match choice {
            0 => (
                Call::Delete,
                self.client.delete(&key, DeleteOptions::new()).await,
            ),
            1 => {
                let moved = Compose::new()
                    .source(&key)
                    .attribute("change", change.to_string());
                (
                    Call::Rename { change },
                    self.client
                        .batch(
                            Batch::new()
                                .compose(other, moved)
                                .delete(key, Condition::Always),
                        )
                        .await
                        .map(drop),
                )
            }
            _ => {
                let expected =
                    (choice < 4).then(|| seen.as_ref().map(|seen| number(seen, "change")));
                let condition = expected.map_or(Condition::Always, |_| {
                    seen.map_or(Condition::IfAbsent, |seen| {
                        Condition::IfVersion(seen.version)
                    })
                });
                let options = PutOptions::new()
                    .condition(condition)
                    .attribute("change", change.to_string())
                    .attribute("put", change.to_string());
                (
                    Call::Put { change, expected },
                    self.client
                        .put(&key, bytes_of(change), options)
                        .await
                        .map(drop),
                )
            }
        };
        let succeeded = match outcome {
            Ok(()) => Some(true),
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::ConditionFailed].contains(&error.kind()) =>
            {
                Some(false)
            }
            Err(error) => {
                assert!(
                    [ErrorKind::Unavailable, ErrorKind::Aborted].contains(&error.kind()),
                    "{error}"
                );
                None
            }
        };
        self.record(
            call_time,
            Event {
                pair,
                side,
                call,
                succeeded,
            },
        );
        if succeeded.is_none() {
            // Each call of unknown outcome doubles the checker's work.
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn run(mut self, id: u64, is_over: Arc<AtomicBool>) -> Vec<Operation<Pair>> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(id);
        for change in (id << 32..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            let (pair, side) = (self.began.elapsed().as_secs(), random.random_range(0..2));
            match self.read(pair, side).await {
                Some(seen) => {
                    self.change(pair, side, seen, change, random.random_range(0..7))
                        .await
                }
                None => sleep(Duration::from_millis(200)).await,
            }
            sleep(Duration::from_millis(random.random_range(0..20))).await;
        }
        self.history
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillNode,
    KillAllNodes,
    PauseNode,
    CutNode,
    KillGateway,
    PauseGateway,
    CutCatalog,
    KillPrimary,
    PausePrimary,
}

struct Nemesis {
    trial: Trial,
    to_nodes: Vec<Link>,
    /// Those of the first gateway.
    to_catalog: Vec<Link>,
}

impl Nemesis {
    async fn new() -> Self {
        let trial = Trial::start("data=2 parity=1 nodes=4 gateways=2 patroni=3", HASTY);
        let (mut to_nodes, mut to_catalog) = (Vec::new(), Vec::new());
        trial.control("kill KILL gateway-1");
        for number in 1..=3 {
            let address = trial.address(&format!("catalog-{number}"));
            to_catalog.push(Link::to(address.clone()).await);
            trial.redefine("gateway-1", |command| {
                command.replace(&address, &to_catalog[number - 1].address)
            });
        }
        for number in 1..=4 {
            to_nodes.push(Link::to(trial.address(&format!("node-{number}"))).await);
            trial.ok(&format!(
                "chunkserver cluster add {}",
                to_nodes[number - 1].address
            ));
        }
        trial.control("up gateway-1");
        Self {
            trial,
            to_nodes,
            to_catalog,
        }
    }

    /// The name of the catalog's primary, once a synchronous standby and another follow it.
    async fn primary(&self) -> String {
        let sql = "select inet_server_port() % 100 from pg_stat_replication having count(*) = 2 and bool_or(sync_state = 'sync')";
        let code = format!(
            "psql -XAt \"$superuser_url?target_session_attrs=read-write\" -c \"{sql}\" || true"
        );
        let mut number = String::new();
        until("the catalog is whole", async || {
            number = self.trial.ok(&code);
            !number.is_empty()
        })
        .await;
        // Patroni promotes a standby only once it has noted it as synchronous.
        sleep(Duration::from_secs(5)).await;
        format!("catalog-{number}")
    }

    async fn strike(&self, fault: Fault, random: &mut Xoshiro256PlusPlus) {
        let (node, gateway) = (random.random_range(1..=4), random.random_range(1..=2));
        let (parts, links) = match fault {
            Fault::KillNode | Fault::PauseNode => (format!("node-{node}"), &[][..]),
            Fault::KillAllNodes => ("node-1 node-2 node-3 node-4".into(), &[][..]),
            Fault::KillGateway | Fault::PauseGateway => (format!("gateway-{gateway}"), &[][..]),
            Fault::KillPrimary | Fault::PausePrimary => (self.primary().await, &[][..]),
            Fault::CutNode => (String::new(), &self.to_nodes[node - 1..node]),
            Fault::CutCatalog => (String::new(), &self.to_catalog[..]),
        };
        println!("{fault:?} {parts}");
        let is_pause = matches!(
            fault,
            Fault::PauseNode | Fault::PauseGateway | Fault::PausePrimary
        );
        links
            .iter()
            .for_each(|link| link.is_cut.send_modify(|is_cut| *is_cut = true));
        if links.is_empty() {
            self.trial.control(&format!(
                "kill {} {parts}",
                if is_pause { "STOP" } else { "KILL" }
            ));
        }
        if matches!(fault, Fault::KillPrimary | Fault::PausePrimary) {
            let promoted = "PGCONNECT_TIMEOUT=2 psql -X \"$superuser_url?target_session_attrs=read-write\" -c ''";
            until("another server is promoted", async || {
                self.trial.shell(promoted).status.success()
            })
            .await;
        }
        sleep(if is_pause || !links.is_empty() {
            OUTAGE
        } else {
            OUTAGE / 3
        })
        .await;
        links
            .iter()
            .for_each(|link| link.is_cut.send_modify(|is_cut| *is_cut = false));
        if links.is_empty() {
            self.trial.control(&format!(
                "{} {parts}",
                if is_pause { "kill CONT" } else { "up" }
            ));
        }
        for gateway in ["gateway-1", "gateway-2"] {
            let write = format!(
                "echo | chunkserver put --server {} probe -",
                self.trial.address(gateway)
            );
            until("writes succeed again", async || {
                self.trial.shell(&write).status.success()
            })
            .await;
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// `HISTORY_ROUNDS` sets how often each fault strikes.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn calls_are_linearizable_while_processes_die_or_pause_links_are_cut_and_the_catalog_fails_over()
 {
    let (nemesis, began, is_over) = (
        Nemesis::new().await,
        Instant::now(),
        Arc::<AtomicBool>::default(),
    );
    let recorder = async |gateway: u64| Recorder {
        client: nemesis.trial.client(&format!("gateway-{gateway}")).await,
        began,
        history: Vec::new(),
    };
    let (mut clients, mut random) = (JoinSet::new(), Xoshiro256PlusPlus::seed_from_u64(1));
    for id in 0..CLIENTS {
        clients.spawn(recorder(1 + id % 2).await.run(id, is_over.clone()));
    }
    for _ in 0..std::env::var("HISTORY_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap()) {
        use Fault::*;
        let mut faults = [
            KillNode,
            KillAllNodes,
            PauseNode,
            CutNode,
            KillGateway,
            PauseGateway,
            PauseGateway,
            CutCatalog,
            KillPrimary,
            PausePrimary,
        ];
        faults.shuffle(&mut random);
        for fault in faults {
            nemesis.strike(fault, &mut random).await;
            clients.try_join_next().transpose().unwrap();
        }
    }
    is_over.store(true, Ordering::Relaxed);
    let (mut history, mut last) = (clients.join_all().await.concat(), recorder(1).await);
    for (pair, side) in (0..=began.elapsed().as_secs()).flat_map(|pair| [(pair, 0), (pair, 1)]) {
        until("the last read succeeds", async || {
            last.read(pair, side).await.is_some()
        })
        .await;
    }
    history.extend(last.history);

    let count = |succeeded| {
        history
            .iter()
            .filter(|call| call.op.succeeded == succeeded && !matches!(call.op.call, Call::Read(_)))
            .count()
    };
    let counts = [Some(true), Some(false), None].map(count);
    println!(
        "{} calls; changes that succeeded, were refused, and are unknown: {counts:?}",
        history.len()
    );
    assert!(!counts.contains(&0));
    let mut pairs = BTreeMap::<_, Vec<_>>::new();
    history
        .into_iter()
        .for_each(|call| pairs.entry(call.op.pair).or_default().push(call));
    for calls in pairs.values() {
        assert_eq!(
            check_operations_timeout::<Pair>(calls, Duration::from_secs(300)),
            CheckResult::Ok,
            "{calls:#?}"
        );
    }
}

#[test]
fn the_model_refuses_a_stale_read_and_allows_a_write_of_unknown_outcome_either_way() {
    let (put, value) = (
        Call::Put {
            change: 1,
            expected: None,
        },
        Some(Value { change: 1, put: 1 }),
    );
    for (succeeded, found, is_allowed) in [
        (Some(true), None, false),
        (Some(true), value, true),
        (None, None, true),
        (None, value, true),
    ] {
        let call = |call_time, call, succeeded: Option<bool>| Operation::<Pair> {
            client_id: None,
            call_time,
            return_time: succeeded.map_or(i64::MAX, |_| call_time + 1),
            op: Event {
                pair: 0,
                side: 0,
                call,
                succeeded,
            },
            metadata: None,
        };
        assert_eq!(
            porcupine_rs::check_operations(&[
                call(0, put, succeeded),
                call(2, Call::Read(found), Some(true))
            ]),
            is_allowed
        );
    }
}
