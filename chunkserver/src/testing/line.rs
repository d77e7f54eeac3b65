//! A link between two S3 fronts, without sockets and with faults.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use http::{Request, Response};
use s3s::{Body, StdError};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::s3::S3Front;
use crate::Result;
use crate::s3::{IDENTITY_HEADER, Importer, S3Access, Transport, streamed};

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is answered.
    Delivered,
    /// It fails at once, and never arrives.
    Refused,
    /// It never arrives, and nothing tells of that.
    Swallowed,
    /// The link breaks in the body of the request, and in that of the reply.
    Broken,
    /// It takes effect, and its reply is lost.
    ReplyLost,
}

/// The way of one request.
pub struct Crossing {
    /// The front at the other end, if that runs, and what is cancelled when it stops.
    pub far_end: Option<(Arc<S3Front>, CancellationToken)>,
    /// What becomes of the request.
    pub fate: Fate,
    /// In each direction.
    pub delay: Duration,
    /// The front passes for another kind of server, which cannot keep ids.
    pub is_plain: bool,
}

/// Decides the way of each request. Every front has the same key.
#[derive(Clone)]
pub struct Line(pub Arc<dyn Fn() -> Crossing + Send + Sync>);

pub(super) fn access(host: &str) -> S3Access {
    S3Access::new(format!("http://{host}"), "admin", "secret")
}

/// What `chunkserver s3-import` runs.
pub fn importer(to_source: Line, to_destination: Line) -> Result<Importer> {
    let [source, destination] = ["source", "destination"].map(access);
    Importer::over(
        &source,
        Arc::new(to_source),
        &destination,
        Arc::new(to_destination),
    )
}

/// The first half of the body's first piece, and then an error.
fn broken(body: Body) -> Body {
    let start = body
        .take(1)
        .map(|piece| piece.map(|piece| piece.slice(..piece.len() / 2)));
    streamed(start.chain(stream::iter([Err("the link has broken".into())])))
}

#[async_trait]
impl Transport for Line {
    async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, StdError> {
        let crossing = (self.0)();
        let far_end = crossing.far_end.filter(|_| crossing.fate != Fate::Refused);
        let (front, stopped) = far_end.ok_or("the connection is refused")?;
        match crossing.fate {
            Fate::Swallowed => std::future::pending().await,
            Fate::Broken => request = request.map(broken),
            _ => {}
        }
        sleep(crossing.delay).await;
        let response = tokio::select! {
            biased;
            () = stopped.cancelled() => return Err("the connection is reset".into()),
            response = front.answer(request) => response,
        };
        sleep(crossing.delay).await;
        let (mut head, body) = response.into_parts();
        if crossing.is_plain {
            head.headers.remove(IDENTITY_HEADER);
        }
        match crossing.fate {
            Fate::ReplyLost => Err("the connection is reset".into()),
            Fate::Broken if !head.status.is_success() => Err("the link has broken".into()),
            Fate::Broken => Ok(Response::from_parts(head, broken(body))),
            _ => Ok(Response::from_parts(head, body)),
        }
    }
}
