//! Whether sparse drive files fit the filesystems that they lie on.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The pool's reserves count zones, so they cannot keep a full filesystem working.
pub(super) fn warn_if_outgrown<'a>(paths: impl Iterator<Item = &'a Path>) {
    let mut filesystems = BTreeMap::new();
    for path in paths {
        if let Some(file) = fs::metadata(path).ok().filter(fs::Metadata::is_file) {
            let (_, growth_bytes) = filesystems.entry(file.dev()).or_insert((path, 0u64));
            let unwritten_bytes = file.len().saturating_sub(file.blocks() * 512);
            *growth_bytes = growth_bytes.saturating_add(unwritten_bytes);
        }
    }
    for (path, growth_bytes) in filesystems.into_values() {
        let Ok(space) = rustix::fs::statvfs(path) else {
            continue;
        };
        let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
        if growth_bytes > free_bytes {
            tracing::warn!(
                ?path,
                growth_bytes,
                free_bytes,
                "the drive files can outgrow their filesystem, and on a full one even deletes \
                 fail; for more than a trial, format them with fewer zones"
            );
        }
    }
}
