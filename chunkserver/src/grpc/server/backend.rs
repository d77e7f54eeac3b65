//! What the services need of a pool or a cluster.

use std::sync::Arc;

use async_trait::async_trait;

use crate::grpc::messages::invalid;
use crate::private::PrivateChunks;
use crate::{Chunks, Error, ErrorKind, Result, Status, Store};

#[async_trait]
pub(crate) trait Backend: Send + Sync {
    fn chunks(&self) -> Arc<dyn Chunks>;

    fn private(&self) -> Arc<dyn PrivateChunks>;

    /// For the calls on drives. A gateway has none, and says so.
    fn store(&self) -> Result<&Store>;

    async fn status(&self) -> Result<Status>;
}

impl dyn Backend {
    /// Turns the path that a caller gives for a new drive into one of the server's own names for
    /// its drives. So no caller can have the pool's data copied to a file of its choice.
    pub(super) fn drive_name(&self, path: &str) -> Result<String> {
        self.store()?.listed_name(path).ok_or_else(|| {
            invalid(format!(
                "{path} does not exist, or the server's `drives` do not cover it; give the drive a \
                 path that one of their patterns matches, or add it to them and restart the server"
            ))
        })
    }

    /// Flushes for a caller that does not say which writes it means. They may be from before the
    /// server's start, and after a crash only their tokens can tell what became of them.
    pub(super) async fn flush_all(&self) -> Result<()> {
        self.chunks().flush(None).await?;
        if self.store().is_ok_and(Store::follows_crash) {
            let message = "the server has started after a crash or a recovery, so earlier buffered \
                           writes may be lost; flush their tokens to tell which. Later writes are \
                           durable now, and `flush --current-run` asks about those alone";
            return Err(Error::new(ErrorKind::BufferedWriteLost, message));
        }
        Ok(())
    }
}
