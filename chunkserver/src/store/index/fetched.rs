//! The stretches of the runs that one call has read, to list them under the lock.

use std::collections::BTreeMap;

use super::record::Listed;

/// Merges do not change what the runs say together. So this holds until another table joins them.
#[derive(Default)]
pub struct Fetched {
    tables: u64,
    /// By where they start.
    stretches: BTreeMap<Listed, Stretch>,
}

/// All chunks that the runs list between two places of a group, and that no table has replaced.
pub struct Stretch {
    pub chunks: Vec<Listed>,
    /// The first place that it does not cover. `None` if it covers the rest of the group.
    pub until: Option<Listed>,
}

/// A listing has come to a place where it needs the runs.
#[derive(Clone)]
pub struct Unread {
    pub from: Listed,
    /// It wants no key from this one on.
    pub end: Option<String>,
}

impl Fetched {
    /// Adds a stretch of runs that hold so many `tables`. Returns false if that outdates others.
    pub fn add(&mut self, tables: u64, from: Listed, stretch: Stretch) -> bool {
        let is_outdated = std::mem::replace(&mut self.tables, tables) != tables;
        let keeps_all = !is_outdated || std::mem::take(&mut self.stretches).is_empty();
        self.stretches.insert(from, stretch);
        keeps_all
    }

    /// Frees the stretches that end before a place.
    pub fn forget_before(&mut self, place: &Listed) {
        (self.stretches)
            .retain(|_, stretch| stretch.until.as_ref().is_none_or(|until| place < until));
    }

    /// The chunks from a place on, as far as they have been read.
    pub(super) fn chunks_from<'a>(
        &'a self,
        tables: u64,
        from: Listed,
        end: Option<&'a str>,
    ) -> impl Iterator<Item = Result<&'a Listed, Unread>> {
        let mut chunks = [].iter();
        let mut next = Some(from);
        std::iter::from_fn(move || {
            loop {
                if let Some(chunk) = chunks.next() {
                    return Some(Ok(chunk));
                }
                let is_wanted = |from: &Listed| end.is_none_or(|end| from.1.key() < end);
                let from = next.take().filter(is_wanted)?;
                let Some(stretch) = self.covering(&from).filter(|_| tables == self.tables) else {
                    let end = end.map(String::from);
                    return Some(Err(Unread { from, end }));
                };
                let first = stretch.chunks.partition_point(|chunk| *chunk < from);
                chunks = stretch.chunks[first..].iter();
                next.clone_from(&stretch.until);
            }
        })
    }

    fn covering(&self, place: &Listed) -> Option<&Stretch> {
        let (start, stretch) = self.stretches.range(..=place).next_back()?;
        let is_within = stretch.until.as_ref().is_none_or(|until| place < until);
        (start.0.group == place.0.group && is_within).then_some(stretch)
    }
}
