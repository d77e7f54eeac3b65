//! Writing checkpoints while clients go on.
//!
//! A checkpoint is one stream of records: a base, and increments that hold what has changed. The
//! root says where the stream ends. Once much of the stream is out of date, a *merge* appends a new
//! base, slice by slice between further increments. When that base is whole, the next root leaves
//! out the segments before it.
//!
//! A slice is copied from the live state, so a base alone is no state of any one moment. It need
//! not be: whatever changes after its slice was copied is in a later increment.

mod base;
mod chain;
mod task;

pub use task::run;
