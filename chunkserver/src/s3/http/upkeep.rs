//! When the front's background work runs.

use std::time::Duration;

use tokio::time::sleep;

use crate::s3::calls::Setting;
use crate::s3::model::record::{DAY, SECOND};
use crate::s3::model::time::Now;
use crate::s3::model::{expiry, parts};

const GARBAGE_INTERVAL: Duration = Duration::from_secs(5);
/// Either clock may be set at any time, so a midnight is looked for and not waited for.
const CLOCK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(600);

pub(super) async fn run(setting: &Setting) {
    let collect = async {
        loop {
            if let Err(error) = parts::collect_all(&*setting.backend).await {
                tracing::debug!(%error, "the parts of deleted objects stay for now");
            }
            sleep(GARBAGE_INTERVAL).await;
        }
    };
    let expire = async {
        loop {
            let started = Now::of(&*setting.backend).earlier;
            // A pass can take hours, and must not go on by a date that has been corrected.
            let set_back = async {
                while Now::of(&*setting.backend).earlier >= started - SECOND {
                    sleep(CLOCK_INTERVAL).await;
                }
            };
            let outcome = tokio::select! {
                biased;
                () = set_back => continue,
                outcome = expiry::expire_all(&*setting.backend, started) => outcome,
            };
            let pause = match outcome {
                Ok(()) => Duration::MAX,
                Err(error) => {
                    tracing::warn!(
                        error = error.to_string(),
                        "some lifecycle rules were not applied, and will be tried again"
                    );
                    RETRY_PAUSE
                }
            };
            // Every period of a rule ends at a midnight.
            let next_day = async {
                while Now::of(&*setting.backend).earlier / DAY == started / DAY {
                    sleep(CLOCK_INTERVAL).await;
                }
            };
            tokio::select! {
                biased;
                () = setting.rules_changed.notified() => {}
                () = next_day => {}
                () = sleep(pause) => {}
            }
        }
    };
    tokio::join!(collect, expire);
}
