//! Drives, the segments on them, and free space. The pool knows no keys.

mod choosing;
mod departures;
mod destinations;
mod domains;
mod drive;
mod drive_changes;
mod drives;
mod given_up;
mod holes;
mod invariants;
mod last_writes;
mod layout;
mod listing;
mod members;
mod needs;
mod open_segment;
mod opening;
mod overlap;
mod protection;
mod records;
mod retired;
mod sizing;
mod space;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod writing;
mod zone_map;

pub use choosing::{Choice, LastWrite};
pub use departures::Departure;
pub use destinations::Fit;
pub use drive::Drive;
pub use drives::Drives;
pub use layout::{Layout, Member, Segment};
pub use needs::RepairRoom;
pub use open_segment::{Lane, Logged, OpenSegment, SealedStripe, SegmentWriter};
pub use opening::NotOpened;
pub use overlap::Group;
pub use sizing::Sizing;
pub use space::Space;
pub use state::Pool;
