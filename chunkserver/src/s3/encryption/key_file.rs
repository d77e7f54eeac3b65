//! The file of master keys. No error here quotes a key.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::Result;
use crate::api::invalid;
use crate::runtime::credentials;
use crate::s3::cipher::Secret;

const LINE_RULE: &str = "a line is a key of 64 hexadecimal digits, as `openssl rand -hex 32` \
    prints one, or `retire` or `lost` and a fingerprint of 16";

/// The default stands for a server without the file. All keys are named by their fingerprints.
#[derive(Default)]
pub(crate) struct KeyFile {
    pub(in crate::s3) masters: BTreeMap<String, Secret>,
    /// These are no longer to open the store key.
    pub(super) retired: BTreeSet<String>,
    /// The operator does without the objects that only these open.
    pub(super) lost: BTreeSet<String>,
}

impl KeyFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = credentials::read_secret(path)?;
        Self::parse(&text)
            .map_err(|cause| invalid(format!("cannot use {}: {cause}", path.display())))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let mut file = Self::default();
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default();
            let added = file.add(&line.to_ascii_lowercase());
            added.ok_or_else(|| format!("line {number}: {LINE_RULE}"))?;
        }
        if file.masters.is_empty() {
            return Err(format!("it holds no key; {LINE_RULE}"));
        }
        let mut given_up = file.retired.union(&file.lost);
        if let Some(name) = given_up.find(|name| file.masters.contains_key(*name)) {
            return Err(format!(
                "it holds the key with the fingerprint {name}, and a line that gives that key up; \
                 remove one of the two"
            ));
        }
        Ok(file)
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let is_fingerprint = |word: &str| word.len() == 16 && hex::decode(word).is_ok();
        match Vec::from_iter(line.split_whitespace())[..] {
            [] => {}
            [digits] => {
                let key = Secret::from_bytes(&hex::decode(digits).ok()?)?;
                self.masters.insert(key.fingerprint(), key);
            }
            ["retire", name] if is_fingerprint(name) => self.retired.extend([name.into()]),
            ["lost", name] if is_fingerprint(name) => self.lost.extend([name.into()]),
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_and_no_key_is_quoted() {
        let key = "5a".repeat(32);
        let file = KeyFile::parse(&format!("# 2027\r\n\n {} # new\r\n", key.to_uppercase()));
        let name = file.ok().unwrap().masters.into_keys().next().unwrap();
        for (text, cause) in [
            (String::new(), "it holds no key"),
            (format!("lost {name}"), "it holds no key"),
            (key[1..].into(), "line 1"),
            (format!("{key}\n{key}5a"), "line 2"),
            (format!("{key}\nretire {key}"), "line 2"),
            (format!("{key}\nretire {name}"), "remove one of the two"),
            (format!("lost {name}\n{key}"), "remove one of the two"),
        ] {
            let error = KeyFile::parse(&text).err().unwrap();
            assert!(error.contains(cause) && !error.contains("5a5a"), "{error}");
        }
    }
}
