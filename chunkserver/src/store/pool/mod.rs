//! Drives, the segments on them, and free space. The pool knows no keys.

mod drive;
mod drive_changes;
mod drives;
mod holes;
mod invariants;
mod layout;
mod members;
mod needs;
mod open_segment;
mod opening;
mod protection;
mod records;
mod retired;
mod space;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod writing;
mod zone_map;

pub use drive::Drive;
pub use drives::Drives;
pub use layout::{Layout, Member, Segment};
pub use open_segment::{Lane, Logged, OpenSegment, SealedStripe, SegmentWriter};
pub use opening::NotOpened;
pub use space::Space;
pub use state::Pool;
