//! The drives: their roots, their table, their failure domains, and which of their zones are free.
//! Of a segment they know only its id.

mod changes;
mod departures;
mod destinations;
mod domains;
mod drive;
mod members;
pub mod old_copy;
pub mod probe;
pub mod quorum;
pub mod root_zones;
mod sizing;
mod table;
mod zones;

pub use departures::Departure;
pub use destinations::Fit;
pub use domains::Tally;
pub use drive::Drive;
pub use members::Members;
pub use sizing::Sizing;
pub use table::Drives;
