//! The store's clock, which a wrong date on the host cannot move far.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

use super::Advice;

/// Clocks that differ by this much stay apart until an operator says which is right.
const GAP_MAX: Duration = Duration::from_secs(24 * 3600);
/// The last second of the year 9999, after which a date cannot be written.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

/// The time by a server's host, and by the clock that its pool or cluster keeps.
///
/// S3's locks end and its objects expire by the earlier of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Clocks {
    /// The host's time of day. JSON has it in RFC 3339.
    #[serde(serialize_with = "serialize_date")]
    pub host: SystemTime,
    /// The store's clock, which counts only the time during which a server runs.
    #[serde(serialize_with = "serialize_date")]
    pub store: SystemTime,
}

fn serialize_date<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&date(*time))
}

/// A time in RFC 3339, to the second.
pub(crate) fn date(time: SystemTime) -> String {
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_DATE);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Microseconds since 1970, or 0 for an earlier time.
pub(crate) fn to_micros(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_micros() as u64
}

pub(crate) fn from_micros(micros: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros)
}

impl fmt::Display for Clocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "host's clock   {}", date(self.host))?;
        write!(f, "store's clock  {}", date(self.store))
    }
}

impl Clocks {
    /// How far the host's clock is ahead of the store's. It is negative if the host is behind.
    pub fn gap_seconds(self) -> f64 {
        match self.host.duration_since(self.store) {
            Ok(ahead) => ahead.as_secs_f64(),
            Err(behind) => -behind.duration().as_secs_f64(),
        }
    }

    pub(crate) fn gap(self) -> Duration {
        let ahead = self.host.duration_since(self.store);
        ahead.unwrap_or_else(|behind| behind.duration())
    }

    /// Whether they differ by less than a day, so that the gap closes by itself.
    pub fn agree(self) -> bool {
        self.gap() < GAP_MAX
    }

    /// What to do if they do not agree. `host_name` says whose clock `host` is.
    pub(crate) fn advice(self, host_name: &str) -> Option<Advice> {
        let effect = if self.host > self.store {
            "locks end and objects expire only by the store's"
        } else {
            "new objects are dated by the store's"
        };
        (!self.agree()).then(|| Advice {
            subject: "clock".into(),
            problem: format!(
                "the clock of {host_name} says {} and the store's says {}, so {effect}",
                date(self.host),
                date(self.store)
            ),
            action: "correct the host's clock; if it is right, as after a long stop, run \
                `chunkserver clock --accept`"
                .into(),
        })
    }
}
