//! Two stores, and a wire between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use http::{Request, Response};
use parking_lot::Mutex;
use s3s::{Body, StdError};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::request::SECRET;
use super::rig::{Rig, resources};
use crate::s3::client::Transport;
use crate::s3::model::import::{IDENTITY_HEADER, SERVER_HEADER};
use crate::s3::{
    BucketReplication, Front, Link, RemoteAdmin, Resources, S3Access, replication_report,
};

pub struct Wire {
    pub far_end: Mutex<Arc<Front>>,
    pub is_cut: AtomicBool,
    /// The far end passes for another kind of server.
    pub is_plain: AtomicBool,
    pub requests: AtomicU64,
    /// Those that are no get and no head.
    pub changes: AtomicU64,
}

#[async_trait]
impl Transport for Wire {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, StdError> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        (self.changes).fetch_add((!request.method().is_safe()).into(), Ordering::Relaxed);
        if self.is_cut.load(Ordering::Relaxed) {
            return Err("the wire is cut".into());
        }
        let link = Link {
            peer: ([127, 0, 0, 1], 1).into(),
            has_tls: false,
            close: Default::default(),
        };
        let front = self.far_end.lock().clone();
        let mut response = front.answer(request, &link).await;
        if self.is_plain.load(Ordering::Relaxed) {
            response.headers_mut().remove(IDENTITY_HEADER);
            response.headers_mut().remove(SERVER_HEADER);
        }
        Ok(response)
    }
}

pub fn access(host: &str, key: &str) -> S3Access {
    S3Access::new(format!("http://{host}"), key, SECRET)
}

pub fn rules(rules: &[&str]) -> String {
    let rule = |rule| {
        format!("<Rule>{rule}<Destination><Bucket>arn:aws:s3:::box</Bucket></Destination></Rule>")
    };
    let rules = String::from_iter(rules.iter().map(rule));
    format!("<ReplicationConfiguration><Role>far</Role>{rules}</ReplicationConfiguration>")
}

pub const ENABLED: &str = "<Status>Enabled</Status>";

impl Rig {
    pub async fn versioned() -> Self {
        let rig = Self::new().await;
        rig.set_versioning("Enabled").await;
        rig
    }

    pub fn other_front(&self) -> Arc<Front> {
        Arc::new(Front::new(self.store.private(), resources()).unwrap())
    }

    pub fn wire(&self) -> Arc<Wire> {
        Arc::new(Wire {
            far_end: Mutex::new(self.other_front()),
            is_cut: false.into(),
            is_plain: false.into(),
            requests: 0.into(),
            changes: 0.into(),
        })
    }

    pub fn remotes(&self) -> RemoteAdmin {
        RemoteAdmin {
            backend: self.backend.clone(),
            master_keys: Arc::new(Arc::default),
        }
    }

    /// Runs the background work of a front whose remotes are at the end of `wire`.
    pub fn keep_up_over(&self, wire: &Arc<Wire>, resources: Resources) -> AbortOnDropHandle<()> {
        let wire = wire.clone();
        let resources = Resources {
            connect: Arc::new(move |_| Ok(wire.clone())),
            ..resources
        };
        let front = Front::new(self.store.private(), resources).unwrap();
        AbortOnDropHandle::new(tokio::spawn(async move { front.keep_up().await }))
    }

    /// Replicates `box` over `wire` with the far end's `key`, until the handle is dropped.
    pub async fn replicate(&self, wire: &Arc<Wire>, key: &str) -> AbortOnDropHandle<()> {
        self.remotes()
            .add("far", access("far", key), true)
            .await
            .unwrap();
        self.call("PUT /box?replication")
            .body(rules(&[ENABLED]))
            .await
            .ok();
        self.keep_up_over(wire, resources())
    }

    /// The replication of `box`, after it has had this long.
    pub async fn replication_after(&self, seconds: u64) -> BucketReplication {
        sleep(Duration::from_secs(seconds)).await;
        replication_report(&*self.backend).await.unwrap().remove(0)
    }

    pub async fn assert_catches_up(&self) {
        let report = self.replication_after(40).await;
        assert_eq!(
            (report.backlog, report.is_scanning, report.error),
            (0, false, None)
        );
    }

    /// The whole listing of the versions of `box`.
    pub async fn versions(&self) -> String {
        let listing = self.call("GET /box?versions").await.ok();
        String::from_utf8(listing.body.into()).unwrap()
    }
}
