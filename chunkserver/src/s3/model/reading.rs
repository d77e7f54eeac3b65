//! Reading a range of one version, which may lie in thousands of chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use itertools::Itertools;

use super::Backend;
use super::data_keys::Unlocked;
use super::history::History;
use super::names::{ObjectName, describe};
use super::parts::PartList;
use super::version::Stored;
use crate::api::Private;
use crate::private::{Found, Hold, Purpose};
use crate::runtime::sizes::FRAME_BYTES;
use crate::s3::cipher::DataKey;
use crate::s3::cipher::frames::{self, Opener};
use crate::s3::error::Result;
use crate::{ChunkDownload, ChunkInfo, Error, ErrorKind, GetOptions, Source};

/// This many parts are read at once, so that their seeks overlap.
const PARTS_AT_ONCE: usize = 3;

/// A version whose bytes can be found. If it has parts, they stay until this is dropped.
#[derive(Clone)]
pub struct Opened {
    pub name: ObjectName,
    pub stored: Stored,
    parts: Option<(String, PartList, Hold)>,
    /// An encrypted version can be read only once this is set.
    pub unlocked: Option<Unlocked>,
}

/// A range of one chunk.
struct Span {
    key: String,
    range: Range<u64>,
    /// How many of the object's bytes the chunk holds.
    size: u64,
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
            unlocked: None,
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
            let size = self.stored.size();
            return Box::new(std::iter::once(Span {
                key,
                range,
                size,
                found,
            }));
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
                size,
                found: None,
            })
        }))
    }

    /// The data key of `range`, if that is all of one encrypted chunk, which can then be shared.
    pub async fn key_of_whole(
        &self,
        backend: &Backend,
        range: Range<u64>,
    ) -> Result<Option<DataKey>> {
        let span = self.spans(range).exactly_one().ok();
        let span = span.filter(|span| span.range == (0..span.size));
        let Some((span, unlocked)) = span.zip(self.unlocked.as_ref()) else {
            return Ok(None);
        };
        let chunk = match &span.found {
            Some(found) => found.info.clone(),
            None => (backend.stat(&span.key).await).map_err(|error| span.part_failure(error))?,
        };
        Ok(Some(span.data_key(unlocked, &chunk)?))
    }

    /// What a compose takes to make a chunk of `range`. Encrypted chunks are taken whole.
    pub fn sources(&self, range: Range<u64>) -> impl Iterator<Item = Source> + use<> {
        let is_encrypted = self.stored.value.encryption.is_some();
        self.spans(range).map(move |span| {
            let mut source = Source::new(span.key);
            if !is_encrypted {
                let Range { start, end } = span.range;
                source = source.offset(start).length(end - start);
            }
            let version = span.found.map(|found| found.info.version);
            version.into_iter().fold(source, Source::if_version)
        })
    }

    /// It is a race if the version was put whole, and has moved or gone.
    pub async fn read(&self, backend: Arc<Backend>, range: Range<u64>) -> Result<Reading> {
        require!(
            self.unlocked.is_some() == self.stored.value.encryption.is_some(),
            InternalError,
            "an encrypted object cannot be read without its key"
        );
        let mut reading = Reading {
            unlocked: self.unlocked.clone(),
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
    unlocked: Option<Unlocked>,
    /// Each download, what it has yet to give, and what decrypts that.
    open: VecDeque<(Box<dyn ChunkDownload>, Span, Option<Opener>)>,
}

impl Span {
    fn part_failure(&self, error: Error) -> Error {
        part_failure(error, &format!("the part {}", describe(&self.key)))
    }

    fn data_key(&self, unlocked: &Unlocked, chunk: &ChunkInfo) -> crate::Result<DataKey> {
        let key = match self.found {
            Some(_) => unlocked.object_key(chunk)?,
            None => unlocked.part_key(chunk)?,
        };
        if key.size != self.size {
            let message = format!(
                "{} is not the part that its object lists",
                describe(&self.key)
            );
            return Err(Error::new(ErrorKind::DataLoss, message));
        }
        Ok(key)
    }
}

async fn open(backend: &Backend, span: &Span) -> crate::Result<Box<dyn ChunkDownload>> {
    if let Some(found) = &span.found {
        return found.download(backend, span.range.clone()).await;
    }
    let options = GetOptions::new()
        .offset(span.range.start)
        .length(span.range.end - span.range.start);
    let download = backend.get_stream(&span.key, options).await;
    download.map_err(|error| span.part_failure(error))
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
            && let Some(mut span) = self.unread.next()
        {
            let wanted = span.range.clone();
            if self.unlocked.is_some() {
                span.range = frames::covering(&wanted, span.size);
            }
            let download = open(&*self.backend, &span).await?;
            let key = (self.unlocked.as_ref()).map(|key| span.data_key(key, download.chunk()));
            let opener = key.transpose()?.map(|key| Opener::new(&key, wanted));
            self.open.push_back((download, span, opener));
        }
        Ok(())
    }

    /// The next piece, of `bytes_max` at most. It is a slice of a larger buffer. A decrypted piece
    /// may be longer by a frame.
    pub async fn next(&mut self, mut bytes_max: usize) -> Result<Option<Bytes>> {
        if self.unlocked.is_some() {
            // The decrypted copy is outside the memory budget, so it must be small.
            bytes_max = bytes_max.min(FRAME_BYTES);
        }
        let mut was_aborted = false;
        while let Some((download, span, opener)) = self.open.front_mut() {
            download.limit_pieces(Private(()), bytes_max);
            match download.try_next().await {
                Ok(Some(piece)) => {
                    span.range.start += piece.len() as u64;
                    let Some(opener) = opener else {
                        return Ok(Some(piece));
                    };
                    let plain = opener.open(&piece)?;
                    if !plain.is_empty() {
                        return Ok(Some(plain));
                    }
                    was_aborted = false;
                }
                Ok(None) => {
                    opener.iter().try_for_each(Opener::finish)?;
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
