//! What a server serves: a pool, or as a gateway a cluster.

use std::sync::Arc;

use crate::api::{Private, PrivateChunks};
use crate::grpc::messages::invalid;
use crate::{Chunks, Error, ErrorKind, Result, Status, Store};

#[derive(Clone)]
pub(super) enum Backend {
    Pool(Store),
    #[cfg(feature = "cluster")]
    Cluster(crate::Cluster),
}

impl Backend {
    pub fn chunks(&self) -> Arc<dyn Chunks> {
        match self {
            Self::Pool(store) => Arc::new(store.clone()),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => Arc::new(cluster.clone()),
        }
    }

    pub fn private(&self) -> Arc<dyn PrivateChunks> {
        let private = self.chunks().private(Private(()));
        private.expect("pools and clusters have private keys")
    }

    /// For the calls on drives.
    pub fn store(&self) -> Result<&Store> {
        match self {
            Self::Pool(store) => Ok(store),
            #[cfg(feature = "cluster")]
            Self::Cluster(_) => Err(invalid(
                "this is a gateway, which has no drives; use `chunkserver cluster`, or call a node",
            )),
        }
    }

    /// Turns the path that a caller gives for a new drive into one of the server's own names for
    /// its drives. So no caller can have the pool's data copied to a file of its choice.
    pub fn drive_name(&self, path: &str) -> Result<String> {
        self.store()?.listed_name(path).ok_or_else(|| {
            invalid(format!(
                "{path} does not exist, or the server's `drives` do not cover it; give the drive a \
                 path that one of their patterns matches, or add it to them and restart the server"
            ))
        })
    }

    /// Flushes for a caller that does not say which writes it means. They may be from before the
    /// server's start, and after a crash only their tokens can tell what became of them.
    pub async fn flush_all(&self) -> Result<()> {
        self.chunks().flush(None).await?;
        if self.store().is_ok_and(Store::follows_crash) {
            let message = "the server has started after a crash or a recovery, so earlier buffered \
                           writes may be lost; flush their tokens to tell which. Later writes are \
                           durable now, and `flush --current-run` asks about those alone";
            return Err(Error::new(ErrorKind::BufferedWriteLost, message));
        }
        Ok(())
    }

    pub async fn status(&self) -> Result<Status> {
        match self {
            Self::Pool(store) => store.status().await,
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => {
                let memory_budget_bytes = cluster.memory_budget();
                Ok(Status {
                    memory_budget_bytes,
                    ..cluster.status().await?.into()
                })
            }
        }
    }
}
