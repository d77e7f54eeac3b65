//! What `status` tells the operator to do: each problem, the most urgent first.

use std::collections::BTreeSet;
use std::time::Duration;

use super::drives::ERRORS_MAX;
use super::state::Engine;
use crate::format::DriveRole;
use crate::store::drives::Drive;
use crate::store::ids::SegmentId;
use crate::store::units::{duration, size};
use crate::{Advice, DriveState};

/// Space and the index are short from this share of their limits on.
const FULL_SHARE: f64 = 0.85;
/// More drives than this with a problem each are left to the table of drives.
const DRIVES_NAMED_MAX: usize = 64;

/// A drive that has left the pool with data on it is named for this long.
const UNERASED_NOTICE: Duration = Duration::from_secs(24 * 3600);

const SPARE: &str = "`chunkserver format --spare PATH`";
const MAY_PULL: &str =
    "it may be pulled, but holds data: it is erased only if it stays until it has left the pool";

fn advise(subject: &str, problem: impl Into<String>, action: impl Into<String>) -> Advice {
    Advice {
        subject: subject.into(),
        problem: problem.into(),
        action: action.into(),
    }
}

fn replace(drive: &Drive) -> String {
    format!(
        "label a new drive with {SPARE}, and run `chunkserver drive replace {} PATH`",
        drive.id()
    )
}

fn add_space() -> String {
    format!("delete chunks, or label a new drive with {SPARE} and run `chunkserver drive add PATH`")
}

impl Engine {
    pub(super) fn advice(&self) -> Vec<Advice> {
        let drives = self.drives.iter().filter_map(|drive| self.on_drive(drive));
        let urgent = [self.on_loss(), self.on_writes()].into_iter().flatten();
        let others = [
            self.on_rebuild(),
            self.on_conversion(),
            self.clocks_in_use()
                .and_then(|clocks| clocks.advice("this host")),
            self.on_domains(),
            self.on_space(),
            self.on_index(),
            self.on_scrub(),
        ];
        urgent
            .chain(self.on_missing_domains())
            .chain(drives.take(DRIVES_NAMED_MAX))
            .chain(others.into_iter().flatten())
            .chain(self.on_unerased_drives().take(DRIVES_NAMED_MAX))
            .collect()
    }

    fn on_loss(&self) -> Option<Advice> {
        let lost = Some(self.index.lost_count()).filter(|&lost| lost > 0)?;
        let list = "list them with `chunkserver ls --lost`. If `recover` has given up drives that \
                    still work, stop the server and run `chunkserver salvage` with all drives. \
                    Only then put them again or remove them";
        let mut action = if self.failed_drives_must_stay() {
            format!("attach the failed drives that still work; if that does not help, {list}")
        } else {
            list.into()
        };
        for prefix in self.cluster_prefixes() {
            action += &format!(
                ". Leave those under {prefix} alone: they belong to a cluster, whose gateways \
                 rebuild them from other nodes, as `chunkserver cluster status` shows"
            );
        }
        Some(advise(
            "chunks",
            format!("{lost} are beyond repair"),
            action,
        ))
    }

    fn on_writes(&self) -> Option<Advice> {
        let error = self.check_takes_puts().err()?;
        Some(advise(
            "writes",
            error.to_string(),
            "put right the drives that are named",
        ))
    }

    fn on_missing_domains(&self) -> impl Iterator<Item = Advice> {
        let drives = &self.drives;
        let mut seen = BTreeSet::new();
        let first_of_each = drives.iter().filter(move |drive| {
            drive.may_return()
                && drives.is_domain_missing(drive)
                && seen.insert(&drive.record().domain)
        });
        first_of_each.take(DRIVES_NAMED_MAX).map(move |drive| {
            let missing = drives.domain_of(drive).filter(|drive| drive.may_return());
            let ids: Vec<_> = missing.map(|drive| drive.id().to_string()).collect();
            advise(
                &format!("domain {:?}", drive.record().domain),
                format!("all its drives are away ({}), and they are not rebuilt by themselves", ids.join(", ")),
                "check its power and its cables; if it is gone for good, run `chunkserver drive fail ID` for each",
            )
        })
    }

    fn on_drive(&self, drive: &Drive) -> Option<Advice> {
        let id = drive.id();
        let drives = &self.drives;
        let (problem, action) = match drive.state() {
            DriveState::Missing if drives.is_domain_missing(drive) => return None,
            DriveState::Missing if self.segments.margin(&self.drives) < 0 => (
                "it is missing, and some data may not be readable without it".into(),
                "reconnect it; if it is gone for good, `chunkserver drive replace` lists what \
                 giving it up would cost"
                    .into(),
            ),
            DriveState::Missing => {
                let problem = match drive.grace_left(self.config.settings.rebuild_grace) {
                    Some(left) => format!(
                        "it is missing, and its rebuild waits another {} for its return",
                        duration(left)
                    ),
                    None => "it is missing, and the pool has stopped waiting for it".into(),
                };
                let fail = format!("`chunkserver drive fail {id}` gives it up at once");
                (
                    problem,
                    format!("reconnect it, or {}; {fail}", replace(drive)),
                )
            }
            DriveState::Failed if self.may_lack_shards() => (
                "it has failed, and may hold the only copy of some data".into(),
                format!(
                    "keep it attached, or attach it again, and do not wipe it; {}",
                    replace(drive)
                ),
            ),
            DriveState::Failed if drives.count() > self.config.width() && !drive.is_empty() => (
                "it has failed, and its data is being rebuilt on other drives".into(),
                format!("{MAY_PULL}; to win its space back, {}", replace(drive)),
            ),
            DriveState::Failed => (
                "it has failed".into(),
                format!("{MAY_PULL}; {}", replace(drive)),
            ),
            _ if drive.has_bad_root_zone() => (
                "it has lost a zone that holds its roots".into(),
                replace(drive),
            ),
            DriveState::Draining => (
                "its data is moving to other drives".into(),
                format!(
                    "pull it only when it has left the pool; `chunkserver drive cancel {id}` keeps it"
                ),
            ),
            _ if drive.is_stale() => (
                "it is an old copy of itself, so its data is being rebuilt".into(),
                "nothing, unless it has lost the data by itself: then replace it".into(),
            ),
            DriveState::Slow => (
                "it is far slower than the others".into(),
                format!(
                    "run `chunkserver doctor`; if it stays slow, {}",
                    replace(drive)
                ),
            ),
            _ if drive.recent_errors() >= ERRORS_MAX / 3 => (
                format!(
                    "it has failed {} requests in the last ten minutes",
                    drive.recent_errors()
                ),
                format!("check its cable and its SMART data, or {}", replace(drive)),
            ),
            _ if self.reports.unlisted_drives.contains(&id) => (
                "the `drives` setting does not cover its path, so the next start would miss it"
                    .into(),
                "add the path to that setting".into(),
            ),
            _ => return None,
        };
        Some(advise(&drive.describe(), problem, action))
    }

    fn on_unerased_drives(&self) -> impl Iterator<Item = Advice> {
        let departures = self.drives.departures.newest_first();
        let recent = departures.take_while(|departure| departure.since.elapsed() < UNERASED_NOTICE);
        recent.filter_map(|departure| {
            let cause = departure.erased.as_ref()?.as_ref().err()?;
            let mut present = self.drives.iter().filter(|drive| drive.is_present());
            // Whoever wiped that path would wipe a member.
            let subject = match present.find(|drive| drive.name() == departure.path) {
                None => departure.description.clone(),
                Some(drive) if drive.record().serial == departure.serial => return None,
                Some(drive) => format!(
                    "drive {} (serial {}), whose place drive {} has taken",
                    departure.id,
                    departure.serial.escape_debug(),
                    drive.id()
                ),
            };
            Some(advise(
                &subject,
                format!("it has left the pool, and was not erased: {cause}"),
                "once you need nothing from it, wipe or destroy it before it leaves your hands",
            ))
        })
    }

    /// Says what a rebuild that is not running waits for.
    fn on_rebuild(&self) -> Option<Advice> {
        // No rebuild mends lost pages, and they have advice of their own.
        let lost_pages = &self.reports.index.unreadable;
        let needy = self.segments.needs().iter().map(|need| need.segment);
        let with_holes = self.segments.holes().segments_around(SegmentId::default());
        if needy.chain(with_holes).all(|id| lost_pages.contains(&id)) || self.repair_is_active() {
            return None;
        }
        let grace = self.config.settings.rebuild_grace;
        let serving = self
            .drives
            .iter()
            .filter(|drive| drive.is_present() && drive.role() == DriveRole::Active);
        let serving = serving.count();
        let width = self.config.width();
        let worst = self
            .segments
            .needs()
            .iter()
            .next()
            .map_or(0, |worst| worst.margin);
        let is_awaited = |drive: &Drive| drive.may_return() && !drive.is_given_up();
        let as_above = || "bring the missing drives back, or give them up as advised above".into();
        let (problem, action): (String, String) = if worst < 0
            && self.drives.iter().any(Drive::may_return)
        {
            let action = "bring those drives back; failing or replacing them gives that data up";
            (
                "some data cannot be read or rebuilt without drives that are missing".into(),
                action.into(),
            )
        } else if let Some(left) = self
            .drives
            .iter()
            .filter_map(|drive| drive.grace_left(grace))
            .min()
        {
            (
                format!(
                    "it waits out the grace of a missing drive, for another {}",
                    duration(left)
                ),
                as_above(),
            )
        } else if self.drives.iter().any(is_awaited) {
            ("it waits for a domain that is away".into(), as_above())
        } else if serving < width {
            let action = format!(
                "label a new drive with {SPARE}, and run `chunkserver drive replace ID PATH`"
            );
            (
                format!(
                    "it waits for a drive: a stripe takes {width}, and {serving} are in service"
                ),
                action,
            )
        } else {
            let within = if self.drives.has_domain_limit() {
                " in the domains that are fullest"
            } else {
                ""
            };
            (format!("it waits for free space{within}"), add_space())
        };
        Some(advise("rebuild", problem, action))
    }

    fn on_conversion(&self) -> Option<Advice> {
        let (problem, action) = self.conversion_obstacle()?;
        Some(advise("conversion", problem, action))
    }

    fn on_domains(&self) -> Option<Advice> {
        let drives = &self.drives;
        let subject = "failure domains";
        if drives.has_domain_limit() {
            let crowded = Some(self.segments.needs().crowded()).filter(|&count| count > 0)?;
            let problem = format!(
                "{crowded} segments have more than {} shards in one domain",
                self.config.m()
            );
            let action =
                "they are mended in the background; `chunkserver status` shows that as a rebuild";
            return Some(advise(subject, problem, action));
        }
        let sizing = drives.sizing(|_| {});
        if sizing.domain_trouble().is_some() {
            let action = "spread the drives over more shelves, and give each its domain with \
                          `chunkserver drive label DRIVE DOMAIN`; or choose a code that fits \
                          the domains with `chunkserver pool code`";
            return Some(advise(subject, sizing.describe_domain_trouble()?, action));
        }
        let capacity = self.capacity().bytes_of(drives.total_segments());
        let limited = self.capacity().bytes_of(sizing.segments(true));
        let problem = format!(
            "a segment may have more than {} shards in one domain; the limit against that would lower the capacity by {}, to {}",
            self.config.m(),
            size(capacity - limited),
            size(limited)
        );
        let action = if self.used_bytes() > limited {
            format!(
                "delete {}, or add drives to the smallest domains; then label any drive again",
                size(self.used_bytes() - limited)
            )
        } else if drives.wants_domain_limit() || limited == capacity {
            "it comes on by itself, once all drives are present and each domain has free space"
                .into()
        } else {
            "to turn it on, give any drive its label again with `chunkserver drive label DRIVE DOMAIN`".into()
        };
        Some(advise(subject, problem, action))
    }

    fn on_space(&self) -> Option<Advice> {
        let used = self.used_bytes();
        let capacity = self.capacity().bytes();
        let left = self.writable_bytes();
        if used == 0 || left as f64 > (1.0 - FULL_SHARE) * capacity as f64 {
            return None;
        }
        let percent = 100.0 * used as f64 / capacity.max(1) as f64;
        let narrow = if used + left < capacity {
            " while drives are away"
        } else {
            ""
        };
        let problem = format!(
            "the pool is {percent:.0}% full, and takes {} more{narrow}",
            size(left)
        );
        Some(advise("space", problem, add_space()))
    }

    fn on_index(&self) -> Option<Advice> {
        let report = &self.reports.index;
        if !report.unreadable.is_empty() {
            let problem = "some of its pages are beyond repair, so the calls that need them fail";
            let first = match self.drives.iter().any(Drive::may_return) {
                true => "bring the missing drives back, or ",
                false => "",
            };
            let action = format!(
                "{first}stop the server and run `chunkserver recover --dry-run`, and then \
                 `chunkserver recover --accept-loss`, which builds the index again"
            );
            return Some(advise("index", problem, action));
        }
        let failure = report.table_failure.as_ref()?;
        let problem = format!("it cannot be written, so puts will stop: {failure}");
        Some(advise("index", problem, "see to the drives"))
    }

    /// Whether no whole pass has ended for twice the interval.
    pub(super) fn scrub_is_overdue(&self) -> bool {
        let position = self.reports.scrub;
        let since = position
            .ended_micros
            .or(position.last.map(|_| position.began_micros));
        let age = since
            .map(|since| Duration::from_micros(self.config.now_micros().saturating_sub(since)));
        age.zip(self.config.settings.scrub_interval)
            .is_some_and(|(age, interval)| age / 2 > interval)
    }

    fn on_scrub(&self) -> Option<Advice> {
        let problem = "no whole pass has ended for twice the `scrub_interval`";
        let action = "raise `background_share`, or `scrub_interval` if the drives cannot be read in that time";
        self.scrub_is_overdue()
            .then(|| advise("scrub", problem, action))
    }
}
