//! Taking drives away, and finding what that costs.

use std::ops::Range;

use chunkserver::{GetOptions, Store};

use crate::rig::Rig;

pub fn unplug(rig: &Rig, drives: Range<usize>) {
    drives.for_each(|drive| rig.drive(drive).vanish());
}

pub fn plug_in(rig: &Rig, drives: Range<usize>) {
    drives.for_each(|drive| rig.drive(drive).reappear());
}

pub async fn unreadable_keys(rig: &Rig, store: &Store) -> Vec<String> {
    let mut unreadable = Vec::new();
    let keys: Vec<String> = rig.expected.borrow().keys().cloned().collect();
    for key in keys {
        if store.get(&key, GetOptions::new()).await.is_err() {
            unreadable.push(key);
        }
    }
    unreadable
}
