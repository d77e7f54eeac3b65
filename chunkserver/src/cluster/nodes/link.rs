//! How a gateway reaches nodes.

use std::sync::Arc;

use async_trait::async_trait;
use http::Uri;

use crate::api::invalid;
use crate::cluster::loopback::{WAY_OUT, is_loopback};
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

/// Refuses a node beyond loopback that has no TLS, before anything is sent to it.
pub struct Protected(pub Grpc);

#[async_trait]
impl Network for Protected {
    fn link(&self, url: &str, for_probes: bool) -> Result<Arc<dyn NodeLink>> {
        let link = self.0.link(url, for_probes)?;
        let url = link.url();
        let uri: Uri = url.parse().unwrap_or_default();
        if uri.scheme_str() == Some("https") || uri.host().is_some_and(is_loopback) {
            return Ok(link);
        }
        Err(invalid(format!(
            "{url} is beyond loopback, and has no TLS; give the node a certificate and `cluster add` \
             its https:// URL, or {WAY_OUT}"
        )))
    }

    async fn connect(&self, url: &str) -> Result<Arc<dyn NodeLink>> {
        self.link(url, true)?;
        self.0.connect(url).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link connects only with its first call, and none is made.
    #[tokio::test]
    async fn a_node_beyond_loopback_needs_tls() {
        let network = Protected(Grpc(ClientOptions::new()));
        for url in ["localhost", "http://[::1]:1", ":1", "https://node.example"] {
            assert!(network.link(url, true).is_ok(), "{url}");
        }
        for url in ["node.example", "HTTP://192.0.2.1", "[2001:db8::1]:1"] {
            let error = network.link(url, true).err().expect(url);
            assert!(error.to_string().contains("--insecure"), "{error}");
        }
    }
}
