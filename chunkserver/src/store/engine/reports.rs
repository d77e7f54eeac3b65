//! What the background tasks say of their work, for `status` and for each other. Each task keeps
//! the rest of its state to itself.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use crate::format::Summary;
use crate::store::ids::SegmentId;
use crate::{DriveId, Error, Progress, Result, ScrubReport};

#[derive(Default)]
pub struct Reports {
    /// The run before this one did not end with a flush, so it may have lost buffered writes.
    pub follows_crash: bool,
    /// The store is closing, and all that it has acknowledged is durable.
    pub has_made_last_flush: bool,
    /// This run is a recovery. It serves nobody, so its clean stop must not hide what went before.
    pub is_recovery: bool,
    pub cleaner: CleanerActivity,
    pub rescue: RescueActivity,
    pub index: IndexReport,
    /// Rebuilds that are running, or resting before another try.
    pub repairs: usize,
    /// The bytes that the present rebuild has written, since it began.
    pub rebuilt: Option<Effort>,
    /// Clients have been seen lately, so they keep most of the memory.
    pub clients_active: bool,
    pub scrub: ScrubPosition,
    /// The bytes that a demanded scrub has checked, and those that it has yet to check.
    pub scrubbed: Option<(Effort, u64)>,
    /// How many demanded scrubs have ended, and what the last one found.
    pub scrubs_ended: u64,
    pub last_scrub: Option<Arc<Result<ScrubReport>>>,
    /// Drives that were added under a path which the next start would not look at.
    pub unlisted_drives: BTreeSet<DriveId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CleanerActivity {
    #[default]
    Resting,
    Working,
    /// Its last try failed.
    Retrying,
    /// Several tries have failed, so the writers that wait for it may be failed too.
    Stuck,
    /// So many tries have failed that nobody counts on the next.
    Hopeless,
}

impl CleanerActivity {
    pub fn may_gain(self) -> bool {
        !matches!(self, Self::Resting | Self::Hopeless)
    }

    pub fn is_stuck(self) -> bool {
        matches!(self, Self::Stuck | Self::Hopeless)
    }
}

/// The work on the index's runs.
#[derive(Default)]
pub struct IndexReport {
    pub is_writing_table: bool,
    /// Why a table has not been written, several times in a row.
    pub table_failure: Option<Error>,
    pub is_merging: bool,
    /// Several merges in a row have failed.
    pub has_merge_failed: bool,
    /// The segments of the parts that have pages beyond repair.
    pub unreadable: BTreeSet<SegmentId>,
}

/// The copying of exposed chunks out of damaged stripes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RescueActivity {
    #[default]
    Ready,
    Running,
    /// The last try failed, and the next has to wait.
    Resting,
}

/// Where the scrub stands. Checkpoints keep this. Times are in microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScrubPosition {
    /// The pass goes on with this segment.
    pub next: SegmentId,
    /// It ends with this one, so that new segments do not keep it going. `None` between passes.
    pub last: Option<SegmentId>,
    /// When it began, or the one before it if none is under way.
    pub began_micros: u64,
    /// When it last took a step.
    pub stepped_micros: u64,
    /// When a whole pass last ended.
    pub ended_micros: Option<u64>,
    /// The pass was asked for, and runs at full speed.
    pub demanded: bool,
}

impl ScrubPosition {
    pub fn of_summary(summary: &Summary) -> Self {
        Self {
            next: SegmentId(summary.scrub_next),
            stepped_micros: summary.scrubbed_micros,
            demanded: summary.scrub_demanded,
            last: summary.scrub_last.map(SegmentId),
            began_micros: summary.scrub_began_micros,
            ended_micros: summary.scrub_ended_micros,
        }
    }

    /// A checkpoint's summary in which only the scrub's fields are set.
    pub fn to_summary(self) -> Summary {
        Summary {
            scrub_next: self.next.0,
            scrubbed_micros: self.stepped_micros,
            scrub_demanded: self.demanded,
            scrub_last: self.last.map(|id| id.0),
            scrub_began_micros: self.began_micros,
            scrub_ended_micros: self.ended_micros,
            ..Summary::default()
        }
    }
}

#[derive(Clone, Copy)]
pub struct Effort {
    pub(super) since: Instant,
    pub done_bytes: u64,
}

impl Default for Effort {
    fn default() -> Self {
        Self {
            since: Instant::now(),
            done_bytes: 0,
        }
    }
}

impl Effort {
    pub fn progress(self, left_bytes: u64, is_moving: bool) -> Progress {
        let seconds_per_byte = || self.since.elapsed().as_secs_f64() / self.done_bytes as f64;
        Progress {
            done_bytes: self.done_bytes,
            total_bytes: self.done_bytes + left_bytes,
            remaining_seconds: (is_moving && self.done_bytes > 0)
                .then(|| seconds_per_byte() * left_bytes as f64),
        }
    }
}

impl Reports {
    /// Starts a full-speed scrub unless one is running. Returns what `scrubs_ended` will be after it.
    pub fn demand_scrub(&mut self) -> u64 {
        if !std::mem::replace(&mut self.scrub.demanded, true) {
            self.scrub.last = None;
        }
        self.scrubs_ended + 1
    }
}
