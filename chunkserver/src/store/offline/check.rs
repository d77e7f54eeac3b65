//! Verifying a pool without opening it for writing.

use super::lenient::survey;
use super::options::Tools;
use crate::device::{Access, DriveSource};
use crate::store::ids::SegmentId;
use crate::store::open::{Strictness, recover};
use crate::store::options::StoreOptions;
use crate::store::pages::audit;
use crate::store::tasks::loss_check::check_chunks;
use crate::store::tasks::scrub::next_segment;
use crate::store::tasks::verify::{Verified, verify_segment};
use crate::{Result, ScrubReport};

/// Verifies every shard of a pool and every page of its index, and writes nothing to the pool.
pub async fn check(drives: impl DriveSource) -> Result<ScrubReport> {
    Tools::new().check(drives).await
}

impl Tools {
    /// See [`check`].
    pub async fn check(&self, drives: impl DriveSource) -> Result<ScrubReport> {
        check_with(drives, self.store_options()?).await
    }
}

async fn check_with(drives: impl DriveSource, options: StoreOptions) -> Result<ScrubReport> {
    let survey = survey(&drives, Access::ReadOnly).await?;
    let root = survey.newest_root()?;
    survey.check_quorum(&root)?;
    let running = survey.into_store(&root, Box::new(drives), options)?;
    let shared = running.shared();
    let work = async {
        recover(shared, &root, Strictness::Refuse).await?;
        audit(shared).await?;
        let mut verified = Verified::default();
        let mut first = SegmentId::default();
        while let Some(id) = next_segment(shared, first) {
            verified.add(verify_segment(shared, id).await);
            first = id.next();
        }
        let suspects = shared.look(|engine| engine.segments().holes().suspects().clone());
        check_chunks(shared, &suspects, true).await?;
        Ok(ScrubReport {
            repaired_shards: 0,
            ..verified.report(shared).await?
        })
    };
    let outcome = running.open_with(work).await;
    shared.tasks.end().await;
    outcome
}
