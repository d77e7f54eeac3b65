//! Labelling drives. All are checked before any is written.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::default_code::default_code;
use super::erasure::check_pools_are_named;
use crate::device::{Access, AlignedBuf, DeviceError, DriveSource};
use crate::format::{DriveRecord, ROOT_AREA_BYTES, Root};
use crate::limits::{DRIVES_MAX, SHARD_BYTES_MAX};
use crate::store::config::{LABEL_BYTES_MAX, check_label};
use crate::store::drives::Sizing;
use crate::store::drives::probe::{Found, check_geometry, probe, refusal};
use crate::store::errors::invalid;
use crate::store::options::FormatOptions;
use crate::store::space::capacity_bytes;
use crate::store::target::check_code;
use crate::{Error, ErrorKind, NewPool, PoolId, Result};

const IO_TIMEOUT: Duration = Duration::from_secs(60);

fn check_blank(found: &Found) -> Result<()> {
    let holds = match found.label.newest.as_ref().map(Root::pool) {
        Some(Some(pool)) => format!("holds pool {}", PoolId(pool)),
        None if !(&found.geometry.written - &found.geometry.bad).is_empty() => {
            "holds other data".into()
        }
        _ => return Ok(()),
    };
    Err(Error::new(
        ErrorKind::DriveRefused,
        format!("{} {holds}; --force overwrites it", found.name),
    ))
}

impl FormatOptions {
    /// Refuses as [`Store::format`](crate::Store::format) does if the drives hold a pool that these
    /// options may not erase. It writes nothing, and passes over drives that cannot be opened.
    ///
    /// Call it before a forced [`Paths::prepare`](crate::device::Paths::prepare), which knows no pools,
    /// and empties an emulated drive whose zones are to change.
    pub async fn check_erasure(&self, drives: impl DriveSource) -> Result<()> {
        let names = drives.names().into_iter();
        let probes = names.map(|name| probe(&drives, name, Access::ReadOnly, IO_TIMEOUT));
        let found: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
        check_pools_are_named(&drives, &found, self).await
    }
}

async fn open_all(source: &dyn DriveSource, options: &FormatOptions) -> Result<Vec<Found>> {
    let names = source.names();
    if names.is_empty() || names.len() > DRIVES_MAX {
        return Err(invalid(format!(
            "{} drives were named; the limit is 1 to {DRIVES_MAX}",
            names.len()
        )));
    }
    if let Some((_, name)) = names
        .iter()
        .enumerate()
        .find(|(index, name)| names[..*index].contains(name))
    {
        return Err(Error::new(
            ErrorKind::DriveRefused,
            format!("{name} is named twice"),
        ));
    }
    for (drive, label) in &options.domains {
        if !names.contains(drive) {
            return Err(invalid(format!(
                "the domain {label:?} names {drive}, which is not among the drives"
            )));
        }
        check_label(label)?;
    }
    let probes = names
        .into_iter()
        .map(|name| probe(source, name, Access::ReadWrite, IO_TIMEOUT));
    let drives = join_all(probes).await.into_iter().map(|outcome| {
        let found = outcome.map_err(|(name, error)| refusal(&name, error))?;
        check_geometry(&found.name, &found.geometry, found.device.info())?;
        if !options.force {
            check_blank(&found)?;
        }
        Ok(found)
    });
    let drives = drives.collect::<Result<Vec<_>>>()?;
    check_pools_are_named(source, &drives, options).await?;
    Ok(drives)
}

fn rng(options: &FormatOptions) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(options.seed.unwrap_or_else(rand::random))
}

fn record(
    found: &Found,
    id: u32,
    options: &FormatOptions,
    rng: &mut Xoshiro256PlusPlus,
) -> DriveRecord {
    let serial = &found.device.info().serial;
    DriveRecord {
        id,
        // The name is mixed in so that drives labelled one by one from one seed still differ.
        uid: rng.random::<u64>() ^ u64::from(chunkserver_ec::crc32c(found.name.as_bytes())),
        serial: serial[..serial.floor_char_boundary(LABEL_BYTES_MAX)].into(),
        domain: options
            .domains
            .get(&found.name)
            .cloned()
            .unwrap_or_default(),
        zones: found.geometry.usable.len() as u32,
        zone_bytes: found.geometry.zone_bytes,
        ..DriveRecord::default()
    }
}

/// Empties a drive, and puts a root in both of its root zones.
async fn label(found: &Found, root: Root) -> Result<()> {
    let device = &found.device;
    let geometry = &found.geometry;
    // Some drives show old bytes past the write pointer. Zeros leave no older pool's roots to find.
    let area = AlignedBuf::join(
        vec![root.to_blocks().into()],
        ROOT_AREA_BYTES.min(geometry.zone_bytes) as usize,
    );
    let write = async {
        for zone in &geometry.written - &geometry.bad {
            device.reset(zone).await?;
        }
        for &zone in &geometry.root_zones {
            device.write(zone, 0, vec![area.clone()]).await?;
            if (area.len() as u64) < geometry.zone_bytes {
                device.finish(zone).await?;
            }
        }
        device.flush().await
    };
    write
        .await
        .map_err(|error: DeviceError| refusal(&found.name, error))
}

/// Turns the domain limit on if the labels allow it, and warns if they do not, or waste space.
fn set_domain_limit(root: &mut Root) {
    let sizing = Sizing::new(
        root.data_shards as usize,
        root.parity_shards as usize,
        root.drives.clone(),
    );
    root.has_domain_limit = sizing.domain_trouble().is_none();
    root.wants_domain_limit = root.drives.iter().any(|drive| !drive.domain.is_empty());
    let percent = sizing.domain_limit_cost_percent();
    if let Some(trouble) = sizing.describe_domain_trouble() {
        tracing::warn!("{trouble}");
    } else if percent >= 1.0 {
        tracing::warn!(
            "the domains are uneven, which leaves {percent:.0}% of the space unused until the smaller ones get more drives"
        );
    }
}

pub async fn format(source: &dyn DriveSource, options: FormatOptions) -> Result<NewPool> {
    options.code.map_or(Ok(()), |(k, m)| check_code(k, m))?;
    let drives = open_all(source, &options).await?;
    let mut rng = rng(&options);
    let pool: u128 = rng.random();
    let records: Vec<_> = (0..)
        .zip(&drives)
        .map(|(id, found)| record(found, id, &options, &mut rng))
        .collect();
    let (k, m) = options.code.unwrap_or_else(|| default_code(&records));
    if drives.len() < k + m {
        return Err(invalid(format!(
            "a {k}+{m} pool needs {} drives, and {} were named",
            k + m,
            drives.len()
        )));
    }
    let mut root = Root {
        pool: pool.to_le_bytes().to_vec(),
        data_shards: k as u32,
        parity_shards: m as u32,
        drives: records,
        next_drive: drives.len() as u32,
        ..Root::default()
    };
    set_domain_limit(&mut root);
    let zone_bytes = drives
        .iter()
        .map(|found| found.geometry.zone_bytes)
        .min()
        .unwrap_or(0);
    if root.to_blocks().len() as u64 > zone_bytes / 2 {
        return Err(invalid(format!(
            "zones of {zone_bytes} bytes are too small for the table of {} drives",
            drives.len()
        )));
    }
    try_join_all(drives.iter().zip(&root.drives).map(|(found, record)| {
        label(
            found,
            Root {
                drive_uid: record.uid,
                ..root.clone()
            },
        )
    }))
    .await?;
    let sizes = root
        .drives
        .iter()
        .map(|drive| u64::from(drive.zones) * drive.zone_bytes);
    let drive_bytes = sizes.sum();
    let segments = Sizing::new(k, m, root.drives).segments(root.has_domain_limit);
    Ok(NewPool {
        pool_id: PoolId(pool),
        data_shards: k,
        parity_shards: m,
        survives_domain: root.has_domain_limit,
        capacity_bytes: capacity_bytes(segments, k, zone_bytes, SHARD_BYTES_MAX),
        drive_bytes,
    })
}

pub async fn format_spare(source: &dyn DriveSource, options: FormatOptions) -> Result<()> {
    let drives = open_all(source, &options).await?;
    let mut rng = rng(&options);
    let labels = drives.iter().map(|found| {
        let record = record(found, 0, &options, &mut rng);
        label(
            found,
            Root {
                drive_uid: record.uid,
                drives: vec![record],
                ..Root::default()
            },
        )
    });
    try_join_all(labels.collect::<Vec<_>>()).await.map(drop)
}
