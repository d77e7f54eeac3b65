//! What `status` needs of the catalog.

use tokio_postgres::Row;

use super::connection::Statement;
use super::rows::number;
use super::schema;
use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{GATEWAY_TIME, GatewayReport, Summary};

/// Selects the first `$limit` of the live blobs that meet a condition and whose layout is not the
/// cluster's, in three ranges of an index.
macro_rules! unconverted {
    ($limit:literal, $condition:literal) => {
        concat!(
            "select other.* from cluster, lateral (values
                (-1, 100 * parity_shards), (100 * parity_shards, 100 * parity_shards + data_shards),
                (100 * parity_shards + data_shards, 1000000)
            ) shapes (above, below), lateral (
                select id from blobs where dead_since is null and ",
            $condition,
            "
                    and shape(length, blobs.data_shards, blobs.parity_shards) > above
                    and shape(length, blobs.data_shards, blobs.parity_shards) < below
                order by shape(length, blobs.data_shards, blobs.parity_shards) limit ",
            $limit,
            ") other limit ",
            $limit
        )
    };
}
pub(super) use unconverted;

/// Without the role `pg_read_all_stats`, the state of a standby is null.
const SUMMARY: &str = concat!(
    "select coalesce((select get_byte(key, 0) = 1 from chunks order by key limit 1), false) as has_buckets,
        (select count(*) from (select from repairs limit 100000) counted) as repairs,
        (select count(*) from (select failures from repairs limit 100000) counted where failures >= 3) as stuck,
        (select count(distinct key) from (select key from repairs join uses using (blob)
            where spare < 0 limit 100000) counted) as lost,
        (select min(spare) from repairs where exists (select from shards where is_lost)) as spare,
        (select min(shape(length, data_shards, parity_shards)) / 100 from blobs where dead_since is null) as parity,
        (select count(*) from (select distinct blob from unclaimed order by blob limit 100000) counted) as unclaimed,
        (select count(*) from (",
    unconverted!(100000, "true"),
    ") counted) as conversions,
        current_setting('synchronous_standby_names') as standbys,
        (select count(*) from pg_stat_replication where coalesce(state, 'streaming') = 'streaming') as streaming,
        array(select slot_name::text from pg_replication_slots where slot_type = 'physical' and not active
            order by 1) as idle_slots,
        current_setting('fsync')::boolean as has_fsync,
        array(select id from nodes where exists (
            select from shards join blobs on blobs.id = blob where node = nodes.id and dead_since is null
        ) order by id) as holders,
        array(select id from nodes where scrub_due <= now() order by id) as scrubbing,
        array(select id from nodes where is_suspect order by id) as suspects,
        array(select id from nodes where state = 'draining' and (scrub_due <= now()
            or exists (select from unclaimed where node = nodes.id)
            or exists (select from intents where nodes.id = any(intents.nodes))) order by id) as unfinished_drains
    from cluster"
);

pub const GATEWAYS: &str = "
    select * from gateways where abs(extract(epoch from now() - seen))::float8 < $1 order by host_name, id";

pub fn gateway(row: &Row) -> GatewayReport {
    GatewayReport {
        id: row.get("id"),
        host_name: row.get("host_name"),
        reached: row.get("reached"),
        problem: row.get("problem"),
    }
}

/// How many standbys a value of `synchronous_standby_names` makes a commit wait for.
fn standbys_awaited(names: &str) -> usize {
    let names = names.trim().to_lowercase();
    let count = names.split_once('(').map(|(count, _)| {
        count
            .trim_start_matches("any")
            .trim_start_matches("first")
            .trim()
    });
    count
        .and_then(|count| count.parse().ok())
        .unwrap_or(usize::from(!names.is_empty()))
}

pub async fn read(catalog: &Postgres) -> Result<Summary> {
    let mut session = catalog.ungated_session().await?;
    let [mut rows, gateways] = session
        .pipeline([
            Statement::new(SUMMARY, &[]),
            Statement::new(GATEWAYS, &[&GATEWAY_TIME.as_secs_f64()]),
        ])
        .await?;
    let row = rows.pop().ok_or_else(schema::empty)?;
    let shards = |column| Some(row.get::<_, Option<i32>>(column)?.max(0) as usize);
    Ok(Summary {
        has_buckets: row.get("has_buckets"),
        lost_chunks: number(&row, "lost"),
        repairs: number(&row, "repairs"),
        stuck_repairs: number(&row, "stuck"),
        spare_shards: shards("spare"),
        parity_shards_min: shards("parity"),
        conversions: number(&row, "conversions"),
        unclaimed_blobs: number(&row, "unclaimed"),
        standbys_awaited: standbys_awaited(row.get("standbys")),
        standbys_streaming: number(&row, "streaming") as usize,
        idle_slots: row.get("idle_slots"),
        gateways: gateways.iter().map(gateway).collect(),
        has_fsync: row.get("has_fsync"),
        holders: row.get("holders"),
        scrubbing: row.get("scrubbing"),
        suspects: row.get("suspects"),
        unfinished_drains: row.get("unfinished_drains"),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_standbys_of_a_commit_are_read_from_each_form_of_the_setting() {
        for (names, count) in [
            ("", 0),
            ("*", 1),
            ("a, b", 1),
            ("2 (a,b)", 2),
            ("ANY 2 (a,b,c)", 2),
            ("FIRST 3(a,b,c)", 3),
            ("\"a(1)\"", 1),
        ] {
            assert_eq!(super::standbys_awaited(names), count, "{names}");
        }
    }
}
