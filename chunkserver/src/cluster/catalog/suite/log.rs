//! The cases of the suite on the log.

use super::rig::{Suite, kind, tick, write};
use crate::api::ruled_out;
use crate::cluster::catalog::{Start, StartKind};
use crate::cluster::format::log::Cursor;
use crate::cluster::format::names::BlobId;
use crate::cluster::format::rows::{BlobRow, Rows, uuid};
use crate::private::Purpose;
use crate::{ErrorKind, Result};

impl Suite {
    pub async fn logs_changes_and_holds_garbage_back_for_them(&self) -> Result<()> {
        let catalog = &*self.patient;
        self.settle().await?;
        assert_eq!(catalog.log_report(&[]).await?.changes, 0);
        let blob = self.put("logged", 30).await?;
        let id = blob.layout.blob;
        tick().await;
        let report = catalog.log_report(&[]).await?;
        assert!(report.changes > 0 && !report.lag.is_zero());
        let rows = self.seal().await?;
        let found = catalog
            .look_up(&["logged"], Purpose::Download)
            .await?
            .chunks;
        assert_eq!(rows.chunks[0].info()?, found[0].info);
        assert_eq!(rows.chunks[0].extent_list()?, found[0].extents);
        assert_eq!(rows.blobs, [BlobRow::from(&blob)]);

        let report = catalog.log_report(&[]).await?;
        let head = report.state.head.position;
        assert!(report.changes == 0 && !report.lag.is_zero() && report.known == [head]);
        let record = catalog.uncopied_record(0).await?.expect("it was sealed");
        assert_eq!((record.head.position, record.rows), (head, rows));

        catalog
            .note_lost(self.nodes[0], &[(id, blob.shards[0].intent)])
            .await?;
        assert!(self.seal().await?.blobs[0].shards[0].is_lost);
        self.delete("logged").await?;
        catalog.finish_repair(id).await?;
        tick().await;
        self.hasty.expire().await?;
        assert_eq!(self.claim_garbage().await?, []);
        let rows = self.seal().await?;
        assert_eq!(rows.deleted_keys, ["logged"]);
        assert_eq!((uuid(&rows.dropped_blobs[0]), rows.garbage.len()), (id, 3));
        assert_eq!(self.claim_garbage().await?, []);
        assert_eq!(self.collect().await?.len(), 3);

        let report = catalog.log_report(&[head.number]).await?;
        assert!(report.lag.is_zero() && report.known.is_empty());
        assert!(catalog.uncopied_record(0).await?.is_none());
        Ok(())
    }

    pub async fn gives_slices_of_all_tables(&self) -> Result<()> {
        let catalog = &*self.patient;
        let first = self.put("first", 31).await?.layout.blob;
        self.put("second", 32).await?;
        let cancelled = write(catalog, first, 0, &self.nodes[..2]).await?;
        self.hasty.cancel_intents(&cancelled.intents).await?;
        let counts = |rows: &Rows| (rows.chunks.len(), rows.blobs.len(), rows.garbage.len());
        let all = catalog.read_changes(Some(&Cursor::default())).await?;
        assert_eq!((counts(&all.slice), all.is_last_slice), ((2, 2, 2), true));
        let cursor = Cursor {
            key: "first".into(),
            blob: first.as_bytes().into(),
            garbage: all.slice.garbage[0].clone(),
        };
        let rest = catalog.read_changes(Some(&cursor)).await?.slice;
        assert_eq!((counts(&rest), &*rest.chunks[0].key), ((1, 1, 1), "second"));
        self.delete("first").await?;
        self.delete("second").await?;
        self.collect().await.map(drop)
    }

    pub async fn leaves_intents_from_before_a_start_as_strays(&self) -> Result<()> {
        let catalog = &*self.hasty;
        let id = BlobId::from_u128(33);
        let node = self.nodes[0];
        let open = write(catalog, id, 0, &[node]).await?.intents[0];
        let report = catalog.log_report(&[]).await?;
        assert!(report.is_admitted && report.is_at_home && !report.has_other_tables);
        let start = Start {
            first_number: 1 << 40,
            kind: StartKind::Plain,
        };
        assert!(catalog.start(report.at, &report.state, start).await?);
        assert!(!catalog.start(report.at, &report.state, start).await?);
        assert!(catalog.log_report(&[]).await?.changes > 0);
        let later = write(catalog, id, 0, &[node]).await?.intents[0];
        assert!(later > start.first_number);
        tick().await;
        let scrubs = catalog.scrubs_due().await?;
        assert_eq!(scrubs.len(), self.nodes.len());
        for scrub in scrubs {
            catalog.advance_scrub(scrub, None).await?;
        }
        assert!(catalog.has_intents_from_before_start().await?);
        catalog.expire().await?;
        assert!(!catalog.has_intents_from_before_start().await?);
        let scrubs = catalog.scrubs_due().await?;
        assert_eq!(Vec::from_iter(scrubs.iter().map(|due| due.node)), [node]);
        let strays = catalog.strays(node, &[(id, open)]).await?;
        assert_eq!(strays, [((id, open), false)]);
        assert_eq!(self.collect().await?, [(node, (id, later))]);
        Ok(())
    }

    pub async fn serves_nothing_while_it_is_refused(&self) -> Result<()> {
        let catalog = &*self.patient;
        let server = catalog.log_report(&[]).await?.at.server;
        self.gate
            .decide(server, Err(ruled_out("it is a copy".into())));
        let refusals = [
            kind(catalog.look_up(&["key"], Purpose::Prepare).await),
            kind(catalog.begin(&Default::default()).await),
            kind(catalog.claim_garbage(self.nodes[0]).await),
            kind(catalog.read_changes(None).await),
        ];
        assert_eq!(refusals, [Some(ErrorKind::ConditionFailed); 4]);
        catalog.summary().await.map(drop)
    }
}
