//! Reading a range of one version, which may lie in thousands of chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;

use super::Backend;
use super::history::History;
use super::names::{ObjectName, describe};
use super::parts::PartList;
use super::version::Stored;
use crate::api::Private;
use crate::private::{Found, Hold, Purpose};
use crate::s3::error::Result;
use crate::{ChunkDownload, Error, ErrorKind, GetOptions, Source};

/// This many parts are read at once, so that their seeks overlap.
const PARTS_AT_ONCE: usize = 3;

/// A version whose bytes can be found. If it has parts, they stay until this is dropped.
#[derive(Clone)]
pub struct Opened {
    pub name: ObjectName,
    pub stored: Stored,
    parts: Option<(String, PartList, Hold)>,
}

/// A range of one chunk.
struct Span {
    key: String,
    range: Range<u64>,
    /// Absent for a part, which never changes.
    found: Option<Found>,
}

impl Opened {
    /// It is a race if the version has moved or gone.
    pub async fn new(backend: &Backend, name: &ObjectName, stored: Stored) -> Result<Self> {
        stored.check_readable()?;
        let mut parts = None;
        if let Some(id) = stored.value.parts.as_ref().map(|parts| parts.id.clone()) {
            // If the list is still there after this, the parts were not garbage before it.
            let hold = backend.hold(&name.parts(&id)).await?;
            parts = Some((id, PartList::read(backend, &stored).await?, hold));
        }
        Ok(Self {
            name: name.clone(),
            stored,
            parts,
        })
    }

    /// The number and the size of each part. There are none if the object was put whole.
    pub fn parts(&self) -> impl Iterator<Item = (u32, u64)> + Clone + Send + use<> {
        let list = self.parts.as_ref().map(|(_, list, _)| list.clone());
        list.unwrap_or_default().into_parts()
    }

    pub fn part_key(&self, number: u32) -> String {
        self.name
            .part(self.parts.as_ref().map_or("", |(id, ..)| id), number)
    }

    fn spans(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Span> + Send> {
        let Some((id, _, hold)) = &self.parts else {
            let key = self.stored.chunk.key.clone();
            let found = Some(self.stored.found());
            return Box::new(std::iter::once(Span { key, range, found }));
        };
        let name = self.name.clone();
        let id = id.clone();
        let hold = hold.clone();
        let mut end = 0;
        Box::new(self.parts().filter_map(move |(number, size)| {
            let _hold = &hold;
            let start = end;
            end += size;
            let range = range.start.clamp(start, end) - start..range.end.clamp(start, end) - start;
            (!range.is_empty()).then(|| Span {
                key: name.part(&id, number),
                range,
                found: None,
            })
        }))
    }

    /// What a compose takes to make a chunk of `range`.
    pub fn sources(&self, range: Range<u64>) -> impl Iterator<Item = Source> + use<> {
        self.spans(range).map(|Span { key, range, found }| {
            let source = Source::new(key)
                .offset(range.start)
                .length(range.end - range.start);
            let version = found.map(|found| found.info.version);
            version.into_iter().fold(source, Source::if_version)
        })
    }

    /// It is a race if the version was put whole, and has moved or gone.
    pub async fn read(&self, backend: Arc<Backend>, range: Range<u64>) -> Result<Reading> {
        let mut reading = Reading {
            backend,
            name: self.name.clone(),
            id: self.stored.value.id.clone(),
            unread: self.spans(range),
            open: VecDeque::new(),
        };
        reading.open_more().await?;
        Ok(reading)
    }
}

pub struct Reading {
    backend: Arc<Backend>,
    name: ObjectName,
    /// Of the version.
    id: String,
    /// It also holds the parts.
    unread: Box<dyn Iterator<Item = Span> + Send>,
    /// Each download, and what it has yet to give.
    open: VecDeque<(Box<dyn ChunkDownload>, Span)>,
}

async fn open(backend: &Backend, span: &Span) -> crate::Result<Box<dyn ChunkDownload>> {
    if let Some(found) = &span.found {
        return found.download(backend, span.range.clone()).await;
    }
    let options = GetOptions::new()
        .offset(span.range.start)
        .length(span.range.end - span.range.start);
    let download = backend.get_stream(&span.key, options).await;
    download.map_err(|error| part_failure(error, &format!("the part {}", describe(&span.key))))
}

/// The parts of an [`Opened`] version are held. So one that is not found is lost, and has lost no race.
pub fn part_failure(error: Error, part: &str) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::new(
            ErrorKind::DataLoss,
            format!("{part} is lost; put the object again, or delete it"),
        ),
        _ => error,
    }
}

impl Reading {
    async fn open_more(&mut self) -> crate::Result<()> {
        while self.open.len() < PARTS_AT_ONCE
            && let Some(span) = self.unread.next()
        {
            self.open
                .push_back((open(&*self.backend, &span).await?, span));
        }
        Ok(())
    }

    /// The next piece, of `bytes_max` at most. It is a slice of a larger buffer.
    pub async fn next(&mut self, bytes_max: usize) -> Result<Option<Bytes>> {
        let mut was_aborted = false;
        while let Some((download, span)) = self.open.front_mut() {
            download.limit_pieces(Private(()), bytes_max);
            match download.try_next().await {
                Ok(Some(piece)) => {
                    span.range.start += piece.len() as u64;
                    return Ok(Some(piece));
                }
                Ok(None) => {
                    self.open.pop_front();
                    self.open_more().await?;
                }
                // The download held up the cleaner while it waited for its turn or its client.
                Err(error)
                    if error.kind() == ErrorKind::Aborted
                        && !std::mem::replace(&mut was_aborted, true) =>
                {
                    if span.found.is_some() {
                        // The version may have moved to another chunk meanwhile.
                        let backend = &*self.backend;
                        let id = Some(self.id.as_str());
                        let history =
                            History::load_to_read(backend, &self.name, id, Purpose::Download)
                                .await?;
                        let stored = history.find(backend, &self.id).await?.ok_or(error)?;
                        span.found = Some(stored.found());
                    }
                    *download = open(&*self.backend, span).await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }
}
