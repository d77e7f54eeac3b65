//! Tools for a pool that no store has open.

mod trawl;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use super::open::{Losses, Running, Strictness, Survey, begin_epoch, load_checkpoint, replay};
use super::read::Purpose;
use super::shared::Shared;
use super::upkeep::{Findings, judge, scrub_segment};
use super::{Download, StoreOptions, no_such_key, roots};
use crate::device::{Access, DriveSource};
use crate::format::{Chunk, Role, Root};
use crate::{ChunkInfo, DriveId, Result, ScrubReport};

async fn survey(source: &dyn DriveSource, access: Access) -> Result<Survey> {
    Survey::take(source, access, StoreOptions::new().settings.io_timeout).await
}

/// Verifies every shard of a pool, and writes nothing.
pub async fn check(drives: impl DriveSource) -> Result<ScrubReport> {
    let survey = survey(&drives, Access::ReadOnly).await?;
    let root = survey.newest_root()?;
    survey.check_quorum(&root)?;
    let running = survey.into_store(&root, Box::new(drives), StoreOptions::new())?;
    let shared = &running.0;
    let outcome = async {
        replay(
            shared,
            load_checkpoint(shared, &root).await?,
            Strictness::Refuse,
        )
        .await?;
        let ids: Vec<u64> = shared.state().segments.iter().map(|(id, _)| id).collect();
        let mut findings = Findings::default();
        for id in ids {
            findings.add(scrub_segment(shared, id).await);
        }
        let suspects = shared.state().segments.suspect.clone();
        judge(shared, &suspects, true).await;
        Ok(ScrubReport {
            repaired_shards: 0,
            ..shared.state().scrub_report(&findings)
        })
    };
    let outcome = outcome.await;
    shared.tasks.end().await;
    outcome
}

async fn lost_in(shared: &Arc<Shared>, segments: &BTreeSet<u64>) -> Vec<String> {
    judge(shared, segments, true).await;
    shared.state().catalog.lost.iter().cloned().collect()
}

/// Recovers what can be: from the checkpoint if it can be read, and else from the stripes.
/// Returns what the log has lost, or `None` without a checkpoint.
async fn recover(shared: &Arc<Shared>, root: &Root) -> Result<Option<Losses>> {
    match load_checkpoint(shared, root).await {
        Ok(loaded) => replay(shared, loaded, Strictness::AcceptLoss)
            .await
            .map(Some),
        Err(error) => {
            tracing::warn!(%error, "searching every zone instead");
            trawl::rebuild_index(shared).await;
            Ok(None)
        }
    }
}

/// Reads what is left of a pool, however damaged, and writes nothing.
pub struct Salvage {
    running: Running,
    is_exact: bool,
}

impl Salvage {
    /// Finds every chunk that can be found. Without a checkpoint, that reads all used zones.
    pub async fn open(drives: impl DriveSource) -> Result<Salvage> {
        let mut survey = survey(&drives, Access::ReadOnly).await?;
        let has_quorum = survey
            .newest_root()
            .is_ok_and(|root| survey.check_quorum(&root).is_ok());
        let root = trawl::table_of_all(&mut survey).await?;
        let running = survey.into_store(&root, Box::new(drives), StoreOptions::new())?;
        let outcome = if root.checkpoint.is_empty() {
            trawl::rebuild_index(&running.0).await;
            Ok(None)
        } else {
            recover(&running.0, &root).await
        };
        let (running, losses) = running.unless_failed(outcome).await?;
        Ok(Self {
            running,
            is_exact: has_quorum
                && losses.is_some_and(|losses| losses.entries == 0 && !losses.is_undecided),
        })
    }

    /// False if the checkpoint or part of the log is gone, so that deleted chunks and older
    /// versions may have come back.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// The chunks that were found, in byte order of their keys. Some may not be readable.
    pub fn chunks(&self) -> Vec<ChunkInfo> {
        self.running
            .0
            .state()
            .catalog
            .index
            .chunks_from("")
            .map(Chunk::into_info)
            .collect()
    }

    /// Reads one of them.
    pub fn read(&self, key: &str) -> Result<Download> {
        let shared = &self.running.0;
        shared.step(|state| {
            let chunk = state
                .catalog
                .index
                .get(key)
                .ok_or_else(|| no_such_key(key))?;
            let range = 0..chunk.length;
            Ok(Download::start(
                shared,
                state,
                chunk,
                range,
                Purpose::Verdict,
            ))
        })
    }
}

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
    let shared = &running.0;
    let outcome = async {
        let losses = recover(shared, &root).await?;
        report.index_rebuilt = losses.is_none();
        report.last_writes_unknown = !report.lost_drives.is_empty()
            || losses.as_ref().is_none_or(|losses| losses.is_undecided);
        report.lost_entries = losses.map_or(0, |losses| losses.entries);
        let doubtful = shared.step(|state| {
            let too_short = state
                .segments
                .needy
                .iter()
                .take_while(|&&(margin, _)| margin < 0)
                .map(|&(_, id)| id);
            too_short
                .chain(state.segments.suspect.iter().copied())
                .collect()
        });
        report.lost_chunks = lost_in(shared, &doubtful).await;
        begin_epoch(shared, root, claimed_epoch).await?;
        roots::settle(shared).await;
        Ok(report)
    };
    let outcome = outcome.await;
    shared.tasks.end().await;
    outcome
}
