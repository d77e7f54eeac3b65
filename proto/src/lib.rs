//! The gRPC interface of chunkserver, generated from the `.proto` files in `chunkserver/v1`.
//!
//! Most Rust programs want `chunkserver::Client`, which adds CRCs and typed errors to these stubs.
//!
//! Any message may gain fields in a later release, so end a struct literal with
//! `..Default::default()`.

/// The package `chunkserver.v1`.
pub mod v1 {
    tonic::include_proto!("chunkserver.v1");

    /// The package and its imports, as an encoded `google.protobuf.FileDescriptorSet`.
    pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
