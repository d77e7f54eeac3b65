//! Where a download's task leaves verified bytes for its consumer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Error;
use crate::runtime::memory::Permit;
use crate::store::stripe::Verified;

pub const PIECE_BYTES_MAX: usize = 256 << 10;

#[derive(Default)]
pub struct Outlet {
    pub ready: Mutex<Ready>,
    pub taken: Notify,
}

#[derive(Default)]
pub struct Ready {
    pub pieces: VecDeque<(Verified, Arc<Permit>)>,
    pub bytes: u64,
    pub error: Option<Error>,
    /// Present while the consumer waits.
    pub consumer: Option<Waker>,
    /// How many pieces have been taken.
    pub taken: u64,
}

impl Outlet {
    pub fn give(&self, change: impl FnOnce(&mut Ready)) {
        let mut ready = self.ready.lock();
        change(&mut ready);
        ready
            .consumer
            .take()
            .inspect(|consumer| consumer.wake_by_ref());
    }
}
