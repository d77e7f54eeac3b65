//! The `chunkserver serve` processes of a host.

use std::path::{Path, PathBuf};

use super::sysroot::{Sysroot, field};

pub struct Process {
    pub pid: u32,
    pub swapped_bytes: u64,
    pub resident_bytes: u64,
    pub major_faults: Option<u64>,
    /// The text of its `cgroup` file.
    pub cgroups: Option<String>,
    pub working_dir: PathBuf,
    /// Empty without the right to look.
    pub open_files: Vec<PathBuf>,
}

impl Process {
    pub fn read(root: &Sysroot, pid: u32) -> Option<Self> {
        let dir = directory(pid);
        let status = root.text(dir.join("status"))?;
        // The name before the fields may hold anything, but ends at the last parenthesis.
        let major_faults = root.text(dir.join("stat")).and_then(|stat| {
            let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
            fields.nth(9)?.parse().ok()
        });
        let descriptors = root.list(dir.join("fd")).into_iter();
        let open_files = descriptors
            .map(|number| root.resolve(dir.join("fd").join(number)))
            .filter(|path| !path.starts_with("/proc"));
        Some(Self {
            pid,
            swapped_bytes: field(&status, "VmSwap").unwrap_or(0),
            resident_bytes: field(&status, "VmRSS").unwrap_or(0),
            major_faults,
            cgroups: root.text(dir.join("cgroup")),
            working_dir: root.resolve(dir.join("cwd")),
            open_files: open_files.collect(),
        })
    }
}

fn directory(pid: u32) -> PathBuf {
    Path::new("/proc").join(pid.to_string())
}

pub fn servers(root: &Sysroot) -> Vec<Process> {
    let pids = root.list("/proc").into_iter();
    pids.filter_map(|name| name.parse().ok())
        .filter(|&pid| is_server(root, &directory(pid)))
        .filter_map(|pid| Process::read(root, pid))
        .collect()
}

fn is_server(root: &Sysroot, dir: &Path) -> bool {
    let status = root.text(dir.join("status")).unwrap_or_default();
    let name = status.lines().find_map(|line| line.strip_prefix("Name:"));
    name.is_some_and(|name| name.trim() == "chunkserver")
        && (root.text(dir.join("cmdline")))
            .is_none_or(|line| line.split('\0').any(|word| word == "serve"))
}
