//! Looking for the drives of a pool that the operator has not named, where the pool last saw them.

use std::collections::BTreeSet;
use std::path::Path;

use futures::future::join_all;

use crate::device::{Access, DeviceError, DriveSource};
use crate::format::Root;
use crate::store::drives::probe::{Found, probe};
use crate::store::options::StoreOptions;

/// Opens for reading each path that `root` records and that `source` does not name. A path may have
/// been relative to another working directory, so its last part is tried beside the named drives too.
pub async fn probe_unnamed(
    source: &dyn DriveSource,
    root: &Root,
) -> Vec<Result<Found, (String, DeviceError)>> {
    let named = source.names();
    let directories = named.iter().filter_map(|name| Path::new(name).parent());
    let directories = BTreeSet::from_iter(directories);
    let mut paths = BTreeSet::new();
    for note in root.notes.iter().filter(|note| !note.path.is_empty()) {
        paths.insert(note.path.clone());
        if let Some(file) = Path::new(&note.path).file_name() {
            let beside = directories.iter().map(|directory| directory.join(file));
            paths.extend(beside.map(|path| path.to_string_lossy().into_owned()));
        }
    }
    paths.retain(|path| !named.contains(path));
    let io_timeout = StoreOptions::new().settings.io_timeout;
    let probes = (paths.into_iter()).map(|path| probe(source, path, Access::ReadOnly, io_timeout));
    join_all(probes).await
}
