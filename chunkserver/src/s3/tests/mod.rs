//! The front on simulated drives, in virtual time and without sockets.

mod request;
mod rig;

mod access;
mod bodies;
mod crashes;
mod headers;
mod largest;
mod lifecycle;
mod listings;
mod locks;
mod objects;
mod parts;
mod replies;
mod rule;
mod settings;
