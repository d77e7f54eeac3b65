//! Keeps a gateway's view of the nodes fresh, and notices a catalog that has been restored.
//!
//! Only a new epoch could hide that the catalog is behind the nodes' marks. So one begins only
//! after most nodes' marks have been compared with the catalog, in the same statement.

use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio_postgres::Row;

use crate::Result;
use crate::cluster::catalog::schema;
use crate::cluster::names::NodeId;
use crate::cluster::node::{Mark, Node, away};
use crate::cluster::shared::Shared;
use crate::cluster::view::{Member, Role, View};

/// Versions skip this many numbers after a restore, so that none of the lost ones is given again.
pub const NUMBERS_SKIPPED: i64 = 1 << 32;

#[derive(Default)]
pub struct Survey {
    wanted_mark: watch::Sender<Mark>,
    turn: Mutex<()>,
}

const DOUBT: &str = "
    update cluster set doubt = case when epoch < $1
        then format('the nodes have seen epoch %s, and the catalog was at epoch %s', $1, epoch)
        else 'its tables were made anew, or on another server' end
    where doubt is null and (epoch < $1 or home <> catalog_home())
    returning doubt, setval('numbers', greatest($2, nextval('numbers')) + $3)";

const NEXT_EPOCH: &str = "
    update cluster set epoch = epoch + 1, epoch_began = now(), epoch_number = (select last_value from numbers)
    where doubt is null and epoch >= $1 and home = catalog_home()
        and epoch_number <> (select last_value from numbers) and epoch_began < now() - interval '1 second'
    returning epoch, epoch_number";

/// A node counts as away until some gateway reaches it.
const NOTE_SIGHTS: &str = "
    update nodes set away_since = case when capacity is null then coalesce(away_since, now()) end,
        is_overdue = capacity is null and coalesce(away_since, now()) <= now() - make_interval(secs => $3),
        capacity_bytes = coalesce(capacity, capacity_bytes),
        queued_to = case when state = 'active' then null else queued_to end
    from (
        select id, capacity from unnest($1::integer[], $2::bigint[]) seen (id, capacity) join nodes using (id)
        where case when capacity is null
            then away_since is null or (not is_overdue and away_since <= now() - make_interval(secs => $3))
            else away_since is not null or capacity <> capacity_bytes end
        for update of nodes skip locked
    ) changed where nodes.id = changed.id";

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
        let mark = mark.max(*self.wanted_mark.borrow());
        if let Some(row) = shared
            .catalog
            .run(DOUBT, &[&mark.epoch, &mark.number, &NUMBERS_SKIPPED])
            .await?
            .first()
        {
            let cause: &str = row.get(0);
            tracing::error!(
                cause,
                "the catalog seems to be restored from a backup, so nothing is deleted until `chunkserver cluster accept-catalog`"
            );
        }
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
        shared
            .catalog
            .run(
                NOTE_SIGHTS,
                &[
                    &ids,
                    &capacities,
                    &shared.options.repair_grace.as_secs_f64(),
                ],
            )
            .await?;
        if is_of_most
            && let Some(row) = shared
                .catalog
                .run(NEXT_EPOCH, &[&mark.epoch])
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
            "draining" => Role::Draining,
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
