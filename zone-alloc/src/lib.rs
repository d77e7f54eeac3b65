//! Policies that place stripes in zones, and the accounting of free zones.
//!
//! An [`Allocator`] does no I/O. The store asks it three questions and checks each answer: one
//! that breaks a rule is replaced with [`Fill`]'s, so a policy can cost speed but never data.

mod domains;
mod fill;
mod free;
mod members;
mod policy;
mod spread;

pub use domains::placeable_in_domains;
pub use fill::Fill;
pub use free::{FreeZones, placeable_segments};
pub use members::pick_zones;
pub use policy::{
    Allocator, Buffer, Candidate, Lifetime, OpenSegment, Placement, SegmentRequest, ZoneAddress,
    ZoneRequest,
};
pub use spread::Spread;
