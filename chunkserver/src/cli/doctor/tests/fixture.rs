//! Builds a copy of `/proc` and `/sys`, laid out as Linux does it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use chunkserver::{DriveStatus, Status};
use clap::Parser;
use tempfile::TempDir;

use crate::cli::doctor::finding::{Finding, Severity};
use crate::cli::doctor::host::process;
use crate::cli::doctor::host::sysroot::Sysroot;
use crate::cli::doctor::server::Answer;
use crate::cli::doctor::survey::Survey;
use crate::cli::doctor::{Args, checks, diagnose};
use crate::cli::process::block_on;

pub const GIB: u64 = 1 << 30;
pub const UPTIME_SECONDS: f64 = 100_000.0;
pub const POOL: [&str; 8] = ["sda", "sdb", "sdc", "sdd", "sde", "sdf", "sdg", "sdh"];
pub const CONTROLLER: &str = "/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0";
pub const CMR: &str = "ST16000NM001G-2KK103";

/// Steady writes that keep a disk busy for a share of the time.
#[derive(Clone, Copy)]
pub struct Load {
    pub busy_share: f64,
    pub op_kb: f64,
    pub op_ms: f64,
}

impl Load {
    pub const STREAMING: Self = Self::new(0.9, 1000.0, 4.5);
    pub const HUNG: Self = Self::new(1.0, 0.0, f64::INFINITY);
    pub const SEEKING: Self = Self::new(0.98, 21.0, 11.0);

    pub const fn new(busy_share: f64, op_kb: f64, op_ms: f64) -> Self {
        Self {
            busy_share,
            op_kb,
            op_ms,
        }
    }

    /// Requests, sectors and milliseconds.
    fn over(self, seconds: f64) -> [u64; 3] {
        let ms = 1e3 * seconds * self.busy_share;
        let ops = ms / self.op_ms;
        [ops, ops * self.op_kb * 1e3 / 512.0, ms].map(|value| value as u64)
    }

    pub fn apply(self, drive: &mut DriveStatus) {
        let [ops, sectors, ms] = self.over(UPTIME_SECONDS);
        drive.write_ops = ops;
        drive.write_bytes = sectors * 512;
        drive.busy_seconds = ms as f64 / 1e3;
        drive.device_seconds = drive.busy_seconds;
    }
}

pub struct Host(TempDir);

impl Host {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// 64 GiB of RAM, no swap, Linux 6.1, and the pool's eight disks under `load`.
    pub fn with_pool(model: &str, load: Load) -> Self {
        let host = Self::empty();
        host.write("/proc/uptime", format!("{UPTIME_SECONDS:.2} 5.00\n"));
        host.write("/proc/sys/kernel/osrelease", "6.1.0-37-amd64\n");
        host.write(
            "/proc/self/mountinfo",
            "26 1 0:24 / /proc rw - proc proc rw\n",
        );
        host.swap(&[], 0);
        host.pcie(CONTROLLER, (8.0, 8), (8.0, 8));
        for name in POOL {
            host.sata_disk(name, model);
            host.load(name, &[(load, UPTIME_SECONDS)]);
        }
        host
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn at(&self, path: &str) -> PathBuf {
        let path = self.dir().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.at(path), contents).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.at(path)).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        symlink(target, self.at(path)).unwrap();
    }

    /// A disk whose SCSI or NVMe device is the directory `device`.
    pub fn disk(&self, name: &str, device: &str, model: &str) {
        let dir = format!("{device}/block/{name}");
        self.link(&format!("/sys/block/{name}"), &dir.replace("/sys/", "../"));
        self.link(&format!("{dir}/device"), "../..");
        self.write(&format!("{device}/model"), format!("{model:16.16}\n"));
        self.write(&format!("{dir}/queue/rotational"), "1\n");
        self.write(&format!("{dir}/queue/zoned"), "none\n");
        self.write(&format!("{dir}/queue/scheduler"), "[mq-deadline] none\n");
    }

    /// `sda` is on `ata1`, and so on.
    pub fn sata_disk(&self, name: &str, model: &str) {
        let port = name.as_bytes()[2] - b'a' + 1;
        let device = format!("{CONTROLLER}/ata{port}/host{port}/target{port}:0:0/{port}:0:0:0");
        self.disk(name, &device, model);
        self.write(
            &format!("/sys/class/ata_link/link{port}/sata_spd"),
            "6.0 Gbps\n",
        );
        self.identify(name, model);
    }

    /// The ATA Information page of a 6 Gbit/s drive.
    pub fn identify(&self, name: &str, model: &str) {
        let mut page = [0; 572];
        for (index, byte) in format!("{model:40}").bytes().enumerate() {
            page[60 + 2 * 27 + (index ^ 1)] = byte;
        }
        page[60 + 2 * 76] = 0b1110;
        self.write(&format!("/sys/block/{name}/device/vpd_pg89"), page);
    }

    pub fn queue(&self, name: &str, file: &str, value: &str) {
        self.write(
            &format!("/sys/block/{name}/queue/{file}"),
            format!("{value}\n"),
        );
    }

    pub fn partition(&self, disk: &str, name: &str) {
        self.write(&format!("/sys/block/{disk}/{name}/partition"), "1\n");
    }

    /// A dm or md device.
    pub fn stacked(&self, name: &str, slaves: &[&str]) {
        for slave in slaves {
            self.link(&format!("/sys/block/{name}/slaves/{slave}"), "..");
        }
    }

    pub fn pcie(&self, device: &str, current: (f64, u32), max: (f64, u32)) {
        for (which, (rate, lanes)) in [("current", current), ("max", max)] {
            self.write(
                &format!("{device}/{which}_link_speed"),
                format!("{rate:.1} GT/s PCIe\n"),
            );
            self.write(
                &format!("{device}/{which}_link_width"),
                format!("{lanes}\n"),
            );
        }
    }

    /// Sets a disk's counters to the sum of some loads, each for some seconds.
    pub fn load(&self, name: &str, loads: &[(Load, f64)]) {
        let sum = |index: usize| {
            loads
                .iter()
                .map(|(load, s)| load.over(*s)[index])
                .sum::<u64>()
        };
        let [ops, sectors, ms] = [0, 1, 2].map(sum);
        let stat = format!("  0 0 0 0 {ops} 0 {sectors} {ms} 0 {ms} {ms} 0 0 0 0 0 0\n");
        self.write(&format!("/sys/block/{name}/stat"), stat);
    }

    pub fn mount(&self, source: &str, point: &str, options: &str) {
        let table = fs::read_to_string(self.at("/proc/self/mountinfo")).unwrap();
        let line = format!("30 1 0:99 / {point} {options} shared:1 - ext4 {source} rw\n");
        self.write("/proc/self/mountinfo", table + &line);
    }

    /// Swap areas of 16 GiB with the bytes that they hold, and the pages moved since boot.
    pub fn swap(&self, areas: &[(&str, u64)], pages_per_second: u64) {
        let size_kib = 16 << 20;
        let mut table = String::from("Filename\t\tType\t\tSize\t\tUsed\t\tPriority\n");
        for (path, used_bytes) in areas {
            table += &format!("{path}  partition\t{size_kib}\t{}\t-2\n", used_bytes / 1024);
        }
        self.write("/proc/swaps", table);
        let total = size_kib * areas.len() as u64;
        let free = total - areas.iter().map(|area| area.1 / 1024).sum::<u64>();
        let meminfo =
            format!("MemTotal:  67108864 kB\nSwapTotal: {total} kB\nSwapFree: {free} kB\n");
        self.write("/proc/meminfo", meminfo);
        let pages = pages_per_second * UPTIME_SECONDS as u64 / 2;
        self.write(
            "/proc/vmstat",
            format!("pswpin {pages}\npswpout {pages}\npgmajfault {pages}\n"),
        );
    }

    pub fn process(&self, pid: u32, command: &str, swapped_bytes: u64) {
        let name = command.split(' ').next().unwrap();
        let status = format!(
            "Name:\t{name}\nVmRSS:\t 900000 kB\nVmSwap:\t {} kB\n",
            swapped_bytes / 1024
        );
        self.write(&format!("/proc/{pid}/status"), status);
        self.write(&format!("/proc/{pid}/cmdline"), command.replace(' ', "\0"));
        self.write(
            &format!("/proc/{pid}/stat"),
            format!("{pid} ({name}) S 1 1 1 0 -1 0 50 0 4711 0\n"),
        );
        self.write(
            &format!("/proc/{pid}/cgroup"),
            "0::/storage.slice/pool.service\n",
        );
    }

    pub fn survey(&self, drives: &[&str], status: Option<Status>) -> Survey {
        let mut answer = Answer::local(Status::default());
        answer.status = status.ok_or_else(|| "no server".into());
        self.survey_with(drives, answer)
    }

    pub fn survey_with(&self, drives: &[&str], answer: Answer) -> Survey {
        let root = Sysroot::new(self.dir());
        let servers = process::servers(&root);
        Survey::take(
            root,
            drives.iter().map(PathBuf::from).collect(),
            answer,
            servers,
        )
    }

    /// The findings on the pool of a server.
    pub fn examine(&self, status: Status) -> Vec<Finding> {
        checks::all(&self.survey(&[], Some(status)))
    }

    pub fn args(&self, words: &[&str]) -> Args {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            args: Args,
        }
        let start = ["doctor", "--sysroot", self.dir().to_str().unwrap()];
        let command = <Command as clap::CommandFactory>::command();
        // The environment must not lead a test to someone's server.
        let command = command.mut_arg("server", |server| server.env(None));
        let matches = command.get_matches_from(start.iter().chain(words));
        <Command as clap::FromArgMatches>::from_arg_matches(&matches)
            .unwrap()
            .args
    }

    /// The findings of a command line.
    pub fn doctor(&self, words: &[&str]) -> Vec<Finding> {
        block_on(diagnose(&self.args(words))).unwrap()
    }
}

/// A healthy, half-full pool on the eight disks.
pub fn status() -> Status {
    let mut status = Status::default();
    status.used_bytes = 500 * GIB;
    status.capacity_bytes = 1000 * GIB;
    status.memory_budget_bytes = GIB;
    status.failures_tolerated = 2;
    status.uptime_seconds = UPTIME_SECONDS;
    for (id, name) in (0..).zip(POOL) {
        let mut drive = DriveStatus::default();
        drive.id = id;
        drive.path = format!("/dev/{name}");
        status.drives.push(drive);
    }
    status
}

/// The warnings and failures, each as `Severity check subject`.
pub fn alarms(findings: &[Finding]) -> Vec<String> {
    (findings.iter().filter(|f| f.severity != Severity::Ok))
        .map(|f| format!("{:?} {} {}", f.severity, f.check, f.subject))
        .collect()
}

#[track_caller]
pub fn assert_alarms(findings: &[Finding], expected: &[&str]) {
    assert_eq!(alarms(findings), expected, "{findings:#?}");
    for finding in findings {
        assert!(!finding.evidence.is_empty());
        assert_eq!(finding.advice.is_empty(), finding.severity == Severity::Ok);
    }
}

#[track_caller]
pub fn assert_says(findings: &[Finding], check: &str, words: &str) {
    let says = |f: &Finding| f.check == check && f.evidence.contains(words);
    assert!(
        findings.iter().any(says),
        "{check} lacks {words:?}: {findings:#?}"
    );
}

/// `prefix /dev/DISK` for each disk of the pool.
pub fn each_disk(prefix: &str) -> Vec<String> {
    POOL.map(|disk| format!("{prefix} /dev/{disk}")).into()
}
