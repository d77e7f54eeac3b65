//! Policies that place stripes in zones.

/// How long a chunk is expected to live. Chunks with different hints do not share a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Lifetime {
    /// Soon deleted or overwritten.
    Short,
    /// Not known.
    #[default]
    Medium,
    /// Kept.
    Long,
}

/// A placement policy.
pub trait Allocator: Send + 'static {}

/// Keeps about one zone open per drive.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Fill {}
impl Allocator for Fill {}

/// Gives each new chunk a different open segment.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Spread {}
impl Allocator for Spread {}
