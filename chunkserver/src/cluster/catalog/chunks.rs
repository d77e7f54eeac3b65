//! Looking chunks up, and listing them.

use prost::Message;
use tokio_postgres::Row;

use super::Catalog;
use crate::api::Namespace;
use crate::api::no_such_key;
use crate::cluster::extents::Extents;
use crate::{Attributes, ChunkInfo, ListOptions, Page, Result, Version};

#[derive(Clone)]
pub struct Stored {
    pub info: ChunkInfo,
    pub extents: Extents,
}

#[derive(Message)]
struct AttributeList {
    #[prost(btree_map = "string, string", tag = "1")]
    pairs: Attributes,
}

pub fn encode_attributes(pairs: Attributes) -> Vec<u8> {
    AttributeList { pairs }.encode_to_vec()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// From a row with the columns of `chunks`.
pub fn info(row: &Row) -> ChunkInfo {
    ChunkInfo {
        key: text(row.get("key")),
        length: row.get::<_, i64>("length") as u64,
        version: Version(row.get::<_, i64>("version") as u64),
        crc32c: row.get::<_, i32>("crc32c") as u32,
        modified: row.get("modified"),
        attributes: AttributeList::decode(row.get::<_, &[u8]>("attributes"))
            .unwrap_or_default()
            .pairs,
    }
}

impl Stored {
    pub fn of(row: &Row) -> Self {
        Self {
            info: info(row),
            extents: Extents::decode(row.get("extents")),
        }
    }
}

pub async fn stat(catalog: &Catalog, key: &str) -> Result<ChunkInfo> {
    let sql =
        "select key, version, length, crc32c, modified, attributes from chunks where key = $1";
    catalog
        .read(sql, &[&key.as_bytes()])
        .await?
        .first()
        .map(info)
        .ok_or_else(|| no_such_key(key))
}

pub async fn find(catalog: &Catalog, key: &str) -> Result<Stored> {
    let rows = catalog
        .read("select * from chunks where key = $1", &[&key.as_bytes()])
        .await?;
    rows.first().map(Stored::of).ok_or_else(|| no_such_key(key))
}

/// The keys from `start` up to `end`, and without it.
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

/// No text holds the byte 0xff, so this sorts after all keys that start with `prefix`.
fn after_all_of(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

impl KeyRange {
    /// The keys of a namespace that start with `prefix`, and come after the key `after`.
    pub fn new(namespace: Namespace, prefix: &str, after: Option<&str>) -> Self {
        let next = after.map(|after| format!("{after}\0")).unwrap_or_default();
        let last_prefix = if namespace == Namespace::Private {
            Namespace::PRIVATE
        } else {
            ""
        };
        Self {
            start: next.as_str().max(prefix).max(namespace.start()).into(),
            end: after_all_of(prefix).min(after_all_of(last_prefix)),
        }
    }
}

const LIST: &str = "
    select key, version, length, crc32c, modified, attributes from chunks
    where key >= $1 and key < $2 order by key limit $3";

/// Each step is one search of the index, which passes over all keys of a common prefix.
const LIST_DELIMITED: &str = r"
    with recursive walk (key, next, count) as (
        select null::bytea, $1::bytea, 0::bigint
        union all
        select found.key,
            case when at = 0 then found.key || '\x00'::bytea
                else substring(found.key for $4 + at + length($5::bytea) - 1) || '\xff'::bytea end,
            count + 1
        from walk,
            lateral (select key from chunks where key >= next and key < $2 order by key limit 1) found,
            lateral (select position($5::bytea in substring(found.key from $4::integer + 1)) as at) delimiter
        where count < $3
    )
    select key, version, length, crc32c, modified, attributes from walk join chunks using (key) order by count";

const LIST_LOST: &str = "
    select distinct on (key) key, version, length, crc32c, modified, attributes
    from repairs join uses using (blob) join chunks using (key)
    where spare < 0 and key >= $1 and key < $2 order by key limit $3";

fn common_prefix<'a>(
    key: &'a str,
    ListOptions {
        prefix, delimiter, ..
    }: &ListOptions,
) -> Option<&'a str> {
    let at = key
        .strip_prefix(prefix)
        .filter(|_| !delimiter.is_empty())?
        .find(delimiter)?;
    Some(&key[..prefix.len() + at + delimiter.len()])
}

pub async fn list(catalog: &Catalog, namespace: Namespace, options: &ListOptions) -> Result<Page> {
    let (prefix, after, limit) = (
        &options.prefix,
        options.start_after.as_deref(),
        options.limit as i64 + 1,
    );
    let KeyRange { mut start, end } = KeyRange::new(namespace, prefix, after);
    if options.lost_only {
        start = KeyRange::new(Namespace::Private, prefix, after).start;
    }
    if let Some(common) = after.and_then(|after| common_prefix(after, options)) {
        start = start.max(after_all_of(common));
    }
    let rows = match (options.lost_only, options.delimiter.as_bytes()) {
        (true, _) => catalog.read(LIST_LOST, &[&start, &end, &limit]).await?,
        (false, []) => catalog.read(LIST, &[&start, &end, &limit]).await?,
        (false, delimiter) => {
            catalog
                .read(
                    LIST_DELIMITED,
                    &[&start, &end, &limit, &(prefix.len() as i32), &delimiter],
                )
                .await?
        }
    };
    let mut page = Page {
        truncated: rows.len() > options.limit,
        ..Page::default()
    };
    for mut chunk in rows.iter().take(options.limit).map(info) {
        chunk
            .attributes
            .retain(|_, _| Namespace::of(&chunk.key) == namespace);
        match common_prefix(&chunk.key, options) {
            Some(common) => page.prefixes.push(common.into()),
            None => page.chunks.push(chunk),
        }
    }
    page.prefixes.dedup();
    Ok(page)
}
