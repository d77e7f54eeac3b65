//! The mount table.

use std::path::{Path, PathBuf};

use super::sysroot::Sysroot;

#[derive(Clone, PartialEq)]
pub struct Mount {
    /// `MAJOR:MINOR`, where the table gives it.
    pub device_number: Option<String>,
    pub source: PathBuf,
    pub point: PathBuf,
    pub filesystem: String,
    options: String,
}

impl Mount {
    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|other| other == option)
    }

    fn from_mountinfo(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mount: Vec<_> = mount.split(' ').collect();
        let [_, _, device_number, _, point, options] = *mount.first_chunk()?;
        let mut filesystem = filesystem.split(' ');
        Some(Self {
            device_number: Some(device_number.to_owned()),
            filesystem: filesystem.next()?.to_owned(),
            source: unescape(filesystem.next()?),
            point: unescape(point),
            options: options.to_owned(),
        })
    }

    fn from_mounts(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [source, point, filesystem, options] = *words.first_chunk()?;
        Some(Self {
            device_number: None,
            filesystem: filesystem.to_owned(),
            source: unescape(source),
            point: unescape(point),
            options: options.to_owned(),
        })
    }
}

/// All mounts, oldest first. Only `mountinfo` tells which device `/dev/root` is.
pub fn all(root: &Sysroot) -> Vec<Mount> {
    match root.text(root.own_process().join("mountinfo")) {
        Some(table) => table.lines().filter_map(Mount::from_mountinfo).collect(),
        None => {
            let table = root.text("/proc/mounts").unwrap_or_default();
            table.lines().filter_map(Mount::from_mounts).collect()
        }
    }
}

/// The mount that holds a resolved path: the deepest, and of those the newest.
pub fn holding<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.components().count())
}

/// A path from the mount or swap table, where the kernel writes four characters in octal.
pub fn unescape(word: &str) -> PathBuf {
    let escapes = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", "\\"),
    ];
    let replace = |word: String, &(from, to): &(&str, &str)| word.replace(from, to);
    escapes.iter().fold(word.to_owned(), replace).into()
}
