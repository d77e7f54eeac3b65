//! The store on simulated drives, in virtual time: one test for each promise, and for each kind of
//! fault that another store has shipped. A comment names the public report.

mod absence;
mod advice;
mod chunks;
mod cleaning;
#[cfg(feature = "daemon")]
mod cluster;
mod codes;
mod columns;
mod compatibility;
mod copies;
mod corruption;
mod crashes;
mod delay;
mod domains;
mod drives;
mod edit_costs;
mod edits;
mod evidence;
mod holes;
mod index;
mod index_faults;
mod opening;
mod panics;
mod placement;
mod rebuilds;
mod recoveries;
mod rest;
mod rig;
#[cfg(feature = "daemon")]
mod s3_seeds;
mod scrub;
mod seeds;
#[cfg(feature = "daemon")]
mod site_seeds;
mod slips;
mod space;
mod time;
mod unplugging;
mod unreadable;
mod zones;
