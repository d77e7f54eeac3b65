//! Connection strings, `PG*` variables and files, with the meaning that libpq gives them.
//!
//! The parser of `tokio_postgres` refuses most parameters of TLS, and reads no variable or file.

mod parameters;
mod passfile;
mod servers;
mod syntax;
mod tls;
mod verifier;

pub use parameters::{Environment, Parameters, process_environment};
pub use servers::{Route, Server};
pub use tls::Tls;
