//! Letting a pool open without what it has lost.

use serde::Serialize;

use super::lenient::{recover_leniently, survey};
use crate::device::{Access, DriveSource};
use crate::format::Role;
use crate::store::open::begin_epoch;
use crate::store::options::StoreOptions;
use crate::store::tasks::loss_check::check_chunks;
use crate::store::tasks::roots;
use crate::store::tasks::verify::lost_keys;
use crate::{DriveId, Result};

/// What [`accept_loss`] gave up.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LossReport {
    /// Keys of chunks whose bytes cannot be read. They stay listed as lost until deleted.
    pub lost_chunks: Vec<String>,
    /// Acknowledged commits and deletes whose log entries are gone, so their keys are unknown.
    pub lost_entries: u64,
    /// Drives that were given up.
    pub lost_drives: Vec<DriveId>,
    /// The checkpoint could not be read, so the index was rebuilt from the stripes: chunks may be
    /// missing from it, and deleted ones may have come back.
    pub index_rebuilt: bool,
    /// The last commits and deletes may have been acknowledged and lost without a trace.
    pub last_writes_unknown: bool,
}

/// Lets a pool open without what is lost. It needs a majority of the drives. If more than m are
/// absent, they are given up for good.
pub async fn accept_loss(drives: impl DriveSource) -> Result<LossReport> {
    let survey = survey(&drives, Access::ReadWrite).await?;
    let (mut root, claimed_epoch) = (survey.newest_root()?, survey.claimed_epoch());
    let voters = root
        .drives
        .iter()
        .filter(|record| record.role() != Role::WrittenOff)
        .count();
    survey.check_present(&root, voters / 2 + 1)?;
    let mut report = LossReport::default();
    if survey.check_quorum(&root).is_err() {
        report.lost_drives = survey
            .absent(&root)
            .iter()
            .map(|record| record.id)
            .collect();
        root.drives
            .iter_mut()
            .filter(|record| report.lost_drives.contains(&record.id))
            .for_each(|record| record.set_role(Role::WrittenOff));
    }
    let running = survey.into_store(&root, Box::new(drives), StoreOptions::new())?;
    let shared = running.shared();
    let work = async {
        let (recovered, has_checkpoint) = recover_leniently(shared, &root).await?;
        report.index_rebuilt = !has_checkpoint;
        report.last_writes_unknown =
            !report.lost_drives.is_empty() || !has_checkpoint || recovered.is_undecided;
        report.lost_entries = recovered.lost_entries;
        let doubtful = shared.look(|engine| {
            let too_short = engine
                .pool()
                .needs()
                .iter()
                .take_while(|needy| needy.margin < 0);
            too_short
                .map(|needy| needy.segment)
                .chain(engine.pool().holes().suspects().iter().copied())
                .collect()
        });
        check_chunks(shared, &doubtful, true).await;
        report.lost_chunks = lost_keys(shared).await;
        // The old checkpoint may have lost its parity, so nothing is built on it.
        begin_epoch(shared, root, claimed_epoch, recovered, Vec::new()).await?;
        roots::settle(shared).await;
        Ok(report)
    };
    let outcome = running.open_with(work).await;
    shared.tasks.end().await;
    outcome
}
