//! `s3-rewind`.

use parking_lot::Mutex;

use super::imported_versions::{marker, version};
use super::rig::Rig;
use super::sites::access;
use crate::s3::model::import::HEADER;
use crate::s3::model::record::{DAY, now, time_of};
use crate::s3::{RewindTotals, Rewinder};

const ODD: &str = "x/../%20%2B%3F%C3%BC/";

impl Rig {
    fn rewinder(&self) -> Rewinder {
        let time = time_of(now() - 3 * DAY);
        Rewinder::over(&access("near", "write"), self.wire(), "box", time).unwrap()
    }

    /// Gives the key an object of 9 days ago, whose bytes are `old`.
    async fn put_old(&self, key: &str) {
        let mut import = version("old", 9);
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
    assert_eq!(run(rig.rewinder().prefix("no")).await, ([0, 1, 0, 0], 1));
    assert_eq!(run(rig.rewinder()).await, ([3, 1, 2, 0], 4));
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

#[tokio::test(start_paused = true)]
async fn a_bucket_without_versioning_is_left_alone() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").await.ok();
    let error = rig.rewinder().run(&|_| {}).await.unwrap_err();
    assert!(error.to_string().contains("needs versioning"), "{error}");
    rig.call("GET /box/a").await.ok();
}
