//! Keeps a process from using a server of the catalog that it has not compared with the nodes.

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::errors::catalog_unavailable;
use crate::Result;
use crate::api::Basis;
use crate::cluster::watched::Watched;

#[derive(Default)]
pub struct Gate {
    /// A process that changes nothing may use any server.
    pub is_read_only: bool,
    /// The server that was checked last, and why it is refused if it is.
    verdict: Watched<Option<(Basis, Result<()>)>>,
    check_wanted: Notify,
}

impl Gate {
    pub fn new(is_read_only: bool) -> Self {
        Self {
            is_read_only,
            ..Self::default()
        }
    }

    /// False if the server has yet to be checked. An error if it is refused.
    pub fn admits(&self, server: Basis) -> Result<bool> {
        self.verdict.look(|last| match last {
            _ if self.is_read_only => Ok(true),
            Some((checked, verdict)) if *checked == server => verdict.clone().map(|()| true),
            _ => Ok(false),
        })
    }

    pub fn decide(&self, server: Basis, verdict: Result<()>) {
        self.verdict.replace(Some((server, verdict)));
    }

    pub fn ask_for_check(&self) {
        self.check_wanted.notify_one();
    }

    pub async fn check_wanted(&self) {
        self.check_wanted.notified().await;
    }

    /// Asks for a check, and waits for the next verdict.
    pub async fn next_verdict(&self, deadline: Instant) -> Result<()> {
        let next = self.verdict.changed();
        self.ask_for_check();
        timeout_at(deadline, next).await.map_err(|_| {
            catalog_unavailable("it has started anew, and could not be compared with the nodes yet")
        })
    }
}
