//! The nodes as a gateway sees them.

mod link;
mod node;
mod view;

pub use link::{Grpc, Network, NodeLink};
pub use node::{Node, NodeWatch, unavailable};
pub use view::{Member, View};
