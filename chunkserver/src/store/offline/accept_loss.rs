//! Letting a pool open without what it has lost.

use serde::Serialize;

use super::left_out::check_none_left_out;
use super::lenient::{recover_leniently, survey};
use super::options::Tools;
use super::reconcile::reconcile;
use crate::api::index::Writes;
use crate::device::{Access, DriveSource};
use crate::format::{DriveRole, EPOCH_MAX, epoch_start};
use crate::store::close::close;
use crate::store::drives::{Drive, Drives};
use crate::store::open::begin_epoch;
use crate::store::options::StoreOptions;
use crate::store::tasks::loss_check::check_chunks;
use crate::store::tasks::verify::lost_keys;
use crate::store::write::restate;
use crate::{DriveId, Result};

/// Without a quorum, missing drives may hold epochs that no drive here has heard of. A recovery then
/// skips this many, so that those drives cannot outrank it when they return.
const UNSEEN_EPOCHS_MAX: u32 = 1 << 16;

/// What [`accept_loss`] gave up.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LossReport {
    /// Keys of chunks whose bytes cannot be read. They stay listed as lost until deleted.
    pub lost_chunks: Vec<String>,
    /// Acknowledged commits and deletes whose log entries are gone, so their keys are unknown. If
    /// the index was rebuilt, this is an estimate of the chunks that vanish without being listed.
    pub lost_entries: u64,
    /// Drives that were given up.
    pub lost_drives: Vec<DriveId>,
    /// The checkpoint or a page of the index could not be read, so the index was rebuilt from the
    /// stripes: chunks may be missing from it, and deleted ones may have come back.
    pub index_rebuilt: bool,
    /// An estimate of how many deleted chunks have come back.
    pub revived_chunks: u64,
    /// The last commits and deletes may have been acknowledged and lost without a trace.
    pub last_writes_unknown: bool,
    /// How many of S3's records were changed or removed, because they contradicted others.
    pub repaired_records: u64,
    /// Buckets whose lifecycle rules are disabled until they are put again. Old rules or deleted
    /// versions may have come back, and the rules could then expire what was meant to stay.
    pub disabled_rules: Vec<String>,
    /// Buckets that have a policy or were open to the public. An older policy may have come back,
    /// so public access to them is blocked until an admin lifts the block again.
    pub blocked_buckets: Vec<String>,
}

/// Lets a pool open without what is lost. It needs a majority of the drives. If more than m are
/// absent, they are given up. It refuses if a drive that is not among `drives` answers at the path
/// where the pool last saw it.
pub async fn accept_loss(drives: impl DriveSource) -> Result<LossReport> {
    Tools::new().accept_loss(drives).await
}

/// Says what [`accept_loss`] would give up, and writes nothing.
pub async fn assess_loss(drives: impl DriveSource) -> Result<LossReport> {
    Tools::new().assess_loss(drives).await
}

impl Tools {
    /// See [`accept_loss`].
    pub async fn accept_loss(&self, drives: impl DriveSource) -> Result<LossReport> {
        recover_with(drives, Access::ReadWrite, self.store_options()?).await
    }

    /// See [`assess_loss`].
    pub async fn assess_loss(&self, drives: impl DriveSource) -> Result<LossReport> {
        recover_with(drives, Access::ReadOnly, self.store_options()?).await
    }
}

/// A drive with one root zone left may take the roots of a recovery, but none of the open after it.
fn check_can_open_afterwards(drives: &Drives) -> Result<()> {
    let can_take_roots = |drive: &Drive| drive.is_present() && !drive.has_bad_root_zone();
    if drives.quorum_margin_of(can_take_roots) < 0 {
        return Err(drives.unavailable(
            "too few sound drives are left for the pool to open again, and nothing was changed (see salvage)",
        ));
    }
    Ok(())
}

async fn recover_with(
    drives: impl DriveSource,
    access: Access,
    options: StoreOptions,
) -> Result<LossReport> {
    let survey = survey(&drives, access).await?;
    let mut root = survey.newest_root()?;
    let mut claimed_epoch = survey.claimed_epoch();
    check_none_left_out(&drives, &survey, &root).await?;
    survey.check_present(&root)?;
    let mut report = LossReport::default();
    let old_table = root.drives.clone();
    let has_quorum = survey.check_quorum(&root).is_ok();
    let missing = survey.missing(&root);
    if missing.len() > root.parity() {
        report.lost_drives = missing.iter().map(|record| record.id).collect();
        root.drives
            .iter_mut()
            .filter(|record| report.lost_drives.contains(&record.id))
            .for_each(|record| record.set_role(DriveRole::WrittenOff));
    }
    // With a seed, the same damaged pool is always recovered in the same way.
    let options = options.seed(root.pool().unwrap_or(0) as u64);
    let running = survey.into_store(&root, Box::new(drives), options)?;
    let shared = running.shared();
    shared.step(|engine| engine.reports_mut().is_recovery = true);
    let work = async {
        let (recovered, has_checkpoint) = recover_leniently(shared, &root, |_| true).await?;
        report.index_rebuilt = !has_checkpoint;
        // Only a later stripe shows that an entry is lost, so the last one may be lost unseen.
        report.last_writes_unknown =
            !has_quorum || !has_checkpoint || recovered.is_undecided || recovered.lost_entries > 0;
        report.lost_entries = recovered.lost_entries;
        report.revived_chunks = recovered.revived_chunks;
        let doubtful = shared.look(|engine| {
            let too_short = engine
                .segments()
                .needs()
                .iter()
                .take_while(|needy| needy.margin < 0);
            too_short
                .map(|needy| needy.segment)
                .chain(engine.segments().holes().suspects().iter().copied())
                .collect()
        });
        check_chunks(shared, &doubtful, true).await?;
        let reconciled = reconcile(shared, Writes::known_if(!report.last_writes_unknown)).await?;
        report.repaired_records = reconciled.changed_records;
        report.disabled_rules = reconciled.turned_off.disabled_rules;
        report.blocked_buckets = reconciled.turned_off.blocked_buckets;
        report.lost_chunks = lost_keys(shared).await?;
        if access == Access::ReadOnly {
            return Ok(report);
        }
        shared.look(|engine| check_can_open_afterwards(engine.drives()))?;
        if !has_quorum {
            claimed_epoch = claimed_epoch
                .saturating_add(UNSEEN_EPOCHS_MAX)
                .min(EPOCH_MAX);
            let stale = shared.step(|engine| engine.let_stale_drives_vote());
            // After a crash they must still look stale, until the first checkpoint has recorded that.
            for note in root
                .notes
                .iter_mut()
                .filter(|note| stale.contains(&note.id))
            {
                note.held_root = epoch_start(claimed_epoch + 1).saturating_add(1);
            }
        }
        // The old checkpoint may have lost its parity, so nothing is built on it.
        begin_epoch(
            shared,
            root,
            &old_table,
            claimed_epoch,
            recovered,
            Vec::new(),
        )
        .await?;
        let text = |key: Vec<u8>| String::from_utf8(key).expect("keys are text");
        restate(
            shared,
            reconciled.keys.into_sorted().map(|key| key.map(text)),
        )
        .await;
        Ok(report)
    };
    let outcome = running.open_with(work).await;
    // A clean stop lists no zones. A torn sector in a listed one could leave the next open in doubt.
    if outcome.is_ok() && access == Access::ReadWrite {
        close(shared).await?;
    }
    shared.tasks.end().await;
    outcome
}
