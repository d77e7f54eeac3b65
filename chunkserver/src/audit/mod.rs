//! The audit log: a file with a line of JSON for each S3 request and each call of an admin.
//!
//! No request waits for the file. Lines go through a bounded queue to a thread that writes them.
//! When the queue is full, lines are counted as lost, and the file later says how many.

mod file;
mod queue;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use self::file::LogFile;
pub(crate) use self::queue::Origin;
use self::queue::{Queue, encode};
use crate::Result;
use crate::api::invalid;

/// Clones share one file. Its thread ends when the last is dropped.
#[derive(Clone)]
pub(crate) struct AuditLog(Arc<Sender>);

struct Sender(Arc<Queue>);

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl AuditLog {
    /// Appends to the file, which is created for its owner alone if it is absent.
    pub fn open(path: &Path) -> Result<Self> {
        let unusable = |error: std::io::Error| {
            let message = format!("cannot use {} as the audit log: {error}", path.display());
            invalid(message).caused_by(error)
        };
        let file = LogFile::open(path).map_err(unusable)?;
        file.check_holds_only_lines().map_err(unusable)?;
        let queue = Arc::new(Queue::default());
        writer::start(file, queue.clone()).map_err(unusable)?;
        Ok(Self(Arc::new(Sender(queue))))
    }

    fn queue(&self) -> &Queue {
        &self.0.0
    }

    /// Adds a line with the time and the fields of `event`.
    pub fn add(&self, event: &impl Serialize, origin: Origin) {
        self.queue().push(&encode(event), origin);
    }

    /// Later lines go to the file that now has the log's path.
    pub fn reopen(&self) {
        self.queue().ask_to_reopen();
    }

    /// Why lines are not reaching the file, if they are not.
    pub fn trouble(&self) -> Option<String> {
        self.queue().trouble()
    }

    /// How many lines have found the queue full.
    pub fn lost_lines(&self) -> u64 {
        self.queue().lost_lines()
    }

    /// Blocks until all lines are in the file. Returns false if that takes longer than `patience`.
    pub fn flush(&self, patience: Duration) -> bool {
        self.queue().wait_until_empty(patience)
    }
}
