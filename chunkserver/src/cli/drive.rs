//! `drive`: change the drives of a running server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use chunkserver::{Client, DriveId, DriveState, DriveStatus, Status};
use serde_json::json;

use super::admin::follow;
use crate::cli_common::connection::Connection;
use crate::cli_common::output::{self, Format, printable};
use crate::cli_common::units::size;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    change: Change,
    /// Wait until all data has moved
    #[arg(long, global = true)]
    wait: bool,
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

/// What a change has done.
struct Done {
    /// The drive that is new, or else the one that changed.
    id: DriveId,
    text: String,
    /// The drive that is on its way out.
    leaving: Option<DriveId>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let before = client.status().await?;
    let Done {
        id,
        mut text,
        leaving,
    } = args.change.apply(&client, &before).await?;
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
    let may_pull = leaving.map(|id| {
        after
            .drives
            .iter()
            .all(|drive| drive.id != id || drive.state == DriveState::Failed)
    });
    if let Some(old) = before.drives.iter().find(|drive| Some(drive.id) == leaving) {
        let verdict = if may_pull == Some(true) {
            "may be pulled"
        } else {
            "must stay until it has left the pool"
        };
        text += &format!("\n{} {verdict}", describe(old));
    }
    args.format.print(
        &json!({ "id": id, "finished": args.wait, "may_pull": may_pull }),
        text,
    )
}

impl Change {
    async fn apply(&self, client: &Client, status: &Status) -> Result<Done> {
        let (id, leaving, text) = match self {
            Self::Add { path } => {
                let new = client.add_drive(&for_server(path)?).await?;
                (new, None, format!("added drive {new}"))
            }
            Self::Replace { drive, path } => {
                let old = find(status, drive)?;
                let new = client.replace_drive(old, &for_server(path)?).await?;
                (
                    new,
                    Some(old),
                    format!("drive {new} takes the place of drive {old}"),
                )
            }
            Self::Drain { drive } => {
                let id = find(status, drive)?;
                client.drain_drive(id).await?;
                (
                    id,
                    Some(id),
                    format!("drive {id} is marked to leave the pool"),
                )
            }
            Self::Cancel { drive } => {
                let id = find(status, drive)?;
                client.cancel_drain(id).await?;
                (id, None, format!("drive {id} stays in the pool"))
            }
            Self::Label { drive, domain } => {
                let (id, domain) = (find(status, drive)?, domain.trim());
                client.label_drive(id, domain).await?;
                (id, None, format!("drive {id} has the domain {domain:?}"))
            }
            Self::Fail { drive } => {
                let id = find(status, drive)?;
                client.fail_drive(id).await?;
                (id, Some(id), format!("drive {id} is marked failed"))
            }
        };
        Ok(Done { id, text, leaving })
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
    let resolve = |path: &str| {
        std::fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .ok()
    };
    let path = resolve(name);
    let is_named = |drive: &&DriveStatus| {
        !name.is_empty()
            && (drive.serial.eq_ignore_ascii_case(name)
                || (path.is_some() && resolve(&drive.path) == path))
    };
    match (
        &status.drives.iter().filter(is_named).collect::<Vec<_>>()[..],
        id,
    ) {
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
    for advice in status
        .advice
        .iter()
        .filter(|advice| is_about_it(&advice.subject))
    {
        output::note(printable(&format!(
            "warning: {}: {}; {}",
            advice.subject, advice.problem, advice.action
        )));
    }
    let used = status
        .drives
        .iter()
        .map(|drive| drive.zone_bytes)
        .min()
        .unwrap_or(0);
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
    let path = std::path::absolute(path)?;
    let text = path.to_str().map(String::from);
    text.with_context(|| {
        format!(
            "{} is not UTF-8; link it under another name",
            path.display()
        )
    })
}
