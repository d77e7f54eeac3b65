//! `doctor` on made-up hosts.

mod checks;
mod fixture;
mod mapping;
mod outages;
