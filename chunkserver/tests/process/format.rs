//! What `format` refuses, and that a refusal touches nothing.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::harness::{Pool, run};
use crate::host_limits::under_limit;

#[test]
fn emulated_drives_are_one_sparse_file_each() {
    let pool = Pool::unformatted(5);
    let args = ["format", "--emulate", "--data=3", "--parity=2", "--json"];
    let domains = [
        "--domain",
        "left=drive0,drive1",
        "--domain",
        "right=./drive2",
    ];
    let formatted = pool.offline(&[&args[..], &domains].concat()).ok().json();
    assert_eq!(pool.files(""), pool.drives);
    assert!(fs::metadata(pool.path("drive0")).unwrap().blocks() * 512 < 10_000_000);
    let status = pool.serve(&[]).status();
    assert_eq!(status["pool_id"], formatted["pool_id"]);
    assert_eq!(status["data_shards"], 3);
    let drives = status["drives"].as_array().unwrap().iter();
    let domains: Vec<_> = drives
        .map(|drive| drive["domain"].as_str().unwrap())
        .collect();
    assert_eq!(domains, ["left", "left", "right", "", ""]);
}

#[test]
fn drive_files_that_can_outgrow_their_filesystem_get_a_warning() {
    assert_eq!(Pool::unformatted(8).format(&[]).ok().stderr, "");
    // Sparse files of 8 TiB each.
    let huge = ["format", "--emulate", "--zones=128", "--zone-size=64GiB"];
    let warned = Pool::unformatted(8).offline(&huge).exits(0, "outgrow");
    assert_eq!(warned.stderr.lines().count(), 1);
}

#[test]
fn a_refused_format_creates_no_file() {
    let mut pool = Pool::unformatted(7);
    pool.format(&[]).exits(1, "at least 8 drives");
    pool.drives.push("absent/drive".into());
    pool.format(&[]).exits(1, "absent/drive");
    pool.drives[7] = "drive7".into();
    pool.offline(&["format"]).exits(1, "--emulate");
    pool.offline(&["format", "--emulate", "--zones", "2"])
        .exits(1, "zones");
    pool.offline(&["format", "--emulate", "--zones", "1048577"])
        .exits(1, "zones");
    pool.offline(&["format", "--emulate", "--zone-size", "1000"])
        .exits(1, "zone");
    pool.format(&["--domain", "a=other"]).exits(2, "other");
    pool.drives = (0..1025).map(|index| format!("drive{index}")).collect();
    pool.format(&[]).exits(1, "1024");
    assert_eq!(pool.files(""), [""; 0]);
}

#[test]
fn other_data_on_the_last_drive_is_kept_unless_forced() {
    let pool = Pool::unformatted(8);
    fs::write(pool.path("drive7"), "my thesis").unwrap();
    pool.format(&[]).exits(1, "drive7").exits(1, "--force");
    assert_eq!(pool.files(""), ["drive7"]);
    assert_eq!(fs::read(pool.path("drive7")).unwrap(), b"my thesis");
    pool.format(&["--force"]).ok();
    assert_eq!(pool.serve(&[]).status()["health"], "ok");
}

#[test]
fn force_overwrites_a_pool_but_no_drive_in_use_or_named_twice() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", b"data");
    pool.format(&["--force"]).exits(1, "in use");
    daemon.assert_holds("k", b"data");
    let erase = format!(
        "--erase-pool={}",
        daemon.status()["pool_id"].as_str().unwrap()
    );
    daemon.stop();

    symlink("drive3", pool.path("link")).unwrap();
    fs::hard_link(pool.path("drive3"), pool.path("hard")).unwrap();
    let before = pool.fingerprint();
    pool.format(&[]).exits(1, "--force");
    pool.format(&["--spare"]).exits(1, "--force");
    let long_label = format!("{}=drive0", "x".repeat(65));
    pool.format(&["--force", "--domain", &long_label])
        .exits(2, "64 bytes");
    for again in ["drive3", "./drive3", "link", "hard"] {
        pool.format(&["--force", again]).exits(1, "drive3");
    }
    pool.offline(&["format", "--emulate", "--force", "--zones", "3"])
        .exits(1, "zones");
    assert_eq!(pool.fingerprint(), before);

    pool.format(&["--force", &erase]).ok();
    assert_eq!(pool.serve(&[]).status()["chunks"], 0);
}

#[test]
fn a_file_that_may_not_be_so_large_is_refused_with_the_way_out() {
    let pool = Pool::unformatted(8);
    // This limit gives the same error as a filesystem's, whichever one the test runs on.
    let mut format = under_limit("-f 100000", pool.command(&["format", "--emulate"]));
    run(format.args(&pool.drives), b"")
        .exits(1, "drive0: 256 zones of 268435456 bytes need a file of")
        .exits(1, "lower --zones or --zone-size");
    assert_eq!(pool.files(""), [""; 0]);
}

#[test]
fn format_warns_of_domains_that_may_not_fail_or_that_cost_space() {
    for (labels, warning) in [
        ("aabbccdd", None),
        ("aaaabbbb", Some("take 4 domains")),
        ("aaabbbcccdd", Some("uneven")),
    ] {
        let pool = Pool::unformatted(labels.len());
        let domains = labels.chars().zip(&pool.drives);
        let domains: Vec<_> = domains
            .map(|(label, drive)| format!("{label}={drive}"))
            .collect();
        let formatted = pool.format(&["--domain", &domains.join(",")]);
        let stderr = formatted.exits(0, warning.unwrap_or("")).stderr;
        assert_eq!(stderr.contains("domain"), warning.is_some(), "{stderr}");
    }
}
