//! `check` and `recover`, which work on the drives of a stopped server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use chunkserver::device::Paths;
use chunkserver::offline;

use super::admin;
use crate::cli::config::Config;
use crate::cli::output::{self, Format};
use crate::cli::progress;
use crate::cli::usage::Usage;

/// The drives of a pool, named or taken from the server's configuration.
#[derive(clap::Args)]
pub(super) struct Drives {
    /// The pool's drives: paths or glob patterns, in any order
    #[arg(required_unless_present = "config", value_name = "DRIVE")]
    drives: Vec<String>,
    /// Take the drives from this configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Drives {
    pub(super) fn paths(&self) -> Result<Paths> {
        let flags = Config {
            drives: self.drives.clone(),
            ..Config::default()
        };
        flags.over_file(self.config.as_deref())?.paths()
    }
}

#[derive(clap::Args)]
pub(super) struct CheckArgs {
    #[command(flatten)]
    drives: Drives,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn check(args: CheckArgs) -> Result<()> {
    let spinner = progress::spinner("checking");
    let report = offline::check(args.drives.paths()?).await?;
    drop(spinner);
    let advice = "start the server, and run `chunkserver scrub --wait` to repair them";
    admin::conclude(report, args.format, advice)
}

#[derive(clap::Args)]
pub(super) struct RecoverArgs {
    /// Give up whatever the named drives cannot supply
    #[arg(long)]
    accept_loss: bool,
    /// List what --accept-loss would give up, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    drives: Drives,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn recover(args: RecoverArgs) -> Result<()> {
    let warning = "recover gives up data, so it needs --accept-loss; first reattach \
                   every drive that still works, see the cost with --dry-run, and copy out what \
                   you can with `salvage`";
    ensure!(args.accept_loss || args.dry_run, Usage(warning.into()));
    let spinner = progress::spinner("recovering");
    let (mut report, outcome) = if args.dry_run {
        (
            offline::assess_loss(args.drives.paths()?).await?,
            "nothing was changed; --accept-loss gives this up",
        )
    } else {
        (
            offline::accept_loss(args.drives.paths()?).await?,
            "the pool can be served again",
        )
    };
    drop(spinner);
    admin::name_objects(&mut report.lost_chunks);
    if report.index_rebuilt {
        output::note(
            "warning: no checkpoint could be read, so the index was rebuilt from the stripes; \
             a chunk whose record is lost too cannot be listed, and deleted ones may have come back",
        );
    }
    if report.last_writes_unknown {
        output::note(
            "warning: the end of the log could not be read, so the last puts, appends and \
             deletes may be undone, even if they were acknowledged",
        );
    }
    if report.lost_entries > 0 && !report.index_rebuilt {
        output::note(
            "warning: the lost entries were acknowledged puts, appends or deletes of unknown keys; \
             those keys are as they were before",
        );
    }
    for bucket in &report.disabled_rules {
        output::note(format!(
            "warning: the recovery disables the lifecycle rules of s3://{bucket}; check the rules \
             and the bucket's versions, and then put the rules again"
        ));
    }
    let entries = match report.lost_entries {
        count if report.index_rebuilt => {
            format!("about {count}: their chunks are given up too, and cannot be named")
        }
        count if report.last_writes_unknown => format!("{count}, and maybe the last ones"),
        count => count.to_string(),
    };
    let text = format!(
        "lost drives      {:?}\nlost entries     {entries}\nS3 repairs       {}\n{}\n{outcome}",
        report.lost_drives,
        report.repaired_records,
        admin::lost_chunks(&report.lost_chunks),
    );
    args.format.print(&report, text)
}
