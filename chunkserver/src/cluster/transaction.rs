//! The one transaction that changes chunks: it locks their keys, and counts the uses of blobs.
//!
//! Keys are hashed to a few hundred advisory locks, which a transaction takes in order and keeps
//! until its commit is replicated. So transactions are serializable, also over keys that are
//! absent, and none is ever aborted for a conflict.

use std::collections::BTreeMap;

use chunkserver_ec::crc32c;

use super::catalog::Session;
use super::catalog::chunks::{self, KeyRange, Stored};
use super::extents::Extents;
use super::intent;
use super::names::BlobId;
use super::plan::{Before, Change, Draft};
use super::shared::Shared;
use super::writer::{MIRRORED_BYTES_MAX, NewBlob};
use crate::api::invalid;
use crate::api::{Namespace, Operation, Part};
use crate::{Batch, ChunkInfo, Error, ErrorKind, Result};

/// As many as the table `totals` has rows.
const SLOTS: u32 = 512;
/// Enough for two of the longest lists.
const EXTENT_BYTES_MAX: i64 = 8 << 20;
/// A chunk with more extents than this is rewritten without a rest.
const URGENT_EXTENTS: usize = 4096;

/// The keys that a transaction reads and changes.
#[derive(Default)]
pub struct Scope<'a> {
    /// Each with whether it is changed.
    pub keys: BTreeMap<&'a str, bool>,
    empty_prefixes: Vec<(&'a str, KeyRange)>,
}

/// A transaction that holds the locks of its scope.
pub struct Transaction<'a> {
    shared: &'a Shared,
    pub session: Session<'a>,
    pub before: Before,
}

fn slot(key: &str) -> i32 {
    (crc32c(key.as_bytes()) % SLOTS) as i32
}

/// Whether a chunk lies in so many extents that reading it is mostly seeks.
pub fn is_scattered(extents: &Extents) -> bool {
    extents.as_slice().len() as u64 > 16 + (extents.length() >> 20)
}

impl<'a> Scope<'a> {
    pub fn changing(keys: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            keys: keys.into_iter().map(|key| (key, true)).collect(),
            empty_prefixes: Vec::new(),
        }
    }

    pub fn of(namespace: Namespace, draft: Option<&Draft<'a>>, batch: &'a Batch) -> Self {
        let mut scope = Self::changing(draft.map(|draft| draft.key));
        for operation in &batch.operations {
            match operation {
                Operation::CheckEmpty(prefix) => scope
                    .empty_prefixes
                    .push((prefix, KeyRange::new(namespace, prefix, None))),
                Operation::Check(key, _) => drop(scope.keys.entry(key).or_default()),
                Operation::Delete(key, _) => drop(scope.keys.insert(key, true)),
                Operation::Compose(key, compose) => {
                    scope.keys.insert(key, true);
                    for part in &compose.parts {
                        if let Part::Source(source) = part {
                            scope.keys.entry(&source.key).or_default();
                        }
                    }
                }
            }
        }
        scope
    }

    /// Each lock, and whether it is exclusive. Any key may start with a prefix, so that takes all.
    fn locks(&self) -> (Vec<i32>, Vec<bool>) {
        let all = (0..SLOTS as i32).filter(|_| !self.empty_prefixes.is_empty());
        let mut locks: BTreeMap<_, _> = all.map(|slot| (slot, false)).collect();
        self.keys
            .iter()
            .for_each(|(key, is_changed)| *locks.entry(slot(key)).or_default() |= is_changed);
        locks.into_iter().unzip()
    }
}

const LOCK: &str = "
    select count(case when is_exclusive then pg_advisory_xact_lock(slot)::text
        else pg_advisory_xact_lock_shared(slot)::text end)
    from unnest($1::integer[], $2::boolean[]) wanted (slot, is_exclusive)";

const LOAD: &str = "
    select key, version, length, crc32c, modified, attributes,
        case when sum(octet_length(extents)) over () <= $2 then extents end as extents
    from chunks where key = any($1)";

const FIRST_KEYS: &str = "
    select (select key from chunks where key >= low and key < high order by key limit 1)
    from unnest($1::bytea[], $2::bytea[]) with ordinality ranges (low, high, number) order by number";

/// A chunk that keeps its version keeps its time too.
const STORE: &str = "
    with deleted as (delete from chunks where key = any($1)),
    unused as (
        delete from uses using unnest($2::uuid[], $3::bytea[]) old (blob, key) where uses.blob = old.blob
            and uses.key = old.key
    ),
    used as (insert into uses select * from unnest($4::uuid[], $5::bytea[])),
    counted as (update totals set chunks = chunks + $7, bytes = bytes + $8 where slot = $6)
    insert into chunks
    select key, nextval('numbers'), length, crc32c, clock_timestamp(), attributes, extents,
        now() + make_interval(secs => rest)
    from unnest($9::bytea[], $10::bigint[], $11::integer[], $12::bytea[], $13::bytea[], $14::float8[])
        new (key, length, crc32c, attributes, extents, rest)
    on conflict (key) do update set length = excluded.length, crc32c = excluded.crc32c,
        attributes = excluded.attributes, extents = excluded.extents, rewrite_due = excluded.rewrite_due,
        version = case when $15 then chunks.version else excluded.version end,
        modified = case when $15 then chunks.modified else excluded.modified end
    returning key, version, length, crc32c, modified, attributes";

/// Blobs are locked in order. One of which less than half is used is due for a rewrite.
const COUNT_USES: &str = "
    update blobs set used_bytes = used_bytes + change,
        dead_since = case when used_bytes + change = 0 then now() end,
        rewrite_due = case when 2 * (used_bytes + change) < length and length > $3
            then coalesce(rewrite_due, now() + make_interval(secs => $4)) else rewrite_due end
    from (
        select id, change from unnest($1::uuid[], $2::bigint[]) changes (id, change) join blobs using (id)
        order by id for update of blobs
    ) locked where blobs.id = locked.id returning 1";

impl<'a> Transaction<'a> {
    pub async fn begin(shared: &'a Shared, scope: &Scope<'_>) -> Result<Self> {
        let (mut session, mut before, (slots, are_exclusive)) = (
            shared.catalog.begin().await?,
            Before::default(),
            scope.locks(),
        );
        session.query(LOCK, &[&slots, &are_exclusive]).await?;
        let keys = Vec::from_iter(scope.keys.keys().map(|key| key.as_bytes()));
        let rows = session.query(LOAD, &[&keys, &EXTENT_BYTES_MAX]).await?;
        if rows
            .iter()
            .any(|row| row.get::<_, Option<&[u8]>>("extents").is_none())
        {
            return Err(invalid(format!(
                "the extents of the batch's chunks take more than {EXTENT_BYTES_MAX} bytes, the limit; split the batch"
            )));
        }
        before.chunks = rows
            .iter()
            .map(Stored::of)
            .map(|stored| (stored.info.key.clone(), stored))
            .collect();
        if !scope.empty_prefixes.is_empty() {
            let (starts, ends): (Vec<_>, Vec<_>) = scope
                .empty_prefixes
                .iter()
                .map(|(_, range)| (&range.start, &range.end))
                .unzip();
            let rows = session.query(FIRST_KEYS, &[&starts, &ends]).await?;
            let found = rows.iter().zip(&scope.empty_prefixes);
            before.within_prefixes = found
                .filter_map(|(row, (prefix, _))| {
                    Some((
                        String::from(*prefix),
                        chunks::text(row.get::<_, Option<_>>(0)?),
                    ))
                })
                .collect();
        }
        Ok(Self {
            shared,
            session,
            before,
        })
    }

    /// Changes nothing, and returns once no failover can undo what was read.
    pub async fn refuse(mut self) -> Result<()> {
        self.session.roll_back().await?;
        self.session.confirm().await
    }

    /// Adds a blob, which is dead until a chunk uses it.
    pub async fn add_blob(&mut self, blob: &NewBlob) -> Result<()> {
        let (shared, layout) = (self.shared, blob.layout);
        let is_narrow =
            layout.length > MIRRORED_BYTES_MAX && layout.data_shards < shared.view().data_shards;
        let sql = "
            insert into blobs (id, length, data_shards, parity_shards, dead_since, rewrite_due)
            values ($1, $2, $3, $4, now(), now() + make_interval(secs => $5))";
        let (length, data, parity) = (
            layout.length as i64,
            layout.data_shards as i32,
            layout.parity_shards as i32,
        );
        self.session
            .query(
                sql,
                &[
                    &layout.blob,
                    &length,
                    &data,
                    &parity,
                    &is_narrow.then(|| shared.rest_seconds()),
                ],
            )
            .await?;
        intent::fulfil(
            shared,
            &mut self.session,
            layout.blob,
            &blob.written.shards,
            &blob.written.intents,
        )
        .await
    }

    /// The chunks and the bytes that the changes add.
    fn growth(&self, changes: &[Change]) -> (i64, i64) {
        changes
            .iter()
            .fold((0, 0), |(chunks, bytes), Change { key, content }| {
                let old = self
                    .before
                    .chunks
                    .get(key)
                    .map(|old| old.info.length as i64);
                let new = content.as_ref().map(|(_, extents)| extents.length() as i64);
                (
                    chunks + i64::from(new.is_some()) - i64::from(old.is_some()),
                    bytes + new.unwrap_or(0) - old.unwrap_or(0),
                )
            })
    }

    /// Copies and zeros count in full, because a rewrite may give a copy bytes of its own.
    pub async fn has_room(&mut self, changes: &[Change]) -> Result<Result<()>> {
        let (capacity, (_, growth)) = (
            self.shared.view().capacity_bytes() as i64,
            self.growth(changes),
        );
        if growth <= 0 {
            return Ok(Ok(()));
        }
        let left = capacity
            - self
                .session
                .query("select sum(bytes)::bigint from totals", &[])
                .await?[0]
                .get::<_, i64>(0);
        let message = || {
            format!(
                "the pool is full: the write needs {growth} bytes, and {} of {capacity} are left; \
                 delete chunks, or add a node",
                left.max(0)
            )
        };
        Ok(if growth <= left {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::PoolFull, message()))
        })
    }

    /// Makes the changes, of which there is at least one. Returns the chunks in their order.
    pub async fn store(
        &mut self,
        changes: &[Change],
        keeps_versions: bool,
    ) -> Result<Vec<ChunkInfo>> {
        let (mut deleted, mut dropped, mut added, mut new) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut used_bytes = BTreeMap::<BlobId, i64>::new();
        for Change { key, content } in changes {
            let old_uses = self
                .before
                .chunks
                .get(key)
                .map(|old| old.extents.uses())
                .unwrap_or_default();
            let (new_uses, key) = (
                content
                    .as_ref()
                    .map(|(_, extents)| extents.uses())
                    .unwrap_or_default(),
                key.as_bytes(),
            );
            for (uses, others, sign, list) in [
                (&old_uses, &new_uses, -1, &mut dropped),
                (&new_uses, &old_uses, 1, &mut added),
            ] {
                uses.iter().for_each(|(blob, bytes)| {
                    *used_bytes.entry(*blob).or_default() += sign * bytes
                });
                list.extend(
                    uses.keys()
                        .filter(|blob| !others.contains_key(blob))
                        .map(|blob| (*blob, key)),
                );
            }
            let Some((attributes, extents)) = content else {
                deleted.push(key);
                continue;
            };
            let is_urgent = keeps_versions || extents.as_slice().len() > URGENT_EXTENTS;
            let rest = is_scattered(extents).then(|| {
                if is_urgent {
                    0.0
                } else {
                    self.shared.rest_seconds()
                }
            });
            new.push((
                key,
                extents.length() as i64,
                extents.crc32c() as i32,
                chunks::encode_attributes(attributes.clone()),
                extents.encode(),
                rest,
            ));
        }
        self.count_uses(used_bytes).await?;
        let [dropped, added]: [(Vec<_>, Vec<_>); 2] =
            [dropped, added].map(|uses| uses.into_iter().unzip());
        let (keys, lengths, crcs, attributes, extents, rests): (
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
        ) = new.into_iter().collect();
        let (own_slot, (chunks, bytes)) = (slot(&changes[0].key), self.growth(changes));
        #[rustfmt::skip]
        let rows = self.session.query(STORE, &[
            &deleted, &dropped.0, &dropped.1, &added.0, &added.1, &own_slot, &chunks, &bytes,
            &keys, &lengths, &crcs, &attributes, &extents, &rests, &keeps_versions,
        ]).await?;
        let mut made: BTreeMap<_, _> = rows
            .iter()
            .map(chunks::info)
            .map(|info| (info.key.clone(), info))
            .collect();
        Ok(changes
            .iter()
            .filter_map(|change| made.remove(&change.key))
            .collect())
    }

    async fn count_uses(&mut self, changes: BTreeMap<BlobId, i64>) -> Result<()> {
        let (blobs, changes): (Vec<_>, Vec<_>) = changes
            .into_iter()
            .filter(|&(_, change)| change != 0)
            .unzip();
        let (least, rest) = (MIRRORED_BYTES_MAX as i64, self.shared.rest_seconds());
        if !blobs.is_empty()
            && self
                .session
                .query(COUNT_USES, &[&blobs, &changes, &least, &rest])
                .await?
                .len()
                != blobs.len()
        {
            return Err(Error::new(
                ErrorKind::DataLoss,
                "the catalog lacks a blob that a chunk names",
            ));
        }
        Ok(())
    }
}
