//! The task that carries a queue's requests to its drive.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::request::{Answer, Reply, Request};
use super::{Condition, Fault, Geometry, Queue};
use crate::device::{DeviceError, ZonedDevice};

/// Fails the queue's waiters however the task ends.
struct Serving(Queue);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.release();
    }
}

pub(super) fn serve(queue: Queue, device: Arc<dyn ZonedDevice>) -> impl Future<Output = ()> {
    let serving = Serving(queue);
    async move {
        let Serving(Queue(inner)) = &serving;
        let device = &*device;
        let mut running = FuturesUnordered::new();
        let mut reports = FuturesUnordered::new();
        loop {
            let flush_at = {
                let mut state = inner.state.lock();
                if state.condition == Condition::Detached {
                    return;
                }
                while let Some((id, request)) = state.dispatch() {
                    running.push(async move { (id, perform(device, request).await) });
                }
                reports.extend(state.report.take().map(|reply| report(device, reply)));
                let now = Instant::now();
                state
                    .flush_deadline(now)
                    .filter(|&deadline| deadline > now || running.is_empty())
            };
            tokio::select! {
                biased;
                Some((id, result)) = running.next() => inner.state.lock().complete(id, result.map_err(Fault::from)),
                Some(()) = reports.next() => {}
                () = inner.wake.notified() => {}
                () = async { sleep_until(flush_at.unwrap_or_else(Instant::now)).await }, if flush_at.is_some() => {}
            }
        }
    }
}

async fn report(device: &dyn ZonedDevice, reply: Reply<Geometry>) {
    let zones = device.iter_zones().await.map_err(Fault::from);
    let _ = reply.send(zones.map(Geometry::new));
}

async fn perform(device: &dyn ZonedDevice, request: Request) -> Result<Answer, DeviceError> {
    match request {
        Request::Read {
            zone,
            offset,
            length,
        } => return device.read(zone, offset, length).await.map(Answer::Data),
        Request::Write {
            zone,
            offset,
            parts,
        } => device.write(zone, offset, parts).await?,
        Request::Reset(zone) => device.reset(zone).await?,
        Request::Finish(zone) => device.finish(zone).await?,
        Request::Flush => device.flush().await?,
        Request::Report => return Ok(Answer::Zones(Geometry::new(device.iter_zones().await?))),
    }
    Ok(Answer::Done)
}
