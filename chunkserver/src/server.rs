//! Serves a [`Store`](crate::Store) or a cluster over gRPC and S3, with metrics and a status page beside it.
//!
//! ```no_run
//! use chunkserver::server::{Server, ServerOptions};
//!
//! # async fn example(store: chunkserver::Store) -> chunkserver::Result<()> {
//! let server = Server::bind(ServerOptions::new().listen("127.0.0.1:0")).await?;
//! println!("listening on {}", server.url());
//! let shutdown = async { tokio::signal::ctrl_c().await.unwrap() };
//! server.serve(store.clone(), shutdown).await?;
//! store.close().await
//! # }
//! ```

#[cfg(feature = "s3")]
pub use crate::daemon::S3Options;
pub use crate::daemon::{DEFAULT_ADDRESS, Reloader, Server, ServerOptions};
pub use crate::grpc::server::Role;
