//! Finding the drives of a pool that are attached, and that the operator has not named.

use std::collections::BTreeSet;
use std::path::Path;

use futures::future::join_all;

use crate::Result;
use crate::device::{Access, DriveSource};
use crate::format::{Role, Root};
use crate::store::errors::ruled_out;
use crate::store::open::Survey;
use crate::store::options::StoreOptions;
use crate::store::probe::probe;

/// Where the pool's drives were last seen. A path may have been relative to another working
/// directory, so its last part is tried beside the named drives too.
fn recorded_paths(survey: &Survey, root: &Root) -> BTreeSet<String> {
    let named = survey.found.iter().map(|found| Path::new(&found.name));
    let directories: BTreeSet<&Path> = named.filter_map(Path::parent).collect();
    let mut paths = BTreeSet::new();
    for note in root.notes.iter().filter(|note| !note.path.is_empty()) {
        paths.insert(note.path.clone());
        if let Some(file) = Path::new(&note.path).file_name() {
            let beside = directories.iter().map(|directory| directory.join(file));
            paths.extend(beside.map(|path| path.to_string_lossy().into_owned()));
        }
    }
    paths
}

/// Refuses if a drive that counts as absent answers at a path that the root records.
pub async fn check_none_left_out(
    source: &dyn DriveSource,
    survey: &Survey,
    root: &Root,
) -> Result<()> {
    let mut absent = survey.absent(root);
    absent.retain(|record| record.role() != Role::Failed);
    if absent.is_empty() {
        return Ok(());
    }
    let mut paths = recorded_paths(survey, root);
    for name in source.names() {
        paths.remove(&name);
    }
    let io_timeout = StoreOptions::new().settings.io_timeout;
    let probes = (paths.into_iter()).map(|path| probe(source, path, Access::ReadOnly, io_timeout));
    let found: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
    let left_out = absent.iter().filter_map(|record| {
        let is_it = |own: &Root| own.drive_uid == record.uid;
        let found = found.iter().find(|found| found.root().is_some_and(is_it))?;
        Some(format!("drive {} at {:?}", record.id, found.name))
    });
    let left_out: Vec<_> = left_out.collect();
    if left_out.is_empty() {
        return Ok(());
    }
    Err(ruled_out(format!(
        "drives of the pool are attached and answer, but were not named: {}. Nothing was \
         changed; name them too, or detach those that must not be used",
        left_out.join(", ")
    )))
}
