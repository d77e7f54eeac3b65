//! Finding the drives of a pool that are attached, and that the operator has not named.

use crate::Result;
use crate::device::DriveSource;
use crate::format::{DriveRole, Root};
use crate::store::errors::ruled_out;
use crate::store::open::Survey;
use crate::store::open::probe_unnamed;

/// Refuses if a drive that counts as missing answers at a path that the root records.
pub async fn check_none_left_out(
    source: &dyn DriveSource,
    survey: &Survey,
    root: &Root,
) -> Result<()> {
    let mut missing = survey.missing(root);
    missing.retain(|record| record.role() != DriveRole::Failed);
    if missing.is_empty() {
        return Ok(());
    }
    let found = Vec::from_iter(probe_unnamed(source, root).await.into_iter().flatten());
    let left_out = missing.iter().filter_map(|record| {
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
