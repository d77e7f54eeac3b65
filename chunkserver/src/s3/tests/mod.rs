//! The front on simulated drives, in virtual time and without sockets.

mod request;
mod rig;

mod access;
mod bodies;
mod crashes;
mod lifecycle;
mod listings;
mod locks;
mod objects;
mod parts;
