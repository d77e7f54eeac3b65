//! What this workspace's tests need of the crate's insides.

#[cfg(feature = "s3")]
pub mod s3;

use std::sync::Arc;

use crate::Chunks;
use crate::api::Private;
pub use crate::api::{Basis, Found, Hold, Lookup, PrivateChunks, PrivateUpload, Purpose};
#[cfg(feature = "cluster")]
pub use crate::cluster::testing::{
    MemoryCatalog, Network, NodeLink, Surroundings, Wire, check_catalog,
};

/// The calls that the S3 front makes on a back end, if it has them.
pub fn private_chunks(backend: &dyn Chunks) -> Option<Arc<dyn PrivateChunks>> {
    backend.private(Private(()))
}
