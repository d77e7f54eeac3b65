//! The gRPC interface of chunkserver.
