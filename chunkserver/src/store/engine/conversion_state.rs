//! What the engine keeps of a change of the pool's code. The segment table has the rest.

use tokio::time::Instant;

#[derive(Default)]
pub struct Conversion {
    /// When this run of the store took it up, and the bytes of the outdated segments then.
    pub(super) began: Option<(Instant, u64)>,
    /// A change waits until the cleaner has made this many segments free.
    pub(super) awaited_segments: u64,
}
