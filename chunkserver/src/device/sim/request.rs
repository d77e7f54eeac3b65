//! A request to a simulated drive, and its answer.

use std::fmt;

use bytes::Bytes;

use super::blocks::Block;
use crate::device::{BLOCK_BYTES, DeviceError, Zone};

pub(super) enum Request {
    Report,
    Read {
        zone: u32,
        offset: u64,
        length: usize,
    },
    Write {
        zone: u32,
        offset: u64,
        /// Empty if the caller's parts were not whole blocks.
        blocks: Vec<Block>,
    },
    Flush,
    Reset {
        zone: u32,
    },
    Finish {
        zone: u32,
    },
    Stop,
    Start,
}

pub(super) enum Reply {
    Done,
    Data(Bytes),
    Zones(Vec<Zone>),
}

pub(super) type Outcome = Result<Reply, DeviceError>;

impl Request {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Report => "report",
            Self::Read { .. } => "read",
            Self::Write { .. } => "write",
            Self::Flush => "flush",
            Self::Reset { .. } => "reset",
            Self::Finish { .. } => "finish",
            Self::Stop => "stop",
            Self::Start => "start",
        }
    }

    /// Its zone, offset and length, each 0 where it has none.
    pub(super) fn range(&self) -> (u32, u64, u64) {
        match self {
            Self::Report | Self::Flush | Self::Stop | Self::Start => (0, 0, 0),
            Self::Reset { zone } | Self::Finish { zone } => (*zone, 0, 0),
            Self::Read {
                zone,
                offset,
                length,
            } => (*zone, *offset, *length as u64),
            Self::Write {
                zone,
                offset,
                blocks,
            } => (*zone, *offset, (blocks.len() * BLOCK_BYTES) as u64),
        }
    }

    /// The zone that it changes.
    pub(super) fn target(&self) -> Option<u32> {
        match self {
            Self::Write { zone, .. } | Self::Reset { zone } | Self::Finish { zone } => Some(*zone),
            Self::Report | Self::Read { .. } | Self::Flush | Self::Stop | Self::Start => None,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        let (zone, offset, length) = self.range();
        match self {
            Self::Report | Self::Flush | Self::Stop | Self::Start => write!(f, "{name}"),
            Self::Reset { .. } | Self::Finish { .. } => write!(f, "{name} of zone {zone}"),
            Self::Read { .. } | Self::Write { .. } => {
                write!(f, "{name} of {length} bytes at {offset} in zone {zone}")
            }
        }
    }
}
