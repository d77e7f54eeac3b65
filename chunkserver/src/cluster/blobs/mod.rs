//! Reading and writing the shards of blobs.

mod reader;
mod streams;
mod writer;

pub use reader::{Reader, Source};
pub use streams::rebuild;
pub use writer::{NewBlob, Writer};
