//! What a rack and the handles of its drives share: the drives, the power, and the trace.

use std::hash::{DefaultHasher, Hash};

use bytes::Bytes;
use rand::SeedableRng;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::Rng;
use super::blocks::{self, Block, Deduplicator};
use super::drive::Drive;
use super::request::{Outcome, Request};
use crate::device::{Access, BLOCK_BYTES, DeviceError};

pub(super) struct Rack {
    pub drives: Vec<Drive>,
    /// The drives that have not been removed, in the order that they are listed.
    pub order: Vec<usize>,
    pub rng: Rng,
    deduplicator: Deduplicator,
    pub powered: watch::Sender<bool>,
    pub requests: u64,
    /// The number of the request that cuts the power.
    pub last_request: Option<u64>,
    pub trace: DefaultHasher,
}

impl Rack {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            drives: Vec::new(),
            order: Vec::new(),
            rng: Rng::seed_from_u64(seed),
            deduplicator: Deduplicator::default(),
            powered: watch::Sender::new(true),
            requests: 0,
            last_request: None,
            trace: DefaultHasher::new(),
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<usize> {
        let mut indices = self.order.iter().copied();
        indices.find(|&index| self.drives[index].name == name)
    }

    /// Gives no blocks unless every part is made of whole ones.
    pub(super) fn copy_blocks(&mut self, drive: usize, parts: &[Bytes]) -> Vec<Block> {
        if parts.iter().any(|part| part.len() % BLOCK_BYTES != 0) {
            return Vec::new();
        }
        let pieces = parts.iter().flat_map(|part| part.chunks(BLOCK_BYTES));
        if self.drives[drive].spec.deduplicate {
            pieces.map(|bytes| self.deduplicator.share(bytes)).collect()
        } else {
            pieces.map(blocks::copy).collect()
        }
    }

    pub(super) fn submit(
        &mut self,
        index: usize,
        generation: u64,
        access: Access,
        request: Request,
    ) -> Result<(Instant, oneshot::Receiver<Outcome>), DeviceError> {
        let drive = &mut self.drives[index];
        if drive.generation != generation {
            return Err(DeviceError::Absent);
        }
        tracing::trace!("{}: {request}", drive.name);
        (index, request.name(), request.range()).hash(&mut self.trace);
        let submitted = drive.submit(request, access);
        self.requests += 1;
        if self.last_request == Some(self.requests) {
            self.power_off();
        }
        submitted
    }

    pub(super) fn power_off(&mut self) {
        self.last_request = None;
        self.drives.iter_mut().for_each(Drive::lose_power);
        self.powered.send_replace(false);
    }
}
