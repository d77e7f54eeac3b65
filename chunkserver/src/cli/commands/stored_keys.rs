//! `key`: create, list and revoke the S3 keys of a pool or a cluster.

use std::time::SystemTime;

use anyhow::Result;
use chunkserver::Client;
use chunkserver::s3::{KeyInfo, KeyRole};
use serde::Serialize;

use super::s3_key_flags::{KeyFlags, make_output_private, parse_name, period_text};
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
    /// Make a key, and print its secret, which is never shown again
    Create {
        /// What policies and the audit log call the key; a name is never used twice
        #[arg(long, value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        flags: KeyFlags,
    },
    /// List the keys, with those of the server's keys file
    Ls,
    /// Revoke a key for good, at every gateway; it may be from a keys file
    Revoke {
        /// The key's access key, as `key ls` shows it
        access_key: String,
        /// Do so even if the server does not know it, as for a key in another server's file
        #[arg(long)]
        unknown: bool,
    },
}

/// A key as it is printed. One of which only the access key is known has no name and no role.
#[derive(Serialize)]
struct Shown {
    name: Option<String>,
    access_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret_key: Option<String>,
    role: Option<KeyRole>,
    buckets: Option<Vec<String>>,
    expires: Option<String>,
    retention_max: Option<String>,
    import: bool,
    state: String,
    revoked: Option<String>,
    source: &'static str,
}

impl From<KeyInfo> for Shown {
    fn from(key: KeyInfo) -> Self {
        let date = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
        let terms = key.terms.as_ref();
        Self {
            name: terms.map(|terms| terms.name.clone()),
            access_key: key.access_key,
            secret_key: None,
            role: terms.map(|terms| terms.role),
            buckets: terms.and_then(|terms| terms.buckets.clone()),
            expires: key.expires.map(date),
            retention_max: terms.and_then(|terms| terms.retention_max).map(period_text),
            import: terms.is_some_and(|terms| terms.may_import || terms.role == KeyRole::Admin),
            state: key.state.to_string(),
            revoked: key.revoked.map(date),
            source: if key.is_in_file { "file" } else { "store" },
        }
    }
}

impl Shown {
    const TITLES: [&str; 7] = [
        "name",
        "access key",
        "role",
        "buckets",
        "expires",
        "source",
        "state",
    ];

    fn row(&self) -> Vec<String> {
        let buckets = self.buckets.as_ref().map(|patterns| patterns.join(" "));
        vec![
            self.name.clone().unwrap_or_default(),
            self.access_key.clone(),
            self.role.map(|role| role.to_string()).unwrap_or_default(),
            buckets.unwrap_or_else(|| "*".into()),
            self.expires.clone().unwrap_or_else(|| "never".into()),
            self.source.into(),
            self.state.clone(),
        ]
    }
}

pub(super) async fn run(args: Args) -> Result<()> {
    match &args.command {
        Command::Create { name, flags } => create(&args, name, flags).await,
        Command::Ls => list(&args.connection.connect().await?, args.format).await,
        Command::Revoke {
            access_key,
            unknown,
        } => {
            let client = args.connection.connect().await?;
            let key = Shown::from(client.revoke_key(access_key.trim(), *unknown).await?);
            let name = key.name.as_ref().unwrap_or(&key.access_key);
            args.format.print(&key, format!("revoked {name}"))
        }
    }
}

async fn create(args: &Args, name: &str, flags: &KeyFlags) -> Result<()> {
    let terms = flags.terms(name)?;
    make_output_private()?;
    let client = args.connection.connect().await?;
    let key = client.create_key(terms, flags.expires).await?;
    if !key.is_served {
        output::note(format_args!(
            "warning: {} does not serve S3. If it is a node of a cluster, no gateway knows this \
             key; give a gateway as --server",
            args.connection.server
        ));
    }
    let mut text = format!(
        "access_key = {:?}\nsecret_key = {:?}",
        key.info.access_key, key.secret_key
    );
    let shown = Shown {
        secret_key: Some(key.secret_key),
        ..key.info.into()
    };
    text.extend(
        shown
            .expires
            .iter()
            .map(|date| format!("\nexpires = {date}")),
    );
    args.format.print(&shown, text)
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let keys = Vec::from_iter(client.list_keys().await?.into_iter().map(Shown::from));
    let table = output::table(&Shown::TITLES, keys.iter().map(Shown::row));
    format.print(&keys, table)
}
