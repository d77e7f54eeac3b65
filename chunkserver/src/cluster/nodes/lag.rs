//! Whether a node holds writes up, so that they should go around it.
//!
//! A node is *late* if writes wait for it twice as long as for their other nodes, and twice as long
//! as writes without it take. The first test alone would not do. Among equally busy nodes, the one
//! that is a little slower has the full buffers and the long queue, and so gets all the waits.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::format::layout::MIRRORED_BYTES_MAX;

const LATE_FACTOR: u32 = 2;
/// A wait that is longer by no more than this is never late.
const SLACK: Duration = Duration::from_millis(2);
/// Writes are judged together, in rounds that last this long and have waited this long.
const ROUND_TIME_MIN: Duration = Duration::from_millis(500);
/// A node lags after so many late rounds in a row. One pause can spoil two.
const LATE_ROUNDS: u32 = 3;
/// A node that lags is avoided for so many times the time that it has cost. That bounds the cost
/// of trying it again.
const AVOIDANCE_FACTOR: u32 = 15;
const AVOIDANCE_MAX: Duration = Duration::from_secs(600);
/// How long the pace of writes without a node is remembered.
const PACE_LIFETIME: Duration = Duration::from_secs(600);
/// Shorter blobs take about as long as one of this length.
const COUNTED_BYTES_MIN: u64 = 16 << 10;

/// The write of all the shards of one blob, which has just ended.
#[derive(Clone, Copy)]
pub struct TimedWrite {
    pub started: Instant,
    pub blob_bytes: u64,
}

/// What the writes of one gateway have shown of one node. Mirrored blobs show its latency and
/// striped ones its bandwidth, so each kind is judged by itself.
#[derive(Default)]
pub struct Lag {
    mirrored: Mutex<Record>,
    striped: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    /// By [`TimedWrite::class`].
    paces: BTreeMap<u32, Paces>,
    round: Option<Round>,
    last_round_ended: Option<Instant>,
    late_rounds: u32,
    /// What the late rounds have cost, and no avoidance has made up for yet.
    cost: Duration,
    avoidance: Option<Avoidance>,
}

/// Running means for blobs of about one length, in seconds a byte.
#[derive(Default)]
struct Paces {
    /// Of the waits for this node.
    own: Option<f64>,
    /// Of whole writes without this node, with the time of the last.
    without: Option<(f64, Instant)>,
}

struct Round {
    started: Instant,
    waited: Duration,
    /// What the same writes would have waited for a sound node.
    expected: Duration,
    /// The longest delay of one write, and that write's class.
    worst: (Duration, u32),
    writes: u32,
}

struct Avoidance {
    started: Instant,
    ends: Instant,
    /// The class of the writes that suffered most.
    class: u32,
}

impl TimedWrite {
    fn counted_bytes(self) -> u64 {
        self.blob_bytes.max(COUNTED_BYTES_MIN)
    }

    /// The paces of writes of one class can be compared.
    fn class(self) -> u32 {
        self.counted_bytes().ilog2()
    }

    fn pace(self, time: Duration) -> f64 {
        time.as_secs_f64() / self.counted_bytes() as f64
    }
}

impl Lag {
    fn record(&self, blob_bytes: u64) -> &Mutex<Record> {
        match blob_bytes {
            ..=MIRRORED_BYTES_MAX => &self.mirrored,
            _ => &self.striped,
        }
    }

    /// Whether the node would hold up a blob of this length.
    pub fn holds_up(&self, blob_bytes: u64) -> bool {
        self.record(blob_bytes).lock().is_avoided()
    }

    pub fn holds_up_any(&self) -> bool {
        self.mirrored.lock().is_avoided() || self.striped.lock().is_avoided()
    }

    /// Notes a write that waited for this node for `waited`, and for each of its other nodes for
    /// `others` on average. Says whether the node has just begun to lag.
    pub fn note_with(&self, write: TimedWrite, waited: Duration, others: Duration) -> bool {
        let mut record = self.record(write.blob_bytes).lock();
        let lagged = record.late_rounds >= LATE_ROUNDS;
        record.note_with(write, waited, others);
        !lagged && record.late_rounds >= LATE_ROUNDS
    }

    /// Notes a write in which this node had no part.
    pub fn note_without(&self, write: TimedWrite) {
        let mut record = self.record(write.blob_bytes).lock();
        let paces = record.paces.entry(write.class()).or_default();
        let pace = write.pace(write.started.elapsed());
        let mean = paces.without().unwrap_or(pace);
        // Quick writes count for more, so that a second slow node does not excuse this one.
        let weight = if pace < mean { 1.0 / 2.0 } else { 1.0 / 16.0 };
        paces.without = Some((mean + weight * (pace - mean), Instant::now()));
    }
}

impl Paces {
    fn without(&self) -> Option<f64> {
        let (pace, noted) = self.without?;
        (noted.elapsed() < PACE_LIFETIME).then_some(pace)
    }

    fn note_own(&mut self, pace: f64) {
        let mean = self.own.unwrap_or(pace);
        self.own = Some(mean + (pace - mean) / 4.0);
    }

    /// Whether writes have turned out to gain little by going around the node.
    fn is_excused(&self) -> bool {
        let paces = self.own.zip(self.without());
        paces.is_some_and(|(own, without)| own < f64::from(LATE_FACTOR) * without)
    }
}

impl Record {
    fn is_avoided(&self) -> bool {
        self.avoidance.as_ref().is_some_and(|avoidance| {
            avoidance.ends > Instant::now() && !self.paces[&avoidance.class].is_excused()
        })
    }

    fn note_with(&mut self, write: TimedWrite, waited: Duration, others: Duration) {
        let paces = self.paces.entry(write.class()).or_default();
        paces.note_own(write.pace(waited));
        let seconds_without = paces.without().unwrap_or(0.0) * write.counted_bytes() as f64;
        let expected = others.max(Duration::from_secs_f64(seconds_without));
        let delay = waited.saturating_sub(expected);
        if let Some(avoidance) = &mut self.avoidance
            && write.started <= avoidance.started
        {
            // It was under way when the node was judged, and only adds to the cost.
            avoidance.ends = avoidance.ends.max(end_of_avoidance(delay));
            return;
        }
        let last_ended = self.last_round_ended.unwrap_or(write.started);
        let round = self.round.get_or_insert(Round {
            started: write.started.max(last_ended),
            waited: Duration::ZERO,
            expected: Duration::ZERO,
            worst: (delay, write.class()),
            writes: 0,
        });
        round.waited += waited;
        round.expected += expected;
        round.worst = round.worst.max((delay, write.class()));
        round.writes += 1;
        // A write that overlaps the last round may show the same pause again.
        let is_new = write.started >= last_ended;
        let is_over = is_new && round.waited.min(round.started.elapsed()) >= ROUND_TIME_MIN;
        if let Some(round) = self.round.take_if(|_| is_over) {
            self.judge(&round);
        }
    }

    fn judge(&mut self, round: &Round) {
        self.last_round_ended = Some(Instant::now());
        if round.waited <= LATE_FACTOR * round.expected + round.writes * SLACK {
            self.late_rounds = 0;
            self.cost = Duration::ZERO;
            self.avoidance = None;
            return;
        }
        self.late_rounds = self.late_rounds.saturating_add(1);
        self.cost += (round.waited - round.expected).min(round.started.elapsed());
        if self.late_rounds >= LATE_ROUNDS {
            let ends = end_of_avoidance(std::mem::take(&mut self.cost));
            let old = self.avoidance.as_ref();
            self.avoidance = Some(Avoidance {
                started: Instant::now(),
                ends: old.map_or(ends, |old| old.ends.max(ends)),
                class: round.worst.1,
            });
        }
    }
}

fn end_of_avoidance(cost: Duration) -> Instant {
    Instant::now() + (AVOIDANCE_FACTOR * cost).min(AVOIDANCE_MAX)
}
