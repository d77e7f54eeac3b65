//! The keys that a cluster keeps in this pool, and which calls may reach them.
//!
//! The keys under `cluster/ID/`, where ID is 16 lower-case hexadecimal digits, belong to a cluster
//! once the pool holds its *marker*, the chunk `cluster/ID/n/log`. Gateways write the marker.

use super::state::Engine;
use crate::api::Namespace;
use crate::meta::{KeyRange, Listing};
use crate::store::index::{CLUSTER_MARKER, Fetched, Unread, cluster_prefix};
use crate::{Error, ErrorKind, Result};

/// `status` names this many clusters at most.
const NAMED_PREFIXES_MAX: usize = 64;

/// What a handle does with the keys that belong to a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterKeys {
    /// They are like any others.
    Open,
    /// Listings and deletes of a prefix pass over them, and calls that name one are refused.
    Guarded,
}

/// The least text after all keys that start with a cluster's prefix.
fn after_cluster(prefix: &str) -> String {
    let keys = KeyRange::new(Namespace::Public, prefix);
    keys.end.expect("the prefix ends with a slash")
}

impl ClusterKeys {
    /// Whether a call on this key needs [`Engine::check_not_of_cluster`]. This takes no lock.
    pub fn may_refuse(self, key: &str) -> bool {
        self == Self::Guarded && cluster_prefix(key).is_some()
    }

    /// Refuses to write a marker, which would put the keys beside it out of the writer's reach.
    pub fn check_not_marker(self, key: &str) -> Result<()> {
        let guarded = cluster_prefix(key).filter(|_| self == Self::Guarded);
        match guarded {
            Some(prefix) if key[prefix.len()..] == *CLUSTER_MARKER => {
                let message = format!(
                    "{key:?} would make all keys under {prefix:?} belong to a cluster, so only a \
                     gateway may write it; choose another key"
                );
                Err(Error::new(ErrorKind::PermissionDenied, message))
            }
            _ => Ok(()),
        }
    }
}

impl Engine {
    /// The prefix of the cluster that a key belongs to, if it belongs to one.
    fn owning_cluster<'k>(&self, key: &'k str) -> Option<&'k str> {
        let has_marker =
            |prefix: &&str| match self.journal.newest(&[prefix, CLUSTER_MARKER].concat()) {
                Some(newest) => newest.entry.chunk().is_some(),
                None => self.index.totals().cluster_prefixes.contains(*prefix),
            };
        cluster_prefix(key).filter(has_marker)
    }

    /// The prefix to pass over, if a key is out of a handle's reach.
    pub fn guarded_prefix<'k>(&self, key: &'k str, keys: ClusterKeys) -> Option<&'k str> {
        match keys {
            ClusterKeys::Open => None,
            ClusterKeys::Guarded => self.owning_cluster(key),
        }
    }

    pub fn check_not_of_cluster(&self, key: &str) -> Result<()> {
        let Some(prefix) = self.owning_cluster(key) else {
            return Ok(());
        };
        let message = format!(
            "{key:?} is refused: this server is a node, and its keys under {prefix:?} belong to a \
             cluster; use one of the cluster's gateways"
        );
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    /// Fills a page from the keys that a handle reaches. Lost chunks are all listed, since `status`
    /// counts them all.
    pub fn list_unguarded(
        &self,
        listing: &mut Listing<'_>,
        range: &mut KeyRange,
        keys: ClusterKeys,
        fetched: &Fetched,
    ) -> Result<(), Unread> {
        let is_lost_only = listing.is_lost_only();
        let skip = |key: &str| {
            let prefix = self.guarded_prefix(key, keys);
            prefix.filter(|_| !is_lost_only).map(after_cluster)
        };
        self.list_skipping(listing, range, fetched, skip)
    }

    /// A range without the guarded keys that it begins with.
    pub fn skip_guarded(
        &self,
        mut range: KeyRange,
        keys: ClusterKeys,
        fetched: &Fetched,
    ) -> Result<KeyRange, Unread> {
        while let Some(first) = self.first_key(&range, fetched)?
            && let Some(prefix) = self.guarded_prefix(&first, keys)
        {
            range.start = after_cluster(prefix);
        }
        Ok(range)
    }

    /// The parts of a range that a handle reaches. Some may be empty.
    pub fn unguarded_ranges(&self, mut range: KeyRange, keys: ClusterKeys) -> Vec<KeyRange> {
        let mut ranges = Vec::new();
        if keys == ClusterKeys::Guarded {
            for prefix in self.cluster_prefixes() {
                let after = after_cluster(&prefix).max(range.start.clone());
                ranges.push(KeyRange {
                    start: std::mem::replace(&mut range.start, after),
                    end: range.end.iter().cloned().chain([prefix]).min(),
                });
            }
        }
        ranges.push(range);
        ranges
    }

    /// The prefixes of the first clusters that have keys here, in order.
    pub(super) fn cluster_prefixes(&self) -> Vec<String> {
        let prefixes = self.index.totals().cluster_prefixes.iter();
        prefixes.take(NAMED_PREFIXES_MAX).cloned().collect()
    }
}
