//! Finding single keys in the runs.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::blocks::{BlockReader, malformed, on_runs};
use super::cursor::seek;
use crate::Result;
use crate::format::{BlockPlace, PageValue, Slot};
use crate::meta::KeyRange;
use crate::store::index::{BlockKind, Encoded, KeyPin, Run, Runs};
use crate::store::shared::Shared;

/// One call looks up this many keys at a time,
const LOOKUPS_AT_ONCE: usize = 128;
/// and pins this many in a step.
const STEP_KEYS_MAX: usize = 512;

/// What the runs have under a key.
pub async fn find(shared: &Arc<Shared>, runs: &Runs, key: &[u8]) -> Result<Option<Encoded>> {
    let address = Slot::ALL.address(key);
    for run in runs.iter().rev().filter(|run| run.start <= address) {
        let Some(part) = run.parts_from(&address).first() else {
            continue;
        };
        let mut reader = BlockReader::new(shared, 0);
        let top = seek(reader.top(part).await?, &address)?;
        let directory = reader.child(part, &top, BlockKind::Directory).await?;
        if !directory.may_have(key) {
            continue;
        }
        let directory = seek(directory, &address)?;
        let page = seek(
            reader.child(part, &directory, BlockKind::Page).await?,
            &address,
        )?;
        if page.key() == address {
            return match PageValue::decode(page.value()) {
                Some(PageValue::Removed) => Ok(None),
                Some(PageValue::Fields(fields)) => Encoded::of_page(key, fields)
                    .map(Some)
                    .ok_or_else(malformed),
                _ => Err(malformed()),
            };
        }
    }
    Ok(None)
}

async fn fill(shared: &Arc<Shared>, key: &str, pin: &KeyPin) -> Result<()> {
    let find = |runs: Arc<Runs>| async move { find(shared, &runs, key.as_bytes()).await };
    pin.fill(on_runs(shared, find).await?);
    Ok(())
}

/// Keeps a key's chunk at hand for steps under the lock, for as long as the pin lives.
pub async fn pin_key(shared: &Arc<Shared>, key: &str) -> Result<KeyPin> {
    let pin = shared.pin_step(|engine| engine.pin(key));
    if !pin.is_known() {
        Box::pin(fill(shared, key, &pin)).await?;
    }
    Ok(pin)
}

/// The same for several keys, whose pages are read side by side.
pub async fn pin_keys(shared: &Arc<Shared>, keys: &[&str]) -> Result<Vec<KeyPin>> {
    let mut pins = Vec::with_capacity(keys.len());
    for keys in keys.chunks(STEP_KEYS_MAX) {
        shared.pin_step(|engine| pins.extend(keys.iter().map(|key| engine.pin(key))));
    }
    let unknown = Vec::from_iter((0..keys.len()).filter(|&at| !pins[at].is_known()));
    if !unknown.is_empty() {
        let fills = stream::iter(unknown).map(|at| fill(shared, keys[at], &pins[at]));
        Box::pin(fills.buffer_unordered(LOOKUPS_AT_ONCE).try_collect::<()>()).await?;
    }
    Ok(pins)
}

/// About how many entries of a run come before an address. It reads no page.
async fn rank(shared: &Arc<Shared>, run: &Run, address: &[u8]) -> Result<u64> {
    let address = address.max(&run.start);
    let later = run.parts_from(address);
    let earlier = &run.parts[..run.parts.len() - later.len()];
    let mut rank = earlier.iter().map(|part| part.record.entries).sum();
    if let Some(part) = later.first() {
        let mut reader = BlockReader::new(shared, 0);
        let top = seek(reader.top(part).await?, address)?;
        let directory = seek(
            reader.child(part, &top, BlockKind::Directory).await?,
            address,
        )?;
        let page = BlockPlace::of_value(directory.value()).ok_or_else(malformed)?;
        rank += (page.offset as f64 / part.bytes() as f64 * part.record.entries as f64) as u64;
    }
    Ok(rank)
}

/// About how many chunks have keys in a range.
pub async fn estimate_keys(shared: &Arc<Shared>, range: &KeyRange) -> Result<u64> {
    let start = &Slot::ALL.address(range.start.as_bytes());
    let end = &match &range.end {
        Some(end) => Slot::ALL.address(end.as_bytes()),
        None => Slot::LOST.address(b""),
    };
    let stored = on_runs(shared, |runs| async move {
        let mut count = 0;
        for run in runs.iter() {
            let before = rank(shared, run, start).await?;
            count += rank(shared, run, end).await?.saturating_sub(before);
        }
        Ok(count)
    });
    let stored = stored.await?;
    Ok(shared.look(|engine| {
        let index = engine.index();
        let recent = index.count_recent(&range.start, range.end.as_deref());
        (stored + recent).min(index.chunk_count())
    }))
}
