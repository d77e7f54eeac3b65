//! The segment table: where each segment lies, which are being written, and how well each is
//! protected. It knows no keys, and takes the drives as an argument.

mod codes;
mod gathered;
mod given_up;
mod holes;
mod invariants;
mod last_writes;
mod layout;
mod margins;
mod needs;
mod open_segment;
mod protection;
mod records;
mod retired;
mod state;
mod sweep;
mod table;
mod writing;

pub use gathered::{Logged, Room, SealedStripes};
pub use layout::{Layout, Member, Segment};
pub use needs::{RepairRoom, Urgency};
pub use open_segment::{Lane, OpenSegment, SegmentWriter};
pub use state::Segments;
pub use writing::OpenCounts;
