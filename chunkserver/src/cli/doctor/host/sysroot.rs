//! A host's file tree: the running system's, or a copy of its `/proc` and `/sys`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

/// As many links as Linux follows in one path.
const LINKS_MAX: usize = 40;
const FILE_BYTES_MAX: u64 = 16 << 20;

/// Takes and returns paths as the host sees them. No link leads out of the root.
pub struct Sysroot {
    dir: PathBuf,
    live: bool,
}

impl Sysroot {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        let dir = dir.into();
        let live = rustix::fs::statfs(dir.join("proc"))
            .is_ok_and(|fs| fs.f_type == rustix::fs::PROC_SUPER_MAGIC);
        Self { dir, live }
    }

    /// Whether counters move, and whether this process runs on the kernel that they describe.
    pub fn is_live(&self) -> bool {
        self.live
    }

    /// The directory in `/proc` whose mount table has the paths of this root. In a container,
    /// that of this process has them below the sysroot.
    pub fn own_process(&self) -> &'static Path {
        let nested = self.live && self.dir != Path::new("/");
        Path::new(if nested { "/proc/1" } else { "/proc/self" })
    }

    /// Follows the links in `path`. Parts that do not exist are kept as they are.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        let mut pending = parts_reversed(path.as_ref());
        let mut links = 0;
        while let Some(part) = pending.pop() {
            if part == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(part);
            if let Ok(target) = fs::read_link(self.prefixed(&resolved)) {
                links += 1;
                if links > LINKS_MAX {
                    return PathBuf::from("/dev/null/too-many-links");
                }
                resolved.pop();
                if target.is_absolute() {
                    resolved = PathBuf::from("/");
                }
                pending.extend(parts_reversed(&target));
            }
        }
        resolved
    }

    /// Where this process finds the host's `path`.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.prefixed(&self.resolve(path))
    }

    fn prefixed(&self, path: &Path) -> PathBuf {
        self.dir.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Option<Metadata> {
        fs::metadata(self.locate(path)).ok()
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_some()
    }

    /// Reads only regular files: opening a pipe or a device could block.
    pub fn bytes(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        let path = Some(self.locate(path)).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        let mut file = File::open(path).ok()?.take(FILE_BYTES_MAX);
        file.read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// The file's text without the space around it, unless that leaves nothing.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = self.bytes(path)?;
        let text = String::from_utf8_lossy(&bytes).trim().to_owned();
        (!text.is_empty()).then_some(text)
    }

    /// The file's first word, as a number.
    pub fn number<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.text(path)?.split_whitespace().next()?.parse().ok()
    }

    /// The names in a directory, sorted.
    pub fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.locate(path)).into_iter().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// The host's paths that match an absolute glob. Anything else stands for itself.
    pub fn expand(&self, pattern: &Path) -> Vec<PathBuf> {
        let mut matches = Vec::new();
        if let (Some(dir), Some(text)) = (self.dir.to_str(), pattern.to_str())
            && !self.exists(pattern)
        {
            let prefix = glob::Pattern::escape(dir.trim_end_matches('/'));
            let found = glob::glob(&format!("{prefix}{text}")).into_iter().flatten();
            matches.extend(found.filter_map(|path| {
                Some(Path::new("/").join(path.ok()?.strip_prefix(&self.dir).ok()?))
            }));
        }
        if matches.is_empty() {
            matches.push(pattern.to_owned());
        }
        matches
    }
}

fn parts_reversed(path: &Path) -> Vec<OsString> {
    let parts = path.components().rev();
    parts
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
        .collect()
}

/// The last part of a path, or nothing.
pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or("")
}

/// The number after `key` in lines like those of `meminfo`, `vmstat` and `status`; `kB` as bytes.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()?.trim_end_matches(':') != key {
            return None;
        }
        let value: u64 = words.next()?.parse().ok()?;
        value.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
    })
}
