//! Drives of every kind, through the public interface.

mod beds;
mod conformance;
mod emulated;
mod kernel;
mod prepare;
