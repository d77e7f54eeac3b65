//! Reading chunks out of a pool that will not open.

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::lenient::{recover_leniently, survey};
use super::options::Tools;
use super::rebuild_index::{rebuild_index, table_of_all};
use super::reconcile::{chunks_from, download, reconcile};
use crate::api::index::Writes;
use crate::device::{Access, DriveSource};
use crate::format::{DriveRecord, DriveRole};
use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::open::Running;
use crate::store::read::Download;
use crate::{ChunkInfo, Result, Salvageable};

/// Reads what is left of a pool, however damaged, and writes nothing.
pub struct Salvage {
    running: Running,
    is_exact: bool,
}

/// Whether a recovery has rebuilt the index without a drive that is here now. `table` is the
/// pool's own, in which that drive has been given up or is not listed any more.
fn index_lacks_a_drive(engine: &Engine, table: &[DriveRecord]) -> bool {
    let is_in_use = |drive: &Drive| {
        let record = table.iter().find(|record| record.id == drive.id());
        record
            .is_some_and(|record| matches!(record.role(), DriveRole::Active | DriveRole::Draining))
    };
    let is_unknown =
        |drive: &Drive| drive.is_present() && !is_in_use(drive) && drive.members().count() == 0;
    let mut segments = engine.segments().iter_from(SegmentId::default());
    engine.drives().iter().any(is_unknown)
        && segments.any(|segment| segment.layout().is_incomplete())
}

impl Salvage {
    /// Finds every chunk that can be found, on drives that were given up too. Without a checkpoint
    /// that knows those drives, that reads all used zones.
    pub async fn open(drives: impl DriveSource) -> Result<Salvage> {
        Self::open_with(drives, &Tools::new()).await
    }

    /// Like [`open`](Self::open), with the memory and the scratch folder of `tools`.
    pub async fn open_with(drives: impl DriveSource, tools: &Tools) -> Result<Salvage> {
        let options = tools.store_options()?;
        let mut survey = survey(&drives, Access::ReadOnly).await?;
        let has_quorum = survey
            .newest_root()
            .is_ok_and(|root| survey.check_quorum(&root).is_ok());
        let table = survey.newest_root().unwrap_or_default().drives;
        let root = table_of_all(&mut survey).await?;
        let running = survey.into_store(&root, Box::new(drives), options)?;
        let work = async {
            let shared = running.shared();
            if root.checkpoint.is_empty() {
                return Ok((rebuild_index(shared, None).await?, false));
            }
            recover_leniently(shared, &root, |engine| !index_lacks_a_drive(engine, &table)).await
        };
        let (recovered, has_checkpoint) = running.open_with(work).await?;
        let is_exact =
            has_quorum && has_checkpoint && recovered.lost_entries == 0 && !recovered.is_undecided;
        let shared = running.shared();
        shared
            .while_open(reconcile(shared, Writes::known_if(is_exact)))
            .await?;
        Ok(Self { running, is_exact })
    }

    /// False if the checkpoint or part of the log is gone, so that chunks may be missing, and
    /// deleted chunks and older versions may have come back.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// Reads one of the chunks that were found.
    pub async fn read(&self, key: &str) -> Result<Download> {
        let shared = self.running.shared();
        shared.while_open(download(shared, key)).await
    }
}

#[async_trait]
impl Salvageable for Salvage {
    async fn chunks_from(&self, key: &str) -> Result<Vec<ChunkInfo>> {
        let shared = self.running.shared();
        let page = shared.while_open(chunks_from(shared, key)).await?;
        Ok(page.into_iter().map(|found| found.chunk).collect())
    }

    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>> {
        let key = chunk.key.clone();
        let download = async move { Self::read(self, &key).await };
        stream::once(download).try_flatten().boxed()
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }
}
