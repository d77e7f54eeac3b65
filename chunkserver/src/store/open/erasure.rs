//! Which drives of a pool a forced format may erase without being given the pool's id.

use std::collections::{BTreeMap, BTreeSet};

use super::recorded_paths::probe_unnamed;
use crate::device::{DeviceError, DriveSource};
use crate::format::{DriveRecord, DriveRole, Root};
use crate::store::drives::probe::Found;
use crate::store::options::FormatOptions;
use crate::{Error, ErrorKind, PoolId, Result};

/// A refusal names this many drives of a pool.
const DRIVES_NAMED_MAX: usize = 8;

/// Refuses to erase what a pool cannot spare, unless the options name that pool.
pub async fn check_pools_are_named(
    source: &dyn DriveSource,
    drives: &[Found],
    options: &FormatOptions,
) -> Result<()> {
    let mut pools: BTreeMap<String, Vec<&Found>> = BTreeMap::new();
    for found in drives {
        if let Some(pool) = found.root().and_then(Root::pool) {
            let members = pools.entry(PoolId(pool).to_string()).or_default();
            members.push(found);
        }
    }
    pools.retain(|pool, _| !options.erased_pools.contains(pool));
    let mut costs = Vec::new();
    let mut flags = Vec::new();
    for (pool, members) in &pools {
        let cost = match members[..] {
            [only] => match others_lacking(source, only).await {
                Some(count) => format!(
                    "{} of pool {pool}, which lacks {count} other drives",
                    only.name
                ),
                None => continue,
            },
            _ => format!(
                "{} drives of pool {pool} ({})",
                members.len(),
                list(members)
            ),
        };
        costs.push(cost);
        flags.push(format!("--erase-pool {pool}"));
    }
    if costs.is_empty() {
        return Ok(());
    }
    let message = format!(
        "formatting would erase {}, and with that the pool's data. Nothing was changed; name \
         other drives, or add {}",
        costs.join(" and "),
        flags.join(" ")
    );
    Err(Error::new(ErrorKind::DriveRefused, message))
}

fn list(drives: &[&Found]) -> String {
    let names = drives.iter().map(|found| found.name.as_str());
    let more = (drives.len() > DRIVES_NAMED_MAX).then_some("...");
    Vec::from_iter(names.take(DRIVES_NAMED_MAX).chain(more)).join(", ")
}

/// How many other drives the stopped pool of `drive` lacks, if parity does not cover one more.
///
/// A server holds all drives that it needs. And if no other drive answers, the pool is not here.
async fn others_lacking(source: &dyn DriveSource, drive: &Found) -> Option<usize> {
    let own = drive.root()?;
    let probes = probe_unnamed(source, own).await;
    let is_held = |probe: &_| matches!(probe, Err((_, DeviceError::InUse(_))));
    let held = probes.iter().filter(|probe| is_held(probe)).count();
    let roots = probes.iter().flatten().filter_map(Found::root);
    let others = roots.filter(|root| root.pool() == own.pool() && root.drive_uid != own.drive_uid);
    let answering: BTreeSet<u64> = others.clone().map(|root| root.drive_uid).collect();
    let newest = others.chain([own]).max_by_key(|root| root.number)?;
    let is_own = |record: &DriveRecord| record.uid == own.drive_uid;
    let is_lacking = |record: &&DriveRecord| {
        let has_failed = matches!(record.role(), DriveRole::Failed | DriveRole::WrittenOff);
        !is_own(record) && (has_failed || !answering.contains(&record.uid))
    };
    let lacking = newest.drives.iter().filter(is_lacking).count();
    let is_stopped_here = answering.len() > held;
    let is_needed = newest.drives.iter().any(is_own) && lacking >= newest.parity();
    (is_stopped_here && is_needed).then_some(lacking)
}
