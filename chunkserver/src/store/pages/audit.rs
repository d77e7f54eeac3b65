//! Reading the whole index, to see that it is all there and agrees with itself.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::blocks::malformed;
use super::merging::sweep;
use crate::format::{PageValue, Slot};
use crate::store::index::{Encoded, Recount};
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

fn digest(slot: Slot, key: &[u8], value: PageValue<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (slot.group, slot.position, key, value).hash(&mut hasher);
    hasher.finish()
}

/// Fails unless the index can be read and [is consistent](is_consistent).
pub async fn audit(shared: &Arc<Shared>) -> Result<()> {
    if !is_consistent(shared).await? {
        let message = "the index contradicts itself; see salvage and recover --accept-loss";
        return Err(Error::new(ErrorKind::DataLoss, message));
    }
    Ok(())
}

/// Whether the totals are right, and each chunk is in its slots and no others. Nothing may change
/// the index meanwhile.
pub async fn is_consistent(shared: &Arc<Shared>) -> Result<bool> {
    let runs = shared.look(|engine| engine.index().runs().clone());
    let mut scan = sweep(shared, &runs).await?;
    let mut recount = Recount::default();
    // Each slot that a chunk should fill cancels out with the entry that fills it.
    let mut unmatched = 0;
    while let Some(entry) = scan.entry()? {
        let is_replaced = || shared.look(|engine| engine.index().recent(entry.key).is_some());
        match entry.value {
            PageValue::Removed => {}
            _ if is_replaced() => {}
            PageValue::Fields(fields) if entry.slot == Slot::ALL => {
                let chunk = Encoded::of_page(entry.key, fields).ok_or_else(malformed)?;
                let listings = recount.add(&chunk);
                for slot in listings.slots() {
                    unmatched ^= digest(slot, entry.key, listings.value(&chunk));
                }
            }
            value => unmatched ^= digest(entry.slot, entry.key, value),
        }
        scan.advance().await?;
    }
    Ok(unmatched == 0 && shared.look(|engine| engine.index().agrees_with(recount)))
}
