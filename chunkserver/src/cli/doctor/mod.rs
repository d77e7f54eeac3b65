//! `doctor`: finds what in the host holds a pool back.
//!
//! [`host`] reads facts, [`survey`] gathers those that concern the pool, and [`checks`] judges them.

mod activity;
mod checks;
mod finding;
mod host;
mod report;
mod server;
mod survey;
#[cfg(test)]
mod tests;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::Status;
use chunkserver::device::Engine;

use crate::cli::config::Config;
use crate::cli::output::Format;
use crate::cli::{progress, units};
use finding::{Finding, Severity};
use host::process::{self, Process};
use host::sysroot::Sysroot;
use server::{Answer, ServerArgs};
use survey::Survey;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pool's drives [default: the configuration's, else the server's, else every disk]
    #[arg(value_name = "DRIVE")]
    drives: Vec<PathBuf>,
    /// Take the drives, the memory budget and the server's address from this file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read /proc, /sys and /dev under this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    sysroot: PathBuf,
    /// How long to watch the counters
    #[arg(long, value_name = "DURATION", default_value = "2s")]
    #[arg(value_parser = units::parse_duration)]
    interval: Duration,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let findings = diagnose(&args).await?;
    args.format.print(&findings, report::text(&findings))?;
    let failed = findings.iter().any(|f| f.severity == Severity::Fail);
    Ok(ExitCode::from(u8::from(failed)))
}

async fn diagnose(args: &Args) -> Result<Vec<Finding>> {
    let dir = (args.sysroot.canonicalize())
        .with_context(|| format!("cannot open the sysroot {}", args.sysroot.display()))?;
    let root = Sysroot::new(&dir);
    ensure!(
        root.exists("/proc") || root.exists("/sys"),
        "{} holds neither proc nor sys; give --sysroot the directory above them",
        dir.display()
    );
    let config = args.config.as_deref().map(Config::load).transpose()?;
    let config = config.unwrap_or_default();
    let drives = named_drives(args, &config, &root, &dir)?;

    let spinner = progress::spinner("watching the host");
    let (client, answer) = args.server.ask(&config, root.is_live()).await;
    let servers = process::servers(&root);
    let mut survey = Survey::take(root, drives, answer, servers);
    survey.configured_budget_bytes = config.memory_budget.map(|size| size.0);
    survey.engine = config.engine.unwrap_or_default();
    if !args.interval.is_zero() && (survey.root.is_live() || client.is_some()) {
        tokio::time::sleep(args.interval).await;
        survey.advance(server::ask_again(client).await);
    }
    spinner.finish_and_clear();
    Ok(checks::all(&survey))
}

/// The drives on the command line, or else in the configuration, as the host sees them.
fn named_drives(args: &Args, config: &Config, root: &Sysroot, dir: &Path) -> Result<Vec<PathBuf>> {
    let mut patterns = args.drives.clone();
    if patterns.is_empty() {
        patterns.extend(config.drives.iter().map(PathBuf::from));
    }
    let mut drives = Vec::new();
    for pattern in patterns {
        let pattern = path::absolute(&pattern)
            .with_context(|| format!("{pattern:?} is not the path of a drive"))?;
        // A shell completes paths with the sysroot in front.
        let inside = Path::new("/").join(pattern.strip_prefix(dir).unwrap_or(&pattern));
        drives.extend(root.expand(&inside));
    }
    Ok(drives)
}

/// Logs what is wrong with the host of this process's pool, as far as that shows without load.
pub(crate) fn log_static_findings(status: &Status, engine: Engine) {
    let root = Sysroot::new("/");
    let this = Process::read(&root, std::process::id());
    let answer = Answer::local(status.clone());
    let mut survey = Survey::take(root, Vec::new(), answer, this.into_iter().collect());
    survey.engine = engine;
    for finding in checks::at_rest(&survey) {
        if finding.severity != Severity::Ok {
            tracing::warn!(
                check = finding.check,
                subject = finding.subject,
                serial = finding.serial,
                domain = finding.domain,
                evidence = finding.evidence,
                advice = finding.advice,
                "the host needs attention"
            );
        }
    }
}
