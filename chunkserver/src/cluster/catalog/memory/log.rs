//! The outbox, the records that are sealed from it, and the admission of servers.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use async_trait::async_trait;

use super::restore::Restore;
use super::server::Connection;
use super::tables::{Changed, NodeRow, RecordRow, Step, Tables};
use crate::Result;
use crate::cluster::catalog::{
    BucketUpdate, Changes, Log, LogReport, RECENT_RECORDS, Restoring, Revision, Start, StartKind,
    Taken, has_catalog,
};
use crate::cluster::format::log::{Cursor, LogState, Position, Record};
use crate::cluster::format::rows::{ChunkRow, GarbageRow, Rows, uuid};

/// Far fewer than in PostgreSQL, so that a small catalog's snapshot takes several records.
const SLICE_ROWS: usize = 8;

impl Tables {
    fn add_row(&self, rows: &mut Rows, changed: &Changed) {
        match changed {
            Changed::Chunk(key) => match self.chunks.get(key) {
                Some(row) => (rows.chunks).push(ChunkRow::new(&row.chunk.info, &row.chunk.extents)),
                None => rows.deleted_keys.push(key.clone()),
            },
            Changed::Blob(id) => match self.blobs.get(id) {
                Some(row) => rows.blobs.push((&row.blob).into()),
                None => rows.dropped_blobs.push(id.as_bytes().into()),
            },
            Changed::Garbage(node, shard) => rows.garbage.push(GarbageRow::new(*node, *shard)),
            Changed::Setup => {}
        }
    }

    fn slice(&self, cursor: &Cursor) -> Rows {
        let chunks = self.chunks.range((Excluded(cursor.key.clone()), Unbounded));
        let blobs = self.blobs.range((Excluded(uuid(&cursor.blob)), Unbounded));
        let last_garbage = (cursor.garbage.node, cursor.garbage.shard());
        let garbage = self.garbage.range((Excluded(last_garbage), Unbounded));
        let chunks = chunks.map(|(key, _)| Changed::Chunk(key.clone()));
        let blobs = blobs.map(|(id, _)| Changed::Blob(*id));
        let garbage = garbage.map(|(&(node, shard), _)| Changed::Garbage(node, shard));
        let names = (chunks.take(SLICE_ROWS))
            .chain(blobs.take(SLICE_ROWS))
            .chain(garbage.take(SLICE_ROWS));
        let mut rows = Rows::default();
        names.for_each(|name| self.add_row(&mut rows, &name));
        rows
    }
}

impl Step<'_> {
    fn revision(&self) -> Revision {
        Revision {
            server: self.server,
            number: self.log.revision,
        }
    }

    fn save(&mut self, state: &LogState) {
        let log = &mut self.edit().log;
        log.revision += 1;
        log.state = state.clone();
    }

    pub fn start(&mut self, state: &LogState, start: Start) {
        self.save(state);
        self.log_change(Changed::Setup);
        let (server, address) = (self.server, self.address.to_owned());
        let tables = self.edit();
        tables.number = tables.number.max(start.first_number);
        tables.log.first_number = tables.number;
        tables.log.server = Some(server);
        tables.log.has_other_tables = false;
        tables.log.home = address;
        tables.turns.clear();
        for node in Vec::from_iter(self.nodes.keys().copied()) {
            self.start_scrub(node, start.kind == StartKind::TakeoverWithLoss);
        }
    }

    fn is_current(&self, at: Revision) -> bool {
        at == self.revision() && self.log.server == Some(self.server)
    }

    fn report(&self, numbers: &[u64]) -> LogReport {
        let log = &self.log;
        let recent = log.records.keys().rev().take(RECENT_RECORDS);
        let known = recent.chain(numbers).filter_map(|&number| {
            let id = log.records.get(&number)?.id;
            Some(Position { number, id })
        });
        let unpublished = log.records.range(log.state.published + 1..);
        let times = (log.outbox.values().map(|entry| entry.made))
            .chain(unpublished.filter_map(|(_, row)| row.oldest_change));
        LogReport {
            at: self.revision(),
            state: log.state.clone(),
            is_admitted: log.server == Some(self.server),
            has_other_tables: log.has_other_tables,
            home_addresses: vec![log.home.clone()],
            is_at_home: log.home == self.address,
            known: known.collect(),
            changes: log.outbox.len() as u64,
            lag: self.now - times.min().unwrap_or(self.now),
            totals: self.totals(),
            highest: self.number,
        }
    }
}

#[async_trait]
impl Log for Connection {
    async fn log_report(&self, numbers: &[u64]) -> Result<LogReport> {
        self.call_ungated(|step| step.identity().map(|_| step.report(numbers)))
            .await
    }

    async fn start(&self, at: Revision, state: &LogState, start: Start) -> Result<bool> {
        self.call_ungated(|step| {
            Ok((at == step.revision())
                .then(|| step.start(state, start))
                .is_some())
        })
        .await
    }

    async fn read_changes(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        self.call(false, |step| {
            let outbox = &step.log.outbox;
            let mut rows = Rows::default();
            for changed in BTreeSet::from_iter(outbox.values().map(|entry| &entry.changed)) {
                step.add_row(&mut rows, changed);
            }
            let counts = outbox.values().map(|entry| entry.count.clone());
            let slice = cursor.map(|cursor| step.slice(cursor)).unwrap_or_default();
            let longest = slice
                .chunks
                .len()
                .max(slice.blobs.len())
                .max(slice.garbage.len());
            Ok(Changes {
                taken: Taken {
                    at: step.revision(),
                    entries: outbox.keys().copied().collect(),
                    floor: 0,
                },
                rows,
                counts: counts.collect(),
                slice,
                is_last_slice: longest < SLICE_ROWS,
                identity: step.identity()?,
                nodes: step.nodes.values().filter_map(NodeRow::record).collect(),
                clock: step.clock,
                highest: step.number,
            })
        })
        .await
    }

    async fn seal(
        &self,
        taken: &Taken,
        state: &LogState,
        record: &Record,
        buckets: &BucketUpdate,
    ) -> Result<bool> {
        self.run(|step| {
            if !step.is_current(taken.at) {
                return false;
            }
            step.save(state);
            let tables = step.edit();
            tables.buckets.apply(buckets);
            let Position { number, id } = record.head.position;
            let emptied =
                (taken.entries.iter()).filter_map(|entry| tables.log.outbox.remove(entry));
            let row = RecordRow {
                id,
                oldest_change: emptied.map(|entry| entry.made).min(),
                body: Some(record.clone()),
            };
            tables.log.records.insert(number, row);
            for named in &record.rows.garbage {
                if let Some(row) = tables.garbage.get_mut(&(named.node, named.shard())) {
                    row.record.get_or_insert(number);
                }
            }
            true
        })
        .await
    }

    async fn uncopied_record(&self, after: u64) -> Result<Option<Record>> {
        self.read(|step| {
            (step.log.records.range(after + 1..)).find_map(|(_, row)| row.body.clone())
        })
        .await
    }

    async fn save_log(&self, at: Revision, _: &LogState, new: &LogState) -> Result<bool> {
        self.run(|step| {
            if !step.is_current(at) {
                return false;
            }
            step.save(new);
            let records = &mut step.edit().log.records;
            records.retain(|&number, _| number > new.settled);
            (records.range_mut(..=new.copied)).for_each(|(_, row)| row.body = None);
            true
        })
        .await
    }

    async fn begin_restore<'a>(&'a self) -> Result<Box<dyn Restoring + 'a>> {
        self.call_ungated(|step| step.identity.map_or(Ok(()), |_| Err(has_catalog())))
            .await?;
        Ok(Box::new(Restore::new(self)))
    }
}
