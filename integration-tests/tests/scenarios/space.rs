//! Full pools, cleaning, and what they cost.

use std::cell::RefCell;

use bytes::Bytes;
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{GetOptions, PutOptions, Store, ZoneUse};
use futures::future::join_all;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::rig::{KIB, MIB, Rig, id_of, scenario};

/// Chunks of one length. Each is one byte repeated, so deduplicating drives hold any number.
struct Churn<'a> {
    store: &'a Store,
    contents: Vec<Bytes>,
    chunks: usize,
}

impl<'a> Churn<'a> {
    fn new(store: &'a Store, length: usize, chunks: usize) -> Self {
        let contents = (1..=7).map(|byte| vec![byte; length].into()).collect();
        Self {
            store,
            contents,
            chunks,
        }
    }

    /// Takes the chunks that make up `share` of the pool's capacity, charges included.
    async fn filling(store: &'a Store, length: usize, share: f64) -> Self {
        let mut churn = Self::new(store, length, 1);
        churn.write(0..1, false).await;
        let status = store.status().await.unwrap();
        churn.chunks = (status.capacity_bytes as f64 * share / status.used_bytes as f64) as usize;
        churn
    }

    /// Eight writers put the chunks with these numbers. None may fail.
    async fn write(&self, numbers: impl Iterator<Item = usize>, buffered: bool) {
        let numbers = RefCell::new(numbers);
        let next = || numbers.borrow_mut().next();
        join_all((0..8).map(|_| async {
            while let Some(number) = next() {
                let (key, data) = (format!("{number:06}"), self.contents[number % 7].clone());
                let put = self
                    .store
                    .put(&key, data, PutOptions::new().buffered(buffered));
                put.await.unwrap_or_else(|error| panic!("{key}: {error:?}"));
            }
        }))
        .await;
        self.store.flush(None).await.unwrap();
    }

    fn in_order(&self, passes: usize) -> impl Iterator<Item = usize> {
        (0..self.chunks).cycle().take(passes * self.chunks)
    }

    fn at_random(&self, passes: usize) -> impl Iterator<Item = usize> {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(passes as u64);
        (0..passes * self.chunks).map(move |_| rng.random_range(0..self.chunks))
    }

    async fn verify(&self) {
        for number in 0..self.chunks {
            let key = format!("{number:06}");
            let found = self.store.get(&key, GetOptions::new()).await.unwrap();
            assert!(found == self.contents[number % 7], "{key} is wrong");
        }
    }

    /// Chunk bytes that reach the drives for each byte of these writes, parity aside.
    async fn amplification(&self, numbers: impl Iterator<Item = usize>) -> f64 {
        let before = self.store.status().await.unwrap();
        self.write(numbers, true).await;
        let after = self.store.status().await.unwrap();
        let cleaned = after.cleaned_bytes - before.cleaned_bytes;
        1.0 + cleaned as f64 / (after.written_bytes - before.written_bytes) as f64
    }
}

#[test]
fn all_of_capacity_bytes_can_be_stored_and_overwritten_again_and_again() {
    for (length, spread) in [(9000, false), (200_000, true), (700_000, false)] {
        scenario(async {
            let mut rig = Rig::with(8, SimSpec::new(28, 128 * KIB as u64)).await;
            rig.spread = spread;
            let store = rig.open().await;
            let churn = Churn::filling(&store, length, 1.0).await;
            churn.write(churn.in_order(1), false).await;
            churn.write(churn.at_random(3), false).await;
            churn.verify().await;
        });
    }
}

#[test]
fn small_chunks_leave_no_gaps_in_their_segments() {
    scenario(async {
        // A segment takes 24 shards. With their entries, only five such chunks fit a stripe whole.
        let rig = Rig::with(8, SimSpec::new(32, 4 * (16 + 4) * KIB as u64)).await;
        let store = rig.open().await;
        let churn = Churn::new(&store, 16 * KIB, 230);
        churn.write(churn.in_order(1), true).await;
        let map = store.zone_map(id_of(&store, 0).await).await.unwrap();
        let holds_chunks = |zone: &&ZoneUse| matches!(zone, ZoneUse::Open | ZoneUse::Data { .. });
        assert_eq!(map.iter().filter(holds_chunks).count(), 10);
        churn.verify().await;
    });
}

#[test]
fn chunks_of_64_mib_can_fill_95_percent_of_drives_of_1000_zones() {
    scenario(async {
        let spec = SimSpec::new(1000, 256 * MIB as u64).deduplicate(true);
        let mut rig = Rig::with(8, spec).await;
        rig.shard_bytes = MIB;
        let store = rig.open().await;
        let chunks = Churn::filling(&store, 64 * MIB, 1.0).await.chunks;
        let share = chunks as f64 * 64.0 / (1000.0 * 256.0 * 6.0);
        println!("64 MiB chunks fill {share:.4} of the drives' size times k/(k+m)");
        assert!((0.95..1.0).contains(&share), "{share}");
    });
}

/// seaweedfs#8455, seaweedfs#1440
#[test]
fn a_full_pool_reads_restarts_deletes_and_refills() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let count = rig.fill(&store, "a", 100_000).await;
        let store = rig.restart(store).await;
        rig.verify(&store).await;
        for number in (0..count).step_by(2) {
            rig.delete(&store, &format!("a{number:04}")).await;
        }
        assert_eq!(rig.fill(&store, "b", 100_000).await, count.div_ceil(2));
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn a_full_pool_that_loses_the_zones_of_its_reserve_still_deletes() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let count = rig.fill(&store, "a", 100_000).await;
        let store = rig.restart(store).await;
        for drive in 0..8 {
            let map = store.zone_map(id_of(&store, drive).await).await.unwrap();
            let free = (0..).zip(map).filter(|&(_, zone)| zone == ZoneUse::Free);
            (free.skip(1)).for_each(|(zone, _)| rig.drive(drive).take_zone_offline(zone));
        }
        store.scrub().await.unwrap();
        for number in 0..count * 3 / 4 {
            rig.delete(&store, &format!("a{number:04}")).await;
        }
        assert!(store.status().await.unwrap().events["delete_without_entry"] > 0);
        let store = rig.restart(store).await;
        rig.put_some(&store, "b", 4).await;
        rig.verify(&store).await;
    });
}

/// Fills a pool and deletes a third; then, for every `step`th request of a refill that the cleaner
/// must make room for, cuts the power there, restarts and completes the refill.
async fn crash_throughout_cleaning(step: usize) {
    let pool = Rig::with(8, SimSpec::new(24, 64 * KIB as u64)).await;
    let store = pool.open().await;
    let count = pool.fill(&store, "old", 40_000).await;
    for number in (0..count).step_by(3) {
        pool.delete(&store, &format!("old{number:04}")).await;
    }
    store.close().await.unwrap();
    let keys = || (0..count / 3).map(|number| format!("new{number:04}"));
    let mut crashes = 0;
    for requests in (1..).step_by(step) {
        let rig = pool.fork(requests);
        let store = rig.open().await;
        let (mut in_flight, mut puts_since_cleaning) = (None, 0);
        let refill = async {
            for key in keys().cycle() {
                let (key, data) = in_flight.insert((key, rig.data(40_000)));
                let result = rig.try_put(&store, key, data.clone()).await;
                let cleaned = store.status().await.map(|status| status.cleaned_bytes);
                if !rig.rack.is_powered() {
                    return;
                }
                result.unwrap();
                // Going on for a while takes in the pass's checkpoint and resets.
                puts_since_cleaning += usize::from(cleaned.unwrap() > 0);
                if puts_since_cleaning > 8 {
                    return;
                }
            }
        };
        rig.rack.power_off_after(requests);
        tokio::select! {
            biased;
            () = rig.rack.powered_off() => crashes += 1,
            () = refill => if rig.rack.is_powered() { break }
        }
        let store = rig.restart(store).await;
        if let Some((key, data)) = in_flight {
            rig.resolve(&store, &key, data).await;
        }
        for key in keys() {
            rig.put(&store, &key, 40_000).await;
        }
        rig.verify(&store).await;
    }
    println!("{crashes} crashes");
    assert!(crashes * step > 100);
}

/// seaweedfs#8455, seaweedfs#1440
#[test]
fn a_full_pool_survives_a_crash_at_every_23rd_request_of_a_cleaning_pass() {
    scenario(crash_throughout_cleaning(23));
}

#[test]
#[ignore = "heavy: run with --release"]
fn a_full_pool_survives_a_crash_at_every_request_of_a_cleaning_pass() {
    scenario(crash_throughout_cleaning(1));
}

/// Overwrites a pool that is 92% full five times over, and returns the mean write at the drives.
async fn churn_at_92_percent(spec: SimSpec, shard_bytes: usize) -> u64 {
    let mut rig = Rig::with(8, spec.deduplicate(true)).await;
    rig.shard_bytes = shard_bytes;
    let store = rig.open().await;
    let churn = Churn::filling(&store, 6 * shard_bytes, 0.92).await;
    churn.write(churn.in_order(1), false).await;
    let totals = || (rig.total(|c| c.write_bytes), rig.total(|c| c.writes));
    let before = totals();
    churn.write(churn.at_random(5), false).await;
    let mean_write_bytes = (totals().0 - before.0) / (totals().1 - before.1);
    assert!(store.status().await.unwrap().cleaned_bytes > 0);
    churn.verify().await;
    mean_write_bytes
}

/// zenfs#257
#[test]
fn writers_never_fail_at_92_percent_full() {
    scenario(async {
        let spec = SimSpec::new(40, 256 * KIB as u64);
        assert!(churn_at_92_percent(spec, 16 * KIB).await > 8 * KIB as u64);
    });
}

/// zenfs#257
#[test]
#[ignore = "heavy: run with --release"]
fn writes_stay_above_512_kib_at_92_percent_full() {
    scenario(async {
        let spec = SimSpec::new(50, 16 * MIB as u64).timing(Timing::Epmr);
        let mean_kib = churn_at_92_percent(spec, MIB).await / KIB as u64;
        println!("the mean write is {mean_kib} KiB (modelled drives)");
        assert!(mean_kib > 512);
    });
}

/// Zones of four stripes, 24 chunks to a segment, and chunks for 80% of the segments that roots,
/// checkpoints and the cleaner's reserve leave.
async fn steady_state_amplification(zones: u32, shard_bytes: usize, random: bool) -> f64 {
    let spec = SimSpec::new(zones, 4 * (shard_bytes + 4 * KIB) as u64).deduplicate(true);
    let mut rig = Rig::with(8, spec).await;
    rig.shard_bytes = shard_bytes;
    let store = rig.open().await;
    let churn = Churn::new(&store, shard_bytes, (zones as usize - 12) * 24 * 8 / 10);
    churn.write(churn.in_order(1), true).await;
    let amplification = if random {
        churn.write(churn.at_random(3), true).await;
        churn.amplification(churn.at_random(2)).await
    } else {
        churn.write(churn.in_order(1), true).await;
        churn.amplification(churn.in_order(2)).await
    };
    churn.verify().await;
    println!("write amplification {amplification:.3}; random overwrites: {random}");
    amplification
}

#[test]
#[ignore = "heavy: run with --release"]
fn random_overwrites_at_80_percent_amplify_writes_at_most_2_6_times() {
    scenario(async { assert!(steady_state_amplification(1000, 128 * KIB, true).await <= 2.6) });
}

#[test]
#[ignore = "heavy: run with --release"]
fn chunks_that_expire_in_order_amplify_writes_at_most_1_05_times() {
    scenario(async { assert!(steady_state_amplification(1000, 128 * KIB, false).await <= 1.05) });
}

#[test]
fn random_overwrites_of_a_small_pool_amplify_writes_at_most_2_6_times() {
    scenario(async { assert!(steady_state_amplification(36, 64 * KIB, true).await <= 2.6) });
}

#[test]
fn chunks_that_expire_in_order_in_a_small_pool_amplify_writes_at_most_1_05_times() {
    scenario(async { assert!(steady_state_amplification(36, 64 * KIB, false).await <= 1.05) });
}
