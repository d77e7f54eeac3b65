//! Free space and its reserves, and where new segments and stripes go.
//! It takes the drives and the segments as arguments.

mod capacity;
mod choosing;
mod listing;
mod load;
mod opening;
mod overlap;
mod placer;
#[cfg(test)]
mod tests;
mod zone_map;

pub use capacity::{Capacity, Space, capacity_bytes};
pub use choosing::{Choice, LastWrite, Writer};
pub use opening::{
    NotOpened, avoids_any, has_avoided_member, has_outgrown_reserve, unfit_open_segments,
};
pub use overlap::Group;
pub use placer::Placer;
pub use zone_map::ZoneMap;
