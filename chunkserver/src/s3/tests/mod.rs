//! The front on simulated drives, in virtual time and without sockets.

mod damage;
mod encrypting;
mod request;
mod rig;

mod access;
mod audit;
mod bodies;
mod churn;
mod clock;
mod cors;
mod crashes;
mod encrypted_copies;
mod encrypted_damage;
mod encrypted_objects;
mod formats;
mod forms;
mod full;
mod headers;
mod keys;
mod lifecycle;
mod listings;
mod locks;
mod master_keys;
mod objects;
mod parts;
mod patterns;
mod policies;
mod policy_bounds;
mod recovery;
mod replies;
mod retention_max;
mod round_trips;
mod rule;
mod settings;
