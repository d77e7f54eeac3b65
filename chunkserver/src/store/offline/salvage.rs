//! Reading chunks out of a pool that will not open.

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::lenient::{recover_leniently, survey};
use super::rebuild_index::{rebuild_index, table_of_all};
use crate::device::{Access, DriveSource};

use crate::store::errors::no_such_key;
use crate::store::open::Running;
use crate::store::options::StoreOptions;
use crate::store::read::{Download, Purpose};
use crate::{ChunkInfo, Result, Salvageable};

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
        let root = table_of_all(&mut survey).await?;
        let running = survey.into_store(&root, Box::new(drives), StoreOptions::new())?;
        let work = async {
            if root.checkpoint.is_empty() {
                Ok((rebuild_index(running.shared()).await, false))
            } else {
                recover_leniently(running.shared(), &root).await
            }
        };
        let (recovered, has_checkpoint) = running.open_with(work).await?;
        let is_exact =
            has_quorum && has_checkpoint && recovered.lost_entries == 0 && !recovered.is_undecided;
        Ok(Self { running, is_exact })
    }

    /// False if the checkpoint or part of the log is gone, so that deleted chunks and older
    /// versions may have come back.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// The chunks that were found, in byte order of their keys. Some may not be readable.
    ///
    /// # Panics
    /// If an earlier read has panicked.
    pub fn chunks(&self) -> Vec<ChunkInfo> {
        self.running.shared().look(|engine| {
            engine
                .catalog()
                .chunks_from("")
                .map(|chunk| chunk.decode().into_info())
                .collect()
        })
    }

    /// Reads one of the chunks that were found.
    pub fn read(&self, key: &str) -> Result<Download> {
        let shared = self.running.shared();
        shared.try_step(|engine| {
            let chunk = engine.catalog().get(key).ok_or_else(|| no_such_key(key))?;
            let range = 0..chunk.length;
            Ok(Download::start(
                shared,
                engine.pool(),
                chunk,
                range,
                Purpose::LossCheck,
            ))
        })
    }
}

impl Salvageable for Salvage {
    fn chunks(&self) -> Vec<ChunkInfo> {
        Self::chunks(self)
    }

    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>> {
        stream::iter([Self::read(self, &chunk.key)])
            .try_flatten()
            .boxed()
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }
}
