//! `seek_bound` and `slow_drive`: what the drives' counters show under load.

use chunkserver::DriveState;

use super::{count, swap};
use crate::cli::doctor::activity::{Activity, History, Span};
use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::host::stack::Disks;
use crate::cli::doctor::survey::{Drive, Survey};
use crate::cli::units;

const SEEK_BOUND: Check = Check("seek_bound");
const SLOW_DRIVE: Check = Check("slow_drive");

const BUSY_SHARE: f64 = 0.6;
const SMALL_OP_BYTES: f64 = 128.0 * 1024.0;
/// No head moves faster. Virtual disks claim to rotate, and serve small requests in far less.
const SEEK_MS_MIN: f64 = 1.0;
const BEHIND_WARN: f64 = 3.0;
const BEHIND_FAIL: f64 = 10.0;
/// Below this, a multiple of the peers' latency is noise.
const LATENCY_MS_MIN: f64 = 2.0;
const COLLAPSE: f64 = 3.0;
const FLASH_MB_PER_S_MIN: f64 = 100.0;
const DISK_MB_PER_S_MIN: f64 = 30.0;

const SEEK_ADVICE: &str = "The drive spends its time moving between small requests. Find what \
    else uses it (iotop), and take that off. If the load is the pool's, use the fill allocator, \
    and larger chunks or buffered puts.";
const BEHIND_ADVICE: &str = "The slowest member sets the pace wherever the pool cannot go around \
    it. Look at its SMART data, its link and the kernel log; if it stays behind, replace it \
    (chunkserver drive replace).";
const COLLAPSE_ADVICE: &str = "The drive takes bursts into a cache that it cannot empty as fast, \
    as QLC flash and drive-managed SMR do. Plan by the sustained rate, or replace the drive.";

/// A disk as the kernel counts it, or a drive as the server does.
struct Member {
    subject: String,
    disks: Disks,
    rotational: Option<bool>,
    history: History,
    /// When counting began.
    origin: &'static str,
}

impl Member {
    fn when(&self, span: Span, activity: &Activity) -> String {
        match span {
            Span::Recent => format!("over the last {:.0} s", activity.seconds),
            Span::Total => format!("since {}", self.origin),
        }
    }
}

fn disks(survey: &Survey) -> Vec<Member> {
    let members = survey.disks.iter().filter_map(|disk| {
        Some(Member {
            subject: disk.path(),
            disks: Disks::from([disk.name.clone()]),
            rotational: disk.rotational,
            history: *survey.disk_histories.get(&disk.name)?,
            origin: "boot",
        })
    });
    members.collect()
}

/// The server's drives, but for those that share a disk: their counters show each other's load.
fn drives(survey: &Survey) -> Vec<Member> {
    let members = survey.served_drives().iter().filter_map(|drive| {
        let disks = survey.disks_of(drive);
        let disk = survey.disks.iter().find(|disk| disks.contains(&disk.name));
        let shares = |other: &&Drive| !other.disks.is_disjoint(&disks);
        let sharers = survey.drives.iter().filter(shares).count();
        (sharers <= 1).then_some(Member {
            subject: (disk.filter(|_| disks.len() == 1))
                .map_or_else(|| drive.path.clone(), |disk| disk.path()),
            rotational: disk.and_then(|disk| disk.rotational),
            disks,
            history: *survey.drive_histories.get(&drive.id)?,
            origin: "the server started",
        })
    });
    members.collect()
}

/// Judges the disks, and then the drives of which that said nothing.
fn judge(survey: &Survey, rule: fn(&Member, &[Member]) -> Option<Finding>) -> Vec<Finding> {
    let swapping = swap::disks_in_use(survey);
    let mut findings: Vec<Finding> = Vec::new();
    for members in [disks(survey), drives(survey)] {
        for member in &members {
            let is_new = findings.iter().all(|f| f.subject != member.subject);
            let Some(mut finding) = rule(member, &members).filter(|_| is_new) else {
                continue;
            };
            if !member.disks.is_disjoint(&swapping) {
                let evidence = format!("{}; swapping to it explains that", finding.evidence);
                finding = Check(finding.check).ok(finding.subject, evidence);
            } else if !survey.knows_pool() && !member.disks.is_empty() {
                finding.severity = Severity::Warn;
                finding.evidence += "; it may not be one of the pool's";
            }
            findings.push(finding);
        }
    }
    findings
}

fn at_work(survey: &Survey) -> usize {
    let at_work =
        |members: Vec<Member>| (members.iter().filter(|m| m.history.latest().is_some())).count();
    at_work(disks(survey)).max(at_work(drives(survey)))
}

pub fn seek_bound(survey: &Survey) -> Vec<Finding> {
    let judged = count(at_work(survey), "drive");
    let evidence =
        format!("none is kept busy by small requests, of {judged} with enough I/O to tell");
    SEEK_BOUND.or_ok(judge(survey, seeking), "drives", &evidence)
}

fn seeking(member: &Member, _peers: &[Member]) -> Option<Finding> {
    let (span, activity) = member.history.latest()?;
    let seeking = member.rotational != Some(false)
        && activity.busy_share() >= BUSY_SHARE
        && activity.bytes_per_op() < SMALL_OP_BYTES
        && 1e3 * activity.busy_seconds / activity.ops() >= SEEK_MS_MIN;
    let evidence = format!(
        "{:.0}% busy {}, at {} a request and {:.1} MB/s; {:.0}% of requests are writes",
        100.0 * activity.busy_share(),
        member.when(span, &activity),
        units::size(activity.bytes_per_op() as u64),
        activity.mb_per_busy_second(),
        100.0 * activity.writes / activity.ops(),
    );
    seeking.then(|| SEEK_BOUND.warn(&member.subject, evidence, SEEK_ADVICE))
}

pub fn slow_drive(survey: &Survey) -> Vec<Finding> {
    let mut findings = judge(survey, |member, peers| {
        match (behind(member, peers), collapsed(member)) {
            (Some(mut behind), Some(collapsed)) => {
                behind.evidence = format!("{}; {}", behind.evidence, collapsed.evidence);
                Some(behind)
            }
            (behind, collapsed) => stalled(member).or(behind).or(collapsed),
        }
    });
    for drive in survey.served_drives() {
        let disks = survey.disks_of(drive);
        let mut names = disks.iter().map(|disk| format!("/dev/{disk}"));
        let named = |name: &str| findings.iter().any(|finding| finding.subject == name);
        if drive.state == DriveState::Slow && !named(&drive.path) && !names.any(|n| named(&n)) {
            let evidence = format!("the server goes around drive {}, as it lags", drive.id);
            findings.push(SLOW_DRIVE.warn(&drive.path, evidence, BEHIND_ADVICE));
        }
    }
    let judged = count(at_work(survey), "drive");
    let evidence = format!("none lags or has slowed, of {judged} with enough I/O to tell");
    SLOW_DRIVE.or_ok(findings, "drives", &evidence)
}

/// Behind by the request and by the byte: the target of a rebuild has long requests, and a drive
/// with small ones moves few bytes, but neither is slow.
fn behind(member: &Member, members: &[Member]) -> Option<Finding> {
    let (span, own, peers) = [Span::Recent, Span::Total].into_iter().find_map(|span| {
        let peers: Vec<_> = (members.iter())
            .filter(|peer| peer.subject != member.subject && peer.rotational == member.rotational)
            .filter_map(|peer| peer.history.during(span))
            .collect();
        (peers.len() >= 2).then_some((span, member.history.during(span)?, peers))
    })?;
    let median = |measure: fn(&Activity) -> f64| {
        let mut values: Vec<_> = peers.iter().map(measure).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    let per_byte = |activity: &Activity| activity.latency_seconds / activity.bytes();
    let usual_ms = median(Activity::latency_ms);
    let factor = (own.latency_ms() / usual_ms).min(per_byte(&own) / median(per_byte));
    let evidence = format!(
        "{:.1} ms a request {}, against a median of {usual_ms:.1} ms on {}",
        own.latency_ms(),
        member.when(span, &own),
        count(peers.len(), "peer"),
    );
    let severity = Severity::grade(factor, BEHIND_WARN, BEHIND_FAIL);
    let is_behind = severity != Severity::Ok && own.latency_ms() >= LATENCY_MS_MIN;
    is_behind.then(|| SLOW_DRIVE.finding(severity, &member.subject, evidence, BEHIND_ADVICE))
}

fn stalled(member: &Member) -> Option<Finding> {
    let now = member.history.recent?;
    let stalled = now.ops() == 0.0 && now.busy_seconds >= 1.0 && now.busy_share() >= BUSY_SHARE;
    let when = member.when(Span::Recent, &now);
    let evidence = format!("busy {when}, without finishing a read or a write");
    stalled.then(|| SLOW_DRIVE.warn(&member.subject, evidence, BEHIND_ADVICE))
}

/// Busy with large writes, yet far below its own earlier rate or below any sound drive's.
fn collapsed(member: &Member) -> Option<Finding> {
    let (span, now) = member.history.latest()?;
    let streaming = now.busy_share() >= BUSY_SHARE
        && now.bytes_per_op() >= SMALL_OP_BYTES
        && now.write_bytes > now.read_bytes;
    if !streaming {
        return None;
    }
    let rate = now.mb_per_busy_second();
    let floor = match member.rotational {
        Some(false) => FLASH_MB_PER_S_MIN,
        _ => DISK_MB_PER_S_MIN,
    };
    let earlier = (member.history.earlier())
        .filter(|earlier| span == Span::Recent && earlier.write_bytes > earlier.read_bytes)
        .map(|earlier| earlier.mb_per_busy_second());
    let against = match earlier {
        Some(earlier) if earlier.is_finite() && earlier >= COLLAPSE * rate => {
            format!("down from {earlier:.0} MB/s")
        }
        _ if rate < floor => format!("where a sound drive keeps above {floor} MB/s"),
        _ => return None,
    };
    let evidence = format!(
        "large writes keep it {:.0}% busy {} at {rate:.0} MB/s, {against}",
        100.0 * now.busy_share(),
        member.when(span, &now),
    );
    Some(SLOW_DRIVE.warn(&member.subject, evidence, COLLAPSE_ADVICE))
}
