//! The time of a call, by the host's clock and by the store's.

use super::Backend;
use super::record::{Micros, micros_of};
use crate::Clocks;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The earlier of the two clocks. Locks end and objects expire by it.
    pub earlier: Micros,
    /// The later of the two. Periods start at it, so a host that is behind shortens none.
    pub later: Micros,
    /// The time that clients see: the host's, unless that is a day or more behind the store's.
    pub shown: Micros,
    /// The host's clock, which a client that names a date is expected to agree with.
    pub host: Micros,
}

impl Now {
    pub fn of(backend: &Backend) -> Self {
        backend.clocks().into()
    }
}

impl From<Clocks> for Now {
    fn from(clocks: Clocks) -> Self {
        let host = micros_of(clocks.host.into());
        let store = micros_of(clocks.store.into());
        let later = host.max(store);
        Self {
            earlier: host.min(store),
            later,
            shown: if clocks.agree() { host } else { later },
            host,
        }
    }
}
