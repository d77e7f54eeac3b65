//! Reading every shard of one segment, parity included, and reporting what several such reads found.

use std::ops::Range;
use std::sync::Arc;

use crate::format::Slot;
use crate::queue::Class;
use crate::runtime::memory::Use;
use crate::store::chunk::Extent;
use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::pages::GroupReader;
use crate::store::read::{Seen, Sources, Walker};
use crate::store::shared::Shared;
use crate::{Result, ScrubReport};

/// One step looks up this many damaged members.
const STEP_ITEMS_MAX: usize = 1024;

/// The damaged shards of one member.
#[derive(Clone, Copy)]
struct Damage {
    segment: SegmentId,
    member: usize,
    shards: u64,
    /// How many of those shards can be rebuilt.
    mendable: u64,
    /// Where the first shard lies that the drive has spoilt, and that a repair would replace.
    first_offset: Option<u64>,
}

#[derive(Default)]
pub struct Verified {
    pub checked_bytes: u64,
    damage: Vec<Damage>,
}

/// What verifying one segment holds in memory, at most.
pub fn verify_memory_bytes(engine: &Engine) -> u64 {
    let width = engine.widest_code().width();
    Walker::burst_bytes(engine.config(), width) * 3 * width as u64 / 2
}

fn is_damage(seen: &Seen) -> bool {
    matches!(seen, Seen::Lacking | Seen::ReadError)
}

/// Verifies one segment, and notes what is wrong with it.
pub async fn verify_segment(shared: &Arc<Shared>, id: SegmentId) -> Verified {
    let config = &shared.config;
    let bytes = shared.look(verify_memory_bytes);
    let _permit = shared
        .memory
        .take(Use::Read, bytes, shared.memory.ticket())
        .await;
    let found = shared.look(|engine| {
        let segment = engine.segments().get(id)?;
        Some((
            Sources::new(engine, segment.layout()),
            segment.length(),
            engine.segments().is_checkpoint(id),
            engine.index().has_lost_chunks_in(id),
        ))
    });
    let Some((sources, length, is_checkpoint, mut is_suspect)) = found else {
        return Verified::default();
    };
    let sound = |member| Damage {
        segment: id,
        member,
        shards: 0,
        mendable: 0,
        first_offset: None,
    };
    let mut damage: Vec<Damage> = (0..sources.width()).map(sound).collect();
    let mut walker = Walker::all(config, sources, 0..length, Class::Background);
    let mut checked_bytes = 0;
    let mut in_gap = false;
    let mut holes = Vec::new();
    let mut is_unjudged = false;
    while let Some(stripe) = walker.next().await {
        let is_decodable = stripe.is_decodable();
        let offset = stripe.range.start;
        is_suspect |= !is_decodable;
        // With m drives missing `status` claims nothing, and their return may make every stripe whole.
        let missing = stripe
            .seen
            .iter()
            .filter(|&&seen| seen == Seen::Missing)
            .count();
        if !is_decodable
            && (missing < walker.sources.layout.code().parity_shards
                || !walker.sources.awaits_drive)
        {
            holes.push(stripe.range.clone());
        }
        is_unjudged |= !is_decodable && missing > 0 && stripe.seen.iter().any(is_damage);
        // Blocks without a header, one after another, are taken to be one stripe.
        if std::mem::replace(&mut in_gap, stripe.header.is_none()) && in_gap {
            continue;
        }
        for (damage, &seen) in damage.iter_mut().zip(&stripe.seen) {
            checked_bytes += if matches!(seen, Seen::Missing | Seen::NotAsked) {
                0
            } else {
                stripe.range.end - offset
            };
            if seen != Seen::Whole {
                tracing::debug!(
                    segment = id.0,
                    damage.member,
                    offset,
                    ?seen,
                    "a scrub found damage"
                );
                damage.shards += 1;
                damage.mendable += u64::from(is_decodable);
            }
            // A checkpoint is written again from memory, so its stripes need not be decodable.
            if (is_decodable || is_checkpoint) && is_damage(&seen) {
                damage.first_offset.get_or_insert(offset);
            }
        }
    }
    damage.retain(|damage| damage.shards > 0);
    // A crash can leave a torn stripe that nothing refers to, and every pass finds it again.
    let is_held = shared.look(|engine| engine.held_segments().contains(&id));
    if !holes.is_empty() && !is_held && !holds_chunk(shared, id, &holes).await {
        holes.clear();
    }
    shared.step(|engine| {
        for damage in &damage {
            damage.first_offset.inspect(|&offset| {
                engine.note_damage(&walker.sources.layout, damage.member, offset)
            });
        }
        if is_suspect && !is_checkpoint {
            engine.note_suspect(id);
            holes
                .into_iter()
                .for_each(|hole| engine.note_hole(id, hole));
        }
        engine.take_unscrubbed(id);
        if is_unjudged && !is_checkpoint {
            engine.note_unjudged(id);
        }
    });
    shared.events.count("segment_scrubbed");
    Verified {
        checked_bytes,
        damage,
    }
}

/// Whether a chunk or a page of the index has bytes in some ranges of a segment's zones, or may have.
pub async fn holds_chunk(shared: &Arc<Shared>, id: SegmentId, ranges: &[Range<u64>]) -> bool {
    let overlaps = |extent: &Extent| {
        let own = extent.zone_range(shared.config.first_k);
        extent.segment == id
            && ranges
                .iter()
                .any(|range| range.start < own.end && own.start < range.end)
    };
    let chunks = GroupReader::of_segment(shared, id);
    shared.look(|engine| engine.index().holds_pages(id))
        || (chunks.any(|chunk| chunk.extents.iter().any(overlaps)).await).unwrap_or(true)
}

impl Verified {
    pub fn add(&mut self, other: Self) {
        self.checked_bytes += other.checked_bytes;
        self.damage.extend(other.damage);
    }

    /// The report, once repair has done what it can.
    pub async fn report(&self, shared: &Arc<Shared>) -> Result<ScrubReport> {
        let mut report = ScrubReport {
            checked_bytes: self.checked_bytes,
            ..ScrubReport::default()
        };
        for some in self.damage.chunks(STEP_ITEMS_MAX) {
            shared.look(|engine| {
                some.iter()
                    .for_each(|damage| damage.add_to(&mut report, engine))
            });
            tokio::task::consume_budget().await;
        }
        shared.look(|engine| {
            let missing = engine.drives().iter().filter(|drive| drive.may_return());
            report.missing_drives = missing.map(Drive::id).collect();
            report.has_lost_pages = engine.has_lost_pages();
        });
        Ok(ScrubReport {
            lost_chunks: lost_keys(shared).await?,
            ..report
        })
    }
}

impl Damage {
    fn add_to(&self, report: &mut ScrubReport, engine: &Engine) {
        let id = self.segment;
        let segment = engine.segments().get(id);
        let is_mended = |member: usize| {
            segment.is_none_or(|segment| {
                segment.layout().members[member].is_sound(engine.drives(), segment.length())
            })
        };
        // A crash can leave a torn stripe between whole ones. No chunk needs it, and none mends it.
        let is_harmless = segment
            .is_some_and(|segment| (0..segment.layout().members.len()).all(is_mended))
            && !engine.index().has_lost_chunks_in(id)
            && engine.segments().holes().of(id).is_empty()
            && !engine.segments().is_checkpoint(id);
        report.damaged_shards += if is_harmless {
            self.mendable
        } else {
            self.shards
        };
        report.repaired_shards += if is_mended(self.member) {
            self.mendable
        } else {
            0
        };
    }
}

/// The keys of all chunks that are beyond repair.
pub async fn lost_keys(shared: &Arc<Shared>) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    if shared.look(|engine| engine.index().lost_count()) > 0 {
        let mut chunks = GroupReader::new(shared, Slot::LOST);
        while let Some((chunk, _)) = chunks.next().await? {
            keys.push(chunk.key);
        }
    }
    Ok(keys)
}
