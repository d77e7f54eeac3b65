//! The cluster's own row and its clock.

use std::time::SystemTime;

use async_trait::async_trait;
use tokio_postgres::Row;

use super::rows::{count, number};
use super::schema;
use super::session::Postgres;
use crate::api::clock::{from_micros, to_micros};
use crate::cluster::catalog::{
    Identity, Mark, SavedClock, Standing, Summary, WrongHost, catalog_unavailable,
};
use crate::{Clocks, Result};

/// Accepting a catalog also passes the marks of nodes that are away, which may be a little ahead.
const EPOCHS_SKIPPED: i64 = 1 << 20;

/// Only a new epoch could hide that the catalog is behind the nodes' marks. So a server begins its
/// first only after most nodes' marks have been compared with it, in the same statement.
const NEXT_EPOCH: &str = "
    update cluster set epoch = epoch + 1, epoch_began = now(), epoch_number = (select last_value from numbers),
        compared_server = pg_postmaster_start_time()
    where doubt is null and epoch >= $1 and home = catalog_home() and epoch_began < now() - interval '1 second'
        and case when compared_server = pg_postmaster_start_time()
            then epoch_number <> (select last_value from numbers) else $2 end
    returning epoch, epoch_number";

const ACCEPT: &str = "
    update cluster set doubt = null, home = catalog_home(), epoch = greatest(epoch, $1) + $2 where doubt is not null
    returning skip_numbers($3)";

const SUMMARY: &str = "
    select doubt,
        coalesce((select get_byte(key, 0) = 1 from chunks order by key limit 1), false) as has_buckets,
        (select sum(chunks)::bigint from totals) as chunks,
        (select sum(bytes)::bigint from totals) as bytes,
        (select count(*) from (select from repairs limit 100000) counted) as repairs,
        (select count(*) from (select failures from repairs limit 100000) counted where failures >= 3) as stuck,
        (select count(distinct key) from (select key from repairs join uses using (blob)
            where spare < 0 limit 100000) counted) as lost,
        (select min(spare) from repairs where exists (select from shards where is_lost)) as spare,
        current_setting('synchronous_standby_names') as standbys,
        current_setting('fsync')::boolean as has_fsync,
        array(select id from nodes where exists (
            select from shards join blobs on blobs.id = blob where node = nodes.id and dead_since is null
        ) order by id) as holders,
        array(select id from nodes where scrub_due <= now() order by id) as scrubbing
    from cluster";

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

fn micros(time: SystemTime) -> i64 {
    to_micros(time) as i64
}

impl Postgres {
    async fn only_row(&self, sql: &'static str) -> Result<Row> {
        self.run(sql, &[]).await?.pop().ok_or_else(schema::empty)
    }
}

#[async_trait]
impl Standing for Postgres {
    async fn create(&self, identity: Identity) -> Result<()> {
        schema::create(self, identity).await
    }

    async fn migrate(&self) -> Result<()> {
        schema::migrate(self).await
    }

    async fn identity(&self) -> Result<Identity> {
        let row = self
            .only_row("select schema_version, id, data_shards, parity_shards from cluster")
            .await?;
        let id = row.get("id");
        let checked = match *self.cluster_id.get_or_init(|| id) == id {
            true => schema::check(row.get("schema_version")),
            false => Err(catalog_unavailable(
                "the database now holds another cluster; restart this gateway",
            )),
        };
        checked.map_err(|error| self.bar.get_or_init(|| error).clone())?;
        Ok(Identity {
            id,
            data_shards: count(&row, "data_shards"),
            parity_shards: count(&row, "parity_shards"),
        })
    }

    async fn compare(&self, mark: Mark) -> Result<Mark> {
        let mark = self.connector().raise_mark(mark);
        self.session().await?.connection().compare(mark).await?;
        Ok(mark)
    }

    async fn next_epoch(&self, mark: Mark, is_of_most_nodes: bool) -> Result<Option<Mark>> {
        let rows = self
            .run(NEXT_EPOCH, &[&mark.epoch, &is_of_most_nodes])
            .await?;
        Ok(rows.first().map(|row| Mark {
            epoch: row.get(0),
            number: row.get(1),
        }))
    }

    async fn is_trusted(&self, mark: Mark) -> Result<bool> {
        let sql = "select from cluster where id = $1 and doubt is null and epoch >= $2 and home = catalog_home()";
        Ok(!self
            .run(sql, &[&self.cluster_id.get(), &mark.epoch])
            .await?
            .is_empty())
    }

    async fn accept(&self, mark: Mark) -> Result<bool> {
        Ok(!self
            .run(ACCEPT, &[&mark.epoch, &EPOCHS_SKIPPED, &mark.number])
            .await?
            .is_empty())
    }

    async fn summary(&self) -> Result<Summary> {
        let row = self.only_row(SUMMARY).await?;
        Ok(Summary {
            doubt: row.get("doubt"),
            has_buckets: row.get("has_buckets"),
            chunks: number(&row, "chunks"),
            live_bytes: number(&row, "bytes"),
            lost_chunks: number(&row, "lost"),
            repairs: number(&row, "repairs"),
            stuck_repairs: number(&row, "stuck"),
            spare_shards: row
                .get::<_, Option<i32>>("spare")
                .map(|spare| spare.max(0) as usize),
            standbys_awaited: standbys_awaited(row.get("standbys")),
            has_fsync: row.get("has_fsync"),
            holders: row.get("holders"),
            scrubbing: row.get("scrubbing"),
        })
    }

    async fn clock(&self) -> Result<SavedClock> {
        let row = self.only_row("select * from clock").await?;
        let time = |column| Some(from_micros(row.get::<_, Option<i64>>(column)? as u64));
        let wrong_host = || {
            let clocks = Clocks {
                host: time("stray_host_micros")?,
                store: time("stray_micros")?,
            };
            let name = row.get::<_, Option<String>>("stray_name")?;
            Some(WrongHost { name, clocks })
        };
        Ok(SavedClock {
            time: time("micros"),
            wrong_host: wrong_host(),
        })
    }

    async fn advance_clock(&self, from: Option<SystemTime>, to: SystemTime) -> Result<bool> {
        let sql =
            "update clock set micros = $1 where micros is not distinct from $2 returning micros";
        Ok(!self
            .run(sql, &[&micros(to), &from.map(micros)])
            .await?
            .is_empty())
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.change(
            "update clock set micros = $1, stray_name = null",
            &[&micros(time)],
        )
        .await
    }

    async fn note_wrong_clock(&self, host_name: &str, host_time: SystemTime) -> Result<()> {
        let sql = "update clock set stray_name = $1, stray_host_micros = $2, stray_micros = micros";
        self.change(sql, &[&host_name, &micros(host_time)]).await
    }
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
