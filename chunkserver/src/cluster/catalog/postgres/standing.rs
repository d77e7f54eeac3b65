//! The cluster's own row, its gateways and its clock.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio_postgres::Row;

use super::connection::Statement;
use super::rows::count;
use super::session::Postgres;
use super::start::{START, StartColumns};
use super::{schema, summary};
use crate::api::clock::{from_micros, to_micros};
use crate::cluster::catalog::{
    GATEWAY_TIME, GatewayReport, Identity, SavedClock, Standing, Summary, WrongHost,
    catalog_unavailable,
};
use crate::cluster::format::log::LogState;
use crate::{Clocks, Result};

const SET_LAYOUT: &str = "update cluster set data_shards = $1, parity_shards = $2";

/// A turn that lies in the future was taken before the clock was set back.
const TAKE_TURN: &str = "
    insert into turns select $1 where not exists (
        select from turns where name = $1 and abs(extract(epoch from now() - taken))::float8 < $2
    )
    on conflict (name) do update set taken = now() where abs(extract(epoch from now() - turns.taken))::float8 >= $2
    returning 1";

/// An address is dropped only once some gateway has been running for a day without it.
const NOTE_GATEWAY: &str = "
    with listed as (
        insert into home select unnest($5::text[])
        on conflict (address) do update set listed = now() where home.listed < now() - interval '1 hour'
    ),
    unlisted as (
        delete from home where listed < now() - interval '1 day' and address <> all($5)
            and exists (select from gateways where id = $1 and started < now() - interval '1 day')
    ),
    stopped as (delete from gateways where id in (
        select id from gateways where id <> $1 and seen < now() - interval '1 hour' for update skip locked
    ))
    insert into gateways values ($1, $2, $3, $4)
    on conflict (id) do update set reached = $3, problem = $4, seen = now()";

fn micros(time: SystemTime) -> i64 {
    to_micros(time) as i64
}

impl Postgres {
    async fn only_row(&self, sql: &'static str) -> Result<Row> {
        self.run_ungated(sql, &[])
            .await?
            .pop()
            .ok_or_else(schema::empty)
    }
}

#[async_trait]
impl Standing for Postgres {
    async fn create(&self, identity: Identity) -> Result<()> {
        let mut session = schema::begin_creation(self).await?;
        let data_shards = identity.data_shards as i32;
        let parity_shards = identity.parity_shards as i32;
        let start = StartColumns::new(self, &LogState::of_new_cluster(), None);
        session
            .pipeline([
                Statement::new("update cluster set id = $1", &[&identity.id]),
                Statement::new(SET_LAYOUT, &[&data_shards, &parity_shards]),
                Statement::new(START, &start.parameters()),
            ])
            .await?;
        schema::commit_creation(session).await
    }

    async fn migration_bytes(&self) -> Result<Option<u64>> {
        schema::migration_bytes(self).await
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

    async fn set_layout(&self, data_shards: usize, parity_shards: usize) -> Result<()> {
        self.change(
            SET_LAYOUT,
            &[&(data_shards as i32), &(parity_shards as i32)],
        )
        .await
    }

    async fn summary(&self) -> Result<Summary> {
        summary::read(self).await
    }

    async fn confirm(&self) -> Result<()> {
        self.session().await?.confirm().await
    }

    async fn take_turn(&self, name: &str, interval: Duration) -> Result<bool> {
        let rows = self
            .run(TAKE_TURN, &[&name, &interval.as_secs_f64()])
            .await?;
        Ok(!rows.is_empty())
    }

    async fn note_gateway(&self, report: &GatewayReport) -> Result<Vec<GatewayReport>> {
        let mut session = self.session().await?;
        #[rustfmt::skip]
        let [_, rows] = session.pipeline([
            Statement::new(NOTE_GATEWAY, &[
                &report.id, &report.host_name, &report.reached, &report.problem, &self.addresses,
            ]),
            Statement::new(summary::GATEWAYS, &[&GATEWAY_TIME.as_secs_f64()]),
        ]).await?;
        let gateways = rows.iter().map(summary::gateway);
        Ok(gateways.filter(|other| other.id != report.id).collect())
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
            "with logged as (insert into outbox default values) update clock set micros = $1, stray_name = null",
            &[&micros(time)],
        )
        .await
    }

    async fn note_wrong_clock(&self, host_name: &str, host_time: SystemTime) -> Result<()> {
        let sql = "update clock set stray_name = $1, stray_host_micros = $2, stray_micros = micros";
        self.change(sql, &[&host_name, &micros(host_time)]).await
    }
}
