//! The two ways of moving bytes to and from a medium.

mod append;
mod threads;
mod uring;

use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub(super) use append::Append;
pub(super) use threads::Workers;
pub(super) use uring::{Request, Ring};

use super::medium::Medium;
use crate::device::shortage;

/// How reads and writes reach the kernel. Any drive works with any engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// io_uring if the kernel allows it and the drive has direct I/O, else threads.
    #[default]
    Auto,
    /// io_uring. Where it is forbidden, drives fail to open.
    Uring,
    /// Blocking calls, on threads that each drive has to itself.
    Threads,
}

impl Engine {
    /// Says why io_uring cannot be used in this process, if it cannot.
    pub fn probe_uring() -> io::Result<()> {
        Ring::shared().map(drop)
    }

    /// The ring that serves `medium`, or `None` for threads.
    pub(super) fn ring_for(self, medium: &Medium) -> io::Result<Option<Ring>> {
        match self {
            // Without direct I/O a ring only adds a stop on the way to a kernel thread.
            Self::Auto if medium.is_direct => Ok(Ring::serving(medium).ok()),
            Self::Auto | Self::Threads => Ok(None),
            Self::Uring => Ring::serving(medium).map(Some).map_err(|cause| {
                if shortage::describe(&cause).is_some() {
                    return cause;
                }
                let way_out = "choose the engine `auto` or `threads`";
                io::Error::other(format!("io_uring is not available: {cause}; {way_out}"))
            }),
        }
    }
}

impl FromStr for Engine {
    type Err = crate::Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        let name = serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name);
        Self::deserialize(name).map_err(|error| {
            crate::Error::new(crate::ErrorKind::InvalidArgument, error.to_string()).caused_by(error)
        })
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
