//! The SATA, SAS and PCIe links between a disk and the CPU.
//!
//! A link is rated at the lower of its two ends where both are known: a 6 Gbit/s drive on a
//! 12 Gbit/s port is as fast as it can be.

use std::path::{Path, PathBuf};

use super::disk::{self, Disk};
use super::sysroot::{Sysroot, file_name};

const SATA_GBIT_MAX: f64 = 6.0;
/// sysfs does not give a SAS drive's rating. This one is SAS-3's.
const SAS_DRIVE_GBIT: f64 = 12.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Bus {
    Sata,
    Sas,
    Pcie,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Speed {
    /// Gbit/s or GT/s, of one lane.
    pub rate: f64,
    pub lanes: u32,
}

pub struct Link {
    pub bus: Bus,
    /// The kernel's name for it.
    pub name: String,
    pub actual: Speed,
    pub rated: Speed,
    /// What the PCIe slot can do.
    pub slot: Option<Speed>,
}

pub fn of_disk(root: &Sysroot, disk: &Disk) -> Vec<Link> {
    let mut links = Vec::new();
    for device in device_paths(root, disk) {
        let mut below = device.as_path();
        for dir in device.ancestors() {
            let name = file_name(dir);
            if let Some(port) = name.strip_prefix("ata") {
                links.extend(sata(root, disk, port));
            } else if name.starts_with("port-") {
                links.extend(sas(root, disk, dir, below));
            } else if root.exists(dir.join("current_link_speed")) {
                // The bridges above show the same link from its other end.
                links.extend(pcie(root, dir));
                break;
            }
            below = dir;
        }
    }
    links
}

/// The disk's place in `/sys/devices`. With native multipath, NVMe has one for each controller.
fn device_paths(root: &Sysroot, disk: &Disk) -> Vec<PathBuf> {
    let device = root.resolve(disk::directory(&disk.name).join("device"));
    if !file_name(&device).starts_with("nvme-subsys") {
        return vec![root.resolve(device.join("device")), device];
    }
    let controllers = root.list(&device).into_iter();
    controllers
        .filter(|name| name.starts_with("nvme"))
        .map(|name| root.resolve(device.join(name)))
        .collect()
}

fn rate(root: &Sysroot, file: PathBuf) -> Option<f64> {
    let rate = root.number::<f64>(file);
    rate.filter(|rate| rate.is_finite() && *rate > 0.0)
}

fn serial(bus: Bus, name: String, actual: f64, rated: f64) -> Link {
    let [actual, rated] = [actual, rated].map(|rate| Speed { rate, lanes: 1 });
    Link {
        bus,
        name,
        actual,
        rated,
        slot: None,
    }
}

fn sata(root: &Sysroot, disk: &Disk, port: &str) -> Option<Link> {
    let dir = PathBuf::from(format!("/sys/class/ata_link/link{port}"));
    let actual = rate(root, dir.join("sata_spd"))?;
    let rated = (disk.ata.as_ref().and_then(|ata| ata.rated_gbit))
        .or_else(|| rate(root, dir.join("hw_sata_spd_limit")))?;
    Some(serial(Bus::Sata, format!("ata{port}"), actual, rated))
}

/// One link for each phy of `port`, which leads to `far_end`: an expander or the drive.
fn sas(root: &Sysroot, disk: &Disk, port: &Path, far_end: &Path) -> Vec<Link> {
    let phys = |dir| (root.list(dir).into_iter()).filter(|name| name.starts_with("phy-"));
    let phy_rate =
        |phy: &str, file| rate(root, Path::new("/sys/class/sas_phy").join(phy).join(file));
    let vendor = root.text(disk::directory(&disk.name).join("device/vendor"));
    let far_gbit = if file_name(far_end).starts_with("expander-") {
        let rates = phys(far_end).filter_map(|phy| phy_rate(&phy, "maximum_linkrate_hw"));
        rates.reduce(f64::max).unwrap_or(SAS_DRIVE_GBIT)
    } else if let Some(rated) = disk.ata.as_ref().and_then(|ata| ata.rated_gbit) {
        rated
    } else if vendor.as_deref() == Some("ATA") {
        SATA_GBIT_MAX
    } else {
        SAS_DRIVE_GBIT
    };
    let link = |phy: String| {
        let actual = phy_rate(&phy, "negotiated_linkrate")?;
        let near_gbit =
            phy_rate(&phy, "maximum_linkrate_hw").or_else(|| phy_rate(&phy, "maximum_linkrate"))?;
        Some(serial(Bus::Sas, phy, actual, near_gbit.min(far_gbit)))
    };
    phys(port).filter_map(link).collect()
}

fn pcie(root: &Sysroot, dir: &Path) -> Option<Link> {
    let speed = |dir: &Path, which: &str| {
        let lanes = root.number(dir.join(format!("{which}_link_width")));
        Some(Speed {
            rate: rate(root, dir.join(format!("{which}_link_speed")))?,
            lanes: lanes.filter(|lanes| (1..=32).contains(lanes))?,
        })
    };
    if root.text(dir.join("power/runtime_status")).as_deref() == Some("suspended") {
        return None;
    }
    Some(Link {
        bus: Bus::Pcie,
        name: file_name(dir).to_owned(),
        actual: speed(dir, "current")?,
        rated: speed(dir, "max")?,
        slot: dir.parent().and_then(|bridge| speed(bridge, "max")),
    })
}
