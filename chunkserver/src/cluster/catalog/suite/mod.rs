//! What every catalog must do. It takes one database through the life of a cluster.
//!
//! Nothing here waits for a time-out. What must last is begun by a gateway whose terms are an hour,
//! and what must expire by one whose terms are zero.

mod buckets;
mod log;
mod rig;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;
use rig::{BLOB_BYTES, Suite, TOKEN, changing, kind, new_node, store, tick, write};
use tokio::time::timeout;
use uuid::Uuid;

use super::changes::ChunkChanges;
use super::gate::Gate;
use super::interface::{Catalog, Verdict};
use super::records::{
    Blob, GatewayReport, Identity, Leased, Move, NodeMode, ScrubCursor, Terms, UnclaimedBlob,
    WrittenShards,
};
use crate::api::Namespace;
use crate::cluster::format::extents::{Extent, Extents};
use crate::cluster::format::names::BlobId;
use crate::meta::{KeyRange, Scope};
use crate::private::Purpose;
use crate::{Attributes, ErrorKind, ListOptions, Result};

pub async fn run(connect: impl Fn(Terms) -> Arc<dyn Catalog>, gate: Arc<Gate>) {
    let terms = |time| Terms {
        lease: time,
        garbage_grace: time,
        repair_grace: time,
    };
    let mut suite = Suite {
        patient: connect(terms(Duration::from_secs(3600))),
        hasty: connect(terms(Duration::ZERO)),
        gate,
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
    suite.hands_out_moves_and_conversions().await.unwrap();
    suite
        .logs_changes_and_holds_garbage_back_for_them()
        .await
        .unwrap();
    suite.gives_slices_of_all_tables().await.unwrap();
    suite.keeps_the_sums_of_buckets().await.unwrap();
    suite
        .leaves_intents_from_before_a_start_as_strays()
        .await
        .unwrap();
    suite.keeps_gateways_and_turns().await.unwrap();
    suite.writes_off_and_removes_nodes().await.unwrap();
    suite.keeps_the_clock().await.unwrap();
    suite.serves_nothing_while_it_is_refused().await.unwrap();
}

impl Suite {
    async fn is_made_once(&self) -> Result<()> {
        let catalog = &self.patient;
        let identity = Identity {
            id: -3,
            data_shards: 2,
            parity_shards: 1,
        };
        assert_eq!(kind(catalog.identity().await), Some(ErrorKind::Unavailable));
        catalog.create(identity).await?;
        assert_eq!(
            kind(catalog.create(identity).await),
            Some(ErrorKind::ConditionFailed)
        );
        assert_eq!(
            kind(catalog.begin_restore().await),
            Some(ErrorKind::ConditionFailed)
        );
        assert_eq!(catalog.migration_bytes().await?, None);
        assert_eq!(catalog.identity().await?, identity);
        self.admit().await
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
        let due = catalog.scrubs_due().await?;
        assert_eq!((due.len(), due[0].node, due[0].after), (5, first, None));
        let middle = ScrubCursor {
            after: Some(BlobId::from_u128(9)),
            ..due[0]
        };
        catalog.advance_scrub(due[0], middle.after).await?;
        catalog.advance_scrub(due[0], None).await?;
        assert_eq!(catalog.scrubs_due().await?[0], middle);
        catalog.advance_scrub(middle, None).await?;
        assert_eq!(catalog.summary().await?.scrubbing, self.nodes[1..]);

        // A pass that began before the suspicion does not end it.
        catalog.suspect_node(first).await?;
        catalog.advance_scrub(due[0], None).await?;
        assert_eq!(catalog.summary().await?.suspects, [first]);
        catalog
            .advance_scrub(catalog.scrubs_due().await?[0], None)
            .await?;
        assert!(!catalog.nodes().await?[0].is_suspect);
        catalog.start_scrub().await?;
        assert_eq!(catalog.scrubs_due().await?.len(), 5);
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
        assert_eq!(begun.basis, found.basis);
        begun.transaction.refuse().await?;

        let summary = catalog.summary().await?;
        let totals = catalog.log_report(&[]).await?.totals;
        assert_eq!((totals.chunks, totals.bytes as u64), (2, BLOB_BYTES + 10));
        assert_eq!(summary.holders, self.nodes[..3]);
        assert_eq!(
            catalog.add_node(new_node(2, Some("elsewhere"))).await?,
            None
        );
        self.delete("a/1").await?;
        self.delete("b").await?;
        assert_eq!(catalog.log_report(&[]).await?.totals.bytes, 0);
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

        assert_eq!(self.hasty.claim_repair().await?, Some((id, None)));
        catalog.store_leases(&[(Leased::Repair(id), TOKEN)]).await?;
        assert_eq!(
            self.hasty.claim_repair().await?,
            Some((hopeless.layout.blob, None))
        );
        catalog.postpone_repair(hopeless.layout.blob).await?;
        assert_eq!(catalog.claim_repair().await?, None);
        catalog.release_leases(&[TOKEN]).await?;
        catalog.finish_repair(id).await?;
        assert_eq!(catalog.claim_repair().await?, Some((id, None)));
        assert_eq!(catalog.unsound_shards(id).await?, [1]);

        let crowded = write(&*self.hasty, id, 1, &[beside_a]).await?;
        assert_eq!(
            kind(catalog.replace_shards(&blob, &crowded).await),
            Some(ErrorKind::Unavailable)
        );
        let written = write(catalog, id, 1, &[d]).await?;
        assert!(self.hasty.replace_shards(&blob, &written).await?);
        let outrun = write(&*self.hasty, id, 1, &[b]).await?;
        assert!(!catalog.replace_shards(&blob, &outrun).await?);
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
        let [a, b, _, d, beside_a] = self.nodes[..] else {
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
        catalog.note_unclaimed(a, &[unknown]).await?;
        assert_eq!(self.collect().await?, []);
        let on = |node, intent| {
            [UnclaimedBlob {
                id: unknown.0,
                shards: vec![(node, intent)],
            }]
        };
        assert_eq!(catalog.unclaimed(Some(a), BlobId::nil()).await?, on(a, -1));
        assert_eq!(catalog.unclaimed(Some(b), BlobId::nil()).await?, []);
        let copy = write(&*self.patient, unknown.0, 0, &[b]).await?;
        catalog.discard_unclaimed(&on(a, -1), &copy).await?;
        let moved = on(b, copy.intents[0]);
        assert_eq!(catalog.unclaimed(None, BlobId::nil()).await?, moved);
        assert_eq!(catalog.summary().await?.unclaimed_blobs, 1);
        catalog
            .discard_unclaimed(&moved, &WrittenShards::default())
            .await?;
        assert_eq!(catalog.strays(a, &[unknown]).await?, []);

        let adopt = |is_there: Result<()>| Verdict::Adopt(1, async { is_there }.boxed());
        let deleted = Err(crate::api::no_such_key("shard"));
        assert_eq!(
            kind(catalog.settle_stray(&blob, d, -2, adopt(deleted)).await),
            Some(ErrorKind::NotFound)
        );
        catalog.settle_stray(&blob, d, -3, Verdict::Discard).await?;
        catalog.settle_stray(&blob, d, -3, adopt(Ok(()))).await?;
        catalog
            .settle_stray(&blob, beside_a, -4, adopt(Ok(())))
            .await?;
        assert_eq!(self.blob(id).await?, blob);
        catalog.settle_stray(&blob, d, -2, adopt(Ok(()))).await?;
        catalog
            .settle_stray(&blob, b, named.1, Verdict::Discard)
            .await?;
        assert_eq!(self.blob(id).await?.shards[1].node, d);
        assert_eq!(
            self.collect().await?,
            [
                (a, unknown),
                (b, (unknown.0, copy.intents[0])),
                (d, (id, -3))
            ]
        );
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
        let late = write(catalog, id, 0, &[a, b]).await?;
        catalog.note_probes(&[(a, Some(5)), (b, None)]).await?;
        catalog.queue_repairs().await?;
        assert_eq!(catalog.claim_repair().await?, None);
        self.hasty.note_probes(&[(b, None)]).await?;
        assert!(catalog.set_mode(a, NodeMode::Draining).await?);
        let records = catalog.nodes().await?;
        assert_eq!(
            (records[0].capacity_bytes, records[0].mode),
            (5, NodeMode::Draining)
        );
        assert!(!records[0].is_written_off && records[1].is_written_off);
        catalog.queue_repairs().await?;
        assert_eq!(catalog.claim_repair().await?, Some((id, None)));
        assert_eq!(catalog.unsound_shards(id).await?, [1, 0]);
        catalog.note_probes(&[(b, Some(5))]).await?;
        assert_eq!(catalog.unsound_shards(id).await?, [0]);

        self.delete("moved").await?;
        self.collect().await?;
        assert_eq!(
            kind(self.put("too late", 9).await),
            Some(ErrorKind::Aborted)
        );
        catalog
            .advance_scrub(catalog.scrubs_due().await?[0], None)
            .await?;
        assert_eq!(catalog.summary().await?.unfinished_drains, [a]);
        assert!(catalog.remove_emptied_nodes(&[]).await?.is_empty());
        self.hasty.cancel_intents(&late.intents).await?;
        assert!(catalog.summary().await?.unfinished_drains.is_empty());
        assert_eq!(self.collect().await?.len(), 2);
        assert!(catalog.remove_emptied_nodes(&[a]).await?.is_empty());
        assert_eq!(catalog.remove_emptied_nodes(&[]).await?, [a]);
        assert!(!catalog.set_mode(a, NodeMode::Failed).await?);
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

    async fn hands_out_moves_and_conversions(&self) -> Result<()> {
        let catalog = &*self.patient;
        let [a, b, _, d, beside_a] = self.nodes[..] else {
            unreachable!()
        };
        let ids =
            [self.put("one", 20).await?, self.put("two", 21).await?].map(|blob| blob.layout.blob);
        let crowding = Move {
            from: b,
            to: beside_a,
        };
        assert_eq!(
            catalog.queue_moves(crowding, u64::MAX / 2, ids[1]).await?,
            0
        );
        assert!(!catalog.has_repairs().await?);
        let wanted = Move { from: a, to: d };
        assert_eq!(
            catalog.queue_moves(wanted, BLOB_BYTES - 1, ids[1]).await?,
            1
        );
        assert!(catalog.has_repairs().await?);
        assert_eq!(catalog.claim_repair().await?, Some((ids[0], Some(wanted))));
        catalog.finish_repair(ids[0]).await?;

        for (data_shards, parity_shards, conversions) in
            [(3, 1, 2), (1, 1, 2), (3, 2, 2), (2, 1, 0)]
        {
            catalog.set_layout(data_shards, parity_shards).await?;
            let summary = catalog.summary().await?;
            assert_eq!(
                (summary.conversions, summary.parity_shards_min),
                (conversions, Some(1))
            );
        }
        catalog.queue_conversions().await?;
        assert_eq!(catalog.claim_rewrite().await?, None);
        catalog.set_layout(3, 1).await?;
        catalog.queue_conversions().await?;
        assert!(catalog.claim_rewrite().await?.is_some());
        catalog.set_layout(2, 1).await?;
        self.delete("one").await?;
        self.delete("two").await?;
        self.collect().await.map(drop)
    }

    async fn keeps_gateways_and_turns(&self) -> Result<()> {
        let catalog = &self.patient;
        let report = |id| GatewayReport {
            id,
            reached: vec![1, 2],
            ..GatewayReport::default()
        };
        assert_eq!(catalog.note_gateway(&report(1)).await?, []);
        assert_eq!(catalog.note_gateway(&report(2)).await?, [report(1)]);
        assert_eq!(catalog.summary().await?.gateways.len(), 2);
        let hour = Duration::from_secs(3600);
        assert!(catalog.take_turn("work", hour).await?);
        assert!(!catalog.take_turn("work", hour).await?);
        assert!(catalog.take_turn("other work", hour).await?);
        assert!(catalog.take_turn("work", Duration::ZERO).await?);
        Ok(())
    }
}
