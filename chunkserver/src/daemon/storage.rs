//! What a server serves: a pool, or as a gateway a cluster.

use std::sync::Arc;

use async_trait::async_trait;

use crate::grpc::server::Backend;
use crate::private::PrivateChunks;
use crate::{Chunks, Result, Status, Store};

#[derive(Clone)]
pub(super) enum Storage {
    Pool(Store),
    #[cfg(feature = "cluster")]
    Cluster(crate::Cluster),
}

#[async_trait]
impl Backend for Storage {
    fn chunks(&self) -> Arc<dyn Chunks> {
        match self {
            Self::Pool(store) => Arc::new(store.clone()),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => Arc::new(cluster.clone()),
        }
    }

    fn private(&self) -> Arc<dyn PrivateChunks> {
        match self {
            Self::Pool(store) => store.private(),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => cluster.private(),
        }
    }

    fn store(&self) -> Result<&Store> {
        match self {
            Self::Pool(store) => Ok(store),
            #[cfg(feature = "cluster")]
            Self::Cluster(_) => Err(crate::api::invalid(
                "this is a gateway, which has no drives; use `chunkserver cluster`, or call a node",
            )),
        }
    }

    async fn status(&self) -> Result<Status> {
        match self {
            #[cfg(not(feature = "s3"))]
            Self::Pool(store) => store.status().await,
            #[cfg(feature = "s3")]
            Self::Pool(store) => {
                let mut status = store.status().await?;
                // Only a pool with buckets has clocks.
                if status.clocks.is_some() {
                    (status.advice).extend(crate::s3::replication_advice(&*store.private()).await);
                }
                Ok(status)
            }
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
