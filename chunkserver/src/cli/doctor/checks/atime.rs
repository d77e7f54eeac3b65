//! `atime`: filesystems that turn reads into small writes on the pool's disks.

use super::count;
use super::models::smr_evidence;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::host::mount::Mount;
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("atime");

const ADVICE: &str = "Each access time is a small write at another place on the disk. Mount the \
    filesystem with noatime (on ZFS, set atime=off).";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut examined = 0;
    for mount in &survey.mounts {
        let under = survey.stack().disks_of_mount(mount);
        let disks: Vec<_> = (survey.disks.iter().filter(|d| under.contains(&d.name))).collect();
        let holds_drive = (survey.drives.iter()).any(|drive| drive.mount.as_ref() == Some(mount));
        if disks.is_empty() && !holds_drive || is_in_ram(mount) {
            continue;
        }
        examined += 1;
        let shingled = disks.iter().find(|disk| smr_evidence(disk).is_some());
        let effect = match shingled {
            _ if mount.has_option("noatime") || mount.has_option("ro") => continue,
            _ if !mount.has_option("relatime") => "every read writes an access time".to_owned(),
            // The default is harmless on a disk that takes small writes well.
            Some(disk) => format!(
                "under relatime, a read after a write still writes an access time to {}, which is \
                drive-managed SMR",
                disk.path()
            ),
            None => continue,
        };
        let source = mount.source.display();
        let filesystem = &mount.filesystem;
        let evidence = format!("{source} ({filesystem}) is mounted without noatime: {effect}");
        findings.push(CHECK.warn(mount.point.display(), evidence, ADVICE));
    }
    let examined = count(examined, "filesystem");
    let evidence = format!("no costly access times on {examined}");
    CHECK.or_ok(findings, "filesystems", &evidence)
}

fn is_in_ram(mount: &Mount) -> bool {
    ["tmpfs", "devtmpfs", "ramfs", "rootfs"].contains(&mount.filesystem.as_str())
}
