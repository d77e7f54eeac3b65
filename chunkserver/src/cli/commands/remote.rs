//! `remote`: add, list and remove the servers that buckets are replicated to.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use chunkserver::s3::{BucketReplication, RemoteInfo};
use serde_json::json;

use super::s3_access;
use super::s3_key_flags::parse_name;
use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add a server; its key is read from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    Add {
        /// What replication rules give as their Role
        #[arg(value_parser = parse_name)]
        name: String,
        /// Where it serves S3, such as https://storage-2:7422
        url: String,
        /// Trust these certificates (PEM) for it [default: AWS_CA_BUNDLE, or else the system's]
        #[arg(long, value_name = "FILE")]
        remote_ca: Option<PathBuf>,
        /// Give the remote that has this name the new URL and key
        #[arg(long)]
        replace: bool,
    },
    /// List the remotes, and the backlog of each bucket that is replicated
    Ls,
    /// Remove a remote that no bucket is replicated to
    Rm {
        /// As `remote ls` shows it
        #[arg(value_parser = parse_name)]
        name: String,
    },
}

pub(super) async fn run(args: Args) -> Result<()> {
    let format = args.format;
    match &args.command {
        Command::Add {
            name,
            url,
            remote_ca,
            replace,
        } => {
            let access =
                s3_access::from_environment(url, "AWS", "the remote", remote_ca.as_deref())?;
            let text = format!(
                "the remote {name} is set, with the key {}",
                access.access_key
            );
            let result = json!({ "name": name, "url": url, "access_key": access.access_key });
            let client = args.connection.connect().await?;
            client.add_remote(name, access, *replace).await?;
            format.print(&result, text)
        }
        Command::Ls => {
            let remotes = args.connection.connect().await?.list_remotes().await?;
            let titles = ["REMOTE", "URL", "BUCKET", ">BACKLOG", ">AGE", "STATE"];
            format.print(
                &remotes,
                output::table(&titles, remotes.iter().flat_map(rows)),
            )
        }
        Command::Rm { name } => {
            args.connection.connect().await?.remove_remote(name).await?;
            format.print(
                &json!({ "name": name }),
                format!("removed the remote {name}"),
            )
        }
    }
}

fn rows(remote: &RemoteInfo) -> Vec<Vec<String>> {
    let start = vec![remote.name.clone(), remote.url.clone()];
    let row = |of: &BucketReplication| {
        let age = humantime::format_duration(Duration::from_secs(of.backlog_age_seconds));
        let state = match &of.error {
            Some(error) => error,
            None if of.is_scanning => "sending the earlier versions",
            None if of.backlog > 0 => "behind",
            None => "up to date",
        };
        let rest = [
            of.bucket.clone(),
            of.backlog.to_string(),
            age.to_string(),
            state.into(),
        ];
        [&start[..], &rest].concat()
    };
    match remote.buckets.is_empty() {
        true => vec![start.clone()],
        false => remote.buckets.iter().map(row).collect(),
    }
}
