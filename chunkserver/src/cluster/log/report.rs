//! Reading and changing the log's state in the catalog.

use crate::Result;
use crate::api::Basis;
use crate::cluster::catalog::{LogReport, catalog_unavailable, has_restarted};
use crate::cluster::format::log::{LogState, Note, Position, first_of_home};
use crate::cluster::shared::Shared;

const TRIES_MAX: usize = 8;

impl LogReport {
    /// Whether a record is in the catalog's history, or has been overruled by it.
    pub fn has_record(&self, position: Position) -> bool {
        position.number < first_of_home(self.state.home)
            || position.number <= self.state.settled
            || self.known.contains(&position)
    }

    pub fn knows(&self, note: Note) -> bool {
        note.home <= self.state.home && self.has_record(note.position)
    }
}

/// A report that can judge the notes which were read last. Fails unless its server is admitted.
pub async fn read_report(shared: &Shared) -> Result<LogReport> {
    let notes = shared.view().last_notes();
    let numbers = Vec::from_iter(notes.values().map(|note| note.position.number));
    let report = shared.catalog.log_report(&numbers).await?;
    match shared.gate.admits(report.at.server)? {
        true => Ok(report),
        false => Err(has_restarted()),
    }
}

/// Changes the state on `server`. `change` is called again if another gateway was first.
pub async fn update_state(
    shared: &Shared,
    server: Basis,
    change: impl Fn(&mut LogState),
) -> Result<()> {
    for _ in 0..TRIES_MAX {
        let LogReport { at, state: old, .. } = read_report(shared).await?;
        if at.server != server {
            return Err(has_restarted());
        }
        let mut new = old.clone();
        change(&mut new);
        if new == old || shared.catalog.save_log(at, &old, &new).await? {
            return Ok(());
        }
    }
    Err(catalog_unavailable(
        "other gateways keep changing the state of its log",
    ))
}
