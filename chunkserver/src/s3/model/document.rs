//! The settings of a bucket that are too long to be read with each request, such as its policy.
//!
//! Each is text in a record of its own, and the bucket's record holds that text's digest. So a
//! server knows from the bucket alone whether what it has cached still holds, also after a restore.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use s3s::crypto::{Checksum, Sha256};
use serde::{Deserialize, Serialize};

use super::Backend;
use super::bucket::{self, Bucket, Settings};
use super::names::Kind;
use super::record::{self, Record, holding};
use crate::api::{Namespace, Priority};
use crate::private::{Found, Purpose};
use crate::s3::error::{Refusal, Result};
use crate::{Batch, Compose, Condition};

const DIGEST_BYTES: usize = 16;
/// For each topic.
const CACHED_BUCKETS_MAX: usize = 1024;

#[derive(Clone, Copy)]
pub enum Topic {
    Policy,
    Cors,
}

#[derive(Serialize, Deserialize)]
pub struct Document {
    pub text: String,
}

impl Document {
    pub fn digest(&self) -> String {
        hex::encode(&Sha256::checksum(self.text.as_bytes())[..DIGEST_BYTES])
    }

    /// Whether a record can hold it.
    pub fn fits(&self) -> bool {
        let attributes = record::attributes(self);
        Namespace::Private.check_attributes(&attributes).is_ok()
    }
}

impl Topic {
    pub const ALL: [Self; 2] = [Self::Policy, Self::Cors];

    pub fn kind(self) -> Kind {
        match self {
            Self::Policy => Kind::Policy,
            Self::Cors => Kind::Cors,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Cors => "CORS configuration",
        }
    }

    fn digest(self, settings: &Settings) -> Option<&String> {
        match self {
            Self::Policy => settings.policy.as_ref(),
            Self::Cors => settings.cors.as_ref(),
        }
    }

    pub fn digest_mut(self, settings: &mut Settings) -> &mut Option<String> {
        match self {
            Self::Policy => &mut settings.policy,
            Self::Cors => &mut settings.cors,
        }
    }

    pub fn chunk_key(self, bucket: &str) -> String {
        self.kind().prefix() + bucket
    }

    async fn look_up(self, backend: &Backend, name: &str) -> Result<(Bucket, Option<Found>)> {
        let keys = [&*bucket::chunk_key(name), &self.chunk_key(name)];
        let lookup = backend.look_up(&keys, Purpose::Describe).await?;
        let mut chunks = lookup.chunks.into_iter();
        let bucket = bucket::of(name, chunks.next().flatten())?;
        Ok((bucket, chunks.next().flatten()))
    }

    /// The document that the bucket `name` has now.
    pub async fn read(self, backend: &Backend, name: &str) -> Result<Option<Document>> {
        let (bucket, found) = self.look_up(backend, name).await?;
        let Some(digest) = self.digest(&bucket.value) else {
            return Ok(None);
        };
        let record = found.map(Record::<Document>::of).transpose()?;
        record.iter().try_for_each(Record::check_readable)?;
        let document = record.map(|record| record.value);
        require!(
            (document.as_ref()).is_some_and(|document| document.digest() == *digest),
            InternalError,
            "the {} of the bucket {name:?} is lost; an admin must put it again, or delete it",
            self.name()
        );
        Ok(document)
    }

    pub async fn delete(self, backend: &Backend, name: &str) -> Result<()> {
        self.write(backend, name, None, |_| Ok(())).await
    }

    /// Replaces or deletes the document, if the bucket's settings pass the `check`. That works in
    /// a full or read-only pool too, where access may have to be withdrawn.
    pub async fn write(
        self,
        backend: &Backend,
        name: &str,
        document: Option<&Document>,
        check: impl Fn(&Settings) -> Result<()>,
    ) -> Result<()> {
        retrying!(async {
            let (mut bucket, old) = self.look_up(backend, name).await?;
            check(&bucket.value)?;
            if let Some(old) = old {
                record::decode::<Document>(&old.info)?;
            }
            *self.digest_mut(&mut bucket.value) = document.map(Document::digest);
            let batch = bucket.save(Batch::new().priority(Priority::Freeing))?;
            let key = self.chunk_key(name);
            let batch = match document {
                Some(document) => batch.compose(key, holding(Compose::new(), document)),
                None => batch.delete(key, Condition::Always),
            };
            backend.batch(batch).await?;
            Ok(())
        })
    }
}

/// Adds to the batch that deletes a bucket that its documents go too.
pub fn delete_all(batch: Batch, bucket: &str) -> Batch {
    let keys = Topic::ALL.into_iter().map(|topic| topic.chunk_key(bucket));
    keys.fold(batch, |batch, key| batch.delete(key, Condition::Always))
}

/// Makes a `T` of the name of a bucket and the text of its document.
type Parse<T> = fn(&str, &str) -> Result<T, String>;

/// The documents of one topic, parsed, for the buckets that were used last.
pub struct Documents<T> {
    topic: Topic,
    parse: Parse<T>,
    /// Each with its digest, by the key of its bucket's chunk.
    cached: Mutex<LruCache<String, (String, Arc<T>)>>,
}

impl<T> Documents<T> {
    pub fn new(topic: Topic, parse: Parse<T>) -> Self {
        Self {
            topic,
            parse,
            cached: Mutex::new(LruCache::new(CACHED_BUCKETS_MAX)),
        }
    }

    /// It is a race if the document has changed since `bucket` was read.
    pub async fn get(&self, backend: &Backend, bucket: &Bucket) -> Result<Option<Arc<T>>> {
        let Some(digest) = self.topic.digest(&bucket.value) else {
            return Ok(None);
        };
        if let Some((cached_digest, parsed)) = self.cached.lock().get(&bucket.chunk.key)
            && cached_digest == digest
        {
            return Ok(Some(parsed.clone()));
        }
        let name = bucket::name_of(bucket);
        // Boxed, so that a request that finds it in the cache does not carry the state of a read.
        let document = Box::pin(self.topic.read(backend, name)).await?;
        let document = document.filter(|document| document.digest() == *digest);
        let text = document.ok_or_else(Refusal::race)?.text;
        let parsed = Arc::new((self.parse)(name, &text).map_err(|cause| {
            refusal!(
                InternalError,
                "the {} of the bucket {name:?} cannot be read: {cause}; if a newer release has \
                 written it, upgrade this server",
                self.topic.name()
            )
        })?);
        let entry = (digest.clone(), parsed.clone());
        self.cached.lock().put(bucket.chunk.key.clone(), entry);
        Ok(Some(parsed))
    }
}
