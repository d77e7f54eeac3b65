//! Ranges of keys.

use crate::api::Namespace;

/// The keys from `start` on, and before `end`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub start: String,
    /// `None` if the range has no upper bound.
    pub end: Option<String>,
}

/// The least text that is greater than all which start with `prefix`, if there is any.
pub(super) fn after_all_of(prefix: &str) -> Option<String> {
    let mut text = String::from(prefix);
    loop {
        if let Some(next) = (text.pop()?..=char::MAX).nth(1) {
            text.push(next);
            return Some(text);
        }
    }
}

impl KeyRange {
    /// The keys of a namespace that start with `prefix`.
    pub fn new(namespace: Namespace, prefix: &str) -> Self {
        let namespace_end = match namespace {
            Namespace::Private => after_all_of(Namespace::PRIVATE),
            Namespace::Public => None,
        };
        Self {
            start: prefix.max(namespace.start()).into(),
            end: after_all_of(prefix).into_iter().chain(namespace_end).min(),
        }
    }

    /// Those of its keys that come after `key`, if there is one.
    pub fn after(mut self, key: Option<&str>) -> Self {
        if let Some(key) = key {
            self.start = self.start.max(format!("{key}\0"));
        }
        self
    }

    pub fn contains(&self, key: &str) -> bool {
        key >= self.start.as_str() && self.end.as_deref().is_none_or(|end| key < end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_after_a_prefix_passes_over_surrogates_and_the_last_character() {
        assert_eq!(after_all_of("a/").unwrap(), "a0");
        assert_eq!(after_all_of("a\u{d7ff}").unwrap(), "a\u{e000}");
        assert_eq!(after_all_of("a\u{10ffff}").unwrap(), "b");
        assert_eq!(after_all_of("\u{10ffff}"), None);
    }

    #[test]
    fn a_range_holds_the_keys_of_its_namespace_that_have_its_prefix_and_follow_its_start() {
        let texts = [
            "",
            "\u{1}",
            "\u{1}a",
            "\u{1}a/",
            "a",
            "a/",
            "a/b",
            "a0",
            "\u{10ffff}",
        ];
        for namespace in [Namespace::Public, Namespace::Private] {
            for prefix in texts {
                for after in texts {
                    let range = KeyRange::new(namespace, prefix).after(Some(after));
                    for key in &texts[1..] {
                        let is_within = Namespace::of(key) == namespace
                            && key.starts_with(prefix)
                            && *key > after;
                        assert_eq!(range.contains(key), is_within, "{key:?} in {range:?}");
                    }
                }
            }
        }
    }
}
