//! Putting an edited chunk together from ranges of others, with their extents and their CRCs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use chunkserver_ec::crc32c_combine;

use crate::store::chunk::{Chunk, Extent, crc_of_zeros, crc_overwritten, extend};
use crate::store::engine::Engine;
use crate::store::ids::EntryNumber;

/// The CRCs of ranges that an edit has read so far, and those that it lacks.
#[derive(Default)]
pub struct RangeCrcs {
    /// By origin, start and end: the version that was read, and the CRC.
    known: BTreeMap<(EntryNumber, u64, u64), (EntryNumber, u32)>,
    pub wanted: Vec<(Arc<Chunk>, Range<u64>)>,
}

impl RangeCrcs {
    pub fn add(&mut self, chunk: &Chunk, range: Range<u64>, crc: u32) {
        self.known.insert(
            (chunk.origin(), range.start, range.end),
            (chunk.version, crc),
        );
    }

    /// If the CRC is not known, this notes it as wanted and gives 0.
    fn of(&mut self, engine: &Engine, chunk: &Arc<Chunk>, range: Range<u64>) -> u32 {
        if range.is_empty() {
            return 0;
        } else if range == (0..chunk.length) {
            return chunk.crc32c;
        }
        // Appends keep the bytes that were read, unless those were of an append that was voided.
        let holds =
            |version| version == chunk.version || !engine.journal().lost().contains(version);
        match self.known.get(&(chunk.origin(), range.start, range.end)) {
            Some(&(version, crc)) if holds(version) => crc,
            _ => {
                self.wanted.push((chunk.clone(), range));
                0
            }
        }
    }
}

/// A chunk that grows part by part.
#[derive(Default)]
pub struct Assembly {
    pub chunk: Chunk,
    /// The version of each range that it has taken bytes from, in order.
    pub versions: Vec<EntryNumber>,
    /// How many extents the upload's own bytes will add.
    pub uploaded_extents: usize,
}

impl Assembly {
    /// Whether it has been cut or joined anywhere but at its ends.
    pub fn is_spliced(&self) -> bool {
        self.versions.len() + self.uploaded_extents.min(1) > 1
    }

    pub fn add_zeros(&mut self, length: u64, k: usize) {
        let chunk = &mut self.chunk;
        if length > 0 {
            extend(
                &mut chunk.extents,
                Extent::zeros(chunk.length..chunk.length + length),
                k,
            );
            chunk.crc32c = crc32c_combine(chunk.crc32c, crc_of_zeros(length), length);
            chunk.length += length;
        }
    }

    pub fn add_range(
        &mut self,
        engine: &Engine,
        crcs: &mut RangeCrcs,
        source: &Arc<Chunk>,
        range: Range<u64>,
    ) {
        let crc = crcs.of(engine, source, range.clone());
        self.chunk.crc32c = crc32c_combine(self.chunk.crc32c, crc, range.end - range.start);
        self.share(engine, source, range);
    }

    /// Makes it `old` with the upload's bytes over `range`. Their CRC is `crc`, and they get a gap.
    pub fn overwrite(
        &mut self,
        engine: &Engine,
        crcs: &mut RangeCrcs,
        old: &Arc<Chunk>,
        range: Range<u64>,
        crc: u32,
    ) {
        let covered = range.start.min(old.length)..range.end.min(old.length);
        self.share(engine, old, 0..covered.start);
        self.add_zeros(range.start - covered.start, engine.config().first_k);
        self.chunk.length = range.end;
        self.share(engine, old, covered.end..old.length);
        let padded = |crc, zeros| crc32c_combine(crc, crc_of_zeros(zeros), zeros);
        let past_end = (range.end - range.start) - (covered.end - covered.start);
        self.chunk.crc32c = crc_overwritten(
            padded(old.crc32c, self.chunk.length - old.length),
            padded(crcs.of(engine, old, covered), past_end),
            crc,
            self.chunk.length - range.end,
        );
    }

    /// Adds the extents of a range, and leaves the CRC to the caller.
    fn share(&mut self, engine: &Engine, source: &Chunk, range: Range<u64>) {
        let chunk = &mut self.chunk;
        for extent in source.extents_in(range.clone()) {
            let at = chunk.length + (extent.at - range.start);
            if extent.is_zeros() || engine.segments().get(extent.segment).is_some() {
                extend(
                    &mut chunk.extents,
                    Extent {
                        at,
                        noted_in: None,
                        ..extent
                    },
                    engine.config().first_k,
                );
            } else {
                chunk.lost = true;
            }
        }
        if !range.is_empty() {
            chunk.length += range.end - range.start;
            chunk.lost |= source.lost;
            chunk.fragmented |= source.fragmented;
            self.versions.push(source.version);
        }
    }
}
