//! Making replication give way to clients' puts.
//!
//! Sending a small object costs as much as taking it, and a seek besides. Sharing out time bounds
//! that cost, whether the drives or the cores are what is scarce.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const PERIOD: Duration = Duration::from_millis(500);
/// Sending may begin in this first part of a busy period.
const TURN: Duration = Duration::from_millis(50);
/// A period is busy if the one before it had so many puts.
const BUSY_PUTS: u32 = 50;

pub(super) struct Pacer(Mutex<Period>);

struct Period {
    start: Instant,
    puts: u32,
    is_busy: bool,
}

impl Period {
    fn move_on(&mut self) {
        let age = self.start.elapsed();
        if age >= PERIOD {
            *self = Self {
                start: Instant::now(),
                puts: 0,
                is_busy: self.puts >= BUSY_PUTS && age < 2 * PERIOD,
            };
        }
    }
}

impl Pacer {
    pub fn new() -> Self {
        Self(Mutex::new(Period {
            start: Instant::now(),
            puts: 0,
            is_busy: false,
        }))
    }

    pub fn note_put(&self) {
        let mut period = self.0.lock();
        period.move_on();
        period.puts += 1;
    }

    /// Returns at once, unless many puts are coming and it is their turn.
    pub async fn give_way(&self) {
        let end_of_their_turn = || {
            let mut period = self.0.lock();
            period.move_on();
            (period.is_busy && period.start.elapsed() >= TURN).then(|| period.start + PERIOD)
        };
        while let Some(end) = end_of_their_turn() {
            sleep_until(end).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    /// How many sends of 10 ms each begin in 10 s.
    async fn sends_beside(puts_per_second: u32) -> u32 {
        let pacer = Pacer::new();
        let mut sends = 0;
        let putting = async {
            loop {
                pacer.note_put();
                sleep(Duration::from_secs(1) / puts_per_second).await;
            }
        };
        let sending = async {
            loop {
                pacer.give_way().await;
                sends += 1;
                sleep(Duration::from_millis(10)).await;
            }
        };
        let both = async { tokio::join!(biased; putting, sending) };
        let _: Result<((), ()), _> = timeout(Duration::from_secs(10), both).await;
        sends
    }

    #[tokio::test(start_paused = true)]
    async fn sending_gets_all_the_time_beside_few_puts_and_a_part_of_it_beside_many() {
        assert!(sends_beside(50).await >= 1000);
        let beside_many = sends_beside(500).await;
        assert!((100..=160).contains(&beside_many), "{beside_many}");
    }
}
