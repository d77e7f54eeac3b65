//! The calls that write: uploads, batches, deletes and flushes.

mod assembly;
mod coalesce;
mod commit;
mod conditions;
mod delete;
mod draft;
mod entries;
mod flush;
mod restate;
mod stager;
mod upload;
mod waiting;

pub use commit::batch;

pub use delete::{delete, delete_some};
pub use flush::flush;
pub use restate::restate;
pub use upload::Upload;
