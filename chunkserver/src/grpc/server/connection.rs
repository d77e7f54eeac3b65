//! One HTTP/2 connection: its calls, its windows and its end.
//!
//! This drives `h2` itself, because tonic's transport fixes a connection's windows when it opens,
//! and a window that is fast for 8 streams is gigabytes for 1,000.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use h2::server::SendResponse;
use h2::{FlowControl, RecvStream};
use http::Request;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::call::{self, Caller};
use super::outbound::Outgoing;
use super::service::Service;
use crate::grpc::messages::HTTP2_FRAME_BYTES_MAX;

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HEADER_BYTES_MAX: u32 = 16 << 10;
/// How much h2 may spend on keeping tiny frames, such as log lines, while their stream waits.
const TINY_FRAME_OVERHEAD_BYTES_MAX: usize = 4 << 20;
/// HTTP/2's initial connection window, which cannot be taken back.
const CONNECTION_WINDOW_BYTES_MIN: usize = 65_535;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// How long a client may take to act on a SETTINGS or GOAWAY frame.
const COMPLIANCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last replies have to leave at shutdown.
const LINGER: Duration = Duration::from_millis(500);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

struct Connection {
    service: Arc<Service>,
    caller: Arc<dyn Caller>,
    h2: h2::server::Connection<Box<dyn Io>, Outgoing>,
    calls: JoinSet<()>,
    flows: HashMap<task::Id, FlowControl>,
    /// The stream window that the client was last told.
    window: u32,
    /// Since when a change of it has waited for the client to acknowledge the one before.
    window_blocked: Option<Instant>,
    /// What streams hold beyond `window`, from when it was larger.
    surplus_bytes: usize,
    /// When the client was told to go away.
    retired: Option<Instant>,
}

/// Serves calls until the client leaves. When `retire` resolves, it is asked to connect again.
pub(crate) async fn serve_connection(
    service: Arc<Service>,
    io: Box<dyn Io>,
    caller: Arc<dyn Caller>,
    retire: impl Future<Output = ()>,
) -> io::Result<()> {
    let window = service.memory.windows.current();
    let handshake = async {
        let handshake = h2::server::Builder::new()
            .initial_window_size(window)
            .max_frame_size(HTTP2_FRAME_BYTES_MAX)
            .max_send_buffer_size(2 * HTTP2_FRAME_BYTES_MAX as usize)
            .max_header_list_size(HEADER_BYTES_MAX)
            .max_concurrent_streams(service.streams_max as u32)
            // A client may cancel all its calls at once.
            .max_pending_accept_reset_streams(service.streams_max)
            .data_frame_budget(TINY_FRAME_OVERHEAD_BYTES_MAX)
            .handshake(io);
        (timeout(HANDSHAKE_TIMEOUT, handshake).await?).map_err(io::Error::other)
    };
    let handshake = service.stopping.run_until_cancelled(Box::pin(handshake));
    let Some(h2) = handshake.await else {
        return Ok(());
    };
    let connection = Connection {
        service,
        caller,
        h2: h2?,
        calls: JoinSet::new(),
        flows: HashMap::new(),
        window,
        window_blocked: None,
        surplus_bytes: 0,
        retired: None,
    };
    connection.run(retire).await
}

impl Connection {
    async fn run(mut self, retire: impl Future<Output = ()>) -> io::Result<()> {
        let service = self.service.clone();
        let mut retire = pin!(retire);
        let mut stopping = pin!(service.stopping.cancelled());
        let mut stopped = false;
        let mut idle = pin!(sleep(service.idle_timeout));
        let mut windows = service.memory.windows.subscribe();
        let mut review = interval(REVIEW_INTERVAL);
        review.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.size_windows()?;
            let under_review = self.calls.len() > 1 || self.window_blocked.is_some();
            tokio::select! {
                accepted = self.h2.accept() => {
                    let Some(accepted) = accepted else { return Ok(()) };
                    let (request, respond) = accepted.map_err(io::Error::other)?;
                    self.start_call(request, respond);
                    continue;
                }
                Some(ended) = self.calls.join_next_with_id() => {
                    self.flows.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                }
                _ = windows.changed() => continue,
                _ = review.tick(), if under_review => self.measure_surplus(),
                () = &mut stopping, if !stopped => {
                    stopped = true;
                    self.retire();
                }
                () = &mut retire, if self.retired.is_none() => self.retire(),
                () = &mut idle, if self.calls.is_empty() => match self.retired {
                    Some(_) => return Ok(()),
                    None => self.retire(),
                },
            }
            if self.calls.is_empty() {
                self.surplus_bytes = 0;
                idle.set(sleep(match self.retired {
                    Some(_) if stopped => LINGER,
                    Some(_) => COMPLIANCE_TIMEOUT.min(service.idle_timeout),
                    None => service.idle_timeout,
                }));
            }
        }
    }

    fn start_call(
        &mut self,
        mut request: Request<RecvStream>,
        mut respond: SendResponse<Outgoing>,
    ) {
        if (self.retired).is_some_and(|since| since.elapsed() > COMPLIANCE_TIMEOUT) {
            respond.send_reset(h2::Reason::REFUSED_STREAM);
            return;
        }
        let flow = request.body_mut().flow_control().clone();
        let share = self.service.memory.windows.share();
        let service = self.service.clone();
        let call = call::serve(service, self.caller.clone(), share, request, respond);
        self.flows.insert(self.calls.spawn(call).id(), flow);
    }

    fn retire(&mut self) {
        if self.retired.is_none() {
            self.retired = Some(Instant::now());
            self.h2.graceful_shutdown();
        }
    }

    /// Keeps the connection's window above the sum of its streams' windows, so that streams that
    /// wait for the store never use up the share of those that it waits for.
    fn size_windows(&mut self) -> io::Result<()> {
        let windows = &self.service.memory.windows;
        let wanted = windows.current();
        if wanted == self.window || self.h2.set_initial_window_size(wanted).is_ok() {
            self.window = wanted;
            self.window_blocked = None;
        } else if (self.window_blocked.get_or_insert_with(Instant::now)).elapsed()
            > COMPLIANCE_TIMEOUT
        {
            return Err(io::Error::other("the client does not acknowledge settings"));
        }
        let target = match self.calls.len() {
            0 => 0,
            calls => (calls + 1) * wanted as usize + self.surplus_bytes.min(windows.bytes_max),
        };
        let target = target.clamp(CONNECTION_WINDOW_BYTES_MIN, i32::MAX as usize);
        self.h2.set_target_window_size(target as u32);
        Ok(())
    }

    fn measure_surplus(&mut self) {
        // Until the client has the new size, more room would only add to the surplus.
        if self.window_blocked.is_none() {
            let window = self.window as usize;
            let surplus = |flow: &FlowControl| flow.used_capacity().saturating_sub(window);
            self.surplus_bytes = self.flows.values().map(surplus).sum();
        }
    }
}
