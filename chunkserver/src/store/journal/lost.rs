//! The entry numbers that never took effect, so that a flush token can be judged later.

use std::collections::BTreeMap;

use crate::store::ids::EntryNumber;

/// How many ranges are remembered. Each epoch adds one.
const RANGES_MAX: usize = 4096;

/// The first and the last number of each range.
#[derive(Clone, Default)]
pub struct LostRanges(BTreeMap<EntryNumber, EntryNumber>);

impl LostRanges {
    /// Adds a range, in place of those that start within it.
    pub fn add(&mut self, first: EntryNumber, last: EntryNumber) {
        let covered: Vec<_> = self
            .0
            .range(first..)
            .map(|(&start, _)| start)
            .take_while(|&start| start <= last)
            .collect();
        for start in covered {
            self.0.remove(&start);
        }
        self.0.insert(first, last);
        if self.0.len() > RANGES_MAX
            && let (Some(_), Some((_, last))) = (self.0.pop_first(), self.0.pop_first())
        {
            // Of tokens this old nothing is known, and "lost" is the safe answer.
            self.0.insert(EntryNumber::default(), last);
        }
    }

    /// Adds a number that is greater than all others.
    pub fn extend_to(&mut self, number: EntryNumber) {
        match self.0.last_entry() {
            Some(mut last) if last.get().next() == number => drop(last.insert(number)),
            _ => self.add(number, number),
        }
    }

    /// The last number of the range that holds `number`.
    pub fn until(&self, number: EntryNumber) -> Option<EntryNumber> {
        let (_, &last) = self.0.range(..=number).next_back()?;
        (last >= number).then_some(last)
    }

    pub fn contains(&self, number: EntryNumber) -> bool {
        self.until(number).is_some()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (EntryNumber, EntryNumber)> {
        self.0.iter().map(|(&first, &last)| (first, last))
    }
}
