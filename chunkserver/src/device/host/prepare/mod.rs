//! What comes before formatting: checking every drive, then laying out the emulated ones.

mod check;
mod emulation;
mod foreign;
mod room;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use emulation::Emulation;

use super::{emulated::Emulated, identity::directory, label::Geometry, medium::Medium};
use crate::device::{AlignedBuf, DeviceError};
use crate::{Error, ErrorKind, Result};

/// What [`Paths::prepare`](super::Paths::prepare) made. Dropping it keeps everything.
#[derive(Debug)]
pub struct Prepared {
    created: Vec<PathBuf>,
}

impl Prepared {
    /// Removes the files that were created, for when formatting them has failed.
    pub fn undo(self) {
        for path in self.created {
            if let Err(cause) = fs::remove_file(&path) {
                tracing::warn!(?path, %cause, "cannot remove an unformatted drive file");
            }
        }
    }
}

/// What a drive that has passed its checks needs. One that exists stays locked.
enum Plan {
    Create(Geometry),
    Reuse {
        medium: Medium,
        /// Where to erase other data's signatures, so that nothing mounts or assembles it again.
        wipe: Vec<std::ops::Range<u64>>,
        lay_out: Option<Geometry>,
    },
}

fn plan_all(
    paths: &[PathBuf],
    emulation: Option<Emulation>,
    force: bool,
) -> Result<Vec<(&Path, Plan)>> {
    emulation.map(Emulation::validate).transpose()?;
    check::named_once(paths)?;
    let plan = |path| Ok((path, check::plan(path, emulation, force)?));
    paths.iter().map(PathBuf::as_path).map(plan).collect()
}

pub(super) fn check(paths: &[PathBuf], emulation: Option<Emulation>, force: bool) -> Result<()> {
    plan_all(paths, emulation, force).map(drop)
}

pub(super) fn prepare(
    paths: &[PathBuf],
    emulation: Option<Emulation>,
    force: bool,
) -> Result<Prepared> {
    let mut plans = plan_all(paths, emulation, force)?;
    // What can be undone goes first.
    plans.sort_by_key(|(_, plan)| !matches!(plan, Plan::Create(_)));
    let mut prepared = Prepared {
        created: Vec::new(),
    };
    for (path, plan) in &plans {
        if let Err(cause) = apply(path, plan, &mut prepared) {
            prepared.undo();
            let cause = explain(cause, plan);
            let message = format!("cannot prepare {}: {cause}", path.display());
            return Err(Error::new(ErrorKind::Io, message).caused_by(cause));
        }
    }
    let paths = plans.iter().map(|&(path, _)| path);
    room::warn_if_outgrown(paths);
    Ok(prepared)
}

fn explain(error: io::Error, plan: &Plan) -> String {
    let geometry = match plan {
        Plan::Create(geometry) => Some(geometry),
        Plan::Reuse { lay_out, .. } => lay_out.as_ref(),
    };
    match geometry.filter(|_| error.kind() == io::ErrorKind::FileTooLarge) {
        Some(geometry) => format!(
            "{} zones of {} bytes need a file of {} bytes, which is more than its filesystem or \
             `ulimit -f` allows (ext4 stops at 16 TiB); lower --zones or --zone-size, or use a \
             filesystem such as XFS",
            geometry.zones,
            geometry.zone_bytes,
            geometry.total_bytes()
        ),
        None => DeviceError::from(error).to_string(),
    }
}

fn apply(path: &Path, plan: &Plan, prepared: &mut Prepared) -> io::Result<()> {
    match plan {
        Plan::Create(geometry) => {
            let medium = Medium::create(path)?;
            prepared.created.push(path.into());
            Emulated::lay_out(&medium, *geometry)?;
            File::open(directory(path))?.sync_all()
        }
        Plan::Reuse {
            medium,
            wipe,
            lay_out,
        } => {
            for range in wipe {
                let mut zeros = AlignedBuf::new((range.end - range.start) as usize);
                zeros.fill(0);
                medium.file.write_all_at(&zeros, range.start)?;
            }
            match lay_out {
                Some(geometry) => Emulated::lay_out(medium, *geometry),
                None => medium.file.sync_data(),
            }
        }
    }
}
