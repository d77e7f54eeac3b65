//! What this workspace's tests need of the crate's insides.

#[cfg(feature = "s3")]
pub mod line;
#[cfg(feature = "s3")]
pub mod s3;

use std::sync::Arc;

use crate::Chunks;
pub use crate::api::Basis;
#[cfg(feature = "cluster")]
pub use crate::cluster::testing::{
    Backup, MemoryCatalog, Network, NodeLink, Surroundings, Wire, check_catalog,
};
pub use crate::private::{Found, Hold, Lookup, PrivateChunks, PrivateUpload, Purpose};

/// A back end that can hold S3's objects.
pub trait HasPrivateKeys: Chunks {
    /// The calls that the S3 front makes on it.
    fn private_keys(&self) -> Arc<dyn PrivateChunks>;
}

impl HasPrivateKeys for crate::Store {
    fn private_keys(&self) -> Arc<dyn PrivateChunks> {
        self.private()
    }
}

#[cfg(feature = "cluster")]
impl HasPrivateKeys for crate::Cluster {
    fn private_keys(&self) -> Arc<dyn PrivateChunks> {
        self.private()
    }
}
