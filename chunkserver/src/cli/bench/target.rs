//! What the load generator runs against.

use chunkserver::{Chunks, Client, Result, Status, Store};

/// Chunks, and the counters of the drives that hold them.
pub trait Target: Chunks {
    fn status(&self) -> impl Future<Output = Result<Status>> + Send;
}

impl Target for Store {
    async fn status(&self) -> Result<Status> {
        Store::status(self).await
    }
}

impl Target for Client {
    async fn status(&self) -> Result<Status> {
        Client::status(self).await
    }
}
