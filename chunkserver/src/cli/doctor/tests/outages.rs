//! Three outages, each with a false lead, and a host that has none.

use std::collections::BTreeSet;
use std::process::ExitCode;

use super::fixture::{CMR, GIB, Host, Load, POOL, UPTIME_SECONDS};
use super::fixture::{alarms, assert_alarms, assert_says, each_disk, status};
use crate::cli::doctor::{checks, report, run};
use crate::cli::process::block_on;

#[test]
fn healthy_busy_host_passes_every_check() {
    let host = Host::with_pool("WDC WSH722020ALE6L0", Load::STREAMING);
    POOL.iter()
        .for_each(|disk| host.queue(disk, "zoned", "host-managed"));
    host.sata_disk("sdi", "Samsung SSD 870 EVO 1TB");
    host.queue("sdi", "rotational", "0");
    host.load("sdi", &[(Load::new(0.7, 8.0, 0.1), UPTIME_SECONDS)]);
    host.partition("sdi", "sdi1");
    host.partition("sdi", "sdi2");
    host.mount("/dev/sdi1", "/", "rw,relatime");
    host.swap(&[("/dev/sdi2", GIB / 8)], 1);
    host.process(700, "chunkserver serve", 0);

    for findings in [host.examine(status()), host.doctor(&[])] {
        assert_alarms(&findings, &[]);
        let checks: BTreeSet<_> = findings.iter().map(|finding| finding.check).collect();
        let all = "atime domains drive_managed_smr drives fullness io_uring link memory qlc \
            scheduler seek_bound server slow_drive swap write_cache";
        assert_eq!(checks, all.split(' ').collect());
    }
    assert_eq!(block_on(run(host.args(&[]))).unwrap(), ExitCode::SUCCESS);
}

#[test]
fn stall_of_a_full_pool_is_laid_to_hidden_smr_and_not_to_the_dying_drive_beside_it() {
    let host = Host::with_pool("ST2000DM008-2FR102", Load::SEEKING);
    host.stacked("md0", &POOL);
    host.mount("/dev/md0", "/srv", "rw");
    host.sata_disk("sdi", CMR);
    host.load("sdi", &[(Load::new(1.0, 4.0, 900.0), UPTIME_SECONDS)]);
    host.write("/sys/class/ata_link/link9/sata_spd", "1.5 Gbps\n");
    let mut status = status();
    status.used_bytes = 920 * GIB;
    (status.drives.iter_mut()).for_each(|drive| drive.path = format!("/srv/drive{}", drive.id));

    let findings = host.examine(status);
    let expected = [
        each_disk("Fail drive_managed_smr"),
        vec!["Warn fullness pool".into(), "Warn atime /srv".into()],
        each_disk("Warn seek_bound"),
    ];
    assert_eq!(alarms(&findings), expected.concat());
    assert_says(&findings, "drive_managed_smr", "ST2000DM008");
    assert_says(
        &findings,
        "seek_bound",
        "98% busy since boot, at 21.00 kB a request",
    );
    let text = report::text(&findings);
    assert!(
        text.starts_with("FAIL  drive_managed_smr\n") && !text.contains("sdi"),
        "{text}"
    );
    assert_eq!(text.matches("Advice:").count(), 4);
    let exit = block_on(run(host.args(&["--json", "/srv/drive0"])));
    assert_eq!(exit.unwrap(), ExitCode::FAILURE);
}

#[test]
fn slow_reads_are_laid_to_swap_and_not_to_the_drives_that_it_keeps_busy() {
    let host = Host::with_pool(CMR, Load::new(0.3, 1000.0, 8.0));
    for disk in ["sda", "sdb"] {
        host.partition(disk, &format!("{disk}2"));
        host.load(disk, &[(Load::new(0.95, 30.0, 60.0), UPTIME_SECONDS)]);
    }
    host.stacked("md1", &["sda2", "sdb2"]);
    host.swap(&[("/dev/md1", 6 * GIB)], 400);
    host.write("/proc/sys/vm/swappiness", "0\n");
    host.process(700, "chunkserver serve", 3 * GIB);
    let mut status = status();
    status.reads.count = 1000;
    status.reads.device_seconds = 8.0;
    status.reads.process_seconds = 52.0;

    let findings = host.examine(status.clone());
    assert_alarms(
        &findings,
        &[
            "Fail swap process 700",
            "Fail swap /dev/md1",
            "Warn swap host",
        ],
    );
    assert_says(&findings, "swap", "vm.swappiness=0");
    assert_says(&findings, "swap", "4711 major faults");
    assert_says(
        &findings,
        "swap",
        "8.0 ms at the drives and 52.0 ms in the process",
    );
    assert_says(&findings, "seek_bound", "swapping to it explains that");

    host.swap(&[], 0);
    host.process(700, "chunkserver serve", 0);
    assert!(alarms(&host.examine(status)).contains(&"Warn seek_bound /dev/sda".into()));
}

#[test]
fn collapse_of_an_array_is_laid_to_its_qlc_member_and_the_cache_and_not_to_the_rest() {
    let burst = Load::new(0.02, 1000.0, 2.0);
    let host = Host::with_pool("Samsung SSD 870 EVO 1TB", burst);
    POOL.iter()
        .for_each(|disk| host.queue(disk, "rotational", "0"));
    host.identify("sdc", "Samsung SSD 870 QVO 1TB");
    let mut status = status();
    status.memory_budget_bytes = 60 * GIB;

    let mut survey = host.survey(&[], Some(status));
    host.write("/proc/uptime", format!("{} 5.00\n", UPTIME_SECONDS + 10.0));
    for disk in POOL {
        let now = match disk {
            "sdc" => Load::new(1.0, 1000.0, 12.5),
            _ => Load::new(0.16, 1000.0, 2.0),
        };
        host.load(disk, &[(burst, UPTIME_SECONDS), (now, 10.0)]);
    }
    survey.advance(None);

    let findings = checks::all(&survey);
    let expected = [
        "Fail qlc /dev/sdc",
        "Fail memory memory_budget",
        "Warn slow_drive /dev/sdc",
    ];
    assert_alarms(&findings, &expected);
    assert_says(
        &findings,
        "slow_drive",
        "12.5 ms a request over the last 10 s, against a median of 2.0 ms",
    );
    assert_says(&findings, "slow_drive", "at 80 MB/s, down from 500 MB/s");
}

#[test]
fn array_that_is_all_qlc_is_diagnosed_from_a_snapshot_though_no_member_stands_out() {
    let host = Host::with_pool("Samsung SSD 870 QVO 1TB", Load::new(0.97, 1000.0, 12.5));
    POOL.iter()
        .for_each(|disk| host.queue(disk, "rotational", "0"));
    let expected = [each_disk("Fail qlc"), each_disk("Warn slow_drive")];
    assert_eq!(alarms(&host.examine(status())), expected.concat());
}
