//! A whole disk as sysfs describes it.

use std::path::{Path, PathBuf};

use super::sysroot::Sysroot;
use crate::cli::doctor::activity::Activity;

/// Kernel names that are not disks, or only stand for others.
const VIRTUAL: [&str; 8] = ["dm-", "fd", "loop", "md", "nbd", "ram", "sr", "zram"];

pub struct Disk {
    /// The kernel's name, such as `sda`.
    pub name: String,
    /// The fullest model string that could be found, or empty.
    pub model: String,
    /// Whether `model` may have lost its end to the 16 characters of a SCSI inquiry.
    pub model_truncated: bool,
    /// Empty if the disk does not say.
    pub serial: String,
    /// What every path to the disk has in common. USB enclosures make theirs up, so they have none.
    pub wwid: Option<String>,
    pub rotational: Option<bool>,
    /// Whether a SCSI or ATA disk has its write cache on.
    pub caches_writes: Option<bool>,
    pub host_managed: bool,
    /// Whether the drive itself admits to shingles that it manages.
    pub declares_smr: bool,
    /// The scheduler in use, if the disk has a choice.
    pub scheduler: Option<String>,
    pub ata: Option<AtaIdentity>,
}

impl Disk {
    pub fn read(root: &Sysroot, name: &str) -> Self {
        let dir = directory(name);
        let text = |file: &str| root.text(dir.join(file)).unwrap_or_default();
        let page = root.bytes(dir.join("device/vpd_pg89"));
        let ata = page.and_then(|page| AtaIdentity::parse(&page));
        let full_model = (ata.as_ref().map(|ata| ata.model.clone()))
            .or_else(|| udev_model(root, &text("dev")))
            .or_else(|| by_id_model(root, name));
        let short_model = text("device/model");
        let zoned = text("queue/zoned");
        let scsi_dir = dir.join("device/scsi_disk");
        let scsi_id = root.list(&scsi_dir).pop();
        let scsi = |file| root.text(scsi_dir.join(scsi_id.as_ref()?).join(file));
        let capability = scsi("zoned_cap");
        Self {
            name: name.to_owned(),
            model_truncated: full_model.is_none() && short_model.len() <= 16,
            model: full_model.unwrap_or(short_model),
            rotational: (root.number::<u8>(dir.join("queue/rotational"))).map(|flag| flag != 0),
            serial: serial(root, &dir),
            wwid: (["wwid", "device/wwid"].map(text).into_iter())
                .find(|wwid| !wwid.is_empty())
                .filter(|_| !root.resolve(&dir).to_string_lossy().contains("/usb")),
            caches_writes: scsi("cache_type").map(|kind| kind.starts_with("write back")),
            host_managed: zoned == "host-managed",
            declares_smr: matches!(capability.as_deref(), Some("drive-managed" | "host-aware")),
            scheduler: (text("queue/scheduler").split(['[', ']']).nth(1)).map(str::to_owned),
            ata,
        }
    }

    pub fn path(&self) -> String {
        format!("/dev/{}", self.name)
    }
}

/// Where sysfs keeps a whole disk.
pub fn directory(name: &str) -> PathBuf {
    Path::new("/sys/block").join(name)
}

/// The names of all disks with a medium of their own.
pub fn all(root: &Sysroot) -> Vec<String> {
    let mut names = root.list("/sys/block");
    names.retain(|name| {
        let number = |file| root.number::<u64>(directory(name).join(file));
        !VIRTUAL.iter().any(|prefix| name.starts_with(prefix))
            && number("size") != Some(0)
            && number("hidden") != Some(1)
    });
    names
}

/// What a disk has done since boot, from its `stat` or its line in `/proc/diskstats`.
pub fn activity(root: &Sysroot, name: &str) -> Option<Activity> {
    let line = root.text(directory(name).join("stat")).or_else(|| {
        root.text("/proc/diskstats")?.lines().find_map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            (*words.get(2)? == name).then(|| words[3..].join(" "))
        })
    })?;
    let fields = line.split_whitespace().map(str::parse::<u64>);
    let fields = fields.collect::<Result<Vec<_>, _>>().ok()?;
    let fields = fields.first_chunk::<10>()?.map(|field| field as f64);
    let [reads, _merged, read_sectors, read_ms, rest @ ..] = fields;
    let [writes, _merged, write_sectors, write_ms, _queued, busy_ms] = rest;
    Some(Activity {
        seconds: uptime_seconds(root).unwrap_or(0.0),
        reads,
        writes,
        read_bytes: read_sectors * 512.0,
        write_bytes: write_sectors * 512.0,
        latency_seconds: (read_ms + write_ms) / 1e3,
        busy_seconds: busy_ms / 1e3,
    })
}

pub fn uptime_seconds(root: &Sysroot) -> Option<f64> {
    let seconds = root.number::<f64>("/proc/uptime");
    seconds.filter(|seconds| seconds.is_finite() && *seconds > 0.0)
}

/// What an ATA drive says of itself in IDENTIFY DEVICE.
pub struct AtaIdentity {
    pub model: String,
    /// The fastest SATA rate that it supports.
    pub rated_gbit: Option<f64>,
}

impl AtaIdentity {
    /// The ATA Information page holds the 256 little-endian words from its byte 60 on.
    fn parse(page: &[u8]) -> Option<Self> {
        let (words, _) = page.get(60..572)?.as_chunks::<2>();
        let model: Vec<u8> = words[27..47].iter().flat_map(|&[a, b]| [b, a]).collect();
        let model = String::from_utf8(model).ok()?.trim().to_owned();
        let capabilities = u16::from_le_bytes(words[76]);
        let rated_gbit = [(8, 6.0), (4, 3.0), (2, 1.5)]
            .into_iter()
            .find(|(bit, _)| capabilities != 0xffff && capabilities & bit != 0)
            .map(|(_, gbit)| gbit);
        let readable = !model.is_empty() && !model.contains(char::is_control);
        readable.then_some(Self { model, rated_gbit })
    }
}

/// The serial number of an NVMe, SCSI or virtio disk, as `status` shows it.
fn serial(root: &Sysroot, dir: &Path) -> String {
    // The SCSI page starts with a header of four bytes.
    let places = [("device/serial", 0), ("device/vpd_pg80", 4), ("serial", 0)];
    let found = places.into_iter().find_map(|(file, skip)| {
        let bytes = root.bytes(dir.join(file))?.into_iter().skip(skip);
        let printable = bytes.filter(|byte| (b' '..=b'~').contains(byte));
        Some(printable.map(char::from).collect::<String>())
    });
    found.unwrap_or_default().trim().to_owned()
}

/// udev asks ATA drives for their whole model string, and writes `_` for a space.
fn udev_model(root: &Sysroot, device_number: &str) -> Option<String> {
    let record = root.text(format!("/run/udev/data/b{device_number}"))?;
    let model = (record.lines()).find_map(|line| line.strip_prefix("E:ID_MODEL="))?;
    (model.len() > 16).then(|| model.replace('_', " "))
}

/// The model in a link named `ata-MODEL_SERIAL`.
fn by_id_model(root: &Sysroot, name: &str) -> Option<String> {
    let dir = Path::new("/dev/disk/by-id");
    root.list(dir).iter().find_map(|link| {
        let (model, _serial) = link.strip_prefix("ata-")?.rsplit_once('_')?;
        (root.resolve(dir.join(link)).ends_with(name)).then(|| model.replace('_', " "))
    })
}
