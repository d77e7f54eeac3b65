//! The nodes as a gateway sees them.

mod choice;
mod lag;
mod link;
mod node;
mod probe;
mod quorum;
mod space;
mod view;

pub use lag::TimedWrite;
pub use link::{Grpc, Network, NodeLink, Protected};
pub use node::{Node, NodeWatch};
pub use probe::{Notes, Probe, unavailable};
pub use view::{LOG_BYTES_MIN, Member, View};
