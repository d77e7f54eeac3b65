//! Decrypting a cluster's unclaimed blobs, whose store key is in the catalog and not among them.

use crate::s3::SalvageReader;
use crate::{Cluster, Result};

impl SalvageReader {
    /// Finds the store key in a cluster's catalog, to read its [unclaimed](Cluster::unclaimed) blobs.
    pub async fn unlock_by_catalog(&mut self, cluster: &Cluster) -> Result<()> {
        self.unlock_by(&*cluster.private()).await
    }
}
