//! Hosts whose clocks go wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use s3s::dto::{Timestamp, TimestampFormat};
use tokio::time::{Instant, sleep};

use super::rig::Rig;
use crate::api::clock::from_micros;
use crate::s3::accept_clock;
use crate::s3::model::record::{self, DAY, Micros, SECOND, micros_of};
use crate::{Advice, OnLoss, StoreOptions};

const MINUTE: Micros = 60 * SECOND;
const YEAR: Micros = 365 * DAY;

/// A host whose clock runs on virtual time, and can be set.
#[derive(Clone)]
struct Host {
    started: (Micros, Instant),
    error: Arc<AtomicI64>,
}

impl Host {
    fn new() -> Self {
        Self {
            started: (record::now(), Instant::now()),
            error: Arc::default(),
        }
    }

    fn true_time(&self) -> Micros {
        self.started.0 + self.started.1.elapsed().as_micros() as Micros
    }

    fn now(&self) -> SystemTime {
        from_micros((self.true_time() + self.error.load(Ordering::Relaxed)) as u64)
    }

    fn be_off_by(&self, error: Micros) {
        self.error.store(error, Ordering::Relaxed);
    }

    /// Cuts the power, and starts again after `pause`.
    async fn restart(&self, rig: Rig, pause: Micros) -> Rig {
        let rack = rig.rack.clone();
        rack.power_off();
        drop(rig);
        sleep(Duration::from_micros(pause as u64)).await;
        rack.power_on();
        let host = self.clone();
        Rig::open_with(rack, StoreOptions::new().host_clock(move || host.now())).await
    }
}

/// A bucket that retains for 30 days and expires after 400, with two versions of `a` in it.
async fn backups() -> (Host, Rig) {
    let host = Host::new();
    let rig = host.restart(Rig::new().await, SECOND).await;
    rig.set_versioning("Enabled").await;
    let lock = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>\
        <DefaultRetention><Mode>COMPLIANCE</Mode><Days>30</Days></DefaultRetention></Rule>\
        </ObjectLockConfiguration>";
    rig.call("PUT /box?object-lock").body(lock).await.ok();
    let rules = "<LifecycleConfiguration><Rule><Status>Enabled</Status><Expiration><Days>400</Days>\
        </Expiration><NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays>\
        </NoncurrentVersionExpiration><AbortIncompleteMultipartUpload><DaysAfterInitiation>40\
        </DaysAfterInitiation></AbortIncompleteMultipartUpload></Rule></LifecycleConfiguration>";
    rig.call("PUT /box?lifecycle").body(rules).await.ok();
    for body in ["old", "new"] {
        rig.call("PUT /box/a").body(body).await.ok();
    }
    rig.upload("/box/b", &["part".into()]).await;
    (host, rig)
}

/// Lets the background work run for a minute, and counts the versions, markers and uploads.
async fn after_upkeep(rig: &Rig) -> [usize; 3] {
    let _ = tokio::time::timeout(Duration::from_secs(60), rig.front.keep_up()).await;
    let versions = rig.call("GET /box?versions").await.ok();
    let uploads = rig.call("GET /box?uploads").await.ok();
    [
        versions.all("Version").len(),
        versions.all("DeleteMarker").len(),
        uploads.all("Upload").len(),
    ]
}

async fn clock_advice(rig: &Rig) -> Option<Advice> {
    let advice = rig.store.status().await.unwrap().advice;
    advice.into_iter().find(|advice| advice.subject == "clock")
}

async fn header_time(rig: &Rig, path: &str, header: &str, format: TimestampFormat) -> Micros {
    let text = rig.call(&format!("HEAD {path}")).await.ok().header(header);
    micros_of(Timestamp::parse(format, &text).unwrap())
}

async fn last_modified(rig: &Rig, path: &str) -> Micros {
    header_time(rig, path, "last-modified", TimestampFormat::HttpDate).await
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_years_ahead_ends_no_lock_and_expires_nothing() {
    for restarts in [false, true] {
        let (host, mut rig) = backups().await;
        let id = rig.call("HEAD /box/a").await.version();
        host.be_off_by(2 * YEAR);
        // The second start must not take the first one's writes for proof of the date.
        for _ in 0..2 {
            if restarts {
                rig = host.restart(rig, SECOND).await;
            }
            assert_eq!(after_upkeep(&rig).await, [2, 0, 1]);
            let delete = rig.call(&format!("DELETE /box/a?versionId={id}"));
            delete.await.refused("AccessDenied");
            let unlock = rig.call("PUT /box/a?retention").body("<Retention/>");
            unlock.await.refused("AccessDenied");
            rig.call("PUT /other").await.ok();
            let advice = clock_advice(&rig).await.unwrap();
            assert!(advice.action.contains("clock --accept"), "{advice:?}");
        }
        host.be_off_by(0);
        assert_eq!(clock_advice(&rig).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_behind_shortens_no_retention_and_no_life() {
    let (host, rig) = backups().await;
    host.be_off_by(-2 * YEAR);
    rig.call("PUT /box/c").await.ok();
    rig.upload("/box/d", &[]).await;
    assert!(clock_advice(&rig).await.is_some());
    host.be_off_by(0);
    assert_eq!(after_upkeep(&rig).await, [3, 0, 2]);
    let header = "x-amz-object-lock-retain-until-date";
    let until = header_time(&rig, "/box/c", header, TimestampFormat::DateTime).await;
    assert_eq!((until - host.true_time() + DAY / 2) / DAY, 30);
}

#[tokio::test(start_paused = true)]
async fn an_overwrite_has_its_own_date_after_a_put_from_the_future() {
    for (error, is_accepted) in [(10 * MINUTE, false), (10 * MINUTE, true), (YEAR, false)] {
        for status in ["Suspended", "Enabled"] {
            let host = Host::new();
            let rig = host.restart(Rig::new().await, SECOND).await;
            rig.set_versioning(status).await;
            host.be_off_by(error);
            if is_accepted {
                accept_clock(&*rig.backend, OnLoss::Refuse).await.unwrap();
            }
            rig.call("PUT /box/a").body("first").await.ok();
            host.be_off_by(0);
            rig.call("PUT /box/a").body("second").await.ok();
            let age = host.true_time() - last_modified(&rig, "/box/a").await;
            assert!((0..2 * SECOND).contains(&age), "{age}");
            assert_eq!(rig.call("GET /box/a").await.body, "second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_long_stop_expiry_waits_until_the_date_and_its_cost_are_accepted() {
    let (host, rig) = backups().await;
    let rig = host.restart(rig, 10 * DAY).await;
    assert!(clock_advice(&rig).await.is_some());
    // The old version is due, but its lock still holds.
    accept_clock(&*rig.backend, OnLoss::Refuse).await.unwrap();
    let rig = host.restart(rig, SECOND).await;
    assert_eq!(clock_advice(&rig).await, None);

    let rig = host.restart(rig, 50 * DAY).await;
    let refusal = accept_clock(&*rig.backend, OnLoss::Refuse).await;
    let refusal = refusal.unwrap_err();
    assert!(refusal.needs_accept_loss());
    for cost in ["end 2 locks", "expire 2 versions and uploads"] {
        assert!(refusal.to_string().contains(cost), "{refusal}");
    }
    assert_eq!(after_upkeep(&rig).await, [2, 0, 1]);

    // The background work is already waiting for the next midnight when the clock is set.
    let accept = async {
        sleep(Duration::from_secs(10)).await;
        accept_clock(&*rig.backend, OnLoss::Accept).await.unwrap()
    };
    let (left, clocks) = tokio::join!(after_upkeep(&rig), accept);
    assert_eq!(left, [1, 0, 0]);
    assert!(clocks.gap_seconds().abs() < 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_date_at_which_objects_without_locks_would_expire_needs_their_loss_accepted() {
    let host = Host::new();
    let rig = host.restart(Rig::new().await, SECOND).await;
    rig.set_rule("box", super::damage::EXPIRE).await;
    rig.call("PUT /box/a").await.ok();
    host.be_off_by(YEAR);
    let refusal = accept_clock(&*rig.backend, OnLoss::Refuse).await;
    assert!(refusal.unwrap_err().needs_accept_loss());
    assert_eq!(after_upkeep(&rig).await, [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn accepting_an_earlier_date_costs_nothing_and_mends_a_clock_that_was_set_ahead() {
    let (host, rig) = backups().await;
    host.be_off_by(20 * DAY);
    accept_clock(&*rig.backend, OnLoss::Refuse).await.unwrap();
    host.be_off_by(0);
    assert!(clock_advice(&rig).await.is_some());
    accept_clock(&*rig.backend, OnLoss::Refuse).await.unwrap();
    assert_eq!(clock_advice(&host.restart(rig, SECOND).await).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_crash_sets_the_clock_back_by_at_most_an_hour_before_the_last_write() {
    let (host, rig) = backups().await;
    for _ in 0..5 {
        sleep(Duration::from_secs(2500)).await;
        rig.call("PUT /box/c").await.ok();
    }
    sleep(Duration::from_secs(5)).await;
    let rig = host.restart(rig, SECOND).await;
    let gap = rig.backend.clocks().gap_seconds();
    assert!((0.0..3700.0).contains(&gap), "{gap}");
}

#[tokio::test(start_paused = true)]
async fn a_pass_of_the_rules_ends_when_the_date_that_it_goes_by_is_corrected() {
    let (host, rig) = backups().await;
    host.be_off_by(2 * YEAR);
    accept_clock(&*rig.backend, OnLoss::Accept).await.unwrap();
    // The pass waits for the drives while it reads the rules.
    rig.rack.drives().iter().for_each(|drive| drive.hang());
    let correct = async {
        sleep(Duration::from_secs(2)).await;
        host.be_off_by(0);
        sleep(Duration::from_secs(2)).await;
        rig.rack.drives().iter().for_each(|drive| drive.resume());
    };
    let (left, ()) = tokio::join!(after_upkeep(&rig), correct);
    assert_eq!(left, [2, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn two_operators_who_accept_a_date_at_once_set_the_clock_to_it() {
    let (host, rig) = backups().await;
    host.be_off_by(10 * DAY);
    // The first waits for the drives while it counts, and the second counts nothing.
    rig.rack.drives().iter().for_each(|drive| drive.hang());
    let resume = async {
        sleep(Duration::from_secs(1)).await;
        rig.rack.drives().iter().for_each(|drive| drive.resume());
    };
    let (first, second, ()) = tokio::join!(
        biased;
        accept_clock(&*rig.backend, OnLoss::Refuse),
        accept_clock(&*rig.backend, OnLoss::Accept),
        resume
    );
    first.and(second).unwrap();
    assert!(rig.backend.clocks().gap_seconds().abs() < 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_behind_revives_no_key_and_one_that_is_ahead_ends_none_for_good() {
    let host = Host::new();
    let rig = host.restart(Rig::new().await, SECOND).await;
    let lifetime = Duration::from_secs(600);
    let key = rig.create_key("brief", Some(lifetime)).await;
    let list = || rig.call("GET /box").with_key(&key);
    host.be_off_by(YEAR);
    list().await.key_refused("expired");
    host.be_off_by(0);
    list().await.ok();
    host.be_off_by(-YEAR);
    // The store's clock lacks the seconds of the restart.
    sleep(lifetime + Duration::from_secs(10)).await;
    list().await.key_refused("expired");
}
