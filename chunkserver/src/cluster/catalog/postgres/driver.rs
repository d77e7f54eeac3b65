//! The task that carries a connection's messages, and that ends its backend afterwards.
//!
//! A backend that waits for a synchronous standby heeds neither a time-out nor a closed socket. Only
//! a cancel request ends the wait, and without one such backends would fill `max_connections`.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::Severity;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{AsyncMessage, CancelToken, Client, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

/// How long a statement may go on after its connection is dropped. It doubles with each request.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const CANCELS_MAX: u32 = 7;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

type Stream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type Messages = tokio_postgres::Connection<Socket, Stream>;

/// Drop it together with its client. Whatever the backend still runs is then cancelled.
pub struct Driver {
    /// PostgreSQL only warns when it has stopped waiting for a commit to be replicated.
    was_warned: Arc<AtomicBool>,
    canceller: Canceller,
    _in_use: oneshot::Sender<()>,
}

#[derive(Clone)]
struct Canceller {
    token: CancelToken,
    tls: MakeRustlsConnect,
}

impl Driver {
    pub fn start(client: &Client, messages: Messages, tls: MakeRustlsConnect) -> Self {
        let (_in_use, dropped) = oneshot::channel();
        let token = client.cancel_token();
        let driver = Self {
            was_warned: Arc::default(),
            canceller: Canceller { token, tls },
            _in_use,
        };
        let carrying = carry(messages, driver.was_warned.clone());
        let cancelling = driver.canceller.clone().persist_after(dropped);
        tokio::spawn(async move {
            tokio::select! {
                () = carrying => {}
                () = cancelling => {}
            }
        });
        driver
    }

    /// Whether the server has warned since the last call.
    pub fn take_warning(&self) -> bool {
        self.was_warned.swap(false, Ordering::SeqCst)
    }

    /// Asks the backend at once to give up its statement. A process that is about to exit cannot
    /// leave that to the task.
    pub async fn cancel(&self) {
        self.canceller.send().await;
    }
}

/// Ends when the socket fails, or when the client is dropped and all its statements are answered.
async fn carry(mut messages: Messages, was_warned: Arc<AtomicBool>) {
    // A warning is seen here before the reply that follows it is passed on.
    while let Some(Ok(message)) = poll_fn(|context| messages.poll_message(context)).await {
        if let AsyncMessage::Notice(notice) = message
            && notice.parsed_severity() == Some(Severity::Warning)
        {
            tracing::warn!(warning = notice.message(), "the catalog warns");
            was_warned.store(true, Ordering::SeqCst);
        }
    }
}

impl Canceller {
    async fn send(&self) {
        let request = self.token.cancel_query(self.tls.clone());
        if !matches!(timeout(CANCEL_TIMEOUT, request).await, Ok(Ok(()))) {
            tracing::debug!("a cancel request did not reach the catalog");
        }
    }

    /// One request is not enough: it ends one statement of a pipeline, and none if it comes early.
    async fn persist_after(self, dropped: oneshot::Receiver<()>) {
        let _ = dropped.await;
        for round in 0..CANCELS_MAX {
            sleep(FIRST_PAUSE * (1 << round)).await;
            self.send().await;
        }
    }
}
