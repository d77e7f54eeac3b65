//! Options of the calls on chunks.

pub use zone_alloc::Lifetime;

use super::{Attributes, Batch, Condition, Namespace, Result, Version, limits};

/// Where an upload's bytes go in their chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Position {
    /// They are the whole chunk.
    Replace,
    /// After a chunk of this length.
    Append(u64),
    /// Over the chunk's bytes from this offset on.
    Overwrite(u64),
}

impl Position {
    pub fn offset(self) -> u64 {
        match self {
            Self::Replace => 0,
            Self::Append(at) | Self::Overwrite(at) => at,
        }
    }
}

/// Options of a put, an append or a write at an offset. The default is durable and unconditional.
#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    pub(crate) condition: Condition,
    pub(crate) buffered: bool,
    pub(crate) lifetime: Lifetime,
    pub(crate) attributes: Attributes,
    pub(crate) length_hint: Option<u64>,
    pub(crate) batch: Batch,
}

impl PutOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes only if `condition` holds at the commit.
    pub fn condition(mut self, condition: Condition) -> Self {
        self.condition = condition;
        self
    }

    /// Acknowledges from memory, with a token for `flush`.
    pub fn buffered(mut self, buffered: bool) -> Self {
        self.buffered = buffered;
        self
    }

    /// Keeps the chunk among others that will be deleted at about the same time.
    pub fn lifetime(mut self, lifetime: Lifetime) -> Self {
        self.lifetime = lifetime;
        self
    }

    /// Stores a name and value with the chunk. All but a put add to those that the chunk has.
    pub fn attribute(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }

    /// Says how many bytes a stream will bring, so that a write that cannot fit is refused at once.
    /// No space is set aside for bytes that have not arrived, so the pool may still fill up meanwhile.
    pub fn length_hint(mut self, length: u64) -> Self {
        self.length_hint = Some(length);
        self
    }

    /// Commits together with a batch, or not at all. A batch is always durable, so such a write
    /// is not buffered.
    pub fn batch(mut self, batch: Batch) -> Self {
        self.batch = batch;
        self
    }

    pub(crate) fn check_limits(
        &self,
        namespace: Namespace,
        key: &str,
        position: Position,
    ) -> Result<()> {
        namespace.check_key(key)?;
        namespace.check_attributes(&self.attributes)?;
        limits::check_length((position.offset()).saturating_add(self.length_hint.unwrap_or(0)))?;
        self.batch.check_limits(namespace, Some(key))
    }
}

/// Options of a get. The default reads all of the current version.
#[derive(Clone, Debug, Default)]
pub struct GetOptions {
    pub(crate) offset: u64,
    pub(crate) length: Option<u64>,
    pub(crate) if_version: Option<Version>,
}

impl GetOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts at this byte. The chunk's length is a valid offset, and gives no bytes.
    pub fn offset(mut self, offset: u64) -> Self {
        self.offset = offset;
        self
    }

    /// Stops after this many bytes, or at the end of the chunk.
    pub fn length(mut self, length: u64) -> Self {
        self.length = Some(length);
        self
    }

    /// Reads only if the chunk is at this version.
    pub fn if_version(mut self, version: Version) -> Self {
        self.if_version = Some(version);
        self
    }
}

/// Options of a delete. The default is unconditional.
#[derive(Clone, Debug, Default)]
pub struct DeleteOptions {
    pub(crate) if_version: Option<Version>,
}

impl DeleteOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Deletes only if the chunk is at this version.
    pub fn if_version(mut self, version: Version) -> Self {
        self.if_version = Some(version);
        self
    }
}

/// Options of a listing. The default is the first full page of all chunks.
#[derive(Clone, Debug)]
pub struct ListOptions {
    pub(crate) prefix: String,
    pub(crate) start_after: Option<String>,
    pub(crate) limit: usize,
    pub(crate) lost_only: bool,
    /// Empty for none.
    pub(crate) delimiter: String,
}

impl Default for ListOptions {
    fn default() -> Self {
        Self {
            prefix: String::new(),
            start_after: None,
            limit: limits::PAGE_CHUNKS_MAX,
            lost_only: false,
            delimiter: String::new(),
        }
    }
}

impl ListOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lists only keys that start with `prefix`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Lists only keys and common prefixes after this: pass [`Page::next`](crate::Page::next).
    pub fn start_after(mut self, key: impl Into<String>) -> Self {
        self.start_after = Some(key.into());
        self
    }

    /// Lists a *common prefix* in place of the keys that hold `delimiter` after the prefix. It is
    /// their start, up to and including that delimiter. With `/`, they are like directories.
    pub fn delimiter(mut self, delimiter: impl Into<String>) -> Self {
        self.delimiter = delimiter.into();
        self
    }

    /// Returns at most this many chunks and common prefixes, from 1 to [`limits::PAGE_CHUNKS_MAX`].
    pub fn limit(mut self, limit: usize) -> Self {
        self.limit = limit.clamp(1, limits::PAGE_CHUNKS_MAX);
        self
    }

    /// Lists only chunks that are known to be beyond repair. Without a prefix, that includes the
    /// chunks of S3 objects, whose keys `s3::describe` makes readable.
    pub fn lost_only(mut self, lost_only: bool) -> Self {
        self.lost_only = lost_only;
        self
    }
}
