//! When the front's background work runs.

use std::time::Duration;

use tokio::time::sleep;

use crate::s3::calls::Context;
use crate::s3::model::record::{DAY, SECOND};
use crate::s3::model::time::Now;
use crate::s3::model::{expiry, garbage};

const GARBAGE_INTERVAL: Duration = Duration::from_secs(5);
/// Either clock may be set at any time, so a midnight is looked for and not waited for.
const CLOCK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(600);

pub(super) async fn run(context: &Context) {
    let backend = &*context.backend;
    if backend.is_read_only() {
        return std::future::pending().await;
    }
    let collector = backend.workers().named("s3_garbage");
    let expirer = backend.workers().named("s3_lifecycle");
    let collect = async {
        loop {
            // The worker reports a failure, and the next round tries again.
            let _ = collector.round(garbage::collect_all(backend)).await;
            sleep(GARBAGE_INTERVAL).await;
        }
    };
    let expire = async {
        loop {
            let started = Now::of(backend).earlier;
            // A pass can take hours, and must not go on by a date that has been corrected.
            let set_back = async {
                while Now::of(backend).earlier >= started - SECOND {
                    sleep(CLOCK_INTERVAL).await;
                }
            };
            let outcome = tokio::select! {
                biased;
                () = set_back => continue,
                outcome = expirer.round(expiry::expire_all(backend, started)) => outcome,
            };
            let pause = outcome.map_or(RETRY_PAUSE, |()| Duration::MAX);
            // Every period of a rule ends at a midnight.
            let next_day = async {
                while Now::of(backend).earlier / DAY == started / DAY {
                    sleep(CLOCK_INTERVAL).await;
                }
            };
            tokio::select! {
                biased;
                () = context.rules_changed.notified() => {}
                () = next_day => {}
                () = sleep(pause) => {}
            }
        }
    };
    tokio::join!(collect, expire);
}
