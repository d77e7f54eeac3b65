//! How many drives must hold a root, and how many must be heard before one is adopted.

#[cfg(test)]
mod model;

use crate::format::DriveRecord;

/// A majority of the drives, so that any two quorums share one, and more than m, so that a root
/// outlives the loss of m.
pub fn quorum(voters: usize, m: usize) -> usize {
    (voters / 2 + 1).max((m + 1).min(voters))
}

/// How many more of a table's drives pass a test than make a quorum.
pub fn quorum_margin<'a>(
    table: impl IntoIterator<Item = &'a DriveRecord>,
    m: usize,
    test: impl Fn(&DriveRecord) -> bool,
) -> isize {
    let mut voters = 0;
    let mut votes = 0;
    for record in table.into_iter().filter(|record| record.is_voter()) {
        voters += 1;
        votes += isize::from(test(record));
    }
    votes - quorum(voters, m) as isize
}
