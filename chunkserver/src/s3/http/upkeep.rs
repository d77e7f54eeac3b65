//! When the front's background work runs.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::s3::calls::Setting;
use crate::s3::model::record::{DAY, now};
use crate::s3::model::{lifecycle, parts};

const GARBAGE_INTERVAL: Duration = Duration::from_secs(5);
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
            let started = now();
            // Every period of a rule ends at a midnight.
            let pause = match lifecycle::expire_all(&*setting.backend, started).await {
                Ok(()) => Duration::from_micros(((started / DAY + 1) * DAY - now()).max(0) as u64),
                Err(error) => {
                    tracing::warn!(
                        error = error.to_string(),
                        "some lifecycle rules were not applied, and will be tried again"
                    );
                    RETRY_PAUSE
                }
            };
            let _ = timeout(pause, setting.rules_changed.notified()).await;
        }
    };
    tokio::join!(collect, expire);
}
