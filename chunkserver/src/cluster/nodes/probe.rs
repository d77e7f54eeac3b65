//! The small calls on one node: asking how it is, and reading and writing its note of the log.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::link::NodeLink;
use crate::cluster::format::log::Note;
use crate::cluster::format::names::Names;
use crate::{Batch, Compose, Condition, Error, ErrorKind, Health, ListOptions, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A node's whole status is costlier than a probe.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);

/// What a probe has found.
#[derive(Clone, Copy, Default)]
pub struct Probe {
    pub notes: Notes,
    pub writable_bytes: u64,
    pub has_unreadable_data: bool,
    pub capacity_bytes: u64,
    /// The size of all its drives.
    pub drive_bytes: u64,
    pub health: Health,
}

/// The chunks that a cluster keeps on a node about itself.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Notes {
    /// A condition on the pool's tag, which holds only at this node's pool.
    pub(super) is_own_pool: Condition,
    /// A condition on the note.
    is_unchanged: Condition,
    pub note: Note,
    pub has_question: bool,
}

pub struct Prober {
    /// An error if this gateway's credentials do not fit the URL.
    link: Result<Arc<dyn NodeLink>>,
    names: Names,
    pub(super) tag_key: String,
    /// A node that refuses this process's writes counts as away.
    must_write: bool,
    /// The last probe that took the whole status, and when.
    full: Mutex<Option<(Probe, Instant)>>,
    last_note: Mutex<Note>,
}

pub fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl Prober {
    pub fn new(
        link: Result<Arc<dyn NodeLink>>,
        names: Names,
        tag_key: String,
        must_write: bool,
    ) -> Self {
        Self {
            link,
            names,
            tag_key,
            must_write,
            full: Mutex::default(),
            last_note: Mutex::default(),
        }
    }

    /// A link that does not wait behind shards.
    pub fn link(&self) -> Result<&dyn NodeLink> {
        (self.link.as_deref()).map_err(|error| unavailable(error.to_string()))
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let url = self.link()?.url();
        let outcome = timeout(TIMEOUT, call).await;
        outcome.unwrap_or_else(|_| Err(unavailable(format!("no answer from {url} in {TIMEOUT:?}"))))
    }

    /// The note that was read last. It is kept while the node is away.
    pub fn last_note(&self) -> Note {
        *self.last_note.lock()
    }

    pub async fn read_notes(&self) -> Result<Notes> {
        let link = self.link()?;
        let url = link.url();
        let options = ListOptions::new().prefix(self.names.notes());
        let page = self.in_time(link.list(options)).await?;
        let find = |key: &str| page.chunks.iter().find(|chunk| chunk.key == key);
        let tag = find(&self.tag_key).ok_or_else(|| {
            unavailable(format!(
                "{url} serves another pool, or one that has lost the chunk {}",
                self.tag_key
            ))
        })?;
        let chunk = find(&self.names.note());
        let note = chunk.map_or(Ok(Note::default()), |chunk| Note::of(chunk, url))?;
        *self.last_note.lock() = note;
        Ok(Notes {
            is_own_pool: Condition::IfVersion(tag.version),
            is_unchanged: chunk.map_or(Condition::IfAbsent, |chunk| {
                Condition::IfVersion(chunk.version)
            }),
            note,
            has_question: find(&self.names.question()).is_some(),
        })
    }

    fn own_batch(&self, seen: &Notes) -> Batch {
        Batch::new().check(&self.tag_key, seen.is_own_pool)
    }

    /// `ConditionFailed` if the node's note is no longer the one that was `seen`.
    pub async fn write_note(&self, seen: &Notes, note: Note) -> Result<()> {
        let compose = note.compose().condition(seen.is_unchanged);
        let batch = self.own_batch(seen).compose(self.names.note(), compose);
        self.link()?.batch(batch).await?;
        *self.last_note.lock() = note;
        Ok(())
    }

    pub async fn put_question(&self, seen: &Notes) -> Result<()> {
        let batch = self
            .own_batch(seen)
            .compose(self.names.question(), Compose::new());
        self.in_time(self.link()?.batch(batch)).await.map(drop)
    }

    pub async fn delete_question(&self, seen: &Notes) -> Result<()> {
        let batch = self
            .own_batch(seen)
            .delete(self.names.question(), Condition::Always);
        self.in_time(self.link()?.batch(batch)).await.map(drop)
    }

    pub async fn probe(&self) -> Result<Probe> {
        self.in_time(async {
            let notes = self.read_notes().await?;
            let full = *self.full.lock();
            // A node that takes writes again is to be used at once.
            let is_current = |(probe, taken): &(Probe, Instant)| {
                probe.health != Health::ReadOnly && taken.elapsed() < STATUS_INTERVAL
            };
            let full = match full.filter(is_current) {
                Some((probe, _)) => probe,
                None => self.read_status(&notes).await?,
            };
            let info = self.link()?.info().await?;
            Ok(Probe {
                notes,
                writable_bytes: info.writable_bytes,
                has_unreadable_data: info.has_unreadable_data,
                ..full
            })
        })
        .await
    }

    async fn read_status(&self, notes: &Notes) -> Result<Probe> {
        let link = self.link()?;
        // A batch that only checks needs the write role, and writes nothing.
        if self.must_write
            && let Ok(Err(error)) = timeout(TIMEOUT / 5, link.batch(self.own_batch(notes))).await
            && error.kind() == ErrorKind::PermissionDenied
        {
            return Err(error);
        }
        let status = link.status().await?;
        let drives = status.drives.iter();
        let probe = Probe {
            capacity_bytes: status.capacity_bytes,
            drive_bytes: drives
                .map(|drive| u64::from(drive.zones) * drive.zone_bytes)
                .sum(),
            health: status.health,
            ..Probe::default()
        };
        *self.full.lock() = Some((probe, Instant::now()));
        Ok(probe)
    }
}
