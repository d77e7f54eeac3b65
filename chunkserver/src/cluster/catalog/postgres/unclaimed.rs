//! The table of unclaimed shards.

use async_trait::async_trait;
use tokio_postgres::Row;

use super::blobs::ShardColumns;
use super::connection::Statement;
use super::rows::{GarbageColumns, shard_columns};
use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{ROWS_AT_ONCE, Unclaimed, UnclaimedBlob, WrittenShards};
use crate::cluster::format::names::{BlobId, NodeId, ShardId};
use crate::cluster::format::rows::GarbageRow;

const NOTE: &str = "
    insert into unclaimed select blob, $1, intent from unnest($2::uuid[], $3::bigint[]) found (blob, intent)
    where not exists (select from garbage_shards where node = $1 and blob = found.blob and intent = found.intent)
    on conflict do nothing";

macro_rules! page_of {
    ($blobs:literal) => {
        concat!(
            "select * from unclaimed where blob = any(array(select distinct blob from unclaimed where ",
            $blobs,
            " and blob > $2 order by blob limit $3)) order by blob, node, intent"
        )
    };
}

const DISCARD: &str = "
    with discarded as (
        delete from unclaimed using unnest($1::integer[], $2::uuid[], $3::bigint[]) old (node, blob, intent)
        where (unclaimed.blob, unclaimed.node, unclaimed.intent) = (old.blob, old.node, old.intent)
        returning old.*
    )
    insert into garbage_shards (node, blob, intent, due) select *, now() from discarded on conflict do nothing";

const NOTE_COPIES: &str = "
    insert into unclaimed select blob, node, intent from unnest($1::integer[], $2::bigint[]) copies (node, intent)
    join intents on intents.id = intent join nodes on nodes.id = node where state = 'active' returning node";

#[async_trait]
impl Unclaimed for Postgres {
    async fn note_unclaimed(&self, node: NodeId, strays: &[ShardId]) -> Result<()> {
        let (blobs, intents) = shard_columns(strays);
        self.change(NOTE, &[&node, &blobs, &intents]).await
    }

    async fn unclaimed(&self, node: Option<NodeId>, after: BlobId) -> Result<Vec<UnclaimedBlob>> {
        let sql = match node {
            Some(_) => page_of!("node = $1"),
            None => page_of!("$1::integer is null"),
        };
        let rows = self
            .run(sql, &[&node, &after, &(ROWS_AT_ONCE as i64)])
            .await?;
        let id = |row: &Row| row.get::<_, BlobId>("blob");
        let blob = |rows: &[Row]| UnclaimedBlob {
            id: id(&rows[0]),
            shards: (rows.iter().map(|row| (row.get("node"), row.get("intent")))).collect(),
        };
        Ok(rows.chunk_by(|a, b| id(a) == id(b)).map(blob).collect())
    }

    async fn discard_unclaimed(
        &self,
        blobs: &[UnclaimedBlob],
        copies: &WrittenShards,
    ) -> Result<()> {
        let shards = blobs.iter().flat_map(|blob| {
            let shards = blob.shards.iter();
            shards.map(|&(node, intent)| GarbageRow::new(node, (blob.id, intent)))
        });
        let old = GarbageColumns::of(&Vec::from_iter(shards));
        let copies = ShardColumns::of(copies);
        let end_intents = "delete from intents where id = any($1) returning id";
        let mut session = self.session().await?;
        let [_, placed, ended, _] = session
            .pipeline([
                Statement::BEGIN,
                Statement::new(NOTE_COPIES, &[&copies.nodes, &copies.intents]),
                Statement::new(end_intents, &[&copies.ended_intents]),
                Statement::new(DISCARD, &[&old.nodes, &old.blobs, &old.intents]),
            ])
            .await?;
        copies.check_placed(&placed, &ended)?;
        session.commit().await
    }
}
