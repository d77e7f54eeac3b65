//! What every catalog must do. It takes one database through the life of a cluster.
//!
//! Nothing here waits for a time-out. What must last is begun by a gateway whose terms are an hour,
//! and what must expire by one whose terms are zero.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::{
    AddedBlob, Blob, Catalog, ChunkChanges, Identity, Leased, Mark, NewNode, NodeMode, Rewrite,
    Shard, Terms, Verdict, WrittenShards,
};
use crate::api::Namespace;
use crate::cluster::format::extents::{Extent, Extents};
use crate::cluster::format::layout::Layout;
use crate::cluster::format::names::{BlobId, NodeId, ShardId};
use crate::meta::{Access, KeyRange, Scope};
use crate::private::Purpose;
use crate::{Attributes, ChunkInfo, ErrorKind, ListOptions, Result};

const BLOB_BYTES: u64 = 1 << 20;
const TOKEN: Uuid = Uuid::from_u128(7);

struct Suite {
    patient: Arc<dyn Catalog>,
    hasty: Arc<dyn Catalog>,
    /// Each is in a domain of its own, but for the last, which shares that of the first.
    nodes: Vec<NodeId>,
}

pub async fn run(connect: impl Fn(Terms) -> Arc<dyn Catalog>) {
    let terms = |time| Terms {
        lease: time,
        garbage_grace: time,
        repair_grace: time,
    };
    let mut suite = Suite {
        patient: connect(terms(Duration::from_secs(3600))),
        hasty: connect(terms(Duration::ZERO)),
        nodes: Vec::new(),
    };
    suite.is_made_once().await.unwrap();
    suite.keeps_nodes_by_their_pools().await.unwrap();
    suite.stores_chunks_with_their_blobs().await.unwrap();
    suite.makes_a_second_writer_wait().await.unwrap();
    suite.lets_an_intent_end_in_one_way_only().await.unwrap();
    suite
        .keeps_a_dead_blob_for_its_grace_and_its_leases()
        .await
        .unwrap();
    suite
        .queues_repairs_and_checks_their_results()
        .await
        .unwrap();
    suite.finds_and_settles_strays().await.unwrap();
    suite.hands_out_rewrites().await.unwrap();
    suite.writes_off_and_removes_nodes().await.unwrap();
    suite.keeps_the_clock().await.unwrap();
    suite.doubts_itself_behind_a_mark().await.unwrap();
}

/// Lets what was due "now" become overdue.
async fn tick() {
    sleep(Duration::from_millis(2)).await;
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn changing(key: &str) -> Scope<'_> {
    let mut scope = Scope::default();
    scope.add_key(key, Access::Change);
    scope
}

fn new_node(number: u128, domain: Option<&str>) -> NewNode<'_> {
    NewNode {
        pool: Uuid::from_u128(number),
        url: "http://node:7420",
        domain,
        host: "node",
        capacity_bytes: 1 << 30,
    }
}

/// Begins an intent for the shards of `blob` from the number `first` on.
async fn write(
    catalog: &dyn Catalog,
    blob: BlobId,
    first: usize,
    nodes: &[NodeId],
) -> Result<WrittenShards> {
    let records = catalog.nodes().await?;
    // A node that has left has no record, and the first is the only one that leaves.
    let pool = |id| {
        records
            .iter()
            .find(|node| node.id == id)
            .map_or(Uuid::from_u128(1), |node| node.pool)
    };
    let named = Vec::from_iter(nodes.iter().map(|&id| (id, pool(id))));
    let intent = catalog.begin_intent(blob, &named).await?;
    let shard = |(&node, index)| Shard {
        index,
        node,
        intent,
        is_lost: false,
    };
    Ok(WrittenShards {
        shards: nodes.iter().zip(first..).map(shard).collect(),
        intents: vec![intent],
    })
}

/// Stores a chunk of the first `length` bytes of a 2+1 blob, which is new if it is `written`.
async fn store(
    catalog: &dyn Catalog,
    key: &str,
    blob: BlobId,
    length: u64,
    written: Option<WrittenShards>,
) -> Result<ChunkInfo> {
    let mut begun = catalog.begin(&changing(key)).await?;
    let layout = Layout {
        blob,
        length: BLOB_BYTES,
        data_shards: 2,
        parity_shards: 1,
    };
    let mut changes = ChunkChanges {
        blob: written.map(|written| AddedBlob {
            layout,
            written,
            rewrite: Rewrite::Never,
        }),
        ..ChunkChanges::default()
    };
    let extents = Extents::from_iter([Extent {
        blob: Some(blob),
        offset: 0,
        length,
        crc32c: 5,
    }]);
    let attributes = Attributes::from([("a".into(), "b".into())]);
    changes.store(key, begun.snapshot.chunks.get(key), attributes, extents);
    let mut made = begun.transaction.store(&changes).await?;
    begun.transaction.commit().await.map(|()| made.remove(0))
}

impl Suite {
    async fn put(&self, key: &str, id: u128) -> Result<Blob> {
        let id = BlobId::from_u128(id);
        let written = write(&*self.patient, id, 0, &self.nodes[..3]).await?;
        store(&*self.patient, key, id, BLOB_BYTES, Some(written)).await?;
        self.blob(id).await
    }

    async fn blob(&self, id: BlobId) -> Result<Blob> {
        Ok(self.patient.blob(id).await?.expect("the blob exists"))
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let mut begun = self.patient.begin(&changing(key)).await?;
        let mut changes = ChunkChanges::default();
        changes.delete(&begun.snapshot.chunks[key]);
        begun.transaction.store(&changes).await?;
        begun.transaction.commit().await
    }

    /// Takes all shards that are to be deleted by now, without any grace.
    async fn collect(&self) -> Result<Vec<(NodeId, ShardId)>> {
        tick().await;
        self.hasty.expire().await?;
        tick().await;
        let mut all = Vec::new();
        for node in self.patient.nodes_with_garbage().await? {
            let shards = self.patient.claim_garbage(node).await?;
            assert_eq!(self.patient.claim_garbage(node).await?, []);
            self.patient.forget_garbage(node, &shards).await?;
            all.extend(shards.into_iter().map(|shard| (node, shard)));
        }
        Ok(all)
    }

    async fn is_made_once(&self) -> Result<()> {
        let catalog = &self.patient;
        let identity = Identity {
            id: -3,
            data_shards: 2,
            parity_shards: 1,
        };
        assert_eq!(
            kind(catalog.migrate().await),
            Some(ErrorKind::InvalidArgument)
        );
        catalog.create(identity).await?;
        assert_eq!(
            kind(catalog.create(identity).await),
            Some(ErrorKind::ConditionFailed)
        );
        catalog.migrate().await?;
        assert_eq!(catalog.identity().await?, identity);
        Ok(())
    }

    async fn keeps_nodes_by_their_pools(&mut self) -> Result<()> {
        let catalog = &self.patient;
        for (number, domain) in (1..).zip([None, Some("b"), Some("c"), Some("d"), Some("node")]) {
            self.nodes
                .extend(catalog.add_node(new_node(number, domain)).await?);
        }
        assert_eq!(
            catalog.add_node(new_node(2, None)).await?,
            Some(self.nodes[1])
        );
        let records = catalog.nodes().await?;
        assert!(records.iter().map(|node| node.id).eq(self.nodes.clone()));
        assert!((records.iter().map(|node| &node.domain)).eq(["node", "b", "c", "d", "node"]));

        let first = self.nodes[0];
        let middle = Some(BlobId::from_u128(9));
        assert_eq!(catalog.scrubs_due().await?.len(), 5);
        catalog.advance_scrub(first, None, middle).await?;
        catalog.advance_scrub(first, None, None).await?;
        assert_eq!(catalog.scrubs_due().await?[0], (first, middle));
        catalog.advance_scrub(first, middle, None).await?;
        assert_eq!(catalog.summary().await?.scrubbing, self.nodes[1..]);
        catalog.start_scrub().await?;
        assert_eq!(catalog.scrubs_due().await?[0], (first, None));
        Ok(())
    }

    async fn stores_chunks_with_their_blobs(&self) -> Result<()> {
        let catalog = &*self.patient;
        let blob = self.put("a/1", 1).await?;
        assert!(!blob.is_dead && blob.nodes_beside(&[]) == self.nodes[..3]);
        let copy = store(catalog, "b", blob.layout.blob, 10, None).await?;
        let unknown = store(catalog, "c", BlobId::from_u128(99), 10, None).await;
        assert_eq!(kind(unknown), Some(ErrorKind::DataLoss));

        let mut found = catalog
            .look_up(&["b", "c", "a/1"], Purpose::Download)
            .await?;
        found.chunks.sort_by_key(|chunk| chunk.info.version);
        assert_eq!(found.chunks[1].info, copy);
        assert_eq!(found.chunks[0].extents.length(), BLOB_BYTES);
        assert_eq!((found.chunks.len(), found.blobs), (2, vec![blob]));
        let found = catalog.look_up(&["b"], Purpose::Prepare).await?;
        assert_eq!((&found.chunks[0].info, found.blobs.len()), (&copy, 0));

        let page = catalog
            .list(Namespace::Public, &[ListOptions::new().delimiter("/")])
            .await?
            .remove(0);
        assert_eq!(
            (page.prefixes, page.chunks),
            (vec!["a/".into()], vec![copy])
        );
        let range = KeyRange::new(Namespace::Public, "a");
        assert_eq!(
            catalog.keys_to_delete(&range).await?,
            (vec!["a/1".into()], 0)
        );
        let mut scope = Scope::default();
        scope.empty_ranges.insert("a", range);
        scope
            .empty_ranges
            .insert("z", KeyRange::new(Namespace::Public, "z"));
        let begun = catalog.begin(&scope).await?;
        assert_eq!(
            begun.snapshot.first_keys,
            [("a".into(), "a/1".into())].into()
        );
        assert_eq!(
            (begun.live_bytes, begun.basis),
            (BLOB_BYTES + 10, found.basis)
        );
        begun.transaction.refuse().await?;

        let summary = catalog.summary().await?;
        assert_eq!(
            (summary.chunks, &summary.holders[..]),
            (2, &self.nodes[..3])
        );
        assert_eq!(
            catalog.add_node(new_node(2, Some("elsewhere"))).await?,
            None
        );
        self.delete("a/1").await?;
        self.delete("b").await?;
        assert_eq!(catalog.live_bytes().await?, 0);
        assert_eq!(self.collect().await?.len(), 3);
        Ok(())
    }

    async fn makes_a_second_writer_wait(&self) -> Result<()> {
        let scope = changing("key");
        let mut first = self.patient.begin(&scope).await?;
        let mut second = self.hasty.begin(&scope);
        assert!(
            timeout(Duration::from_millis(100), &mut second)
                .await
                .is_err()
        );
        let mut changes = ChunkChanges::default();
        changes.store("key", None, Attributes::new(), Extents::default());
        first.transaction.store(&changes).await?;
        first.transaction.commit().await?;
        let second = second.await?;
        assert!(second.snapshot.chunks.contains_key("key"));
        second.transaction.abandon().await?;
        self.delete("key").await
    }

    async fn lets_an_intent_end_in_one_way_only(&self) -> Result<()> {
        let id = BlobId::from_u128(2);
        let commit = |written| store(&*self.patient, "late", id, 1, Some(written));

        let renumbered = [(self.nodes[0], Uuid::from_u128(2))];
        assert_eq!(
            kind(self.patient.begin_intent(id, &renumbered).await),
            Some(ErrorKind::Aborted)
        );

        let expiring = write(&*self.hasty, id, 0, &self.nodes[..3]).await?;
        let lease = Leased::Intent(expiring.intents[0]);
        self.patient.store_leases(&[(lease, TOKEN)]).await?;
        assert_eq!(self.collect().await?, []);
        self.patient.release_leases(&[TOKEN]).await?;
        assert_eq!(self.collect().await?.len(), 3);
        assert_eq!(kind(commit(expiring).await), Some(ErrorKind::Aborted));

        let cancelled = write(&*self.patient, id, 0, &self.nodes[..3]).await?;
        assert!(!self.hasty.settle_commit(id, &cancelled.intents).await?);
        assert_eq!(kind(commit(cancelled).await), Some(ErrorKind::Aborted));
        assert_eq!(self.collect().await?.len(), 3);

        let committed = write(&*self.patient, id, 0, &self.nodes[..3]).await?;
        commit(committed.clone()).await?;
        assert!(self.hasty.settle_commit(id, &committed.intents).await?);
        assert_eq!(self.collect().await?, []);
        self.delete("late").await?;
        self.collect().await.map(drop)
    }

    async fn keeps_a_dead_blob_for_its_grace_and_its_leases(&self) -> Result<()> {
        let id = self.put("dead", 3).await?.layout.blob;
        let lease = Leased::Blob(id);
        self.delete("dead").await?;
        tick().await;
        self.patient.expire().await?;
        assert!(self.blob(id).await?.is_dead);
        self.patient.store_leases(&[(lease.clone(), TOKEN)]).await?;
        assert!(self.hasty.is_leased(&lease).await?);
        assert_eq!(self.collect().await?, []);
        self.hasty.store_leases(&[(lease.clone(), TOKEN)]).await?;
        assert_eq!(self.collect().await?.len(), 3);
        assert!(!self.patient.is_leased(&lease).await?);
        assert_eq!(self.patient.blob(id).await?, None);
        Ok(())
    }

    async fn queues_repairs_and_checks_their_results(&self) -> Result<()> {
        let catalog = &*self.patient;
        let [a, b, c, d, beside_a] = self.nodes[..] else {
            unreachable!()
        };
        let hopeless = self.put("hopeless", 4).await?;
        let blob = self.put("damaged", 5).await?;
        let id = blob.layout.blob;
        let shard = |blob: &Blob| (blob.layout.blob, blob.shards[0].intent);
        assert_eq!(
            catalog.shards_on(b, hopeless.layout.blob).await?,
            [shard(&blob)]
        );
        assert_eq!(catalog.keys_at_stake(a, &[a, b], false, 9).await?.len(), 2);
        assert!(catalog.keys_at_stake(a, &[a], false, 9).await?.is_empty());
        catalog.note_lost(a, &[shard(&hopeless)]).await?;
        catalog
            .note_lost(b, &[shard(&hopeless), shard(&blob)])
            .await?;
        assert_eq!(catalog.keys_at_stake(a, &[a], true, 9).await?, ["damaged"]);
        let summary = catalog.summary().await?;
        assert_eq!(
            (summary.repairs, summary.lost_chunks, summary.spare_shards),
            (2, 1, Some(0))
        );
        let lost = catalog
            .list(Namespace::Public, &[ListOptions::new().lost_only(true)])
            .await?
            .remove(0);
        assert!(lost.chunks.iter().map(|chunk| &chunk.key).eq(["hopeless"]));

        assert_eq!(self.hasty.claim_repair(1).await?, Some(id));
        catalog.store_leases(&[(Leased::Repair(id), TOKEN)]).await?;
        assert_eq!(
            self.hasty.claim_repair(1).await?,
            Some(hopeless.layout.blob)
        );
        catalog.postpone_repair(hopeless.layout.blob).await?;
        assert_eq!(catalog.claim_repair(1).await?, None);
        catalog.release_leases(&[TOKEN]).await?;
        catalog.finish_repair(id).await?;
        assert_eq!(catalog.claim_repair(1).await?, Some(id));
        assert_eq!(catalog.unsound_shards(id).await?, [1]);

        let crowded = write(&*self.hasty, id, 1, &[beside_a]).await?;
        assert_eq!(
            kind(catalog.replace_shards(&blob, &crowded).await),
            Some(ErrorKind::Unavailable)
        );
        let written = write(catalog, id, 1, &[d]).await?;
        self.hasty.replace_shards(&blob, &written).await?;
        let outrun = write(&*self.hasty, id, 1, &[b]).await?;
        catalog.replace_shards(&blob, &outrun).await?;
        assert_eq!(self.blob(id).await?.nodes_beside(&[]), [a, d, c]);
        assert!((self.collect().await?.iter().map(|shard| shard.0)).eq([b, b, beside_a]));

        self.delete("hopeless").await?;
        catalog.finish_repair(id).await?;
        catalog.finish_repair(hopeless.layout.blob).await?;
        assert_eq!(catalog.summary().await?.repairs, 0);
        self.delete("damaged").await?;
        self.collect().await.map(drop)
    }

    async fn finds_and_settles_strays(&self) -> Result<()> {
        let catalog = &*self.hasty;
        let [a, b, _, d, _] = self.nodes[..] else {
            unreachable!()
        };
        let blob = self.put("strayed", 6).await?;
        let id = blob.layout.blob;
        let named = (id, blob.shards[0].intent);
        let intended = (id, write(&*self.patient, id, 0, &[a]).await?.intents[0]);
        let unknown = (BlobId::from_u128(98), -1);
        let strays = catalog.strays(a, &[named, intended, unknown]).await?;
        assert_eq!(strays, [(unknown, false)]);
        assert_eq!(catalog.strays(d, &[named]).await?, [(named, true)]);
        catalog.discard_strays(a, &[unknown]).await?;
        assert_eq!(catalog.strays(a, &[unknown]).await?, []);

        let adopt = |is_there: Result<()>| Verdict::Adopt(1, async { is_there }.boxed());
        let deleted = Err(crate::api::no_such_key("shard"));
        assert_eq!(
            kind(catalog.settle_stray(&blob, d, -2, adopt(deleted)).await),
            Some(ErrorKind::NotFound)
        );
        catalog.settle_stray(&blob, d, -3, Verdict::Discard).await?;
        catalog.settle_stray(&blob, d, -3, adopt(Ok(()))).await?;
        assert_eq!(self.blob(id).await?, blob);
        catalog.settle_stray(&blob, d, -2, adopt(Ok(()))).await?;
        catalog
            .settle_stray(&blob, b, named.1, Verdict::Discard)
            .await?;
        assert_eq!(self.blob(id).await?.shards[1].node, d);
        assert_eq!(self.collect().await?, [(a, unknown), (d, (id, -3))]);
        catalog.settle_commit(id, &[intended.1]).await?;
        self.delete("strayed").await?;
        self.collect().await.map(drop)
    }

    async fn hands_out_rewrites(&self) -> Result<()> {
        let catalog = &*self.patient;
        let id = self.put("cut", 7).await?.layout.blob;
        assert_eq!(catalog.claim_rewrite().await?, None);
        let cut = store(&*self.hasty, "cut", id, BLOB_BYTES / 4, None).await?;
        assert_eq!(
            catalog.claim_rewrite().await?,
            Some(("cut".into(), Some(id)))
        );
        assert_eq!(catalog.claim_rewrite().await?, None);
        catalog.resume_rewrite(id).await?;
        assert!(catalog.claim_rewrite().await?.is_some());

        let mut begun = catalog.begin(&changing("cut")).await?;
        let mut changes = ChunkChanges {
            keeps_versions: true,
            ..ChunkChanges::default()
        };
        let extent = |offset: u64| Extent {
            blob: Some(id),
            offset: 2 * offset,
            length: 1,
            crc32c: 0,
        };
        changes.store(
            "cut",
            begun.snapshot.chunks.get("cut"),
            Attributes::new(),
            (0..20).map(extent).collect(),
        );
        let made = begun.transaction.store(&changes).await?;
        begun.transaction.commit().await?;
        assert_eq!(
            (made[0].version, made[0].modified),
            (cut.version, cut.modified)
        );
        assert_eq!(
            self.hasty.claim_rewrite().await?,
            Some(("cut".into(), None))
        );
        catalog.cancel_rewrite("cut", cut.version).await?;
        assert_eq!(catalog.claim_rewrite().await?, None);
        self.delete("cut").await?;
        self.collect().await.map(drop)
    }

    async fn writes_off_and_removes_nodes(&self) -> Result<()> {
        let catalog = &*self.patient;
        let [a, b, ..] = self.nodes[..] else {
            unreachable!()
        };
        let id = self.put("moved", 8).await?.layout.blob;
        catalog.note_probes(&[(a, Some(5)), (b, None)]).await?;
        catalog.queue_repairs().await?;
        assert_eq!(catalog.claim_repair(1).await?, None);
        self.hasty.note_probes(&[(b, None)]).await?;
        assert!(catalog.set_mode(a, NodeMode::Draining).await?);
        let records = catalog.nodes().await?;
        assert_eq!(
            (records[0].capacity_bytes, records[0].mode),
            (5, NodeMode::Draining)
        );
        assert!(!records[0].is_written_off && records[1].is_written_off);
        catalog.queue_repairs().await?;
        assert_eq!(catalog.claim_repair(1).await?, Some(id));
        assert_eq!(catalog.unsound_shards(id).await?, [1, 0]);
        catalog.note_probes(&[(b, Some(5))]).await?;
        assert_eq!(catalog.unsound_shards(id).await?, [0]);

        self.delete("moved").await?;
        assert!(catalog.remove_emptied_nodes().await?.is_empty());
        self.collect().await?;
        assert_eq!(catalog.remove_emptied_nodes().await?, [a]);
        assert!(!catalog.set_mode(a, NodeMode::Failed).await?);
        assert_eq!(
            kind(self.put("too late", 9).await),
            Some(ErrorKind::Aborted)
        );
        let late = write(&*self.hasty, id, 0, &[a, b]).await?;
        self.hasty.settle_commit(id, &late.intents).await?;
        catalog.remove_emptied_nodes().await?;
        assert_eq!(self.collect().await?, [(b, (id, late.intents[0]))]);
        assert_eq!(catalog.add_node(new_node(1, Some("new"))).await?, Some(a));
        Ok(())
    }

    async fn keeps_the_clock(&self) -> Result<()> {
        let catalog = &self.patient;
        let at = |micros| UNIX_EPOCH + Duration::from_micros(micros);
        assert_eq!(catalog.clock().await?.time, None);
        assert!(catalog.advance_clock(None, at(1)).await?);
        assert!(!catalog.advance_clock(None, at(2)).await?);
        catalog.note_wrong_clock("host", at(9)).await?;
        let wrong = catalog.clock().await?.wrong_host.expect("it was noted");
        assert_eq!(
            (&*wrong.name, wrong.clocks.host, wrong.clocks.store),
            ("host", at(9), at(1))
        );
        catalog.set_clock(at(9)).await?;
        let saved = catalog.clock().await?;
        assert!(saved.time == Some(at(9)) && saved.wrong_host.is_none());
        Ok(())
    }

    async fn doubts_itself_behind_a_mark(&self) -> Result<()> {
        let catalog = &self.patient;
        // An epoch lasts for a second at least.
        sleep(Duration::from_millis(1100)).await;
        assert_eq!(catalog.next_epoch(Mark::default(), false).await?, None);
        let mark = catalog
            .next_epoch(Mark::default(), true)
            .await?
            .expect("it is due");
        assert_eq!(catalog.compare(mark).await?, mark);
        assert_eq!(catalog.compare(Mark::default()).await?, mark);
        assert!(catalog.is_trusted(mark).await? && !catalog.accept(mark).await?);

        let ahead = Mark {
            epoch: mark.epoch + 1,
            number: mark.number + 1000,
        };
        catalog.compare(ahead).await?;
        assert!(catalog.summary().await?.doubt.is_some() && !catalog.is_trusted(mark).await?);
        assert!(catalog.begin_intent(BlobId::from_u128(10), &[]).await? > ahead.number);
        assert!(catalog.accept(ahead).await? && catalog.is_trusted(ahead).await?);
        Ok(())
    }
}
