//! Keeps a gateway's view of the nodes fresh, and notices a catalog that has been restored.
//!
//! Only a new epoch could hide that the catalog is behind the nodes' marks. So a server begins its
//! first only after most nodes' marks have been compared with it, in the same statement.

use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio_postgres::Row;

use crate::Result;
use crate::cluster::catalog::{Mark, blobs, schema};
use crate::cluster::names::NodeId;
use crate::cluster::node::{Node, away};
use crate::cluster::shared::Shared;
use crate::cluster::view::{Member, Role, View};

#[derive(Default)]
pub struct Survey {
    wanted_mark: watch::Sender<Mark>,
    turn: Mutex<()>,
}

const NEXT_EPOCH: &str = "
    update cluster set epoch = epoch + 1, epoch_began = now(), epoch_number = (select last_value from numbers),
        compared_server = pg_postmaster_start_time()
    where doubt is null and epoch >= $1 and home = catalog_home() and epoch_began < now() - interval '1 second'
        and case when compared_server = pg_postmaster_start_time()
            then epoch_number <> (select last_value from numbers) else $2 end
    returning epoch, epoch_number";

/// A node counts as away until some gateway reaches it.
const NOTE_SIGHTS: &str = "
    update nodes set away_since = case when capacity is null then coalesce(away_since, now()) end,
        is_overdue = capacity is null and coalesce(away_since, now()) <= now() - make_interval(secs => $3),
        capacity_bytes = coalesce(capacity, capacity_bytes)
    from (
        select id, capacity, is_overdue as was_overdue
            from unnest($1::integer[], $2::bigint[]) seen (id, capacity) join nodes using (id)
        where case when capacity is null
            then away_since is null or (not is_overdue and away_since <= now() - make_interval(secs => $3))
            else away_since is not null or capacity <> capacity_bytes end
        for update of nodes skip locked
    ) changed where nodes.id = changed.id
    returning nodes.id, is_overdue <> was_overdue";

impl Survey {
    pub async fn run(&self, shared: &Shared) -> Result<()> {
        let _turn = self.turn.lock().await;
        let view = self.load(shared).await?;
        // A node that has just been added is not taken for one that is away.
        join_all(Vec::from_iter(
            view.members
                .values()
                .map(|member| member.node.first_probed()),
        ))
        .await;
        shared.set_view(view.clone());
        let (mark, is_of_most) = view.mark();
        let written = *self.wanted_mark.borrow();
        let mark = shared.catalog.compare(mark.max(written)).await?;
        if !shared.options.has_upkeep {
            return Ok(());
        }
        let capacity = |member: &Member| {
            member
                .node
                .sight()
                .ok()
                .map(|sight| sight.capacity_bytes as i64)
        };
        let (ids, capacities): (Vec<NodeId>, Vec<_>) = view
            .members
            .iter()
            .map(|(id, member)| (*id, capacity(member)))
            .unzip();
        for row in shared
            .catalog
            .run(
                NOTE_SIGHTS,
                &[
                    &ids,
                    &capacities,
                    &shared.options.repair_grace.as_secs_f64(),
                ],
            )
            .await?
        {
            if row.get(1) {
                blobs::queue_anew(&shared.catalog, row.get(0)).await?;
            }
        }
        if let Some(row) = shared
            .catalog
            .run(NEXT_EPOCH, &[&mark.epoch, &is_of_most])
            .await?
            .first()
        {
            self.wanted_mark.send_replace(Mark {
                epoch: row.get(0),
                number: row.get(1),
            });
        }
        Ok(())
    }

    async fn load(&self, shared: &Shared) -> Result<View> {
        let sql = "select schema_version, id, data_shards, parity_shards from cluster";
        let rows = shared.catalog.run(sql, &[]).await?;
        let cluster = rows
            .first()
            .ok_or_else(|| away("the catalog is empty; is it being restored?".into()))?;
        let is_same = cluster.get::<_, i64>("id") == shared.names.0;
        let other = || away("the database now holds another cluster; restart this gateway".into());
        schema::check(cluster.get("schema_version"))
            .and(is_same.then_some(()).ok_or_else(other))
            .map_err(|error| shared.catalog.bar.get_or_init(|| error).clone())?;
        let (rows, old) = (
            shared
                .catalog
                .run("select * from nodes where state <> 'removed'", &[])
                .await?,
            shared.view(),
        );
        Ok(View {
            data_shards: cluster.get::<_, i32>("data_shards") as usize,
            parity_shards: cluster.get::<_, i32>("parity_shards") as usize,
            members: rows
                .iter()
                .map(|row| Ok((row.get("id"), self.member(shared, &old, row)?)))
                .collect::<Result<_>>()?,
        })
    }

    fn member(&self, shared: &Shared, old: &View, row: &Row) -> Result<Member> {
        let (id, url, pool): (NodeId, &str, _) = (row.get("id"), row.get("url"), row.get("pool"));
        let node = match old
            .members
            .get(&id)
            .filter(|old| old.node.client.url() == url && old.pool == pool)
        {
            Some(old) => old.node.clone(),
            None => Arc::new(Node::watched(
                id,
                url,
                &shared.options.nodes,
                shared.names,
                pool,
                self.wanted_mark.subscribe(),
            )?),
        };
        let role = match row.get("state") {
            "active" => Role::Active,
            // One that has been turned off will never delete its garbage.
            "draining" if !row.get::<_, bool>("is_gone") => Role::Draining,
            _ => Role::Failed,
        };
        Ok(Member {
            node,
            pool,
            domain: row.get("domain"),
            role,
            is_gone: row.get("is_gone"),
            capacity_bytes: row.get::<_, i64>("capacity_bytes") as u64,
        })
    }
}

/// Whether the catalog is known not to be an older one. Nothing is deleted from nodes otherwise.
pub async fn is_trusted(shared: &Shared) -> Result<bool> {
    let (mark, is_of_most) = shared.view().mark();
    let sql = "select from cluster where id = $1 and doubt is null and epoch >= $2 and home = catalog_home()";
    Ok(is_of_most
        && !shared
            .catalog
            .run(sql, &[&shared.names.0, &mark.epoch])
            .await?
            .is_empty())
}
