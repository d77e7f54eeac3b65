//! `bench`, at sizes that show that it works and not how fast anything is.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Pool, Process, Ran, chunkserver, run, wait_until};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn bench(line: &str) -> Ran {
    run(chunkserver().arg("bench").args(words(line)), b"")
}

#[track_caller]
fn rows(ran: Ran, count: usize) -> Vec<Value> {
    let rows = ran.ok().json().as_array().unwrap().clone();
    assert_eq!(rows.len(), count);
    for row in &rows {
        assert_eq!(row["errors"], 0, "{row}");
        assert!(row["mb_per_s"].as_f64().unwrap() > 0.0, "{row}");
    }
    rows
}

#[test]
fn run_does_every_kind_of_work_and_leaves_the_pool_as_it_was() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("bench/0", b"not the benchmark's");
    let line = "bench run --rw write,read,append,randread,mixed,churn --jobs 1,4 --chunks 6 \
                --chunk-size 100000 --io-size 30000 --ops 8 --json --report page.html";
    rows(daemon.run(&words(line)), 12);
    rows(
        daemon.run(&words(&format!("{line} --stripes --buffered"))),
        12,
    );
    assert_eq!(daemon.run(&["ls"]).ok().text(), "bench/0\n");
    daemon.assert_holds("bench/0", b"not the benchmark's");
    let page = std::fs::read_to_string(pool.path("page.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("EC stripes"));
}

#[test]
fn an_interrupted_run_deletes_its_keys() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let line = "bench run --rw churn --chunk-size 1000 --ops 100000000";
    let running = Process::start(&mut daemon.command(&words(line)));
    wait_until("it has written", || daemon.status()["chunks"] != 0);
    running.signal(Signal::INT);
    running.finish(b"").exits(1, "interrupted");
    assert_eq!(daemon.status()["chunks"], 0);
}

#[test]
fn the_model_says_what_it_is_repeats_exactly_and_stays_below_raw() {
    let line = "model --drive epmr --drives 8 --allocator fill,spread --zones 64 \
                --chunk-size 6MiB --chunks 8 --jobs 4 --json";
    let ran = bench(line).exits(0, "Modelled, not measured");
    assert_eq!(ran.text(), bench(line).text());
    let rows = rows(ran, 4);
    assert_eq!(rows[0]["allocator"], "fill");
    assert_eq!(rows[3]["allocator"], "spread");
    for row in rows {
        let drives_of_data = if row["rw"] == "write" { 6.0 } else { 8.0 };
        let media_mb_per_s = row["raw_mb_per_s"].as_f64().unwrap() / drives_of_data;
        assert!((240.0..260.0).contains(&media_mb_per_s), "{row}");
        assert!(row["efficiency"].as_f64().unwrap() < 1.0, "{row}");
    }
}

#[test]
fn a_slow_drive_is_found_out_while_writers_that_wait_for_it_leave_its_peers_idle() {
    let line = "model --rw write --zones 64 --jobs 32 --chunks 32 --slow-drive 10 --json";
    let [row] = &rows(bench(line), 1)[..] else {
        unreachable!()
    };
    // In virtual time. The drive takes 4 s over the writes in flight, which no other drive of the
    // eight can take from it. If it were not found out, all the chunks would take it 14 s.
    assert!(row["seconds"].as_f64().unwrap() < 5.0, "{row}");
}

#[test]
fn finishes_that_pad_cost_the_modelled_smr_drives_nothing() {
    let line = "model --rw write --zones 64 --chunk-size 6MiB --chunks 8 --jobs 4 --json";
    let padded = bench(&format!("{line} --finish-pads")).exits(0, "Finishing a zone takes");
    let rate = |ran| rows(ran, 1)[0]["mb_per_s"].as_f64().unwrap();
    assert!(rate(padded) > 0.98 * rate(bench(line)));
}

#[test]
fn modelled_drives_can_stand_in_shelves() {
    let line = "model --rw write --zones 64 --chunk-size 6MiB --chunks 8 --drives 12 --json";
    let shelved = bench(&format!("{line} --shelves 4")).exits(0, "each a failure domain: 4");
    assert_eq!(rows(shelved, 1)[0]["errors"], 0);
    bench(&format!("{line} --shelves 0")).exits(2, "--shelves");
}

#[test]
fn a_modelled_rebuild_rewrites_the_zones_that_were_lost() {
    for drives in [8, 12] {
        let line = format!("rebuild --drives {drives} --zones 64 --zone-size 1MiB --lost-zones 4");
        let figures = bench(&format!("{line} --json")).ok().json();
        let number = |name: &str| figures[name].as_u64().unwrap();
        assert!(number("lost_zones") >= 4, "{figures}");
        assert!(number("write_bytes") >= number("lost_bytes"), "{figures}");
    }
}

#[test]
fn raw_refuses_the_drives_of_a_pool_untouched() {
    let pool = Pool::new(8);
    let before = pool.fingerprint();
    pool.offline(&["bench", "raw"]).exits(1, "is not blank");
    assert_eq!(pool.fingerprint(), before);
}

#[test]
fn impossible_loads_are_usage_errors_that_name_the_flag() {
    for (line, cause) in [
        ("model --jobs 0", "--jobs"),
        ("model --chunk-size 0", "--chunk-size"),
        ("model --chunk-size 17GiB", "16 GiB"),
        ("model --drives 7", "--drives"),
        ("model --zone-size 1000", "multiple of 4KiB"),
        ("model --fill-percent 50", "--zones"),
        ("model --drives-gone 2", "--rw read"),
        ("model --chunks 1 --size-per-job 1GiB", "--size-per-job"),
    ] {
        bench(line).exits(2, cause);
    }
}

#[test]
fn free_drives_give_back_what_was_written_and_rows_count_cpu_and_lock_time() {
    let line = "embedded --free-drives --drives 20 --rw write,read,append,randread --jobs 3 \
                --chunks 6 --chunk-size 7MB --ops 20 --json";
    for row in rows(bench(line), 4) {
        for field in ["cpu_s_per_gb", "lock_ms_per_gb"] {
            assert!(row[field].as_f64().unwrap() > 0.0, "{row}");
        }
    }
}
