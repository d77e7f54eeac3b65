//! The task that carries a queue's requests to its drive.

use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

use super::motor::Motor;
use super::request::{Answer, Reply, Request};
use super::{Condition, Fault, Geometry, Inner, Queue};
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
        let motor = &Motor::new(&inner.name, &inner.state, device);
        let mut running = FuturesUnordered::new();
        // These take no place among the requests.
        let mut chores = FuturesUnordered::new();
        loop {
            let wake_at = {
                let mut state = inner.state.lock();
                if state.condition == Condition::Detached {
                    return;
                }
                while let Some((id, request)) = state.dispatch() {
                    running.push(async move { (id, perform(motor, device, request).await) });
                }
                chores.extend(
                    state
                        .report
                        .take()
                        .map(|reply| report(motor, device, reply).boxed()),
                );
                if std::mem::take(&mut state.is_check_asked) {
                    chores.push(check_attached(inner, device).boxed());
                }
                let now = Instant::now();
                let mut stop_at = state.stop_deadline().filter(|_| chores.is_empty());
                if stop_at.take_if(|&mut deadline| deadline <= now).is_some() {
                    chores.push(motor.stop().boxed());
                }
                let flush_at = state
                    .flush_deadline(now)
                    .filter(|&deadline| deadline > now || running.is_empty());
                flush_at.or(stop_at)
            };
            tokio::select! {
                biased;
                Some((id, result)) = running.next() => inner.state.lock().complete(id, result.map_err(Fault::from)),
                Some(()) = chores.next() => {}
                () = inner.wake.notified() => {}
                () = async { sleep_until(wake_at.unwrap_or_else(Instant::now)).await }, if wake_at.is_some() => {}
            }
        }
    }
}

async fn check_attached(queue: &Inner, device: &dyn ZonedDevice) {
    if let Err(DeviceError::Absent) = device.check_attached().await {
        queue.state.lock().fail(Fault::Detached);
    }
}

async fn report(motor: &Motor<'_>, device: &dyn ZonedDevice, reply: Reply<Geometry>) {
    let zones = async {
        motor.spin().await?;
        device.iter_zones().await
    };
    let zones = zones.await.map_err(Fault::from);
    let _ = reply.send(zones.map(Geometry::new));
}

async fn perform(
    motor: &Motor<'_>,
    device: &dyn ZonedDevice,
    request: Request,
) -> Result<Answer, DeviceError> {
    motor.spin().await?;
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
