//! Which drives may take a member of a segment that is rebuilt or moved.

use super::domains::Tally;
use super::drive::Drive;
use super::table::Drives;
use crate::DriveId;

/// How a drive suits a member, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// Its domain holds this many of the other members, which is within the limit.
    Beside(usize),
    /// Its domain would have more members than the limit allows.
    Crowded,
    /// It holds another member, or its zones are too small.
    Impossible,
}

impl Drives {
    /// Judges drives for the member `index` of a segment of `length` with `parity_shards`, whose
    /// members lie on `drives`.
    pub fn fit_for<'a>(
        &self,
        drives: &'a [Option<DriveId>],
        index: usize,
        length: u64,
        parity_shards: usize,
    ) -> impl Fn(&Drive) -> Fit + use<'a> {
        let others = move || {
            let others = drives
                .iter()
                .enumerate()
                .filter(move |&(other, _)| other != index);
            others.filter_map(|(_, &id)| id)
        };
        let tally: Tally = others().filter_map(|id| self.get(id)).collect();
        let members_max = if self.has_domain_limit() {
            parity_shards
        } else {
            usize::MAX
        };
        move |drive| match tally.beside(drive) {
            _ if drive.record.zone_bytes < length || others().any(|id| id == drive.id()) => {
                Fit::Impossible
            }
            members if members >= members_max => Fit::Crowded,
            members => Fit::Beside(members),
        }
    }
}
