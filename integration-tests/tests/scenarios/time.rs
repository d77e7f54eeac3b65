//! Clocks that are corrected, and opens and closes that take long.

use std::cell::RefCell;
use std::sync::Once;
use std::time::{Duration, SystemTime};

use chunkserver::{ErrorKind, PutOptions, Store, StoreOptions, ZoneUse};
use tokio::time::{Instant, sleep};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::rig::{Rig, SECOND, scenario};

/// Makes a request to one of the rig's drives take from 1.5 to 6 seconds.
const SLOWDOWN: f64 = 1500.0;

thread_local! {
    /// When this test's store has reported progress.
    static REPORTS: RefCell<Vec<Instant>> = RefCell::default();
}

struct Recorder;

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        REPORTS.with_borrow_mut(|reports| reports.push(Instant::now()));
    }
}

/// The subscriber is global, since `tracing` drops events that a thread without one emits first.
fn record_reports() {
    static INSTALLED: Once = Once::new();
    let progress = Targets::new().with_target("chunkserver::progress", Level::DEBUG);
    INSTALLED.call_once(|| {
        tracing_subscriber::registry()
            .with(progress)
            .with(Recorder)
            .init()
    });
}

/// Checks that reports have come all along, up to now, and for longer than `least`.
fn assert_steady_reports_for(least: Duration) {
    let mut times = REPORTS.take();
    times.push(Instant::now());
    let gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
    assert!(gaps.max().is_some_and(|gap| gap < 15 * SECOND), "{times:?}");
    assert!(times[0].elapsed() > least, "{times:?}");
}

// minio#16008
#[test]
fn modified_follows_the_clock_when_that_is_corrected() {
    scenario(async {
        let rig = Rig::new().await;
        let store = Store::open(rig.rack.clone(), StoreOptions::new())
            .await
            .unwrap();
        // An hour passes for the store and none for the host's clock, as if that was set back.
        sleep(3600 * SECOND).await;
        let before = SystemTime::now() - Duration::from_millis(1);
        let receipt = store.put("key", "bytes", PutOptions::new()).await.unwrap();
        let modified = receipt.chunk.modified;
        assert!(
            (before..=SystemTime::now()).contains(&modified),
            "{modified:?}"
        );
    });
}

#[test]
fn a_slow_close_and_a_slow_open_finish_and_report_their_progress() {
    scenario(async {
        record_reports();
        let rig = Rig::new().await;
        let store = rig.open().await;
        let roots = rig.zones(&store, 0, |zone| zone == ZoneUse::Root).await;
        rig.rack
            .drives()
            .iter()
            .for_each(|drive| drive.slow_down(SLOWDOWN));
        let (data, buffered) = (rig.data(500_000), PutOptions::new().buffered(true));
        store.put("key", data.clone(), buffered).await.unwrap();
        rig.expected.borrow_mut().insert("key".into(), data);
        REPORTS.take();

        store.close().await.unwrap();
        assert_steady_reports_for(20 * SECOND);
        let zones = rig.drive(0).used_zones();
        let has_new_root = roots.iter().any(|root| !zones.contains(root));
        assert!(has_new_root, "closing gave up on the checkpoint");

        // Reading the roots of so slow a drive takes longer than the default.
        let options = rig.options().io_timeout(300 * SECOND);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        assert_steady_reports_for(20 * SECOND);
        rig.verify(&store).await;
        assert_eq!(REPORTS.take(), [], "an open store reports no progress");
    });
}

#[test]
fn a_close_that_makes_no_progress_gives_up_and_reports_none() {
    scenario(async {
        record_reports();
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "durable", 1000).await;
        rig.rack.drives().iter().for_each(|drive| drive.hang());
        store
            .put("key", "bytes", PutOptions::new().buffered(true))
            .await
            .unwrap();
        REPORTS.take();
        let started = Instant::now();
        assert_eq!(
            store.close().await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert!(started.elapsed() < 25 * SECOND, "{:?}", started.elapsed());
        assert_eq!(REPORTS.take(), []);
    });
}
