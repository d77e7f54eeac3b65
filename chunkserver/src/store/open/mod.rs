//! Formatting a pool, and opening one.
//!
//! Opening reads all that it needs before it writes anything, so a refusal changes nothing.

mod discover;
mod format;
mod load;
mod replay;
mod scan;

use std::sync::Arc;

pub(super) use discover::{Found, Survey, probe, refusal};
pub(super) use format::{check_geometry, format, format_spare};
use futures::future::join_all;
pub(super) use load::load_checkpoint;
pub(super) use replay::{Losses, Strictness, is_well_formed, replay};

use super::shared::Shared;
use super::{StoreOptions, roots, upkeep};
use crate::device::{Access, DriveSource};
use crate::format::{EPOCH_MAX, Root, epoch_start};
use crate::{DriveId, Error, ErrorKind, Result};

/// A store's tasks end when this is dropped.
pub(super) struct Running(pub Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.tasks.stop.cancel();
    }
}

impl Running {
    /// Passes on the outcome of opening. After a failure the drives are released first.
    pub(super) async fn unless_failed<T>(self, outcome: Result<T>) -> Result<(Self, T)> {
        if outcome.is_err() {
            self.0.tasks.end().await;
        }
        Ok((self, outcome?))
    }
}

pub(super) async fn open(source: Box<dyn DriveSource>, options: StoreOptions) -> Result<Running> {
    let survey = Survey::take(&*source, Access::ReadWrite, options.settings.io_timeout).await?;
    let (root, claimed_epoch) = (survey.newest_root()?, survey.claimed_epoch());
    survey.check_quorum(&root)?;
    let running = survey.into_store(&root, source, options)?;
    let shared = &running.0;
    let outcome = async {
        let checkpoint = load_checkpoint(shared, &root).await?;
        replay(shared, checkpoint, Strictness::Refuse).await?;
        begin_epoch(shared, root, claimed_epoch).await?;
        upkeep::start_mending(shared);
        Ok(())
    };
    let outcome = outcome.await;
    Ok(running.unless_failed(outcome).await?.0)
}

/// Takes over from the adopted root, and ends with a durable checkpoint of the recovered state.
pub(super) async fn begin_epoch(
    shared: &Arc<Shared>,
    adopted: Root,
    claimed_epoch: u32,
) -> Result<()> {
    if claimed_epoch >= EPOCH_MAX {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!("the pool has been opened {EPOCH_MAX} times, which is the limit"),
        ));
    }
    let (epoch, start) = (claimed_epoch + 1, epoch_start(claimed_epoch + 1));
    shared.step(|state| {
        state.begin_epoch(start);
        state.checkpoints.drive_table = adopted.drives.clone();
    });
    // The claim comes first, or a root from an abandoned open, on a drive that was away, could
    // later outrank this epoch's. The second root outranks any that this open has not seen, so
    // from then on the zones that the adopted checkpoint calls free may be reset.
    let claim = Root {
        claimed_epoch: epoch,
        ..adopted
    };
    for root in [
        &claim,
        &Root {
            number: start,
            ..claim.clone()
        },
    ] {
        let mut attempts = 0;
        while !(prepare_drives(shared).await && roots::publish(shared, root, &[&root.drives]).await)
        {
            attempts += 1;
            if attempts == 4 {
                return Err(shared.step(|state| {
                    state.progress();
                    state.drive_error(
                        ErrorKind::Unavailable,
                        "too few drives take writes to open the pool",
                    )
                }));
            }
        }
    }
    upkeep::start_writing(shared);
    upkeep::checkpoint(shared).await
}

/// Makes the drives writable that are not. Returns whether enough are.
async fn prepare_drives(shared: &Arc<Shared>) -> bool {
    let queues: Vec<(DriveId, _)> = shared.step(|state| {
        state.progress();
        state
            .drives
            .iter()
            .filter(|(_, drive)| !drive.writable)
            .filter_map(|(&id, drive)| Some((id, drive.queue.clone()?)))
            .collect()
    });
    let limit = shared.shape.settings.prepare_timeout();
    join_all(
        queues
            .iter()
            .map(|(_, queue)| tokio::time::timeout(limit, queue.prepare())),
    )
    .await;
    shared.step(|state| {
        queues.iter().for_each(|&(id, _)| state.mark_writable(id));
        state.can_write_root()
    })
}
