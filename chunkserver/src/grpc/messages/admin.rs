//! The messages of the admin service, to and from the API's values.

use bytes::Bytes;
use chunkserver_proto::v1 as pb;
use pb::change_drive_request::Change;

use super::chunk::decode_pool_id;
use super::{abridge, invalid};
use crate::runtime::sizes::LISTING_BYTES_MAX;
use crate::{
    Advice, Clocks, DriveChange, DriveId, DriveState, DriveStatus, Health, OnLoss, Progress,
    RequestStats, Result, ScrubReport, Status, WorkerState, WorkerStatus, ZoneUse, limits,
};

pub(crate) fn encode_status(status: Status) -> pb::StatusResponse {
    let health = match status.health {
        Health::Ok => pb::Health::Ok,
        Health::Degraded => pb::Health::Degraded,
        Health::ReadOnly => pb::Health::ReadOnly,
        Health::Unavailable => pb::Health::Unavailable,
        Health::DataLoss => pb::Health::DataLoss,
    };
    pb::StatusResponse {
        pool_id: status.pool_id.to_string(),
        data_shards: status.data_shards as u32,
        parity_shards: status.parity_shards as u32,
        health: health.into(),
        failures_tolerated: status.failures_tolerated as u32,
        reads: Some(encode_stats(status.reads)),
        writes: Some(encode_stats(status.writes)),
        rebuild: status.rebuild.map(encode_progress),
        conversion: status.conversion.map(encode_progress),
        scrub: status.scrub.map(encode_progress),
        drives: status.drives.into_iter().map(encode_drive).collect(),
        allocator: status.allocator,
        uptime_seconds: status.uptime_seconds,
        chunks: status.chunks,
        lost_chunks: status.lost_chunks,
        live_bytes: status.live_bytes,
        used_bytes: status.used_bytes,
        capacity_bytes: status.capacity_bytes,
        index_bytes: status.index_bytes,
        index_bytes_max: status.index_bytes_max,
        index_drive_bytes: status.index_drive_bytes,
        memory_budget_bytes: status.memory_budget_bytes,
        memory_used_bytes: status.memory_used_bytes,
        written_bytes: status.written_bytes,
        cleaned_bytes: status.cleaned_bytes,
        events: status.events,
        version: env!("CARGO_PKG_VERSION").into(),
        domain_failures_tolerated: status.domain_failures_tolerated.map(|count| count as u32),
        advice: status.advice.into_iter().map(encode_advice).collect(),
        last_scrub: status.last_scrub.map(Into::into),
        scrub_overdue: status.scrub_overdue,
        clocks: status.clocks.map(encode_clocks),
        needs_failed_drives: status.needs_failed_drives,
        erased_drives: status.erased_drives,
        cluster_prefixes: status.cluster_prefixes,
        workers: status.workers.into_iter().map(encode_worker).collect(),
    }
}

pub(crate) fn decode_status(status: pb::StatusResponse) -> Result<Status> {
    let health = match status.health() {
        pb::Health::Ok => Health::Ok,
        pb::Health::Degraded => Health::Degraded,
        pb::Health::ReadOnly => Health::ReadOnly,
        pb::Health::Unavailable => Health::Unavailable,
        pb::Health::DataLoss => Health::DataLoss,

        // A state that a later release added must not pass for a healthy one.
        pb::Health::Unspecified => Health::Degraded,
    };
    let advice = match status.version.is_empty() {
        true => vec![incomplete_status()],
        false => status.advice.into_iter().map(decode_advice).collect(),
    };
    Ok(Status {
        pool_id: decode_pool_id(&status.pool_id)?,
        data_shards: status.data_shards as usize,
        parity_shards: status.parity_shards as usize,
        health,
        failures_tolerated: status.failures_tolerated as usize,
        domain_failures_tolerated: status.domain_failures_tolerated.map(|count| count as usize),
        advice,
        last_scrub: status.last_scrub.and_then(|time| time.try_into().ok()),
        scrub_overdue: status.scrub_overdue,
        clocks: status.clocks.map(decode_clocks).transpose()?,
        needs_failed_drives: status.needs_failed_drives,
        erased_drives: status.erased_drives,
        cluster_prefixes: status.cluster_prefixes,
        workers: status.workers.into_iter().map(decode_worker).collect(),
        reads: decode_stats(status.reads.unwrap_or_default()),
        writes: decode_stats(status.writes.unwrap_or_default()),
        rebuild: status.rebuild.map(decode_progress),
        conversion: status.conversion.map(decode_progress),
        scrub: status.scrub.map(decode_progress),
        drives: status.drives.into_iter().map(decode_drive).collect(),
        allocator: status.allocator,
        uptime_seconds: status.uptime_seconds,
        chunks: status.chunks,
        lost_chunks: status.lost_chunks,
        live_bytes: status.live_bytes,
        used_bytes: status.used_bytes,
        capacity_bytes: status.capacity_bytes,
        index_bytes: status.index_bytes,
        index_bytes_max: status.index_bytes_max,
        index_drive_bytes: status.index_drive_bytes,
        memory_budget_bytes: status.memory_budget_bytes,
        memory_used_bytes: status.memory_used_bytes,
        written_bytes: status.written_bytes,
        cleaned_bytes: status.cleaned_bytes,
        events: status.events,
    })
}

/// A status that lacks its advice must not pass for that of a pool without problems.
fn incomplete_status() -> Advice {
    Advice {
        subject: "server".into(),
        problem: "it is older than this client, so this status lacks its advice, its last scrub \
                  and the domain failures tolerated"
            .into(),
        action: "upgrade the server, or use the command line of its own release".into(),
    }
}

/// The id of a drive, which a request must not leave out, because 0 is a drive too.
pub(crate) fn required_drive(drive: Option<DriveId>) -> Result<DriveId> {
    drive.ok_or_else(|| invalid("the request names no drive"))
}

pub(crate) fn naming(drive: DriveId) -> pb::DriveRequest {
    pb::DriveRequest { drive: Some(drive) }
}

pub(crate) fn encode_change(change: DriveChange, on_loss: OnLoss) -> pb::ChangeDriveRequest {
    let change = match change {
        DriveChange::Add(path) => Change::Add(pb::AddDriveRequest { path }),
        DriveChange::Replace(drive, path) => Change::Replace(pb::ReplaceDriveRequest {
            drive: Some(drive),
            path,
        }),
        DriveChange::Drain(drive) => Change::Drain(naming(drive)),
        DriveChange::Cancel(drive) => Change::Cancel(naming(drive)),
        DriveChange::Label(drive, domain) => Change::Label(pb::LabelDriveRequest {
            drive: Some(drive),
            domain,
        }),
        DriveChange::Fail(drive) => Change::Fail(naming(drive)),
    };
    pb::ChangeDriveRequest {
        change: Some(change),
        accept_loss: on_loss == OnLoss::Accept,
    }
}

pub(crate) fn decode_change(change: Option<Change>) -> Result<DriveChange> {
    let unknown = || invalid("the request names no change that this server knows");
    Ok(match change.ok_or_else(unknown)? {
        Change::Add(add) => DriveChange::Add(add.path),
        Change::Replace(old) => DriveChange::Replace(required_drive(old.drive)?, old.path),
        Change::Drain(named) => DriveChange::Drain(required_drive(named.drive)?),
        Change::Cancel(named) => DriveChange::Cancel(required_drive(named.drive)?),
        Change::Label(label) => DriveChange::Label(required_drive(label.drive)?, label.domain),
        Change::Fail(named) => DriveChange::Fail(required_drive(named.drive)?),
    })
}

pub(crate) fn encode_clocks(clocks: Clocks) -> pb::Clocks {
    pb::Clocks {
        host: Some(clocks.host.into()),
        store: Some(clocks.store.into()),
    }
}

pub(crate) fn decode_clocks(clocks: pb::Clocks) -> Result<Clocks> {
    let time = |time: Option<prost_types::Timestamp>| {
        let time = time.and_then(|time| time.try_into().ok());
        time.ok_or_else(|| invalid("the server has sent a clock without a valid time"))
    };
    Ok(Clocks {
        host: time(clocks.host)?,
        store: time(clocks.store)?,
    })
}

fn encode_advice(advice: Advice) -> pb::Advice {
    pb::Advice {
        subject: abridge(advice.subject, 1024),
        problem: abridge(advice.problem, 1024),
        action: abridge(advice.action, 1024),
    }
}

fn decode_advice(advice: pb::Advice) -> Advice {
    Advice {
        subject: advice.subject,
        problem: advice.problem,
        action: advice.action,
    }
}

fn encode_worker(worker: WorkerStatus) -> pb::Worker {
    let state = match worker.state {
        WorkerState::Idle => pb::WorkerState::Idle,
        WorkerState::Busy => pb::WorkerState::Busy,
        WorkerState::Failing => pb::WorkerState::Failing,
    };
    pb::Worker {
        name: worker.name,
        state: state.into(),
        failures: worker.failures,
        error: worker.error.map(|error| abridge(error, 1024)),
    }
}

fn decode_worker(worker: pb::Worker) -> WorkerStatus {
    let state = match worker.state() {
        pb::WorkerState::Idle => WorkerState::Idle,
        pb::WorkerState::Busy => WorkerState::Busy,
        pb::WorkerState::Failing | pb::WorkerState::Unspecified => WorkerState::Failing,
    };
    WorkerStatus {
        name: worker.name,
        state,
        failures: worker.failures,
        error: worker.error,
    }
}

fn encode_stats(stats: RequestStats) -> pb::RequestStats {
    pb::RequestStats {
        count: stats.count,
        queue_seconds: stats.queue_seconds,
        device_seconds: stats.device_seconds,
        process_seconds: stats.process_seconds,
    }
}

fn decode_stats(stats: pb::RequestStats) -> RequestStats {
    RequestStats {
        count: stats.count,
        queue_seconds: stats.queue_seconds,
        device_seconds: stats.device_seconds,
        process_seconds: stats.process_seconds,
    }
}

fn encode_progress(progress: Progress) -> pb::Progress {
    pb::Progress {
        done_bytes: progress.done_bytes,
        total_bytes: progress.total_bytes,
        remaining_seconds: progress.remaining_seconds,
    }
}

fn decode_progress(progress: pb::Progress) -> Progress {
    Progress {
        done_bytes: progress.done_bytes,
        total_bytes: progress.total_bytes,
        remaining_seconds: progress.remaining_seconds,
    }
}

/// Names are abridged so that the most drives, with the longest names, fit in one message.
fn encode_drive(drive: DriveStatus) -> pb::Drive {
    let state = match drive.state {
        DriveState::Online => pb::DriveState::Online,
        DriveState::Slow => pb::DriveState::Slow,
        DriveState::Missing => pb::DriveState::Missing,
        DriveState::Draining => pb::DriveState::Draining,
        DriveState::Failed => pb::DriveState::Failed,
    };
    pb::Drive {
        path: abridge(drive.path, 2048),
        serial: abridge(drive.serial, 512),
        domain: abridge(drive.domain, 512),
        state: state.into(),
        id: drive.id,
        write_ops: drive.write_ops,
        write_bytes: drive.write_bytes,
        read_ops: drive.read_ops,
        read_bytes: drive.read_bytes,
        flush_ops: drive.flush_ops,
        seeks: drive.seeks,
        errors: drive.errors,
        busy_seconds: drive.busy_seconds,
        queue_seconds: drive.queue_seconds,
        device_seconds: drive.device_seconds,
        zones: drive.zones,
        free_zones: drive.free_zones,
        zone_bytes: drive.zone_bytes,
        bad_zones: drive.bad_zones,
        standby: drive.standby,
        starts: drive.starts,
    }
}

fn decode_drive(drive: pb::Drive) -> DriveStatus {
    let state = match drive.state() {
        pb::DriveState::Online => DriveState::Online,
        pb::DriveState::Slow => DriveState::Slow,
        pb::DriveState::Missing => DriveState::Missing,
        pb::DriveState::Draining => DriveState::Draining,
        pb::DriveState::Failed => DriveState::Failed,

        pb::DriveState::Unspecified => DriveState::Missing,
    };
    DriveStatus {
        state,
        path: drive.path,
        serial: drive.serial,
        domain: drive.domain,
        id: drive.id,
        write_ops: drive.write_ops,
        write_bytes: drive.write_bytes,
        read_ops: drive.read_ops,
        read_bytes: drive.read_bytes,
        flush_ops: drive.flush_ops,
        seeks: drive.seeks,
        errors: drive.errors,
        busy_seconds: drive.busy_seconds,
        queue_seconds: drive.queue_seconds,
        device_seconds: drive.device_seconds,
        zones: drive.zones,
        zone_bytes: drive.zone_bytes,
        free_zones: drive.free_zones,
        bad_zones: drive.bad_zones,
        standby: drive.standby,
        starts: drive.starts,
    }
}

pub(crate) fn encode_zones(zones: &[ZoneUse]) -> Bytes {
    let encode = |zone: &ZoneUse| match *zone {
        ZoneUse::Data { live_percent } => live_percent.min(100),
        ZoneUse::Free => pb::ZoneUse::Free as u8,
        ZoneUse::Root => pb::ZoneUse::Root as u8,
        ZoneUse::Checkpoint => pb::ZoneUse::Checkpoint as u8,
        ZoneUse::Open => pb::ZoneUse::Open as u8,
        ZoneUse::Unusable => pb::ZoneUse::Unusable as u8,
    };
    zones.iter().map(encode).collect()
}

pub(crate) fn decode_zones(zones: &[u8]) -> Vec<ZoneUse> {
    let decode = |&byte: &u8| match pb::ZoneUse::try_from(i32::from(byte)) {
        _ if byte <= 100 => ZoneUse::Data { live_percent: byte },
        Ok(pb::ZoneUse::Free) => ZoneUse::Free,
        Ok(pb::ZoneUse::Root) => ZoneUse::Root,
        Ok(pb::ZoneUse::Checkpoint) => ZoneUse::Checkpoint,
        Ok(pb::ZoneUse::Open) => ZoneUse::Open,

        _ => ZoneUse::Unusable,
    };
    zones.iter().map(decode).collect()
}

/// At least one message, and as many as the keys of lost chunks need.
pub(crate) fn encode_scrub(report: ScrubReport) -> impl Iterator<Item = pb::ScrubResponse> {
    const KEYS_MAX: usize = LISTING_BYTES_MAX / limits::KEY_BYTES_MAX;
    let messages = report.lost_chunks.len().div_ceil(KEYS_MAX).max(1);
    let mut keys = report.lost_chunks.into_iter();
    (0..messages).map(move |_| pb::ScrubResponse {
        checked_bytes: report.checked_bytes,
        damaged_shards: report.damaged_shards,
        repaired_shards: report.repaired_shards,
        missing_drives: report.missing_drives.clone(),
        has_lost_pages: report.has_lost_pages,
        lost_chunks: keys.by_ref().take(KEYS_MAX).collect(),
    })
}

pub(crate) fn merge_scrub(report: &mut ScrubReport, message: pb::ScrubResponse) {
    report.checked_bytes = message.checked_bytes;
    report.damaged_shards = message.damaged_shards;
    report.repaired_shards = message.repaired_shards;
    report.missing_drives = message.missing_drives;
    report.has_lost_pages = message.has_lost_pages;
    report.lost_chunks.extend(message.lost_chunks);
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    const DEFAULT_MESSAGE_BYTES_MAX: usize = 4 << 20;

    #[test]
    fn status_of_the_most_drives_with_the_longest_names_fits_a_default_message() {
        let drive = DriveStatus {
            path: "p".repeat(4096),
            serial: "s".repeat(4096),
            domain: "d".repeat(4096),
            write_bytes: u64::MAX,
            read_bytes: u64::MAX,
            ..DriveStatus::default()
        };
        let status = Status {
            drives: vec![drive; limits::DRIVES_MAX],
            ..Status::default()
        };
        assert!(encode_status(status).encoded_len() < DEFAULT_MESSAGE_BYTES_MAX * 7 / 8);
    }

    #[test]
    fn problems_and_workers_survive_the_wire() {
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1 << 30);
        let states = [WorkerState::Idle, WorkerState::Busy, WorkerState::Failing];
        let worker = |state| WorkerStatus {
            name: format!("{state:?}"),
            state,
            failures: 3,
            error: (state == WorkerState::Failing).then(|| "no room".into()),
        };
        let status = Status {
            health: Health::Unavailable,
            domain_failures_tolerated: Some(0),
            advice: vec![Advice::default()],
            last_scrub: Some(time),
            scrub_overdue: true,
            clocks: Some(Clocks {
                host: time,
                store: std::time::UNIX_EPOCH,
            }),
            needs_failed_drives: true,
            erased_drives: vec![0, 7],
            cluster_prefixes: vec!["cluster/0123456789abcdef/".into()],
            workers: states.map(worker).into(),
            ..Status::default()
        };
        let received = decode_status(encode_status(status.clone()));
        assert_eq!(received.unwrap(), status);
    }

    #[test]
    fn map_of_the_most_zones_takes_a_byte_each_and_survives_the_wire() {
        let data = (0..=100).map(|live_percent| ZoneUse::Data { live_percent });
        let uses = data.chain([
            ZoneUse::Free,
            ZoneUse::Root,
            ZoneUse::Checkpoint,
            ZoneUse::Open,
            ZoneUse::Unusable,
        ]);
        let zones: Vec<_> = uses.cycle().take(limits::ZONES_MAX).collect();
        let bytes = encode_zones(&zones);
        assert_eq!(bytes.len(), limits::ZONES_MAX);
        assert!(decode_zones(&bytes) == zones);
    }

    #[test]
    fn scrub_report_of_any_size_travels_in_default_messages() {
        for lost in [0, 1, 1024, 5000] {
            let sent = ScrubReport {
                checked_bytes: 3,
                damaged_shards: 2,
                repaired_shards: 1,
                missing_drives: vec![4],
                has_lost_pages: true,
                lost_chunks: (0..lost).map(|n| format!("{n:01024}")).collect(),
            };
            let mut received = ScrubReport::default();
            for message in encode_scrub(sent.clone()) {
                assert!(message.encoded_len() < DEFAULT_MESSAGE_BYTES_MAX);
                merge_scrub(&mut received, message);
            }
            assert!(received == sent);
        }
    }
}
