//! The sums of S3's buckets: in their table, in the outbox, and counted from the chunks.

use async_trait::async_trait;
use prost::Message;
use tokio_postgres::Row;

use super::connection::Statement;
use super::rows::{bounds, log_state, text, without_extents};
use super::schema;
use super::session::{Postgres, Session};
use crate::Result;
use crate::api::Namespace;
use crate::cluster::catalog::{Buckets, Count, Recount, SLICE_ROWS};
use crate::cluster::format::rows::CountList;
use crate::cluster::format::versioned;
use crate::meta::{BucketChange, BucketReport, BucketSizes, BucketTotals, KeyRange, counter};

const READ_PENDING: &str = "
    select bucket, bucket_counts from outbox where entry >= (select floor from log) and bucket is not null";

const READ_SIZES: &str = "
    select bucket, sum(amount)::bigint as amount from (
        select bucket, amount from bucket_totals where counter = $1 and bucket >= $2 and bucket < $3
        union all
        select bucket, bucket_size from outbox where entry >= (select floor from log) and bucket >= $2 and bucket < $3
    ) parts group by bucket";

const READ_CHUNKS: &str = "
    select key, version, length, crc32c, modified, attributes from chunks
    where key >= $1 and key < $2 order by key limit $3";

const FILL: &str =
    "insert into bucket_totals select * from unnest($1::integer[], $2::bytea[], $3::bigint[])";

const ADD_TO_RECOUNT: &str = "
    insert into bucket_recount select * from unnest($1::integer[], $2::bytea[], $3::bigint[])
    on conflict (counter, bucket) do update set amount = bucket_recount.amount + excluded.amount";

const ADOPT_RECOUNT: &str = "
    with counted as (delete from bucket_recount returning *)
    insert into bucket_totals select * from counted where amount <> 0";

/// Rows of `bucket_totals`.
#[derive(Default)]
pub struct TotalColumns<'a> {
    pub counters: Vec<i32>,
    pub buckets: Vec<&'a [u8]>,
    pub amounts: Vec<i64>,
}

impl<'a> TotalColumns<'a> {
    pub fn of(totals: &'a BucketTotals) -> Self {
        let mut columns = Self::default();
        for (bucket, counts) in totals.iter() {
            columns.counters.extend(counts.keys());
            columns.amounts.extend(counts.values());
            (columns.buckets).resize(columns.amounts.len(), bucket.as_bytes());
        }
        columns
    }
}

/// What rows of the outbox say about buckets.
pub struct PendingColumns<'a> {
    pub buckets: Vec<Option<&'a [u8]>>,
    pub sizes: Vec<Option<i64>>,
    pub counts: Vec<Option<Vec<u8>>>,
}

impl<'a> PendingColumns<'a> {
    pub fn of(counts: &'a [Count]) -> Self {
        let changes = || counts.iter().map(|count| count.bucket.as_ref());
        let encode = |change: &BucketChange| {
            let counts = change.counts.clone();
            CountList { counts }.encode_to_vec()
        };
        Self {
            buckets: (changes().map(|change| Some(change?.bucket.as_bytes()))).collect(),
            sizes: (changes().map(|change| change.map(BucketChange::size))).collect(),
            counts: changes().map(|change| change.map(encode)).collect(),
        }
    }
}

/// From a row of the outbox.
pub fn pending_change(row: &Row) -> Result<Option<BucketChange>> {
    let Some(bucket) = row.get::<_, Option<_>>("bucket").map(text) else {
        return Ok(None);
    };
    let bytes = row.get::<_, Option<&[u8]>>("bucket_counts");
    let CountList { counts } = CountList::decode(bytes.unwrap_or_default())
        .map_err(|error| versioned::damaged("the catalog's table `outbox`").caused_by(error))?;
    Ok(Some(BucketChange { bucket, counts }))
}

/// Fills the empty table of a restore from its chunks.
pub async fn count(session: &mut Session<'_>) -> Result<()> {
    let mut totals = BucketTotals::default();
    let mut range = KeyRange::new(Namespace::Private, "");
    loop {
        let (start, end) = bounds(&range);
        let limit = SLICE_ROWS as i64;
        let rows = session.query(READ_CHUNKS, &[&start, &end, &limit]).await?;
        let chunks = Vec::from_iter(rows.iter().map(without_extents));
        totals.extend(chunks.iter().filter_map(|chunk| chunk.bucket_change()));
        match chunks.last() {
            Some(last) => range = range.after(Some(&last.key)),
            None => break,
        }
    }
    let columns = TotalColumns::of(&totals);
    let filled = session
        .query(
            FILL,
            &[&columns.counters, &columns.buckets, &columns.amounts],
        )
        .await;
    filled.map(drop)
}

/// Ends the transaction of a seal with its step of a count.
pub async fn commit_recount(mut session: Session<'_>, step: &Recount) -> Result<()> {
    let added = TotalColumns::of(&step.added);
    #[rustfmt::skip]
    session.pipeline([
        Statement::new("delete from bucket_recount", &[]).only_if(step.is_first),
        Statement::new(ADD_TO_RECOUNT, &[&added.counters, &added.buckets, &added.amounts]),
        Statement::new("delete from bucket_totals", &[]).only_if(step.is_last),
        Statement::new(ADOPT_RECOUNT, &[]).only_if(step.is_last),
    ]).await?;
    session.commit().await
}

impl Postgres {
    /// The rows of `bucket_totals` that a query gives, with all that the outbox adds.
    async fn totals(&self, query: Statement<'_>) -> Result<BucketReport> {
        let mut session = self.session().await?;
        let [_, log, stored, pending, _] = session
            .pipeline([
                Statement::new("begin isolation level repeatable read", &[]),
                Statement::new("select state from log", &[]),
                query,
                Statement::new(READ_PENDING, &[]),
                Statement::new("rollback", &[]),
            ])
            .await?;
        let mut totals = BucketTotals::default();
        totals.extend(stored.iter().map(|row| BucketChange {
            bucket: text(row.get("bucket")),
            counts: [(row.get("counter"), row.get("amount"))].into(),
        }));
        for row in &pending {
            totals.extend(pending_change(row)?);
        }
        let state = log_state(log.first().ok_or_else(schema::empty)?)?;
        let is_exact = state.has_counted_buckets;
        Ok(BucketReport { totals, is_exact })
    }
}

#[async_trait]
impl Buckets for Postgres {
    async fn bucket_totals(&self) -> Result<BucketReport> {
        (self.totals(Statement::new("select * from bucket_totals", &[]))).await
    }

    async fn bucket_backlogs(&self) -> Result<BucketSizes> {
        let query = "select * from bucket_totals where counter = $1";
        let report = self
            .totals(Statement::new(query, &[&counter::BACKLOG]))
            .await?;
        Ok(report.totals.backlogs())
    }

    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes> {
        let start = prefix.as_bytes().to_vec();
        // No name has this byte, which is not UTF-8.
        let mut end = start.clone();
        end.push(0xff);
        let rows = self
            .run(READ_SIZES, &[&counter::SIZE, &start, &end])
            .await?;
        let sizes = (rows.iter()).map(|row| (text(row.get("bucket")), row.get("amount")));
        Ok(sizes.filter(|&(_, size)| size != 0).collect())
    }
}
