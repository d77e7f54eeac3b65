//! The calls that write: puts, appends, deletes and flushes.

mod coalesce;
mod conditions;
mod delete;
mod flush;
mod upload;
mod waiting;

pub use conditions::check_condition;
pub use delete::delete;
pub use flush::flush;
pub use upload::Upload;
