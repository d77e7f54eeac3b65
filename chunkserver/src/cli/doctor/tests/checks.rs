//! Each check on both sides of its line.

use chunkserver::{DriveState, Health};

use super::fixture::{CMR, CONTROLLER, GIB, Host, Load, POOL, UPTIME_SECONDS};
use super::fixture::{alarms, assert_alarms, assert_says, status};
use crate::cli::doctor::{checks, report};

fn healthy() -> Host {
    Host::with_pool(CMR, Load::STREAMING)
}

#[track_caller]
fn expect(host: &Host, expected: &[&str]) {
    assert_alarms(&host.examine(status()), expected);
}

#[test]
fn smr_drive_that_keeps_up_is_only_a_warning() {
    let host = healthy();
    host.identify("sdb", "WDC WD40EFAX-68JH4N0");
    host.write(
        "/sys/block/sdc/device/scsi_disk/3:0:0:0/zoned_cap",
        "drive-managed\n",
    );
    expect(
        &host,
        &[
            "Warn drive_managed_smr /dev/sdb",
            "Warn drive_managed_smr /dev/sdc",
        ],
    );
}

#[test]
fn qlc_model_that_sysfs_cuts_short_is_completed_from_udev_or_left_open() {
    let host = healthy();
    host.remove("/sys/block/sda/device/vpd_pg89");
    host.write("/sys/block/sda/device/model", "Samsung SSD 870 \n");
    expect(&host, &[]);
    assert_says(&host.examine(status()), "qlc", "fits the Samsung 870 QVO");

    host.load("sda", &[(Load::new(1.0, 1000.0, 20.0), UPTIME_SECONDS)]);
    expect(&host, &["Warn qlc /dev/sda", "Warn slow_drive /dev/sda"]);

    let link = "/dev/disk/by-id/ata-Samsung_SSD_870_QVO_1TB_S5RRNF0R";
    host.link(link, "../../sda");
    expect(&host, &["Fail qlc /dev/sda", "Warn slow_drive /dev/sda"]);

    host.remove(link);
    host.write("/sys/block/sda/dev", "8:0\n");
    host.write(
        "/run/udev/data/b8:0",
        "E:ID_ATA=1\nE:ID_MODEL=Samsung_SSD_870_EVO_1TB\n",
    );
    expect(&host, &["Warn slow_drive /dev/sda"]);
}

#[test]
fn seek_bound_needs_a_busy_disk_with_heads_and_small_requests() {
    let host = healthy();
    for (load, expected) in [
        (Load::SEEKING, &["Warn seek_bound /dev/sda"][..]),
        (Load::new(0.1, 21.0, 11.0), &[]),
        (Load::new(0.98, 1000.0, 11.0), &[]),
        (Load::new(0.98, 4.0, 0.1), &[]),
    ] {
        host.load("sda", &[(load, UPTIME_SECONDS)]);
        expect(&host, expected);
    }
    host.load("sda", &[(Load::SEEKING, UPTIME_SECONDS)]);
    host.queue("sda", "rotational", "0");
    expect(&host, &[]);
}

#[test]
fn present_load_outweighs_the_time_since_boot() {
    for (past, present, expected) in [
        (
            Load::STREAMING,
            Load::SEEKING,
            &["Warn seek_bound /dev/sda"][..],
        ),
        (Load::SEEKING, Load::STREAMING, &[]),
        (Load::STREAMING, Load::HUNG, &["Warn slow_drive /dev/sda"]),
    ] {
        let host = healthy();
        host.load("sda", &[(past, UPTIME_SECONDS)]);
        let mut survey = host.survey(&["/dev/sda"], None);
        host.write("/proc/uptime", format!("{}", UPTIME_SECONDS + 2.0));
        host.load("sda", &[(past, UPTIME_SECONDS), (present, 2.0)]);
        survey.advance(None);
        assert_alarms(&checks::all(&survey), expected);
    }
}

#[test]
fn slow_drive_is_behind_both_by_the_request_and_by_the_byte() {
    let host = healthy();
    for (load, expected) in [
        (Load::new(0.5, 1000.0, 9.0), &[][..]),
        (Load::new(0.5, 1000.0, 20.0), &["Warn slow_drive /dev/sdd"]),
        (Load::new(0.5, 1000.0, 50.0), &["Fail slow_drive /dev/sdd"]),
        (Load::new(1.0, 8000.0, 36.0), &[]),
    ] {
        host.load("sdd", &[(load, UPTIME_SECONDS)]);
        expect(&host, expected);
    }
}

#[test]
fn slow_disk_is_no_failure_until_it_is_known_to_be_in_the_pool() {
    let host = healthy();
    host.load("sdd", &[(Load::new(0.5, 1000.0, 50.0), UPTIME_SECONDS)]);
    assert_alarms(&host.doctor(&[]), &["Warn slow_drive /dev/sdd"]);
    assert_alarms(&host.doctor(&["/dev/sda", "/dev/sdb", "/dev/sdc"]), &[]);
}

#[test]
fn servers_counters_show_what_the_kernels_do_not_and_nothing_twice() {
    let host = healthy();
    let mut status = status();
    status
        .drives
        .iter_mut()
        .for_each(|drive| Load::STREAMING.apply(drive));
    Load::SEEKING.apply(&mut status.drives[0]);
    let slow = Load::new(0.5, 1000.0, 50.0);
    slow.apply(&mut status.drives[1]);
    slow.apply(&mut status.drives[2]);
    host.load("sdc", &[(slow, UPTIME_SECONDS)]);
    status.drives[2].state = DriveState::Slow;
    status.drives[3].state = DriveState::Slow;
    let expected = [
        "Fail slow_drive /dev/sdc",
        "Fail slow_drive /dev/sdb",
        "Warn seek_bound /dev/sda",
        "Warn slow_drive /dev/sdd",
    ];
    assert_alarms(&host.examine(status), &expected);
}

#[test]
fn swap_matters_when_it_moves_holds_the_server_or_shares_a_disk() {
    let host = healthy();
    host.process(600, "postgres", GIB);
    host.process(650, "chunkserver bench run", GIB);
    host.swap(&[("/dev/zram0", GIB)], 0);
    expect(&host, &[]);
    host.swap(&[("/dev/zram0", 0)], 2000);
    expect(&host, &[]);
    host.swap(&[("/dev/zram0", 8 * GIB)], 0);
    expect(&host, &["Warn swap host"]);
    host.swap(&[("/dev/zram0", GIB)], 2000);
    expect(&host, &["Fail swap host"]);

    host.mount("/dev/sdb", r"/my\040disk", "rw,noatime");
    host.swap(&[(r"/my\040disk/swap", 0)], 0);
    expect(&host, &["Warn swap /my disk/swap"]);

    host.swap(&[("/dev/zram0", GIB)], 0);
    host.process(700, "chunkserver serve", 2 << 20);
    expect(&host, &["Warn swap process 700"]);
    host.link("/proc/700/fd/9", "/srv/another-pool/drive0");
    expect(&host, &[]);
}

#[test]
fn budget_and_index_must_fit_ram_and_every_cgroup_above_the_server() {
    let host = healthy();
    let mut large = status();
    large.memory_budget_bytes = 30 * GIB;
    large.index_bytes = 20 * GIB;
    assert_alarms(&host.examine(large), &["Warn memory memory_budget"]);

    host.process(700, "chunkserver serve", 0);
    host.write(
        "/sys/fs/cgroup/storage.slice/pool.service/memory.max",
        "max\n",
    );
    host.write("/sys/fs/cgroup/user.slice/memory.max", "1000\n");
    expect(&host, &[]);
    host.write(
        "/sys/fs/cgroup/storage.slice/memory.max",
        format!("{GIB}\n"),
    );
    expect(&host, &["Fail memory memory_budget"]);

    host.write("/proc/700/cgroup", "4:memory:/old\n3:cpu:/\n");
    host.write(
        "/sys/fs/cgroup/memory/old/memory.limit_in_bytes",
        "9223372036854771712\n",
    );
    expect(&host, &[]);
    host.write(
        "/sys/fs/cgroup/memory/old/memory.limit_in_bytes",
        "500000000\n",
    );
    assert_says(
        &host.examine(status()),
        "memory",
        "memory.limit_in_bytes is 500.00 MB",
    );
}

#[test]
fn configured_budget_and_drives_are_checked_before_any_server_runs() {
    let host = healthy();
    host.link("/dev/chunkserver/A", "../sda");
    host.identify("sda", "ST8000DM004-2CX188");
    host.identify("sdb", "ST8000DM004-2CX188");
    host.write(
        "/pool.toml",
        "drives = ['/dev/chunkserver/*']\nmemory_budget = '64 GiB'\n",
    );
    let findings = host.doctor(&["--config", host.at("/pool.toml").to_str().unwrap()]);
    assert_alarms(
        &findings,
        &[
            "Fail memory memory_budget",
            "Warn drive_managed_smr /dev/sda",
        ],
    );
}

#[test]
fn thrashing_shows_in_memory_pressure() {
    let host = healthy();
    for (full, expected) in [(0.4, &[][..]), (31.0, &["Fail memory host"])] {
        let pressure = format!("some avg10=50.00 avg60=50.00\nfull avg10=0.00 avg60={full}\n");
        host.write("/proc/pressure/memory", pressure);
        expect(&host, expected);
    }
}

#[test]
fn a_full_pool_is_an_alarm_and_a_full_cache_of_its_index_is_none() {
    let host = healthy();
    let mut status = status();
    status.used_bytes = 890 * GIB;
    assert_alarms(&host.examine(status.clone()), &[]);
    status.used_bytes = 990 * GIB;
    status.index_bytes = 95;
    status.index_bytes_max = 100;
    assert_alarms(&host.examine(status), &["Fail fullness pool"]);
}

#[test]
fn scheduler_matters_to_zoned_disks_before_linux_6_10() {
    let host = healthy();
    POOL.iter()
        .for_each(|disk| host.queue(disk, "scheduler", "[none] mq-deadline "));
    host.queue("sdb", "zoned", "host-managed");
    host.write("/proc/sys/kernel/osrelease", "6.9.12\n");
    expect(&host, &["Warn scheduler /dev/sdb"]);
    host.write("/proc/sys/kernel/osrelease", "6.12.122+deb12-amd64\n");
    expect(&host, &[]);
}

#[test]
fn io_uring_that_a_sysctl_forbids_matters_unless_the_engine_is_threads() {
    let host = healthy();
    let warning = &["Warn io_uring host"][..];
    for (disabled, group, expected) in [
        ("0", "-1", &[][..]),
        ("1", "-1", warning),
        ("1", "998", &[]),
        ("2", "998", warning),
    ] {
        host.write("/proc/sys/kernel/io_uring_disabled", disabled);
        host.write("/proc/sys/kernel/io_uring_group", group);
        expect(&host, expected);
    }
    for (engine, expected) in [("threads", &[][..]), ("uring", &["Fail io_uring host"])] {
        host.write("/pool.toml", format!("engine = '{engine}'"));
        let config = host.at("/pool.toml");
        assert_alarms(
            &host.doctor(&["--config", config.to_str().unwrap()]),
            expected,
        );
    }
}

#[test]
fn relatime_matters_only_on_drive_managed_smr() {
    let host = healthy();
    host.mount("/dev/sda", "/a", "rw,relatime");
    host.mount("/dev/sdb", "/b", "rw,nodiratime");
    host.mount("/dev/sdc", "/c", "ro");
    host.mount("/dev/sdd", "/d", "rw,noatime");
    host.sata_disk("sdi", CMR);
    host.mount("/dev/sdi", "/outside", "rw");
    expect(&host, &["Warn atime /b"]);
    host.identify("sda", "ST2000DM008-2FR102");
    expect(
        &host,
        &[
            "Warn drive_managed_smr /dev/sda",
            "Warn atime /a",
            "Warn atime /b",
        ],
    );
}

#[test]
fn slow_sata_and_pcie_links_are_each_named_once() {
    let host = healthy();
    host.write("/sys/class/ata_link/link2/sata_spd", "3.0 Gbps\n");
    host.write("/sys/class/ata_link/link3/sata_spd", "<unknown>\n");
    host.pcie("/sys/devices/pci0000:00/0000:00:01.0", (8.0, 4), (16.0, 4));
    host.pcie(CONTROLLER, (8.0, 4), (8.0, 8));
    let findings = host.examine(status());
    assert_alarms(&findings, &["Warn link 0000:01:00.0", "Warn link /dev/sdb"]);
    assert_says(
        &findings,
        "link",
        "8 GT/s x4, but is rated for 8 GT/s x8; its slot offers 16 GT/s x4",
    );
}

#[test]
fn link_of_an_nvme_drive_is_found_behind_native_multipath() {
    let host = healthy();
    let card = "/sys/devices/pci0000:00/0000:00:02.0/0000:02:00.0";
    let subsystem = "/sys/devices/virtual/nvme-subsystem/nvme-subsys0";
    host.disk("nvme0n1", subsystem, "A drive");
    host.link(&format!("{subsystem}/nvme0"), &format!("{card}/nvme/nvme0"));
    host.pcie(card, (2.5, 4), (16.0, 4));
    assert_alarms(&host.doctor(&["/dev/nvme0n1"]), &["Warn link /dev/nvme0n1"]);
}

#[test]
fn sas_link_is_rated_by_its_slower_end() {
    let host = healthy();
    let phy = |dir: &str, name: &str, negotiated: &str, maximum: &str| {
        host.write(&format!("{dir}/{name}"), "");
        host.write(
            &format!("/sys/class/sas_phy/{name}/negotiated_linkrate"),
            negotiated,
        );
        host.write(
            &format!("/sys/class/sas_phy/{name}/maximum_linkrate_hw"),
            maximum,
        );
    };
    let uplink = format!("{CONTROLLER}/host0/port-0:0");
    let expander = format!("{uplink}/expander-0:0");
    phy(&uplink, "phy-0:0", "12.0 Gbit", "22.5 Gbit");
    phy(&uplink, "phy-0:1", "6.0 Gbit", "22.5 Gbit");
    for (bay, disk) in ["sdx", "sdy"].into_iter().enumerate() {
        let port = format!("{expander}/port-0:0:{bay}");
        for dir in [&expander, &port] {
            phy(dir, &format!("phy-0:0:{bay}"), "6.0 Gbit", "12.0 Gbit");
        }
        host.disk(
            disk,
            &format!("{port}/end_device-0:0:{bay}/target0:0:0/0:0:0:0"),
            CMR,
        );
    }
    host.write("/sys/block/sdx/device/vendor", "ATA     \n");
    let findings = host.doctor(&["/dev/sdx", "/dev/sdy"]);
    assert_alarms(&findings, &["Warn link /dev/sdy", "Warn link phy-0:1"]);
}

#[test]
fn servers_health_is_passed_on() {
    let host = healthy();
    let mut status = status();
    status.health = Health::Degraded;
    status.drives[5].state = DriveState::Missing;
    assert_says(
        &host.examine(status.clone()),
        "server",
        "drive 5 (last at /dev/sdf) is missing",
    );
    assert_eq!(
        alarms(&host.examine(status.clone())),
        ["Warn server localhost"]
    );
    status.health = Health::DataLoss;
    assert_alarms(&host.examine(status), &["Fail server localhost"]);
}

#[test]
fn findings_at_start_leave_out_what_depends_on_load() {
    let host = healthy();
    host.identify("sda", "ST2000DM008-2FR102");
    host.load("sda", &[(Load::SEEKING, UPTIME_SECONDS)]);
    let findings = checks::at_rest(&host.survey(&[], Some(status())));
    assert_alarms(&findings, &["Warn drive_managed_smr /dev/sda"]);
}

#[test]
fn write_cache_that_is_off_matters_only_on_a_rotating_disk() {
    let host = healthy();
    for (disk, kind) in [
        ("sda", "write back"),
        ("sdb", "write through"),
        ("sdc", "write back, no read (daft)"),
        ("sdd", "none"),
        ("sde", "write through"),
    ] {
        let file = format!("/sys/block/{disk}/device/scsi_disk/1:0:0:0/cache_type");
        host.write(&file, format!("{kind}\n"));
    }
    host.queue("sde", "rotational", "0");
    expect(
        &host,
        &["Warn write_cache /dev/sdb", "Warn write_cache /dev/sdd"],
    );
}

#[test]
fn drives_are_named_with_their_serial_domain_and_last_path() {
    let host = healthy();
    host.identify("sdb", "WDC WD40EFAX-68JH4N0");
    host.write("/sys/block/sdb/device/vpd_pg80", b"\0\x80\0\x0a  WD-WX123");
    let mut status = status();
    status.health = Health::Degraded;
    status.drives[5].state = DriveState::Missing;
    status.drives[5].serial = "ZA5".into();
    status.drives[6].state = DriveState::Slow;
    status.drives[6].serial = "ZA6".into();
    for (index, drive) in status.drives.iter_mut().enumerate() {
        drive.domain = format!("shelf{}", index / 2);
    }
    status.data_shards = 6;
    status.parity_shards = 2;
    let findings = host.examine(status);
    let text = report::text(&findings);
    for words in [
        "/dev/sdb (serial WD-WX123, domain shelf0): ",
        "drive 5 (serial ZA5, domain shelf2, last at /dev/sdf) is missing",
        "/dev/sdg (serial ZA6, domain shelf3): ",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let json = serde_json::to_value(&findings[0]).unwrap();
    assert_eq!(
        [&json["subject"], &json["serial"], &json["domain"]],
        ["/dev/sdb", "WD-WX123", "shelf0"]
    );
}

#[test]
fn the_servers_advice_on_domains_is_a_warning() {
    let mut status = status();
    status.domain_failures_tolerated = Some(1);
    let findings = healthy().examine(status.clone());
    assert_alarms(&findings, &[]);
    assert_says(&findings, "domains", "1 domain may fail");

    let mut advice = chunkserver::Advice::default();
    advice.subject = "failure domains".into();
    advice.problem = "no domain may fail".into();
    status.advice.push(advice);
    let findings = healthy().examine(status);
    assert_alarms(&findings, &["Warn domains pool"]);
    assert_says(&findings, "domains", "no domain may fail");
}

#[test]
fn two_paths_to_one_disk_count_as_one_drive() {
    let host = healthy();
    for (disk, wwid) in [("sda", "naa.1"), ("sdb", "naa.2"), ("sdh", "naa.1")] {
        host.write(&format!("/sys/block/{disk}/device/wwid"), wwid);
    }
    let findings = host.examine(status());
    assert_says(&findings, "drives", "7 drives on 7 disks");
    assert_says(&findings, "drives", "a second path to /dev/sda");
}
