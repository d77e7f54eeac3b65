//! A pool on simulated drives, with a record of what it must hold.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use chunkserver::device::sim::{SimCounters, SimDrive, SimRack, SimSpec, Timing};
use chunkserver::{
    Chunks, Compose, Condition, DeleteOptions, DriveId, DriveState, ErrorKind, FormatOptions,
    GetOptions, Health, ListOptions, PutOptions, Source, Spread, Store, StoreOptions, ZoneUse,
};
use futures::future::join_all;
use integration_tests::payload::payload;
use tokio::time::{sleep, timeout};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const SECOND: Duration = Duration::from_secs(1);
pub const SHARD_BYTES: usize = 16 * KIB;

/// Runs a test in virtual time, where waiting for ever is a failure.
pub fn scenario(test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let bounded = async { timeout(24 * 3600 * SECOND, Box::pin(test)).await };
    runtime.block_on(bounded).expect("the test has hung");
}

/// A drive of which eight hold about 10 MB.
pub fn small_drive() -> SimSpec {
    SimSpec::new(32, 128 * KIB as u64).timing(Timing::Random {
        min: Duration::from_millis(1),
        max: Duration::from_millis(4),
    })
}

pub fn name(drive: usize) -> String {
    format!("bay{drive:02}")
}

pub struct Rig {
    pub rack: SimRack,
    pub spec: SimSpec,
    pub shard_bytes: usize,
    pub spread: bool,
    pub index_limit: u64,
    /// What has been durably acknowledged.
    pub expected: RefCell<BTreeMap<String, Bytes>>,
    counter: Cell<u64>,
}

impl Rig {
    /// Formats eight small drives as 6+2.
    pub async fn new() -> Self {
        Self::with(8, small_drive()).await
    }

    pub async fn with(drives: usize, spec: SimSpec) -> Self {
        Self::labelled(&" ".repeat(drives), spec).await
    }

    /// Formats twelve small drives in four shelves: 0 to 2, 3 to 5, and so on.
    pub async fn shelves() -> Self {
        Self::labelled("aaabbbcccddd", small_drive()).await
    }

    /// Formats a drive for each letter as 6+2, where the letter is its domain. A space is none.
    pub async fn labelled(domains: &str, spec: SimSpec) -> Self {
        Self::formatted(domains, spec, FormatOptions::new().shards(6, 2)).await
    }

    /// Formats small drives with another code than 6+2.
    pub async fn coded(drives: usize, k: usize, m: usize) -> Self {
        Self::coded_on(small_drive(), drives, k, m).await
    }

    pub async fn coded_on(spec: SimSpec, drives: usize, k: usize, m: usize) -> Self {
        let options = FormatOptions::new().shards(k, m);
        Self::formatted(&" ".repeat(drives), spec, options).await
    }

    pub async fn formatted(domains: &str, spec: SimSpec, options: FormatOptions) -> Self {
        let rack = SimRack::new(1);
        let mut options = options.seed(1);
        for (drive, domain) in domains.chars().enumerate() {
            rack.add(name(drive), spec.clone());
            options = options.domain(name(drive), domain.to_string().trim());
        }
        Store::format(rack.clone(), options).await.unwrap();
        Self {
            rack,
            spec,
            shard_bytes: SHARD_BYTES,
            spread: false,
            index_limit: 1 << 30,
            expected: RefCell::default(),
            counter: Cell::new(0),
        }
    }

    /// A copy to do other things to.
    pub fn fork(&self, seed: u64) -> Self {
        Self {
            rack: self.rack.fork(seed),
            spec: self.spec.clone(),
            expected: self.expected.clone(),
            counter: self.counter.clone(),
            ..*self
        }
    }

    fn fresh_number(&self) -> u64 {
        self.counter.update(|number| number + 1);
        self.counter.get()
    }

    pub fn data(&self, length: usize) -> Bytes {
        payload(self.fresh_number(), length)
    }

    pub fn options(&self) -> StoreOptions {
        let options = StoreOptions::new()
            .seed(self.fresh_number())
            .shard_bytes(self.shard_bytes)
            .memory_budget(1024 * self.shard_bytes as u64)
            .index_limit(self.index_limit);
        match self.spread {
            true => options.allocator(Spread::default()),
            false => options,
        }
    }

    pub async fn try_open(&self) -> chunkserver::Result<Store> {
        Store::open(self.rack.clone(), self.options()).await
    }

    pub async fn open(&self) -> Store {
        self.try_open().await.unwrap()
    }

    /// Cuts the power under `store`, and brings it back once the store is gone.
    pub async fn crash(&self, store: Store) {
        self.rack.power_off();
        drop(store);
        sleep(SECOND).await;
        self.rack.power_on();
    }

    pub async fn restart(&self, store: Store) -> Store {
        self.crash(store).await;
        self.open().await
    }

    pub fn drive(&self, drive: usize) -> SimDrive {
        self.rack.drive(&name(drive))
    }

    pub async fn spare(&self) -> String {
        self.spare_like(self.spec.clone(), "").await
    }

    pub async fn spare_like(&self, spec: SimSpec, domain: &str) -> String {
        let number = self.fresh_number();
        let name = format!("spare{number}");
        self.rack.add(&name, spec);
        let options = FormatOptions::new().seed(number).domain(&name, domain);
        let format = Store::format_spare(self.rack.only([&name]), options);
        format.await.unwrap();
        name
    }

    pub async fn replace(&self, store: &Store, drive: usize) {
        let (id, spare) = (id_of(store, drive).await, self.spare().await);
        store.replace_drive(id, &spare).await.unwrap();
    }

    pub async fn try_put(&self, store: &Store, key: &str, data: Bytes) -> chunkserver::Result<()> {
        store.put(key, data.clone(), PutOptions::new()).await?;
        self.expected.borrow_mut().insert(key.to_owned(), data);
        Ok(())
    }

    pub async fn put(&self, store: &Store, key: &str, length: usize) {
        let result = self.try_put(store, key, self.data(length)).await;
        result.unwrap_or_else(|error| panic!("put of {key}: {error:?}"));
    }

    /// Writes `count` chunks of up to 200 KB at once, whose keys start with `prefix`.
    pub async fn put_some(&self, store: &Store, prefix: &str, count: usize) {
        join_all((0..count).map(|number| async move {
            let length = (number * 77_773 + 50_001) % 200_000;
            self.put(store, &format!("{prefix}{number}"), length).await;
        }))
        .await;
    }

    /// Puts chunks until the pool refuses one as full, and says how many it took.
    pub async fn fill(&self, store: &Store, prefix: &str, length: usize) -> usize {
        for count in 0.. {
            let key = format!("{prefix}{count:04}");
            if let Err(error) = self.try_put(store, &key, self.data(length)).await {
                assert_eq!(error.kind(), ErrorKind::PoolFull, "{error}");
                return count;
            }
        }
        unreachable!()
    }

    /// Puts chunks of 100 KB until a share of the capacity is used, and says how many it took.
    pub async fn fill_to(&self, store: &Store, percent: u64) -> usize {
        for count in 0.. {
            let status = store.status().await.unwrap();
            if (status.used_bytes + 101_000) * 100 > status.capacity_bytes * percent {
                return count;
            }
            self.put(store, &format!("fill{count:04}"), 100_000).await;
        }
        unreachable!()
    }

    /// Checks that all would be read after a power loss now, without the drives that are named.
    pub async fn verify_fork_without(&self, names: impl IntoIterator<Item = String>) {
        let fork = self.fork(self.fresh_number());
        fork.rack.power_loss();
        names
            .into_iter()
            .for_each(|name| fork.rack.drive(&name).vanish());
        fork.verify(&fork.open().await).await;
    }

    /// Overwrites some chunks and leaves others between them, until the cleaner has had to copy.
    pub async fn churn_until_cleaned(&self, store: &Store) {
        let before = store.status().await.unwrap();
        let keys = before.capacity_bytes / 2 / 100_000;
        for _ in 0..500 {
            join_all((0..4).map(|job| async move {
                let draw = chunkserver_ec::crc32c(&self.fresh_number().to_le_bytes()) >> 8;
                let key = format!("churn{job}-{}", u64::from(draw) % (keys / 4));
                self.put(store, &key, 100_000).await;
            }))
            .await;
            if store.status().await.unwrap().cleaned_bytes > before.cleaned_bytes {
                return;
            }
        }
        panic!("the cleaner never copied anything");
    }

    pub async fn delete(&self, store: &Store, key: &str) {
        store.delete(key, DeleteOptions::new()).await.unwrap();
        self.expected.borrow_mut().remove(key);
    }

    pub async fn write(&self, store: &Store, key: &str, at: usize, length: usize) {
        let data = self.data(length);
        store
            .write(key, at as u64, data.clone(), PutOptions::new())
            .await
            .unwrap();
        self.expect_edit(key, |bytes| {
            bytes.resize(bytes.len().max(at + length), 0);
            bytes[at..][..length].copy_from_slice(&data);
        });
    }

    pub async fn truncate(&self, store: &Store, key: &str, length: usize) {
        store
            .truncate(key, length as u64, Condition::Always)
            .await
            .unwrap();
        self.expect_edit(key, |bytes| bytes.resize(length, 0));
    }

    pub async fn rename(&self, store: &Store, source: &str, key: &str) {
        store
            .rename(source.into(), key, Condition::Always)
            .await
            .unwrap();
        let mut expected = self.expected.borrow_mut();
        let data = expected.remove(source).unwrap();
        expected.insert(key.into(), data);
    }

    /// Makes `key` of a range of `source`.
    pub async fn try_copy(
        &self,
        store: &Store,
        source: &str,
        range: Range<usize>,
        key: &str,
    ) -> chunkserver::Result<()> {
        let part = Source::new(source)
            .offset(range.start as u64)
            .length(range.len() as u64);
        store.compose(key, Compose::new().source(part)).await?;
        let data = self.expected.borrow()[source].slice(range);
        self.expected.borrow_mut().insert(key.into(), data);
        Ok(())
    }

    fn expect_edit(&self, key: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut expected = self.expected.borrow_mut();
        let mut bytes = Vec::from(expected.remove(key).unwrap_or_default());
        edit(&mut bytes);
        expected.insert(key.into(), bytes.into());
    }

    /// Settles a put that a crash cut off: the key must have its old bytes or `data`.
    pub async fn resolve(&self, store: &Store, key: &str, data: Bytes) {
        let found = store.get(key, GetOptions::new()).await;
        if found.is_ok_and(|found| found == data) {
            self.expected.borrow_mut().insert(key.to_owned(), data);
        }
    }

    /// Checks that the pool holds exactly what is expected.
    pub async fn verify(&self, store: &Store) {
        let expected = self.expected.borrow().clone();
        let listed = keys(store, ListOptions::new()).await;
        assert!(listed.iter().eq(expected.keys()), "listed {listed:?}");
        for (key, data) in expected {
            match store.get(&key, GetOptions::new()).await {
                Ok(found) => assert!(found == data, "{key} has the wrong bytes"),
                Err(error) => panic!("get of {key}: {error:?}"),
            }
            assert_eq!(
                store.stat(&key).await.unwrap().crc32c,
                chunkserver_ec::crc32c(&data),
                "{key}"
            );
        }
    }

    pub fn total(&self, counter: impl Fn(SimCounters) -> u64) -> u64 {
        let drives = self.rack.drives();
        drives.iter().map(|drive| counter(drive.counters())).sum()
    }

    /// How many requests could have changed a drive.
    pub fn changes(&self) -> u64 {
        self.total(|counters| counters.writes + counters.resets + counters.finishes)
    }

    /// The zones of a drive that hold anything and whose use is `wanted`, with their lengths.
    pub async fn zones(
        &self,
        store: &Store,
        drive: usize,
        wanted: impl Fn(ZoneUse) -> bool,
    ) -> Vec<(u32, u64)> {
        let map = store.zone_map(id_of(store, drive).await).await.unwrap();
        let mut zones = self.drive(drive).used_zones();
        zones.retain(|&(zone, _)| wanted(map[zone as usize]));
        zones
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.rack.violations(), [""; 0], "zone rules were broken");
        }
    }
}

pub fn holds_chunks(zone: ZoneUse) -> bool {
    matches!(zone, ZoneUse::Data { .. } | ZoneUse::Open)
}

pub async fn keys(store: &Store, options: ListOptions) -> Vec<String> {
    let mut keys: Vec<String> = Vec::new();
    let mut next = options.clone();
    loop {
        let page = store.list(next).await.unwrap();
        keys.extend(page.chunks.into_iter().map(|chunk| chunk.key));
        match keys.last() {
            Some(last) if page.truncated => next = options.clone().start_after(last),
            _ => return keys,
        }
    }
}

/// What `status` advises on the subjects that start with `subject`, as one text.
pub async fn advice_on(store: &Store, subject: &str) -> String {
    let advice = store.status().await.unwrap().advice.into_iter();
    let advice = advice.filter(|advice| advice.subject.starts_with(subject));
    advice
        .map(|advice| {
            format!(
                "{}: {}; {}\n",
                advice.subject, advice.problem, advice.action
            )
        })
        .collect()
}

#[track_caller]
pub fn assert_says(text: impl std::fmt::Display, words: &[&str]) {
    let text = text.to_string();
    assert!(
        words.iter().all(|words| text.contains(words)),
        "{text:?} lacks one of {words:?}"
    );
}

pub async fn id_of(store: &Store, drive: usize) -> DriveId {
    let serial = format!("SIM-{}", name(drive));
    let drives = store.status().await.unwrap().drives;
    let found = drives.iter().find(|drive| drive.serial == serial);
    found.unwrap_or_else(|| panic!("{serial} is no member")).id
}

pub async fn event(store: &Store, name: &str) -> u64 {
    let events = store.status().await.unwrap().events;
    events.get(name).copied().unwrap_or(0)
}

/// Waits for drives that are back and for the rebuild, after which the pool must be whole.
pub async fn wait_until_healthy(store: &Store) {
    for _ in 0..90 {
        let drives = store.status().await.unwrap().drives;
        if drives.iter().all(|d| d.state != DriveState::Missing) {
            break;
        }
        sleep(SECOND).await;
    }
    store.wait_for_rebuild().await.unwrap();
    let status = store.status().await.unwrap();
    let whole = status.health == Health::Ok && status.failures_tolerated == status.parity_shards;
    assert!(whole, "{status:#?}");
}
