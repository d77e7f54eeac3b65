//! Drives named by paths and glob patterns.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::drive::Drive;
use super::engine::{Engine, Workers};
use super::identity::Identity;
use super::prepare::{self, Emulation, Prepared};
use crate::device::{Access, DeviceError, DeviceFuture, DriveSource, ZonedDevice, shortage};
use crate::{Error, ErrorKind, Result};

/// The drives of this host: zoned block devices, and emulated drives in files or on ordinary
/// block devices.
///
/// ```
/// use chunkserver::device::{DriveSource, Emulation, Paths};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let directory = tempfile::tempdir()?;
/// let paths = Paths::new((0..8).map(|n| directory.path().join(format!("drive{n}"))));
/// let emulation = Emulation::new().zones(64).zone_bytes(16 << 20);
/// paths.prepare(Some(emulation), false).await?;
///
/// assert_eq!(Paths::new([directory.path().join("drive*")]).names(), paths.names());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Paths {
    entries: Vec<PathBuf>,
    engine: Engine,
}

impl Paths {
    /// Takes paths and glob patterns.
    ///
    /// A pattern is expanded anew each time that the store looks for drives, so it finds one that
    /// returns under another name. A plain path counts as a drive even while it is absent. What
    /// exists is never taken for a pattern. A drive that several paths lead to, through links or
    /// through two cables, is listed under the first.
    pub fn new(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self {
            entries: paths.into_iter().map(|path| path.as_ref().into()).collect(),
            engine: Engine::default(),
        }
    }

    /// Chooses how reads and writes reach the kernel. Default: [`Engine::Auto`].
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = engine;
        self
    }

    /// Readies the drives for [`Store::format`](crate::Store::format) or
    /// [`Store::format_spare`](crate::Store::format_spare).
    ///
    /// Refuses a drive that is named twice, mounted, in use or too small, or that holds a pool or
    /// other data; `force` overrides only the last two. Nothing is touched until every drive has
    /// passed. With an `emulation`, missing paths become sparse files, and they and ordinary block
    /// devices become emulated drives. Zoned block devices keep their own zones.
    ///
    /// With `force`, an emulated drive whose zones are to change is emptied, whatever pool it belongs
    /// to. [`FormatOptions::check_erasure`](crate::FormatOptions::check_erasure) guards
    /// against that.
    ///
    /// The work runs on a thread of its own, and goes on if the future is dropped.
    pub async fn prepare(&self, emulation: Option<Emulation>, force: bool) -> Result<Prepared> {
        self.with_paths(move |paths| prepare::prepare(paths, emulation, force))
            .await
    }

    /// Refuses what [`prepare`](Self::prepare) would refuse, and changes nothing.
    pub async fn check(&self, emulation: Option<Emulation>, force: bool) -> Result<()> {
        self.with_paths(move |paths| prepare::check(paths, emulation, force))
            .await
    }

    /// Expands the patterns, and does some `work` with the paths on a thread of its own.
    async fn with_paths<T: Send + 'static>(
        &self,
        work: impl FnOnce(&[PathBuf]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let failed = |error| Error::new(ErrorKind::Io, DeviceError::from(error).to_string());
        let workers = Workers::new().map_err(failed)?;
        let entries = self.entries.clone();
        let expand_and_work = move || {
            let mut paths = Vec::new();
            for entry in &entries {
                let found = expand(entry).map_err(failed)?;
                if found.is_empty() {
                    let message = format!("the pattern {} matches no drive", entry.display());
                    return Err(Error::new(ErrorKind::NotFound, message));
                }
                paths.extend(found);
            }
            work(&paths)
        };
        workers.run(expand_and_work).await
    }
}

impl DriveSource for Paths {
    fn names(&self) -> Vec<String> {
        // What a shortage keeps from being looked at stays listed, so that opening it says why.
        let expand = |entry: &PathBuf| expand(entry).unwrap_or_else(|_| vec![entry.clone()]);
        let mut seen = BTreeSet::new();
        let is_new = |path: &PathBuf| Identity::of(path).ok().is_none_or(|id| seen.insert(id));
        let paths = self.entries.iter().flat_map(expand).filter(is_new);
        paths.map(|path| path.to_string_lossy().into()).collect()
    }

    fn generation(&self, name: &str) -> u64 {
        // A drive that is plugged in gets a new device node, and a file that is copied over or
        // moved into place a new change time.
        let facts = std::fs::metadata(name).ok().map(|found| {
            let changed = found.is_file().then(|| (found.ctime(), found.ctime_nsec()));
            (found.dev(), found.ino(), found.rdev(), changed)
        });
        BuildHasherDefault::<DefaultHasher>::new().hash_one(facts)
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>> {
        // A path that is not UTF-8 has a name that only resembles it.
        let mut entries = self.entries.iter();
        let entry = entries.find(|entry| entry.to_string_lossy() == name);
        let path = entry.cloned().unwrap_or_else(|| name.into());
        Box::pin(async move {
            expand(&path)?;
            Ok(Arc::new(Drive::open(path, access, self.engine).await?) as _)
        })
    }
}

/// Fails only for a shortage in the host.
fn expand(entry: &Path) -> io::Result<Vec<PathBuf>> {
    match pattern(entry).map(|pattern| glob::glob(&pattern)) {
        Some(Ok(matches)) => matches
            .filter_map(|found| shortage::optional(found.map_err(io::Error::from)).transpose())
            .collect(),
        _ => Ok(vec![entry.into()]),
    }
}

/// The entry as a pattern, with the part of it that exists taken literally.
fn pattern(entry: &Path) -> Option<String> {
    let has_wildcard = |text: &&str| text.contains(['*', '?', '[']);
    entry.to_str().filter(has_wildcard)?;
    let mut ancestors = entry.ancestors();
    let existing = ancestors.find(|path| path.symlink_metadata().is_ok());
    let existing = existing.unwrap_or(Path::new(""));
    let rest = entry.strip_prefix(existing).ok()?;
    let rest = rest.to_str().filter(has_wildcard)?;
    let escaped = PathBuf::from(glob::Pattern::escape(existing.to_str()?));
    Some(escaped.join(rest).to_str()?.into())
}
