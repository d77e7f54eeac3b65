//! RAM, swap and cgroup limits.

use std::path::{Path, PathBuf};

use super::sysroot::{Sysroot, field};
use super::{disk, mount};

pub struct SwapArea {
    pub path: PathBuf,
    pub used_bytes: u64,
}

pub struct Memory {
    pub ram_bytes: Option<u64>,
    pub swap_areas: Vec<SwapArea>,
    /// `None` on a host without swap.
    pub swap_used_bytes: Option<u64>,
    pub swappiness: Option<u32>,
    /// The share of the last minute in which every task was waiting for memory.
    pub stalled_percent: Option<f64>,
}

impl Memory {
    pub fn read(root: &Sysroot) -> Self {
        let meminfo = root.text("/proc/meminfo").unwrap_or_default();
        let swaps = root.text("/proc/swaps").unwrap_or_default();
        let swap_areas: Vec<_> = swaps.lines().filter_map(swap_area).collect();
        let from_areas =
            (swap_areas.iter().map(|area| area.used_bytes)).reduce(u64::saturating_add);
        let from_meminfo = field(&meminfo, "SwapTotal")
            .filter(|&total| total > 0)
            .and_then(|total| total.checked_sub(field(&meminfo, "SwapFree")?));
        Self {
            ram_bytes: field(&meminfo, "MemTotal").filter(|&bytes| bytes > 0),
            swap_used_bytes: from_meminfo.or(from_areas),
            swap_areas,
            swappiness: root.number("/proc/sys/vm/swappiness"),
            stalled_percent: stalled_percent(root),
        }
    }
}

fn swap_area(line: &str) -> Option<SwapArea> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [path, _kind, _size_kib, used_kib] = *words.first_chunk()?;
    Some(SwapArea {
        path: mount::unescape(path),
        used_bytes: used_kib.parse::<u64>().ok()?.checked_mul(1024)?,
    })
}

fn stalled_percent(root: &Sysroot) -> Option<f64> {
    let pressure = root.text("/proc/pressure/memory")?;
    let mut words = pressure.split_once("full")?.1.split_whitespace();
    words.find_map(|word| word.strip_prefix("avg60=")?.parse().ok())
}

/// The host's paging over a span of time.
#[derive(Clone, Copy)]
pub struct Paging {
    pub seconds: f64,
    pub pages_in: u64,
    pub pages_out: u64,
    pub major_faults: u64,
}

impl Paging {
    pub fn since_boot(root: &Sysroot) -> Option<Self> {
        let vmstat = root.text("/proc/vmstat")?;
        Some(Self {
            seconds: disk::uptime_seconds(root)?,
            pages_in: field(&vmstat, "pswpin")?,
            pages_out: field(&vmstat, "pswpout")?,
            major_faults: field(&vmstat, "pgmajfault").unwrap_or(0),
        })
    }

    pub fn since(&self, earlier: &Self) -> Option<Self> {
        Some(Self {
            seconds: Some(self.seconds - earlier.seconds).filter(|&seconds| seconds > 0.0)?,
            pages_in: self.pages_in.checked_sub(earlier.pages_in)?,
            pages_out: self.pages_out.checked_sub(earlier.pages_out)?,
            major_faults: self.major_faults.checked_sub(earlier.major_faults)?,
        })
    }

    pub fn pages_per_second(&self) -> f64 {
        (self.pages_in as f64 + self.pages_out as f64) / self.seconds
    }
}

pub struct CgroupLimit {
    pub file: PathBuf,
    pub bytes: u64,
}

/// The lowest limit on the groups in `membership`, the text of a `/proc/PID/cgroup`, or above them.
pub fn cgroup_limit(root: &Sysroot, membership: &str) -> Option<CgroupLimit> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let words: Vec<_> = line.splitn(3, ':').collect();
        let (hierarchy, files, group): (_, &[&str], _) = match words[..] {
            [_, "", group] => ("/sys/fs/cgroup", &["memory.max", "memory.high"], group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"], group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            for name in files {
                let file = Path::new(hierarchy).join(group).join(name);
                limits.extend(root.number(&file).map(|bytes| CgroupLimit { file, bytes }));
            }
        }
    }
    limits.into_iter().min_by_key(|limit| limit.bytes)
}
