//! File names for keys. A key is any text; a name must stay inside its directory, fit every
//! filesystem, and mean nothing to a shell.

use std::collections::HashSet;
use std::hash::BuildHasher;

/// Leaves room for a suffix within the usual 255 bytes.
const STEM_BYTES_MAX: usize = 200;
/// All later names get a suffix, so that they need not be remembered.
const PLAIN_NAMES_MAX: usize = 1_000_000;

/// Hands out names that differ from each other even where case is ignored.
#[derive(Default)]
pub(super) struct Names {
    taken: HashSet<u64>,
    suffixes: u64,
}

impl Names {
    /// Returns a name for `key` that it has not returned before.
    pub(super) fn next(&mut self, key: &str) -> String {
        let (stem, whole) = stem(key);
        let hash = self.taken.hasher().hash_one(stem.to_lowercase());
        if whole && self.taken.len() < PLAIN_NAMES_MAX && self.taken.insert(hash) {
            return stem;
        }
        // No stem holds a `~`.
        self.suffixes += 1;
        format!("{stem}~{}", self.suffixes)
    }
}

/// Percent-encodes all but letters, digits, `_`, and inner `.` and `-`. Says whether all of the
/// key fitted.
fn stem(key: &str) -> (String, bool) {
    let mut stem = String::new();
    for (index, c) in key.char_indices() {
        if stem.len() >= STEM_BYTES_MAX {
            return (stem, false);
        }
        let inner = index > 0 && index + 1 < key.len();
        if c.is_alphanumeric() || c == '_' || (inner && matches!(c, '.' | '-')) {
            stem.push(c);
        } else {
            let encoded = c.to_string();
            stem.extend(encoded.bytes().map(|byte| format!("%{byte:02X}")));
        }
    }
    (stem, !key.is_empty())
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn plain_keys_keep_their_names_and_others_are_escaped() {
        let mut names = Names::default();
        for (key, name) in [
            ("disk-01.img", "disk-01.img"),
            ("Größe", "Größe"),
            ("größe", "größe~1"),
            ("..", "%2E%2E"),
            ("../etc/passwd", "%2E.%2Fetc%2Fpasswd"),
            ("-rf *", "%2Drf%20%2A"),
            ("größe~1", "größe%7E1"),
        ] {
            assert_eq!(names.next(key), name);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_keys_get_distinct_names_inside_the_directory(
            keys in prop::collection::vec("[aA./~%1]{0,4}|x{250}[ab]|\\PC{1,256}", 1..40),
        ) {
            let mut names = Names::default();
            let mut seen = HashSet::new();
            for key in keys {
                let name = names.next(&key);
                let parts: Vec<_> = Path::new(&name).components().collect();
                prop_assert_eq!(parts, [Component::Normal(name.as_ref())]);
                prop_assert!(name.len() <= 255 && !name.starts_with(['.', '-']));
                prop_assert!(seen.insert(name.to_lowercase()));
            }
        }
    }
}
