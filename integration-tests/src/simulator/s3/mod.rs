//! Seeded S3 clients, and a model that judges every answer that they get.
//!
//! A [`Workload`] runs in any [`World`] that has S3 fronts. Its clients race each other on a few
//! keys, and log each call with the span of time in which it may have taken effect. The model then
//! looks, key by key, for an order of those calls and of lifecycle actions that explains them all.
//! [`run`] is the world of one node.

mod audit;
mod buckets;
mod checker;
mod clocks;
mod history;
mod listings;
mod model;
mod node;
mod objects;
mod quota;
mod quota_objects;
pub(super) mod reply;
mod session;
mod settings;
mod uploads;
mod workload;
mod world;

pub use node::run;
pub use workload::Workload;
pub use world::{Gateway, World, new_front, prepare_encryption};
