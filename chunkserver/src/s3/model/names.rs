//! The keys of the chunks. `docs/internals/format.md` lists them.

use crate::api::Namespace;
use crate::s3::error::Result;

const KEY_BYTES_MAX: usize = 1024;
/// Ends an object's key where more follows. It sorts first, and no object's key holds it.
const END: char = '\0';

/// The first letter of a chunk's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(in crate::s3) enum Kind {
    /// A bucket's policy.
    Policy = b'a',
    Bucket = b'b',
    /// A bucket's CORS rules.
    Cors = b'c',
    /// The key that wraps the data keys of encrypted objects.
    StoreKey = b'e',
    /// Parts that are to be deleted.
    Garbage = b'g',
    /// The id of an older version, by its foreign id.
    Alias = b'i',
    /// A key that signs requests, by its name. Its record holds the secret.
    Key = b'k',
    /// The newest version of an object, unless that is a delete marker.
    Current = b'o',
    Part = b'p',
    /// Its key has a pattern in the place of a bucket's name.
    Quota = b'q',
    /// An access key that may never sign again.
    Revocation = b'r',
    /// How a bucket's replication is getting on.
    Progress = b's',
    /// A server that buckets are replicated to, by its name. Its record holds a secret.
    Remote = b't',
    Upload = b'u',
    /// Any other version.
    Version = b'v',
    /// A version that has yet to be replicated.
    Work = b'w',
}

impl Kind {
    pub fn prefix(self) -> String {
        format!("{}{}/", Namespace::PRIVATE, self as u8 as char)
    }

    /// What the keys of this kind in a bucket start with.
    pub fn prefix_in(self, bucket: &str) -> String {
        format!("{}{bucket}/", self.prefix())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::s3) struct ObjectName {
    pub bucket: String,
    pub key: String,
}

/// Ids are hexadecimal. Within a chunk's key each digit is one of the 16 control characters from
/// U+0010 on, so that no usual delimiter of a listing is found in it.
fn hidden(id: &str) -> String {
    let digit = |c: char| {
        c.to_digit(16)
            .map_or('\x7f', |digit| (0x10 + digit as u8).into())
    };
    id.chars().map(digit).collect()
}

fn is_hidden_digit(c: char) -> bool {
    ('\x10'..='\x1f').contains(&c)
}

fn shown(id: &str) -> String {
    id.chars()
        .filter_map(|c| char::from_digit((c as u32).wrapping_sub(0x10), 16))
        .collect()
}

pub(in crate::s3) fn check_delimiter(delimiter: &str) -> Result<()> {
    require!(
        !delimiter.contains(|c| c == END || is_hidden_digit(c)),
        InvalidArgument,
        "a delimiter may not hold U+0000, or U+0010 to U+001F"
    );
    Ok(())
}

/// An object's key and an id, as the end of a chunk's key.
pub(in crate::s3) fn with_id(key: &str, id: &str) -> String {
    format!("{key}{END}{}", hidden(id))
}

/// What sorts after all ids of a key, and before the next key.
pub(in crate::s3) fn after_all_ids(key: &str) -> String {
    format!("{key}{END}\x7f")
}

/// Undoes [`with_id`]. The id is empty if there is none.
pub(in crate::s3) fn split_id(text: &str) -> (&str, String) {
    let (key, rest) = text.split_once(END).unwrap_or((text, ""));
    (key, shown(rest))
}

/// What comes before any id in a chunk's key.
pub(in crate::s3) fn without_id(text: &str) -> &str {
    text.split_once(END).map_or(text, |(key, _)| key)
}

impl ObjectName {
    pub fn new(bucket: impl Into<String>, key: impl Into<String>) -> Result<Self> {
        let bucket = bucket.into();
        let key = key.into();
        require!(
            key.len() <= KEY_BYTES_MAX,
            KeyTooLongError,
            "the key has {} bytes; the limit is {KEY_BYTES_MAX}",
            key.len()
        );
        require!(
            !key.is_empty() && !key.contains(END),
            InvalidArgument,
            "a key may not be empty, or hold U+0000"
        );
        Ok(Self { bucket, key })
    }

    pub fn current(&self) -> String {
        Kind::Current.prefix_in(&self.bucket) + &self.key
    }

    pub fn with_id(&self, kind: Kind, id: &str) -> String {
        kind.prefix_in(&self.bucket) + &with_id(&self.key, id)
    }

    /// The key of the head, which the keys of the older versions start with.
    pub fn head(&self) -> String {
        self.with_id(Kind::Version, "")
    }

    /// What the keys of the parts of the upload `id` start with.
    pub fn parts(&self, id: &str) -> String {
        self.with_id(Kind::Part, id) + "/"
    }

    pub fn part(&self, id: &str, number: u32) -> String {
        format!("{}{number:05}", self.parts(id))
    }

    /// The kind of a chunk's key, its object and its id. A bucket's has an empty object key.
    pub fn parse(chunk_key: &str) -> Option<(Kind, Self, String)> {
        let kinds = [
            Kind::Policy,
            Kind::Bucket,
            Kind::Cors,
            Kind::StoreKey,
            Kind::Garbage,
            Kind::Key,
            Kind::Current,
            Kind::Part,
            Kind::Quota,
            Kind::Revocation,
            Kind::Upload,
            Kind::Version,
            Kind::Alias,
            Kind::Progress,
            Kind::Remote,
            Kind::Work,
        ];
        let (kind, rest) = kinds
            .into_iter()
            .find_map(|kind| Some((kind, chunk_key.strip_prefix(&kind.prefix())?)))?;
        let (bucket, rest) = rest.split_once('/').unwrap_or((rest, ""));
        let (key, id) = split_id(rest);
        let name = Self {
            bucket: bucket.into(),
            key: key.into(),
        };
        Some((kind, name, id))
    }
}

pub(in crate::s3) fn part_number(chunk_key: &str) -> u32 {
    let digits = chunk_key.rsplit('/').next().unwrap_or_default();
    digits.parse().unwrap_or(0)
}

/// The name of a chunk for people: `s3://BUCKET/KEY` if it holds some of an S3 object, and else
/// its key. An older version adds `?versionId=`, and a part `?uploadId=` and `&partNumber=`.
///
/// Only lists of lost or salvaged chunks have such keys.
pub fn describe(chunk_key: &str) -> String {
    let Some((kind, ObjectName { bucket, key }, id)) = ObjectName::parse(chunk_key) else {
        return chunk_key.into();
    };
    let query = match kind {
        Kind::Policy => "?policy".into(),
        Kind::Cors => "?cors".into(),
        Kind::Key => return format!("the S3 key {bucket:?}"),
        Kind::Revocation => return format!("the revocation of the S3 key {bucket:?}"),
        Kind::Bucket => "?lifecycle".into(),
        Kind::StoreKey => return format!("a record of the store key {bucket}"),
        Kind::Quota => return format!("the quota of {bucket:?}"),
        Kind::Remote => return format!("the remote {bucket:?}"),
        Kind::Progress => "?replication".into(),
        Kind::Work => format!("?replication&versionId={id}"),
        Kind::Alias => format!("?alias={id}"),
        Kind::Current => String::new(),
        Kind::Version => format!("?versionId={id}"),
        Kind::Upload | Kind::Garbage => format!("?uploadId={id}"),
        Kind::Part => format!("?uploadId={id}&partNumber={}", part_number(chunk_key)),
    };
    format!("s3://{bucket}/{key}{query}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_are_named_by_bucket_and_key() {
        let name = ObjectName::new("photos", "a/b 1.jpg").unwrap();
        assert_eq!(describe(&name.current()), "s3://photos/a/b 1.jpg");
        assert_eq!(
            describe(&name.with_id(Kind::Version, "09af")),
            "s3://photos/a/b 1.jpg?versionId=09af"
        );
        assert_eq!(
            describe(&name.part("09af", 12)),
            "s3://photos/a/b 1.jpg?uploadId=09af&partNumber=12"
        );
        assert_eq!(describe("o/photos/a"), "o/photos/a");
    }
}
