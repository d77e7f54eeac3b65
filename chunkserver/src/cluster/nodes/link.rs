//! How a gateway reaches nodes.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Chunks, Client, ClientOptions, Result, Status};

/// The calls that a gateway makes on one node.
#[async_trait]
pub trait NodeLink: Chunks {
    /// With its scheme and its port.
    fn url(&self) -> &str;

    /// Describes the node's pool.
    async fn status(&self) -> Result<Status>;
}

/// Makes links to nodes.
#[async_trait]
pub trait Network: Send + Sync {
    /// A link that connects with its first call. One `for_probes` is for small calls, and does not
    /// wait behind another link's data.
    fn link(&self, url: &str, for_probes: bool) -> Result<Arc<dyn NodeLink>>;

    /// A link to a node that has answered. An error says what is wrong with the URL or the credentials.
    async fn connect(&self, url: &str) -> Result<Arc<dyn NodeLink>>;
}

#[async_trait]
impl NodeLink for Client {
    fn url(&self) -> &str {
        Self::url(self)
    }

    async fn status(&self) -> Result<Status> {
        Self::status(self).await
    }
}

/// gRPC, with some credentials.
pub struct Grpc(pub ClientOptions);

#[async_trait]
impl Network for Grpc {
    fn link(&self, url: &str, for_probes: bool) -> Result<Arc<dyn NodeLink>> {
        let options = self.0.clone();
        let options = if for_probes {
            options.connections(1)
        } else {
            options
        };
        Ok(Arc::new(Client::unconnected(url, &options)?))
    }

    async fn connect(&self, url: &str) -> Result<Arc<dyn NodeLink>> {
        Ok(Arc::new(Client::connect(url, self.0.clone()).await?))
    }
}
