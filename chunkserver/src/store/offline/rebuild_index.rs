//! Rebuilding the segment table and the index from the stripes alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use prost::Message;
use zone_alloc::ZoneAddress;

use super::remnant::Remnant;
use super::sorter::Sorter;
use crate::format::{DriveRecord, DriveRole, EntryRecord, HEADER_BYTES, Header, Kind, Root};
use crate::queue::{Class, Queue};
use crate::store::chunk::{Change, Chunk, Entry, overlay};
use crate::store::drives::probe::Found;
use crate::store::engine::Engine;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::open::{Recovered, Survey};
use crate::store::pages::{make_room, scratch_error};
use crate::store::read::{Sources, Walker};
use crate::store::segments::{Layout, Segment};
use crate::store::shared::Shared;
use crate::{DriveId, ErrorKind, Lifetime, Result};

/// Each key's entries, with the segments whose logs hold them.
type ByKey = BTreeMap<String, Vec<(Entry, SegmentId)>>;

/// The keys and numbers of a transaction that has several entries.
type Group = Vec<(String, EntryNumber)>;

/// Orders headers by how well they show the pool's code. The index may have more parity than the pool.
fn breadth(header: &Header) -> (bool, usize) {
    (
        matches!(header.kind, Kind::Log | Kind::Moved),
        header.data_shards,
    )
}

/// A header from the drive, of as wide a segment as its first used zones have.
async fn sample_header(found: &Found) -> Option<Header> {
    let mut headers = Vec::new();
    for zone in (&found.geometry.written & &found.geometry.usable)
        .iter()
        .take(64)
    {
        let block = found
            .device
            .read(zone, 0, HEADER_BYTES)
            .await
            .unwrap_or_default();
        headers.extend(Header::decode(&block).map(|(header, _)| header));
    }
    headers.into_iter().max_by_key(breadth)
}

/// The newest root, or one made up from the headers, with every drive that may help in its table.
pub async fn table_of_all(survey: &mut Survey) -> Result<Root> {
    let unlabelled = survey.found.iter().map(|found| async {
        if found.label.newest.is_none() {
            sample_header(found).await
        } else {
            None
        }
    });
    let headers = join_all(unlabelled).await;
    let mut root = match (
        survey.newest_root(),
        headers
            .iter()
            .flatten()
            .max_by_key(|header| breadth(header)),
    ) {
        (Err(error), Some(header)) if error.kind() == ErrorKind::Unavailable => Root {
            pool: header.pool.to_le_bytes().to_vec(),
            // A narrow segment may have fewer data shards than a pool can.
            data_shards: header.data_shards.max(header.code().parity_shards + 1) as u32,
            parity_shards: (header.members.len() - header.data_shards) as u32,
            ..Root::default()
        },
        (root, _) => root?,
    };
    root.drives
        .iter_mut()
        .for_each(|record| record.set_role(DriveRole::Active));
    let pool = root.pool();
    let has_quorum = !root.drives.is_empty() && survey.check_quorum(&root).is_ok();
    for (found, _) in survey
        .found
        .iter_mut()
        .zip(&headers)
        .filter(|(_, header)| header.as_ref().map(|header| header.pool) == pool)
    {
        let record = DriveRecord {
            id: root.next_drive,
            uid: root.next_drive.into(),
            zone_bytes: found.geometry.zone_bytes,
            ..DriveRecord::default()
        };
        found.label.newest = Some(Root {
            drive_uid: record.uid,
            ..root.clone()
        });
        root.drives.push(record);
        root.next_drive += 1;
        if !has_quorum {
            // The table cannot say which drive this is, so the checkpoint is of no use.
            root.checkpoint.clear();
        }
    }
    add_departed_drives(survey, &mut root);
    Ok(root)
}

/// Adds the drives that have left the pool to its table. A recovery may have given them up.
fn add_departed_drives(survey: &Survey, root: &mut Root) {
    for found in &survey.found {
        let Some(own) = found.root().filter(|own| own.pool() == root.pool()) else {
            continue;
        };
        if root.drives.iter().all(|record| record.uid != own.drive_uid) {
            root.drives.push(DriveRecord {
                id: root.next_drive,
                uid: own.drive_uid,
                zone_bytes: found.geometry.zone_bytes,
                ..DriveRecord::default()
            });
            root.next_drive += 1;
        }
    }
}

/// The first header of each written zone of a drive, with its member's index and its place.
async fn first_headers(drive: DriveId, queue: Queue) -> Vec<(Header, usize, ZoneAddress)> {
    let geometry = queue.geometry();
    let mut found = Vec::new();
    for zone in &geometry.written {
        let block = queue.read(zone, 0, HEADER_BYTES, Class::Client).await;
        if let Some((header, member)) = block.ok().and_then(|(block, _)| Header::decode(&block)) {
            found.push((
                Header {
                    crcs: Vec::new(),
                    ..header
                },
                member,
                ZoneAddress { drive, zone },
            ));
        }
    }
    found
}

/// Every segment that has a member on the drives, by the first header of each zone.
async fn find_segments(shared: &Shared) -> Vec<(Layout, Lifetime)> {
    let searches: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter();
        drives
            .filter_map(|drive| Some(first_headers(drive.id(), drive.read_queue()?.clone())))
            .collect()
    });
    let config = &shared.config;
    let mut layouts = BTreeMap::new();
    for (header, member, place) in join_all(searches).await.into_iter().flatten() {
        let id = SegmentId(header.segment);
        let width = header.members.len();
        let empty = Layout::new(id, header.nonce, header.data_shards, &vec![None; width]);
        if (header.pool, header.offset) == (config.pool, 0)
            && matches!(header.kind, Kind::Log | Kind::Moved)
            && empty.is_sound()
        {
            let (layout, _) = layouts.entry(id).or_insert((empty, header.lifetime));
            if layout.members.len() == width
                && layout.places().all(|other| other.drive != place.drive)
            {
                layout.members[member].place.get_or_insert(place);
            }
        }
    }
    layouts.into_values().collect()
}

/// Replaces whatever the engine holds with what the stripes say, less what `remnant` shows to be deleted.
pub async fn rebuild_index(shared: &Arc<Shared>, remnant: Option<&Remnant>) -> Result<Recovered> {
    let segments = find_segments(shared).await;
    shared.step(|engine| engine.forget_all());
    let mut sorter = Sorter::new(&shared.config);
    let mut groups = Vec::<Group>::new();
    let mut count = 0;
    let mut watermark = EntryNumber::default();
    let mut unreadable_logs = 0;
    for (layout, lifetime) in segments {
        let sources = shared.look(|engine| Sources::new(engine, &Arc::new(layout.clone())));
        let mut walker = Walker::all(&shared.config, sources, 0..u64::MAX, Class::Client)
            .within_write_pointers();
        // A stripe whose headers are all gone is no longer than this, so the search goes on that far.
        let gap_max = (HEADER_BYTES + crate::limits::SHARD_BYTES_MAX) as u64;
        let mut length = 0;
        while let Some(mut stripe) = walker
            .next()
            .await
            .filter(|stripe| stripe.range.start <= length + gap_max)
        {
            let Some(header) = &stripe.header else {
                continue;
            };
            length = header.end();
            watermark = watermark.max(EntryNumber(header.watermark));
            let has_log = header.log_bytes > 0;
            let entries = stripe.entries();
            unreadable_logs += u64::from(has_log && entries.is_none());
            let entries = entries.unwrap_or_default();
            for transaction in whole_transactions(&entries) {
                let known = transaction
                    .iter()
                    .filter(|entry| entry.change != Change::Unknown);
                if transaction.len() > 1 {
                    groups.push(
                        known
                            .clone()
                            .map(|entry| (entry.key().into(), entry.number))
                            .collect(),
                    );
                }
                for entry in known {
                    sorter.add(to_sorted(entry, layout.id, count))?;
                    count += 1;
                }
            }
        }
        shared.step(|engine| engine.add_found_segment(Segment::new(layout, lifetime, length)));
        // A group that was durable cannot be torn.
        groups.retain(|group| group.iter().any(|&(_, number)| number > watermark));
    }
    add_chunks(shared, sorter, groups, watermark, remnant).await?;
    Ok(Recovered {
        watermark,
        lost_entries: unreadable_logs,
        ..Recovered::default()
    })
}

/// An entry as bytes that sort beside those of its key, oldest first. `count` tells apart the
/// entries of one segment.
fn to_sorted(entry: &Entry, segment: SegmentId, count: u64) -> Vec<u8> {
    let key = entry.key().as_bytes();
    let version = entry.chunk().map_or(entry.number, |chunk| chunk.version);
    let is_note = matches!(entry.change, Change::Note(_));
    let numbers = [version.0, is_note.into(), segment.0, count].map(u64::to_be_bytes);
    let key_bytes = (key.len() as u64).to_be_bytes();
    [
        &key_bytes,
        key,
        numbers.as_flattened(),
        &entry.to_record().encode_to_vec(),
    ]
    .concat()
}

fn from_sorted(sorted: &[u8]) -> Option<(Entry, SegmentId)> {
    let (key_bytes, rest) = sorted.split_first_chunk()?;
    let rest = rest.get(u64::from_be_bytes(*key_bytes) as usize + 16..)?;
    let (segment, rest) = rest.split_first_chunk()?;
    let entry = Entry::from_record(EntryRecord::decode(rest.get(8..)?).ok()?)?;
    Some((entry, SegmentId(u64::from_be_bytes(*segment))))
}

/// Adds each key's newest version to the index. The keys of `groups` depend on each other, so they come last.
async fn add_chunks(
    shared: &Arc<Shared>,
    sorter: Sorter,
    groups: Vec<Group>,
    watermark: EntryNumber,
    remnant: Option<&Remnant>,
) -> Result<()> {
    let add = async |entries: &[(Entry, SegmentId)]| {
        if let Some(remnant) = remnant
            && remnant.shows_deleted(shared, entries).await
        {
            return Ok(());
        }
        shared.quiet_step(|engine| {
            if let (Some(chunk), _) = newest_version(engine, entries, watermark) {
                engine.add_found_chunk(&chunk);
            }
        });
        make_room(shared).await
    };
    let grouped = BTreeSet::from_iter(groups.iter().flatten().map(|(key, _)| key.clone()));
    let mut by_key = ByKey::new();
    let mut entries = Vec::<(Entry, SegmentId)>::new();
    for sorted in sorter.into_sorted() {
        let damaged = || scratch_error(std::io::ErrorKind::InvalidData.into());
        let found = from_sorted(&sorted?).ok_or_else(damaged)?;
        let key = found.0.key();
        if grouped.contains(key) {
            by_key.entry(key.into()).or_default().push(found);
            continue;
        } else if entries.last().is_some_and(|(last, _)| last.key() != key) {
            add(&std::mem::take(&mut entries)).await?;
        }
        entries.push(found);
    }
    shared.look(|engine| drop_torn_groups(engine, &mut by_key, groups, watermark));
    for entries in by_key.into_values().chain([entries]) {
        add(&entries).await?;
    }
    Ok(())
}

/// Splits a stripe's log into transactions, and leaves out any that lacks an entry.
fn whole_transactions(entries: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    let transactions = entries.split_inclusive(|entry| !entry.group_continues);
    transactions.filter(|entries| {
        entries.last().is_some_and(|last| !last.group_continues)
            && entries
                .windows(2)
                .all(|pair| pair[0].number.next() == pair[1].number)
    })
}

/// Removes all entries of each group that has a commit which [`newest_version`] passes over.
fn drop_torn_groups(
    engine: &Engine,
    by_key: &mut ByKey,
    mut groups: Vec<Group>,
    watermark: EntryNumber,
) {
    let is_torn = |group: &Group, by_key: &ByKey| {
        group.iter().any(|(key, number)| {
            let (_, passed_over) = newest_version(engine, &by_key[key], watermark);
            passed_over.iter().any(|(entry, _)| entry.number == *number)
        })
    };
    // Dropping one group can uncover a commit of another, so the search starts again each time.
    while let Some(torn) = groups.iter().position(|group| is_torn(group, by_key)) {
        for (key, number) in groups.swap_remove(torn) {
            by_key
                .entry(key)
                .or_default()
                .retain(|(entry, _)| entry.number != number);
        }
    }
}

/// The chunk that a key's sorted entries leave, and the newer entries that were passed over.
/// A version with holes is passed over only if it may never have been acknowledged.
fn newest_version<'a>(
    engine: &Engine,
    all: &'a [(Entry, SegmentId)],
    watermark: EntryNumber,
) -> (Option<Chunk>, &'a [(Entry, SegmentId)]) {
    let mut entries = all;

    while let Some(((newest, home), older)) = entries.split_last()
        && let Some(newest) = newest.chunk()
    {
        let mut chunk = Chunk {
            extents: Vec::new(),
            lost: false,
            ..newest.clone()
        };
        let related = entries.iter().filter(|(entry, _)| {
            entry
                .chunk()
                .is_some_and(|other| other.origin() == chunk.origin())
        });
        let mut extents: Vec<_> = related
            .flat_map(|(entry, segment)| {
                let extents = entry.chunk().into_iter().flat_map(|chunk| &chunk.extents);
                extents.map(move |extent| (*extent, *segment))
            })
            .filter_map(|(extent, noted_in)| {
                let mut extent = extent.clip(&(0..chunk.length))?;
                extent.set_note_segment(noted_in);
                if extent.is_zeros() {
                    return Some((true, extent));
                }
                let segment = engine.segments().get(extent.segment)?;
                let layout = segment.layout();
                // Without a root, the k that the pool was formatted with is only a guess.
                let k = engine.config().first_k;
                extent.narrowed_by = k as i16 - layout.data_shards as i16;
                let is_decodable = layout.places().count() >= layout.data_shards;
                (segment.length() >= extent.zone_range(k).end).then_some((is_decodable, extent))
            })
            .collect();
        // A segment that was freed may live on in a few zones that were not reset.
        extents.sort_by_key(|&(is_decodable, _)| is_decodable);
        for (_, extent) in extents {
            overlay(&mut chunk.extents, extent);
        }
        chunk.noted_in = Some(*home);
        chunk.lost = chunk
            .extents
            .iter()
            .map(|extent| extent.length)
            .sum::<u64>()
            != chunk.length;
        if !chunk.lost || chunk.version <= watermark {
            return (Some(chunk), &all[entries.len()..]);
        }
        entries = older;
    }
    (None, &all[entries.len()..])
}
