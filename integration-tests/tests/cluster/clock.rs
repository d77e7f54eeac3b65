//! Gateways whose clocks go wrong. These tests need libfaketime too.

use std::time::Duration;

use integration_tests::trial::{Trial, until};
use serde_json::Value;
use tokio::time::{Instant, sleep};

const SET_UP: &str = r#"
    aws s3api create-bucket --bucket box --object-lock-enabled-for-bucket
    aws s3api put-object-lock-configuration --bucket box --object-lock-configuration \
        'ObjectLockEnabled=Enabled,Rule={DefaultRetention={Mode=COMPLIANCE,Days=30}}'
    aws s3api put-bucket-lifecycle-configuration --bucket box --lifecycle-configuration \
        'Rules=[{Status=Enabled,Filter={},NoncurrentVersionExpiration={NoncurrentDays=1}}]'
    for _ in 1 2; do aws s3api put-object --bucket box --key a --body env; done"#;

fn versions(trial: &Trial) -> String {
    trial.ok("aws s3api list-object-versions --bucket box --query 'length(Versions)'")
}

fn has_clock_advice(trial: &Trial) -> bool {
    let status = trial.ok("chunkserver cluster status --json");
    let status: Value = serde_json::from_str(&status).unwrap();
    let mut advice = status["advice"].as_array().unwrap().iter();
    advice.any(|advice| advice["subject"] == "clock")
}

fn saved_seconds(trial: &Trial) -> f64 {
    trial.sql("select micros / 1e6 from clock").parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_gateway_that_is_60_days_ahead_deletes_nothing_until_its_date_is_accepted() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=3", "");
    trial.ok(SET_UP);
    trial.control("kill KILL gateway-2");
    trial.redefine("gateway-2", |command| {
        let library = "/usr/$LIB/faketime/libfaketimeMT.so.1";
        format!("export LD_PRELOAD='{library}' FAKETIME=+60d DONT_FAKE_MONOTONIC=1; {command}")
    });
    trial.control("up gateway-2");
    let (started, saved) = (Instant::now(), saved_seconds(&trial));
    until("advice names the clock", async || has_clock_advice(&trial)).await;

    // Three gateways must not make the clock run faster than one. The first value was up to one
    // interval old.
    sleep(Duration::from_secs(35)).await;
    let advanced = saved_seconds(&trial) - saved;
    let most = 1.1 * (started.elapsed().as_secs_f64() + 15.0);
    assert!((10.0..most).contains(&advanced), "{advanced} of {most}");
    assert_eq!(versions(&trial), "2");

    let accept = format!(
        "chunkserver clock --accept --server {}",
        trial.address("gateway-2")
    );
    trial.refused(&accept, "would end 2 locks");
    assert_eq!(versions(&trial), "2");
    trial.ok(&format!("{accept} --accept-loss"));
    until("the old version has expired", async || {
        versions(&trial) == "1"
    })
    .await;

    trial.control("kill KILL gateway-2");
    trial.ok("chunkserver clock --accept");
    until("the advice has gone", async || !has_clock_advice(&trial)).await;
}
