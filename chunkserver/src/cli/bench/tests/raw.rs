//! The raw baseline, on simulated drives.

use anyhow::Result;
use chunkserver::device::sim::{Fault, SimRack, SimSpec, Timing};
use chunkserver::device::{Access, DriveSource};
use tokio_util::sync::CancellationToken;

use crate::cli::bench::raw;
use crate::cli::bench::results::Results;
use crate::cli::bench::row::Row;

fn two_drives() -> SimRack {
    let rack = SimRack::new(1);
    let spec = SimSpec::new(10_000, 8 << 20).conventional_zones(2);
    for name in ["a", "b"] {
        rack.add(name, spec.clone().active_zones_max(4).timing(Timing::Epmr));
    }
    rack
}

async fn sweep(rack: &SimRack, jobs: &[u64]) -> Result<Vec<Row>> {
    let mut results = Results::new("", Vec::new());
    raw::sweep(
        rack,
        jobs,
        20 << 20,
        &CancellationToken::new(),
        &mut results,
    )
    .await?;
    Ok(results.rows)
}

fn assert_blank(rack: &SimRack) {
    rack.power_loss();
    for drive in rack.drives() {
        assert_eq!(drive.used_zones(), []);
    }
    assert_eq!(rack.violations(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn finds_the_media_rate_and_the_cost_of_seeks_and_leaves_the_drives_blank() {
    let rack = two_drives();
    let rows = sweep(&rack, &[1, 4]).await.unwrap();
    let [write, read, seeking_write, _] = &rows[..] else {
        panic!("{rows:?}")
    };
    for rate in [write.mb_per_s, read.mb_per_s] {
        assert!((440.0..520.0).contains(&rate), "{rate}");
    }
    assert!(seeking_write.mb_per_s < 260.0, "{seeking_write:?}");
    assert_blank(&rack);
}

#[tokio::test(start_paused = true)]
async fn a_drive_that_fails_is_named_and_all_are_left_blank() {
    let rack = two_drives();
    rack.drive("b").inject(Fault::WriteError, 1);
    let error = sweep(&rack, &[2]).await.unwrap_err();
    assert!(error.to_string().starts_with("b: write in zone"), "{error}");
    assert_blank(&rack);
}

#[tokio::test(start_paused = true)]
async fn one_drive_with_data_or_too_many_jobs_stops_it_before_any_write() {
    let rack = two_drives();
    let error = sweep(&rack, &[1, 5]).await.unwrap_err();
    assert!(error.to_string().contains("lower --jobs"), "{error}");

    let drive = rack.open("b", Access::ReadWrite).await.unwrap();
    drive
        .write(9000, 0, vec![vec![1; 4096].into()])
        .await
        .unwrap();
    drop(drive);
    let error = sweep(&rack, &[1]).await.unwrap_err();
    assert!(
        error.to_string().starts_with("b is not blank: zone 9000"),
        "{error}"
    );
    assert_eq!(rack.drive("a").counters().writes, 0);
    assert_eq!(rack.drive("b").used_zones(), [(9000, 4096)]);
}
