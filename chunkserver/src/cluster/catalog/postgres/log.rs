//! The outbox, the records that are sealed from it, and the admission of servers.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use prost::Message;
use tokio_postgres::Row;

use super::buckets::{TotalColumns, commit_recount, pending_change};
use super::connection::{Statement, server};
use super::nodes::{NODES, node_record};
use super::rows::{self, GarbageColumns, basis, chunk_row, count, number, text};
use super::session::Postgres;
use super::start::{START, StartColumns};
use super::{restore, schema};
use crate::Result;
use crate::api::clock::from_micros;
use crate::cluster::catalog::{
    BucketUpdate, Changes, Count, Identity, Log, LogReport, RECENT_RECORDS, Restoring, Revision,
    Start, Taken,
};
use crate::cluster::format::log::{Cursor, LogState, Position, Record};
use crate::cluster::format::names::BlobId;
use crate::cluster::format::rows::{BlobRow, GarbageRow, Rows, uuid};
use crate::meta::Totals;

/// A slice ends with the chunk that takes it past this.
const SLICE_BYTES: i64 = 4 << 20;

const REPORT: &str = concat!(
    "select ",
    server!(),
    " as server, revision, state, log.server as admitted,
        tables is distinct from catalog_tables() as has_other_tables,
        array(select address from home order by address) as addresses,
        known.numbers, known.ids, pending.*, (select last_value from numbers) as highest,
        extract(epoch from now() - least(pending.oldest,
            (select min(oldest_change) from records where number > published)))::float8 as lag
    from log,
        lateral (select min(made) as oldest, count(*) as changes, coalesce(sum(chunks), 0)::bigint as chunks,
            coalesce(sum(bytes), 0)::bigint as bytes from outbox where entry >= floor) pending,
        lateral (select coalesce(array_agg(number), '{}') as numbers, coalesce(array_agg(id), '{}') as ids from (
            select number, id from records where number = any($1)
            union (select number, id from records where number > published - $2 order by number desc limit $2)
        ) listed) known"
);

const LOCK: &str = concat!(
    "select from log where revision = $1 and $2 = ",
    server!(),
    " for update"
);

const READ_SETUP: &str = "
    select revision, cluster.id, data_shards, parity_shards, micros, (select last_value from numbers) as highest,
        pg_snapshot_xmin(pg_current_snapshot())::text::bigint as floor
    from log, cluster, clock";

const READ_OUTBOX: &str = "select * from outbox where entry >= (select floor from log)";

const READ_CHUNKS: &str = "
    select * from chunks where key = any(array(
        select key from outbox where entry >= (select floor from log) and key is not null
    ))";

const READ_BLOBS: &str = "
    select blob, length, data_shards, parity_shards, false as is_dead, shard, node, intent, is_lost
    from blobs join shards on blob = id where id = any(array(
        select blob from outbox where entry >= (select floor from log) and blob is not null and node is null
    )) order by blob, shard";

const SLICE_CHUNKS: &str = "
    select * from (
        select *, (sum(size) over (order by key))::bigint as size_so_far from (
            select *, octet_length(key) + octet_length(attributes) + octet_length(extents) as size
            from chunks where key > $1 order by key limit $2
        ) page
    ) sized where size_so_far - size < $3 order by key";

const SLICE_BLOBS: &str = "
    select blob, length, data_shards, parity_shards, false as is_dead, shard, node, intent, is_lost
    from (select * from blobs where id > $1 order by id limit $2) page join shards on blob = id
    order by blob, shard";

const SLICE_GARBAGE: &str = "
    select node, blob, intent from garbage_shards where (node, blob, intent) > ($1, $2, $3)
    order by node, blob, intent limit $4";

const SEAL: &str = concat!(
    "with sealed as (
        update log set revision = revision + 1, state = $3, floor = $4
        where revision = $1 and server = $2 and server = ",
    server!(),
    " returning 1
    ),
    emptied as (delete from outbox where entry = any($5) and exists (select from sealed) returning made),
    named as (
        update garbage_shards set record = $6 from unnest($9::integer[], $10::uuid[], $11::bigint[]) new (node, blob, intent)
        where (garbage_shards.node, garbage_shards.blob, garbage_shards.intent) = (new.node, new.blob, new.intent)
            and record is null and exists (select from sealed)
    ),
    counted as (
        select * from unnest($12::integer[], $13::bytea[], $14::bigint[]) listed (counter, bucket, amount)
        where exists (select from sealed)
    ),
    zeroed as (
        delete from bucket_totals where ctid = any(array(
            select (select ctid from bucket_totals sums
                where sums.counter = counted.counter and sums.bucket = counted.bucket and sums.amount = -counted.amount)
            from counted
        )) returning counter, bucket
    ),
    added as (
        insert into bucket_totals select * from counted where (counter, bucket) not in (select * from zeroed)
        on conflict (counter, bucket) do update set amount = bucket_totals.amount + excluded.amount
    )
    insert into records select $6, $7, (select min(made) from emptied), $8 from sealed returning number"
);

const UNCOPIED: &str = "
    select number, id, body from records where number > $1 and body is not null order by number limit 1";

/// Each range starts where the last call's ended, so that it passes over no dead rows.
const SAVE: &str = concat!(
    "with saved as (
        update log set revision = revision + 1, state = $3, published = $4, collectable = $5
        where revision = $1 and server = $2 and server = ",
    server!(),
    " returning 1
    ),
    settled as (delete from records where number > $6 and number <= $7 and exists (select from saved)),
    copied as (
        update records set body = null where number > greatest($7, $8) and number <= $9 and exists (select from saved)
    )
    select from saved"
);

fn garbage_row(row: &Row) -> GarbageRow {
    GarbageRow::new(row.get("node"), rows::shard_id(row))
}

fn blob_rows(rows: &[Row]) -> Vec<BlobRow> {
    rows::blobs(rows).iter().map(BlobRow::from).collect()
}

fn totals(row: &Row) -> Totals {
    Totals {
        chunks: row.get("chunks"),
        bytes: row.get("bytes"),
    }
}

fn outbox_count(row: &Row) -> Result<Count> {
    Ok(Count {
        key: row.get::<_, Option<_>>("key").map(text).unwrap_or_default(),
        totals: totals(row),
        bucket: pending_change(row)?,
    })
}

/// What the outbox names: the `chunks` and `blobs` that were found, and the rest as gone.
fn changed_rows(outbox: &[Row], chunks: &[Row], blobs: &[Row]) -> Rows {
    let mut changed = Rows {
        chunks: chunks.iter().map(chunk_row).collect(),
        blobs: blob_rows(blobs),
        ..Rows::default()
    };
    let mut keys = BTreeSet::new();
    let mut ids = BTreeSet::new();
    for entry in outbox {
        keys.extend(entry.get::<_, Option<_>>("key").map(text));
        match entry.get::<_, Option<i32>>("node") {
            Some(_) => changed.garbage.push(garbage_row(entry)),
            None => ids.extend(entry.get::<_, Option<BlobId>>("blob")),
        }
    }
    for chunk in &changed.chunks {
        keys.remove(&chunk.key);
    }
    for blob in &changed.blobs {
        ids.remove(&uuid(&blob.id));
    }
    changed.deleted_keys.extend(keys);
    (changed.dropped_blobs).extend(ids.iter().map(|id| id.as_bytes().into()));
    changed
}

#[async_trait]
impl Log for Postgres {
    async fn log_report(&self, numbers: &[u64]) -> Result<LogReport> {
        let numbers = Vec::from_iter(numbers.iter().map(|&number| number as i64));
        let recent = RECENT_RECORDS as i64;
        let mut rows = self.run_ungated(REPORT, &[&numbers, &recent]).await?;
        let row = rows.pop().ok_or_else(schema::empty)?;
        let server = basis(&row);
        self.keep_connections_to(server);
        let state = rows::log_state(&row)?;
        let addresses: Vec<String> = row.get("addresses");
        let numbers: Vec<i64> = row.get("numbers");
        let position = |(number, id): (i64, i64)| Position {
            number: number as u64,
            id: id as u64,
        };
        let known = numbers.into_iter().zip(row.get::<_, Vec<i64>>("ids"));
        let mut totals = totals(&row);
        totals.chunks += state.head.chunks;
        totals.bytes += state.head.bytes;
        let lag: Option<f64> = row.get("lag");
        let lag = Duration::try_from_secs_f64(lag.unwrap_or(0.0)).unwrap_or_default();
        self.backlog.lock().lag = lag;
        Ok(LogReport {
            at: Revision {
                server,
                number: row.get("revision"),
            },
            state,
            is_admitted: row.get::<_, Option<i64>>("admitted") == Some(server.0 as i64),
            has_other_tables: row.get("has_other_tables"),
            is_at_home: addresses.is_empty()
                || self.addresses.iter().any(|own| addresses.contains(own)),
            home_addresses: addresses,
            known: known.map(position).collect(),
            changes: number(&row, "changes"),
            lag,
            totals,
            highest: row.get("highest"),
        })
    }

    async fn start(&self, at: Revision, state: &LogState, start: Start) -> Result<bool> {
        let mut session = self.ungated_session().await?.for_outbox().await?;
        let server = at.server.0 as i64;
        let [_, locked] = session
            .pipeline([
                Statement::BEGIN,
                Statement::new(LOCK, &[&at.number, &server]),
            ])
            .await?;
        if locked.is_empty() {
            return session.roll_back().await.map(|()| false);
        }
        let columns = StartColumns::new(self, state, Some(start));
        session.query(START, &columns.parameters()).await?;
        session.commit().await.map(|()| true)
    }

    async fn read_changes(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        let has_slice = cursor.is_some();
        let cursor = cursor.cloned().unwrap_or_default();
        let (garbage_blob, garbage_intent) = cursor.garbage.shard();
        let slice_rows = self.backlog.lock().slice_rows;
        let limit = slice_rows as i64;
        let mut session = self.session().await?.for_outbox().await?;
        let began = Instant::now();
        #[rustfmt::skip]
        let answers = session.pipeline([
            Statement::new("begin isolation level repeatable read", &[]),
            Statement::new(READ_SETUP, &[]),
            Statement::new(NODES, &[]),
            Statement::new(READ_OUTBOX, &[]),
            Statement::new(READ_CHUNKS, &[]),
            Statement::new(READ_BLOBS, &[]),
            Statement::new(SLICE_CHUNKS, &[&cursor.key.as_bytes(), &limit, &SLICE_BYTES]).only_if(has_slice),
            Statement::new(SLICE_BLOBS, &[&uuid(&cursor.blob), &limit]).only_if(has_slice),
            Statement::new(SLICE_GARBAGE, &[&cursor.garbage.node, &garbage_blob, &garbage_intent, &limit])
                .only_if(has_slice),
            Statement::new("rollback", &[]),
        ]).await;
        if has_slice {
            let changes = answers
                .as_ref()
                .map_or(0, |[_, _, _, outbox, ..]| outbox.len());
            self.backlog.lock().note_slice(began.elapsed(), changes);
        }
        #[rustfmt::skip]
        let [_, setup, nodes, outbox, chunks, blobs, slice_chunks, slice_blobs, slice_garbage, _] = answers?;
        let setup = setup.first().ok_or_else(schema::empty)?;
        let slice = Rows {
            chunks: slice_chunks.iter().map(chunk_row).collect(),
            blobs: blob_rows(&slice_blobs),
            garbage: slice_garbage.iter().map(garbage_row).collect(),
            ..Rows::default()
        };
        let longest = slice
            .chunks
            .len()
            .max(slice.blobs.len())
            .max(slice.garbage.len());
        let slice_bytes = slice_chunks.last().map_or(0, |row| row.get("size_so_far"));
        let entries = BTreeSet::from_iter(outbox.iter().map(|row| row.get::<_, i64>("entry")));
        Ok(Changes {
            taken: Taken {
                at: Revision {
                    server: session.basis(),
                    number: setup.get("revision"),
                },
                entries: entries.into_iter().collect(),
                floor: setup.get("floor"),
            },
            rows: changed_rows(&outbox, &chunks, &blobs),
            counts: outbox.iter().map(outbox_count).collect::<Result<_>>()?,
            slice,
            is_last_slice: longest < slice_rows && slice_bytes < SLICE_BYTES,
            identity: Identity {
                id: setup.get("id"),
                data_shards: count(setup, "data_shards"),
                parity_shards: count(setup, "parity_shards"),
            },
            nodes: nodes.iter().map(node_record).collect(),
            clock: (setup.get::<_, Option<i64>>("micros")).map(|micros| from_micros(micros as u64)),
            highest: setup.get("highest"),
        })
    }

    async fn seal(
        &self,
        taken: &Taken,
        state: &LogState,
        record: &Record,
        buckets: &BucketUpdate,
    ) -> Result<bool> {
        let position = record.head.position;
        let garbage = GarbageColumns::of(&record.rows.garbage);
        let added = TotalColumns::of(&buckets.added);
        let server = taken.at.server.0 as i64;
        let mut session = self.session().await?.for_outbox().await?;
        if buckets.recount.is_some() {
            session.pipeline([Statement::BEGIN]).await?;
        }
        #[rustfmt::skip]
        let sealed = session.query(SEAL, &[
            &taken.at.number, &server, &state.encode_to_vec(), &taken.floor, &taken.entries,
            &(position.number as i64), &(position.id as i64), &record.to_bytes(),
            &garbage.nodes, &garbage.blobs, &garbage.intents, &added.counters, &added.buckets, &added.amounts,
        ]).await?;
        match &buckets.recount {
            Some(_) if sealed.is_empty() => session.roll_back().await?,
            Some(step) => commit_recount(session, step).await?,
            None => {}
        }
        Ok(!sealed.is_empty())
    }

    async fn uncopied_record(&self, after: u64) -> Result<Option<Record>> {
        let rows = self.read(UNCOPIED, &[&(after as i64)]).await?;
        let record = |row: &Row| {
            let position = Position {
                number: number(row, "number"),
                id: number(row, "id"),
            };
            Record::verify(row.get("body"), position)
        };
        rows.first().map(record).transpose()
    }

    async fn save_log(&self, at: Revision, old: &LogState, new: &LogState) -> Result<bool> {
        #[rustfmt::skip]
        let saved = self.run(SAVE, &[
            &at.number, &(at.server.0 as i64), &new.encode_to_vec(), &(new.published as i64),
            &(new.collectable() as i64), &(old.settled as i64), &(new.settled as i64),
            &(old.copied as i64), &(new.copied as i64),
        ]).await?;
        Ok(!saved.is_empty())
    }

    async fn begin_restore<'a>(&'a self) -> Result<Box<dyn Restoring + 'a>> {
        Ok(Box::new(restore::begin(self).await?))
    }
}
