//! `drive`: change the drives of a running server.

use std::fs::canonicalize;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{DriveChange, DriveId, DriveState, DriveStatus, OnLoss, Status};
use serde_json::json;

use super::admin::follow;
use super::status::one_line;
use crate::cli::connection::Connection;
use crate::cli::output::{self, Format, printable};
use crate::cli::units::size;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    change: Change,
    /// Wait until all data has moved
    #[arg(long, global = true)]
    wait: bool,
    /// Go ahead even if that gives up chunks, or the limit on a stripe's shards in one failure domain
    #[arg(long, global = true)]
    accept_loss: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Add a spare to the pool
    Add {
        /// A drive labelled by `format --spare`, as the server sees it
        path: PathBuf,
    },
    /// Move a drive's data to a spare, and take the old drive out of the pool
    Replace {
        /// The old drive: its id, serial number or path in `status`
        drive: String,
        /// A drive labelled by `format --spare`, as the server sees it
        path: PathBuf,
    },
    /// Move a drive's data to the other drives, and take it out of the pool
    Drain {
        /// Its id, serial number or path in `status`
        drive: String,
    },
    /// Keep a drive that is being drained or replaced; a replacement stays in the pool
    Cancel {
        /// Its id, serial number or path in `status`
        drive: String,
    },
    /// Put a drive in a failure domain, and limit the shards of a stripe in each domain
    Label {
        /// Its id, serial number or path in `status`
        drive: String,
        /// Such as its shelf; empty for none
        domain: String,
    },
    /// Stop using a drive at once, and rebuild its data from parity
    Fail {
        /// Its id, serial number or path in `status`
        drive: String,
    },
}

/// What becomes of a drive that is on its way out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Departure {
    InUse,
    FailedAndNeeded,
    Failed,
    LeftUnerased,
    Erased,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let before = client.status().await?;
    let change = args.change.resolve(&before)?;
    let on_loss = OnLoss::accept_if(args.accept_loss);
    let id = client.change_drive(change.clone(), on_loss).await?;
    let (mut text, leaving) = outcome(&change, id);
    if args.wait {
        let rebuilt = client.wait_for_rebuild();
        follow(&client, "rebuild", |status| status.rebuild, rebuilt)
            .await
            .with_context(|| format!("{text}, but the wait for the rebuild failed"))?;
    }
    let after = client.status().await?;
    if before.drives.iter().all(|drive| drive.id != id) {
        warn_about_new_drive(&after, id);
    }
    text += if args.wait {
        "; nothing is left to move"
    } else {
        "; `chunkserver status` shows data that is still to move"
    };
    let old = before.drives.iter().find(|drive| Some(drive.id) == leaving);
    let departure = old.map(|old| Departure::of(old.id, &after));
    if let Some((old, departure)) = old.zip(departure) {
        text += &format!("\n{} {}", describe(old), departure.text());
    }
    let result = json!({
        "id": id,
        "finished": args.wait,
        "may_pull": departure.map(Departure::allows_pulling),
        "erased": departure.map(|departure| departure == Departure::Erased),
    });
    args.format.print(&result, text)?;
    ensure!(
        !args.wait || after.lost_chunks == 0,
        "{} chunks are beyond repair; `chunkserver ls --lost` lists them",
        after.lost_chunks
    );
    Ok(())
}

impl Change {
    fn resolve(&self, status: &Status) -> Result<DriveChange> {
        Ok(match self {
            Self::Add { path } => DriveChange::Add(for_server(path)?),
            Self::Replace { drive, path } => {
                DriveChange::Replace(find(status, drive)?, for_server(path)?)
            }
            Self::Drain { drive } => DriveChange::Drain(find(status, drive)?),
            Self::Cancel { drive } => DriveChange::Cancel(find(status, drive)?),
            Self::Label { drive, domain } => {
                DriveChange::Label(find(status, drive)?, domain.trim().into())
            }
            Self::Fail { drive } => DriveChange::Fail(find(status, drive)?),
        })
    }
}

/// What a change has done that returned `id`, and which drive is now on its way out.
fn outcome(change: &DriveChange, id: DriveId) -> (String, Option<DriveId>) {
    match change {
        DriveChange::Replace(old, _) => (
            format!("drive {id} takes the place of drive {old}"),
            Some(*old),
        ),
        DriveChange::Drain(_) => (format!("drive {id} is marked to leave the pool"), Some(id)),
        DriveChange::Cancel(_) => (format!("drive {id} stays in the pool"), None),
        DriveChange::Label(_, domain) => (format!("drive {id} has the domain {domain:?}"), None),
        DriveChange::Fail(_) => (format!("drive {id} is marked failed"), Some(id)),
        _ => (format!("added drive {id}"), None),
    }
}

impl Departure {
    fn of(id: DriveId, status: &Status) -> Self {
        let drive = status.drives.iter().find(|drive| drive.id == id);
        match drive.map(|drive| drive.state) {
            None if status.erased_drives.contains(&id) => Self::Erased,
            None => Self::LeftUnerased,
            Some(DriveState::Failed) if status.needs_failed_drives => Self::FailedAndNeeded,
            Some(DriveState::Failed) => Self::Failed,
            Some(_) => Self::InUse,
        }
    }

    fn allows_pulling(self) -> bool {
        !matches!(self, Self::InUse | Self::FailedAndNeeded)
    }

    fn text(self) -> &'static str {
        match self {
            Self::InUse => "must stay until it has left the pool",
            Self::FailedAndNeeded => {
                "may hold the only copy of some data; keep it attached, or attach it again"
            }
            Self::Failed => {
                "may be pulled, but still holds data; it is erased if it stays until it has left \
                 the pool"
            }
            Self::LeftUnerased => {
                "may be pulled, but was not erased; `chunkserver status` says why"
            }
            Self::Erased => "has been erased, and may be pulled",
        }
    }
}

/// The drive that an id, a serial number or a path names. A number is an id unless only a serial
/// number matches it.
fn find(status: &Status, name: &str) -> Result<DriveId> {
    let name = name.trim();
    let id = name.parse::<DriveId>().ok();
    if let Some(drive) = status.drives.iter().find(|drive| Some(drive.id) == id) {
        return Ok(drive.id);
    }
    let resolve = |path: &str| canonicalize(path).or_else(|_| absolute(path)).ok();
    let path = resolve(name);
    let is_named = |drive: &&DriveStatus| {
        !name.is_empty()
            && (drive.serial.eq_ignore_ascii_case(name)
                || (path.is_some() && resolve(&drive.path) == path))
    };
    let named: Vec<_> = status.drives.iter().filter(is_named).collect();
    match (&named[..], id) {
        ([drive], _) => Ok(drive.id),
        // The server says that it has no such drive.
        ([], Some(id)) => Ok(id),
        ([], None) => bail!(
            "no drive has the id, serial number or path {name:?}; `chunkserver status` lists them"
        ),
        (drives, _) => {
            let names: Vec<_> = drives.iter().map(|drive| describe(drive)).collect();
            bail!("{name:?} fits {}; name one by its id", names.join(" and "))
        }
    }
}

fn describe(drive: &DriveStatus) -> String {
    let known = [
        ("", &drive.path),
        ("serial ", &drive.serial),
        ("domain ", &drive.domain),
    ];
    let known = known.iter().filter(|(_, text)| !text.is_empty());
    let known: Vec<_> = known
        .map(|(label, text)| format!("{label}{}", printable(text)))
        .collect();
    format!("drive {} ({})", drive.id, known.join(", "))
}

fn warn_about_new_drive(status: &Status, id: DriveId) {
    let Some(drive) = status.drives.iter().find(|drive| drive.id == id) else {
        return;
    };
    let is_about_it = |subject: &str| {
        subject.starts_with(&format!("drive {id} "))
            || (subject == "failure domains" && drive.domain.is_empty())
    };
    for advice in status.advice.iter().filter(|a| is_about_it(&a.subject)) {
        output::note(printable(&format!("warning: {}", one_line(advice))));
    }
    let zone_sizes = status.drives.iter().map(|drive| drive.zone_bytes);
    let used = zone_sizes.min().unwrap_or(0);
    if used < drive.zone_bytes / 100 * 95 {
        let zones = u64::from(drive.zones);
        output::note(format_args!(
            "warning: drive {id} has zones of {} and the pool's have {}, so only {} of its {} will be used",
            size(drive.zone_bytes),
            size(used),
            size(zones * used),
            size(zones * drive.zone_bytes),
        ));
    }
}

/// The server has a working directory of its own.
fn for_server(path: &Path) -> Result<String> {
    let path = absolute(path)?;
    let text = path.to_str().map(String::from);
    let shown = path.display();
    text.with_context(|| format!("{shown} is not UTF-8; link it under another name"))
}
