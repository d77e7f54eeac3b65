//! `s3-rewind`.

use parking_lot::Mutex;

use super::damage::{EXPIRE, EXPIRE_OLD};
use super::encrypting::Owner;
use super::imported_versions::{locked, marker, version};
use super::rig::Rig;
use super::sites::access;
use crate::s3::model::import::{HEADER, Import};
use crate::s3::model::record::{DAY, SECOND, now, time_of};
use crate::s3::model::version::Mode;
use crate::s3::{RewindTotals, Rewinder, Rewound};

const ODD: &str = "x/../%20%2B%3F%C3%BC/";

impl Rig {
    fn rewinder(&self) -> Rewinder {
        self.rewinder_of("box", 3).unwrap()
    }

    fn rewinder_of(&self, bucket: &str, days_ago: i64) -> crate::Result<Rewinder> {
        let time = time_of(now() - days_ago * DAY);
        Rewinder::over(&access("near", "write"), self.wire(), bucket, time)
    }

    /// Gives the key an object of 9 days ago, whose bytes are `old`.
    async fn put_old(&self, key: &str) {
        self.put_as(key, version("old", 9)).await;
    }

    async fn put_as(&self, key: &str, mut import: Import) {
        import.etag = "149603e6c03516362a8da23f624db945".into();
        let put = self.call(&format!("PUT /box/{key}")).body("old");
        let put = put.header(HEADER, serde_json::to_string(&import).unwrap());
        put.header("x-amz-tagging", "keep=1")
            .header("content-type", "text/x")
            .await
            .ok();
    }
}

async fn run(rewinder: Rewinder) -> ([u64; 4], usize) {
    let reported = Mutex::new(0);
    let RewindTotals {
        restored,
        deleted,
        unchanged,
        failed,
    } = rewinder.run(&|_| *reported.lock() += 1).await.unwrap();
    (
        [restored, deleted, unchanged, failed],
        reported.into_inner(),
    )
}

#[tokio::test(start_paused = true)]
async fn each_key_gets_the_object_that_it_had_and_a_second_run_changes_nothing() {
    let rig = Rig::versioned().await;
    let changed = ["overwritten", "relabelled", ODD];
    for key in changed.into_iter().chain(["untouched", "a"]) {
        rig.put_old(key).await;
    }
    rig.import(&marker("gone", 8)).await.ok();
    for (key, bytes) in [
        ("overwritten", "new"),
        ("relabelled", "old"),
        ("a", "new"),
        ("note", "pay"),
    ] {
        rig.call(&format!("PUT /box/{key}")).body(bytes).await.ok();
    }
    rig.call(&format!("DELETE /box/{ODD}")).await.ok();

    let before = rig.versions().await;
    assert_eq!(run(rig.rewinder().dry_run(true)).await, ([3, 2, 1, 0], 5));
    assert_eq!(rig.versions().await, before);
    assert_eq!(run(rig.rewinder().prefix("ov")).await, ([1, 0, 0, 0], 1));
    assert_eq!(run(rig.rewinder()).await, ([2, 2, 2, 0], 4));
    assert_eq!(run(rig.rewinder()).await, ([0, 0, 6, 0], 0));
    for key in changed {
        let got = rig.call(&format!("GET /box/{key}")).await.ok();
        assert_eq!(got.body, "old");
        assert_eq!(got.header("content-type"), "text/x");
        assert_eq!(got.header("x-amz-tagging-count"), "1");
    }
    for key in ["a", "note"] {
        rig.call(&format!("GET /box/{key}"))
            .await
            .refused("NoSuchKey");
    }
    assert_eq!(
        rig.call("GET /box?versions").await.all("Size").len(),
        5 + 4 + 3
    );
}

async fn assert_refused(rewinder: crate::Result<Rewinder>, words: &str) {
    let outcome = async { rewinder?.run(&|_| {}).await }.await;
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_slip_is_refused_before_anything_changes() {
    let rig = Rig::new().await;
    rig.call("PUT /box/plain").await.ok();
    assert_refused(Ok(rig.rewinder()), "never had versioning").await;
    rig.call("GET /box/plain").await.ok();
    rig.call("DELETE /box/plain").await.ok();
    rig.set_versioning("Enabled").await;
    rig.put_old("a").await;
    rig.call("PUT /box/a").await.ok();
    let before = rig.versions().await;
    assert_refused(rig.rewinder_of("box", 365), "no version from before").await;
    assert_refused(rig.rewinder_of("box", -1), "in the future").await;
    assert_refused(Ok(rig.rewinder().prefix("/a")), "check the prefix").await;
    for bucket in ["", "box/", "box/a"] {
        assert_refused(rig.rewinder_of(bucket, 3), "not the name of a bucket").await;
    }
    rig.set_rule("box", EXPIRE_OLD).await;
    assert_refused(Ok(rig.rewinder()), "expires old versions").await;
    rig.set_versioning("Suspended").await;
    assert_refused(Ok(rig.rewinder()), "while it was suspended").await;
    assert_eq!(rig.versions().await, before);

    rig.set_versioning("Enabled").await;
    rig.set_rule("box", EXPIRE).await;
    assert_eq!(run(rig.rewinder()).await, ([1, 0, 0, 0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_copy_is_locked_as_its_original_still_is() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let mut held = locked(version("old", 9), Mode::Compliance, 50);
    held.legal_hold = Some(true);
    rig.put_as("a", held).await;
    rig.put_as("b", locked(version("old", 9), Mode::Compliance, -1))
        .await;
    let locks_of = async |key| {
        let head = rig.call(&format!("HEAD /box/{key}")).await.ok();
        ["mode", "retain-until-date", "legal-hold"].map(|name| {
            head.headers
                .get(format!("x-amz-object-lock-{name}"))
                .cloned()
        })
    };
    let original = locks_of("a").await;
    assert!(original.iter().all(Option::is_some));
    for key in ["a", "b"] {
        rig.call(&format!("PUT /box/{key}")).await.ok();
    }
    assert_eq!(run(rig.rewinder()).await, ([2, 0, 0, 0], 2));
    assert_eq!(locks_of("a").await, original);
    assert_eq!(locks_of("b").await, [None, None, None]);
}

#[tokio::test(start_paused = true)]
async fn a_rewind_stops_at_a_full_quota_and_can_be_repeated() {
    let rig = Rig::versioned().await;
    rig.put_old("a").await;
    rig.call("PUT /box/a").await.ok();
    rig.set_quota("box", Some(1)).await;
    assert_refused(Ok(rig.rewinder()), "Keep the old versions").await;
    rig.set_quota("box", None).await;
    assert_eq!(run(rig.rewinder()).await, ([1, 0, 0, 0], 1));
}

#[tokio::test(start_paused = true)]
async fn an_object_under_a_clients_key_is_named_with_its_cause_also_by_a_dry_run() {
    let rig = Rig::versioned().await;
    let put = rig.call("PUT /box/a").body("old");
    put.keyed(Owner::Client(9)).await.ok();
    // Versions are dated by the real clock, in whole seconds.
    let next_second = (now() / SECOND + 1) * SECOND;
    while now() < next_second {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    rig.call("DELETE /box/a").await.ok();
    let server = access("near", "write");
    let rewinder = Rewinder::over(&server, rig.wire(), "box", time_of(next_second)).unwrap();
    let errors = Mutex::new(Vec::new());
    let report = |rewound: Rewound| errors.lock().extend(rewound.error);
    let totals = rewinder.dry_run(true).run(&report).await.unwrap();
    assert_eq!(totals.failed, 1);
    assert!(errors.lock()[0].contains("client's encryption key"));
}
