//! From arguments to disks and servers, also on hosts that are odd.

use std::net::TcpListener;
use std::path::Path;

use super::fixture::{CMR, Host, Load, assert_alarms, assert_says, status};
use crate::cli::doctor::server::Answer;
use crate::cli::doctor::{checks, diagnose, report};
use crate::cli::process::block_on;

#[track_caller]
fn assert_disks(host: &Host, drive: &str, expected: &[&str]) {
    let survey = host.survey(&[drive], None);
    let names: Vec<_> = survey.disks.iter().map(|disk| &disk.name).collect();
    assert_eq!(names, expected, "{drive}");
}

#[test]
fn every_kind_of_drive_leads_to_its_disks() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    host.partition("sda", "sda1");
    assert_disks(&host, "/dev/sda1", &["sda"]);

    host.link("/dev/disk/by-id/wwn-0x5000-part1", "../../sda1");
    host.link("/pool/first", "/dev/disk/by-id/wwn-0x5000-part1");
    assert_disks(&host, "/pool/first", &["sda"]);

    host.stacked("md0", &["sda1", "sdb"]);
    host.stacked("dm-0", &["md0"]);
    host.write("/sys/block/dm-0/dm/name", "vg-data\n");
    assert_disks(&host, "/dev/mapper/vg-data", &["sda", "sdb"]);

    host.mount("/dev/mapper/vg-data", "/srv", "rw");
    host.mount("/dev/sdc", "/srv/deep", "rw");
    host.mount("/dev/sdd", "/srv/deep", "rw");
    assert_disks(&host, "/srv/deeper/drive", &["sda", "sdb"]);
    assert_disks(&host, "/srv/deep/drive", &["sdd"]);

    host.write("/sys/block/loop0/loop/backing_file", "/srv/deep/image\n");
    assert_disks(&host, "/dev/loop0", &["sdd"]);

    host.write("/sys/fs/btrfs/0f/devices/sdd", "");
    host.write("/sys/fs/btrfs/0f/devices/sde", "");
    assert_disks(&host, "/srv/deep/drive", &["sdd", "sde"]);

    host.link("/sys/dev/block/0:99", "../../block/sdh");
    host.mount("/dev/root", "/", "rw");
    assert_disks(&host, "/var/drive", &["sdh"]);
}

#[test]
fn absent_drive_is_named_and_brings_in_no_other_disk() {
    let host = Host::with_pool("ST2000DM008-2FR102", Load::SEEKING);
    host.mount("/dev/sda", "/", "rw,noatime");
    assert_alarms(&host.doctor(&["/dev/sdz"]), &["Warn drives /dev/sdz"]);
}

#[test]
fn drive_may_be_written_with_the_sysroot_in_front() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    let findings = host.doctor(&[host.at("/dev/sdb").to_str().unwrap()]);
    assert_says(&findings, "drives", "1 drive on 1 disk: sdb");
}

#[test]
fn servers_relative_paths_count_from_its_directory() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    host.mount("/dev/sdc", "/srv", "rw,noatime");
    host.write("/srv/pool/d0", "");
    host.process(700, "chunkserver serve d0", 0);
    host.link("/proc/700/cwd", "/srv/pool");
    let mut status = status();
    status.drives.truncate(1);
    status.drives[0].path = "d0".into();
    assert_says(&host.examine(status), "drives", "1 disk: sdc");
}

#[test]
fn server_of_another_pool_is_left_out_unless_the_user_named_it() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    host.sata_disk("sdi", CMR);
    let mut full = status();
    full.used_bytes = full.capacity_bytes;
    let failure = &["Fail fullness pool"][..];
    for (drive, named, expected) in [
        ("/dev/sdi", false, &[][..]),
        ("/dev/sdi", true, failure),
        ("/dev/sda", false, failure),
    ] {
        let mut answer = Answer::local(full.clone());
        answer.named = named;
        assert_alarms(&checks::all(&host.survey_with(&[drive], answer)), expected);
    }
}

#[test]
fn server_that_hangs_up_is_no_alarm() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let findings = Host::with_pool(CMR, Load::STREAMING).doctor(&["--server", &url]);
    assert_alarms(&findings, &[]);
    assert_says(&findings, "server", "only the host was examined");
}

#[test]
fn flat_copy_without_links_is_enough() {
    let host = Host::empty();
    host.write("/sys/block/sda/device/model", "ST2000DM008-2FR1\n");
    host.write("/proc/uptime", "1000.00 1.00\n");
    host.write(
        "/proc/diskstats",
        "   8  0 sda 0 0 0 0 90000 0 3700000 990000 1 990000 990000\n",
    );
    host.write("/proc/mounts", "/dev/sda /srv ext4 rw,relatime 0 0\n");
    let expected = [
        "Fail drive_managed_smr /dev/sda",
        "Warn atime /srv",
        "Warn seek_bound /dev/sda",
    ];
    assert_alarms(&host.doctor(&["/srv/drive"]), &expected);
}

fn overwrite_files(dir: &Path, contents: &[u8]) {
    for entry in dir.read_dir().unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        if kind.is_dir() {
            overwrite_files(&entry.path(), contents);
        } else if kind.is_file() {
            std::fs::write(entry.path(), contents).unwrap();
        }
    }
}

#[test]
fn nonsense_in_every_file_raises_no_alarm() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    host.process(700, "chunkserver serve", 0);
    let huge = "18446744073709551615 ".repeat(20);
    let zeros = "0 ".repeat(20);
    for contents in [
        &b""[..],
        &[0xff; 600],
        b"NaN inf -1 [",
        huge.as_bytes(),
        zeros.as_bytes(),
    ] {
        overwrite_files(host.dir(), contents);
        let findings = host.doctor(&[]);
        let alarming = |check| ["swap", "memory", "link", "seek_bound", "qlc"].contains(&check);
        let findings: Vec<_> = findings.into_iter().filter(|f| alarming(f.check)).collect();
        assert_alarms(&findings, &[]);
    }
}

#[test]
fn cycles_and_pipes_do_not_hang() {
    let host = Host::with_pool(CMR, Load::STREAMING);
    host.link("/dev/round", "round");
    host.stacked("dm-0", &["dm-0", "sda"]);
    host.remove("/proc/meminfo");
    let mode = rustix::fs::Mode::RWXU;
    rustix::fs::mkfifoat(rustix::fs::CWD, host.at("/proc/meminfo"), mode).unwrap();
    let findings = host.doctor(&["/dev/round", "/dev/dm-0"]);
    assert_alarms(&findings, &["Warn drives /dev/round"]);
}

#[test]
fn directory_that_is_no_sysroot_is_an_error() {
    let host = Host::empty();
    let error = block_on(diagnose(&host.args(&[]))).unwrap_err();
    assert!(
        error.to_string().contains("neither proc nor sys"),
        "{error}"
    );
}

#[test]
fn model_cannot_drive_the_terminal() {
    let host = Host::empty();
    host.write("/sys/block/sda/device/model", "\x1b[2JWD40EFAX\nFAIL");
    let text = report::text(&host.doctor(&[]));
    assert!(text.contains(r"\u{1b}[2JWD40EFAX\nFAIL"), "{text}");
}

#[test]
fn json_has_the_documented_fields() {
    let host = Host::with_pool("ST2000DM008-2FR102", Load::STREAMING);
    let json = serde_json::to_value(host.doctor(&["/dev/sda"])).unwrap();
    let mut fields: Vec<_> = json[0].as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(
        fields,
        [
            "advice", "check", "domain", "evidence", "serial", "severity", "subject"
        ]
    );
    assert_eq!([&json[0]["severity"], &json[1]["severity"]], ["warn", "ok"]);
}
