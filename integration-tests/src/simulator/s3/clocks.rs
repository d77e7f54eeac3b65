//! What has been done to the clocks, and what follows from that for the store's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::history::{Date, Moment};

/// The clocks of a cluster's gateways differ by some seconds, and dates here are whole seconds.
pub const SLACK: Date = 60;

pub fn date_of(time: SystemTime) -> Date {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as Date
}

pub fn time_of(date: Date) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(date as u64)
}

#[derive(Default)]
pub struct ClockLog {
    /// Each date that a host's clock or the store's has been set to.
    pub jumps: Vec<Date>,
    /// When the store's clock may have been set, and to what, in order.
    pub accepted: Vec<(Moment, Date)>,
}

impl ClockLog {
    fn accepted_by(&self, moment: Moment) -> impl Iterator<Item = Date> {
        let so_far = self
            .accepted
            .iter()
            .filter(move |(start, _)| *start <= moment);
        so_far.map(|&(_, date)| date)
    }

    /// The store's clock has never been past this. Whatever the hosts say, it gains only a tenth on
    /// the time that passes.
    pub fn store_max(&self, moment: Moment) -> Date {
        let highest = self.accepted_by(moment).max().unwrap_or(0);
        highest + moment.0.as_secs() as Date * 11 / 10 + SLACK
    }

    /// The lowest date that the store's clock has been set back to.
    pub fn set_back_min(&self, moment: Moment) -> Date {
        let mut highest = Date::MIN;
        let set_back = self.accepted_by(moment).filter(|&date| {
            highest = highest.max(date);
            date < highest
        });
        set_back.min().unwrap_or(Date::MAX)
    }
}
