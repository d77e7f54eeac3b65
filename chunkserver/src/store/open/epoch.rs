//! Opening a pool for writing, under a new epoch.

use std::sync::Arc;

use futures::future::join_all;

use super::discover::Survey;
use super::recover::recover;
use super::replay::{Recovered, Strictness};
use super::running::Running;
use crate::device::{Access, DriveSource};
use crate::format::{DriveRecord, EPOCH_MAX, Root, epoch_start};
use crate::store::ids::SegmentId;
use crate::store::options::StoreOptions;
use crate::store::pages::move_scratch_to_pool;
use crate::store::shared::Shared;
use crate::store::tasks::{self, roots};
use crate::{Error, ErrorKind, Result};

/// How often each of the opening roots is tried.
const ATTEMPTS_MAX: usize = 4;

pub async fn open(source: Box<dyn DriveSource>, options: StoreOptions) -> Result<Running> {
    let survey = Survey::take(&*source, Access::ReadWrite, options.settings.io_timeout).await?;
    let root = survey.newest_root()?;
    let claimed_epoch = survey.claimed_epoch();
    survey.check_quorum(&root)?;
    let running = survey.into_store(&root, source, options)?;
    let shared = running.shared();
    let work = async {
        let recovered = recover(shared, &root, Strictness::Refuse).await?;
        let chain = root
            .checkpoint
            .iter()
            .map(|record| SegmentId(record.id))
            .collect();
        let table = root.drives.clone();
        begin_epoch(shared, root, &table, claimed_epoch, recovered, chain).await?;
        tasks::start_mending(shared);
        Ok(())
    };
    running.open_with(work).await?;
    Ok(running)
}

/// Takes over from the adopted root, and ends with a durable checkpoint of the recovered state.
/// That is an increment after the segments of `chain`, or a new base if there are none.
/// `old_table` is the root's drive table as it was found.
pub async fn begin_epoch(
    shared: &Arc<Shared>,
    adopted: Root,
    old_table: &[DriveRecord],
    claimed_epoch: u32,
    recovered: Recovered,
    chain: Vec<SegmentId>,
) -> Result<()> {
    if claimed_epoch >= EPOCH_MAX {
        let message = format!("the pool has been opened {EPOCH_MAX} times, which is the limit");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let epoch = claimed_epoch + 1;
    let start = epoch_start(claimed_epoch + 1);
    shared.step(|engine| {
        engine.start_clock(adopted.clock_micros);
        engine.begin_epoch(
            recovered.watermark,
            recovered.lost,
            start,
            adopted.drives.clone(),
        )
    });
    // The claim comes first, or a root from an abandoned open, on a drive that was missing, could
    // later outrank this epoch's. The second root outranks any that this open has not seen, so
    // from then on the zones that the adopted checkpoint calls free may be reset. Both are of this
    // build's format, so an older release refuses the pool before anything else of it changes.
    // The claim keeps the adopted root's number, so it must keep that root's table too.
    let claim = Root {
        claimed_epoch: epoch,
        drives: old_table.to_vec(),
        ..adopted
    };
    publish(shared, &claim, old_table).await?;
    publish(
        shared,
        &Root {
            number: start,
            drives: adopted.drives,
            ..claim
        },
        old_table,
    )
    .await?;
    let is_swept = |engine: &mut crate::store::engine::Engine| {
        engine.progress();
        !engine.has_backlog()
    };
    shared.in_steps(is_swept).await;
    move_scratch_to_pool(shared).await?;
    tasks::start_writing(shared, chain, start);
    shared.checkpoint().await?;
    tasks::start_indexing(shared);
    Ok(())
}

async fn publish(shared: &Arc<Shared>, root: &Root, old_table: &[DriveRecord]) -> Result<()> {
    for _ in 0..ATTEMPTS_MAX {
        if prepare_drives(shared).await
            && roots::publish(shared, root, &[old_table, &root.drives]).await
        {
            return Ok(());
        }
    }
    Err(shared.step(|engine| {
        engine.progress();
        engine
            .drives()
            .unavailable("too few drives take writes to open the pool")
    }))
}

/// Makes the drives writable that are not. Returns whether enough are.
async fn prepare_drives(shared: &Arc<Shared>) -> bool {
    let queues: Vec<_> = shared.step(|engine| {
        engine.progress();
        let drives = engine.drives().iter().filter(|drive| !drive.is_writable());
        drives
            .filter_map(|drive| Some((drive.id(), drive.queue()?.clone())))
            .collect()
    });
    // A drive that falls silent is timed out by its queue's watch.
    join_all(queues.iter().map(|(_, queue)| queue.prepare())).await;
    for (id, _) in queues {
        shared.step(|engine| engine.mark_writable(id));
    }
    shared.look(|engine| engine.drives().can_write_root())
}
