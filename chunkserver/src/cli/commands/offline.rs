//! `check` and `recover`, which work on the drives of a stopped server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use chunkserver::device::Paths;
use chunkserver::offline::Tools;

use super::admin;
use crate::cli::builder::Builder;
use crate::cli::config::Config;
use crate::cli::config::value::Size;
use crate::cli::output::{self, Format};
use crate::cli::progress;
use crate::cli::usage::Usage;

/// The drives of a pool, named or taken from the server's configuration.
#[derive(clap::Args)]
pub(super) struct Drives {
    /// The pool's drives: paths or glob patterns, in any order
    #[arg(required_unless_present = "config", value_name = "DRIVE")]
    drives: Vec<String>,
    /// Take the drives and index_limit from this configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The most memory for the index [default: 1/4 of RAM]
    #[arg(long, value_name = "SIZE")]
    index_limit: Option<Size>,
    /// Where to keep what does not fit that memory [default: $TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

impl Drives {
    pub(super) fn with_tools(&self) -> Result<(Paths, Tools)> {
        let flags = Config {
            drives: self.drives.clone(),
            index_limit: self.index_limit,
            ..Config::default()
        };
        let config = flags.over_file(self.config.as_deref())?;
        let tools = Tools::new()
            .with(config.index_limit, |tools, limit| {
                tools.index_limit(limit.0)
            })
            .with(self.scratch.clone(), Tools::scratch);
        Ok((config.paths()?, tools))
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
    let (paths, tools) = args.drives.with_tools()?;
    let spinner = progress::spinner("checking");
    let report = tools.check(paths).await?;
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
    let (paths, tools) = args.drives.with_tools()?;
    let spinner = progress::spinner("recovering");
    let (mut report, outcome) = if args.dry_run {
        (
            tools.assess_loss(paths).await?,
            "nothing was changed; --accept-loss gives this up",
        )
    } else {
        (
            tools.accept_loss(paths).await?,
            "the pool can be served again",
        )
    };
    drop(spinner);
    admin::name_objects(&mut report.lost_chunks);
    if report.index_rebuilt {
        output::note(
            "warning: the index could not be read, so it was rebuilt from the stripes; a chunk \
             whose record is lost too is missing or older, and deleted ones may have come back",
        );
    } else if report.last_writes_unknown {
        output::note(
            "warning: the end of the log could not be read, so the last puts, appends and \
             deletes may be undone, even if they were acknowledged",
        );
    }
    if report.revived_chunks > 0 {
        output::note(format!(
            "warning: about {} deleted chunks are back",
            report.revived_chunks
        ));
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
    for bucket in &report.blocked_buckets {
        output::note(format!(
            "warning: the recovery blocks public access to s3://{bucket}; check its policy, which \
             may be an older one"
        ));
    }
    let entries = match report.lost_entries {
        0 if report.index_rebuilt => "none that are known".into(),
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
