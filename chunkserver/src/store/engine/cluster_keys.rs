//! The keys that a cluster keeps in this pool, and which calls may reach them.
//!
//! The keys under `cluster/ID/`, where ID is 16 lower-case hexadecimal digits, belong to a cluster
//! once the pool holds its *marker*, the chunk `cluster/ID/n/log`. Gateways write the marker.

use super::state::Engine;
use crate::api::Namespace;
use crate::meta::KeyRange;
use crate::store::journal::View;
use crate::{Error, ErrorKind, ListOptions, Page, Result};

const ROOT: &str = "cluster/";
const ID_DIGITS: usize = 16;
const MARKER: &str = "n/log";
/// Users may have any number of keys under `ROOT`, so a search for clusters ends after this many.
const SEARCHED_PREFIXES_MAX: usize = 64;

/// What a handle does with the keys that belong to a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterKeys {
    /// They are like any others.
    Open,
    /// Listings and deletes of a prefix pass over them, and calls that name one are refused.
    Guarded,
}

/// The `cluster/ID/` that a key starts with, whether or not it has a marker.
fn cluster_prefix(key: &str) -> Option<&str> {
    let (id, _) = key.strip_prefix(ROOT)?.split_once('/')?;
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let is_id = id.len() == ID_DIGITS && id.bytes().all(is_digit);
    is_id.then(|| &key[..ROOT.len() + ID_DIGITS + 1])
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
            Some(prefix) if key[prefix.len()..] == *MARKER => {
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
        let has_marker = |prefix: &&str| self.latest(&[prefix, MARKER].concat()).chunk.is_some();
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

    /// One page of the keys that a handle reaches. Lost chunks are all listed, since `status`
    /// counts them all.
    pub fn list_unguarded(
        &self,
        namespace: Namespace,
        keys: ClusterKeys,
        options: &ListOptions,
    ) -> Page {
        let skip = |key: &str| {
            let prefix = self.guarded_prefix(key, keys);
            prefix.filter(|_| !options.lost_only).map(after_cluster)
        };
        self.list_skipping(namespace, options, skip)
    }

    /// A range without the guarded keys that it begins with.
    pub fn skip_guarded(&self, mut range: KeyRange, keys: ClusterKeys) -> KeyRange {
        loop {
            let first = self.chunks_in_range(&range, View::Writers).next();
            match first.and_then(|(key, _)| self.guarded_prefix(key, keys)) {
                Some(prefix) => range.start = after_cluster(prefix),
                None => return range,
            }
        }
    }

    /// About how many keys of a range a handle reaches.
    pub fn count_unguarded(&self, mut range: KeyRange, keys: ClusterKeys) -> u64 {
        let mut count = 0;
        if keys == ClusterKeys::Guarded {
            for prefix in self.cluster_prefixes() {
                let is_before = |key: &str| range.contains(key) && key < prefix.as_str();
                count += self.index.count_from(&range.start, is_before);
                range.start = range.start.max(after_cluster(&prefix));
            }
        }
        count
            + self
                .index
                .count_from(&range.start, |key| range.contains(key))
    }

    /// The prefixes of the clusters that have keys here, in order. It is for reports only, since
    /// it can miss one among many keys of users.
    pub(super) fn cluster_prefixes(&self) -> Vec<String> {
        let options = ListOptions::new()
            .prefix(ROOT)
            .delimiter("/")
            .limit(SEARCHED_PREFIXES_MAX);
        let page = self.list(Namespace::Public, &options);
        let mut prefixes = page.prefixes;
        prefixes.retain(|prefix| self.owning_cluster(prefix).is_some());
        prefixes
    }
}
