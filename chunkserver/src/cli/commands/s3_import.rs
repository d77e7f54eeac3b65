//! `s3-import`: copy buckets from any S3 server, with their history.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use chunkserver::s3::{Finding, FindingKind, ImportTotals, Importer, Pass};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::s3_access;
use crate::cli::output::{self, Format, printable};
use crate::cli::process::Stop;
use crate::cli::progress;
use crate::cli::units::size;
use crate::cli::usage::Usage;

const PASS_PAUSE: Duration = Duration::from_secs(2);
const BAR_INTERVAL: Duration = Duration::from_millis(200);
/// Without a terminal, a line tells of the progress this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);
/// So many findings are remembered, so that the next pass does not print them again.
const REMEMBERED_MAX: usize = 10_000;

#[derive(clap::Args)]
#[command(
    after_help = "The source's key is read from SOURCE_ACCESS_KEY_ID and SOURCE_SECRET_ACCESS_KEY, and the \
                  destination's from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. SOURCE_CA_BUNDLE and \
                  AWS_CA_BUNDLE name files with the certificates to trust."
)]
pub(super) struct Args {
    /// The S3 server to read, which is never changed
    #[arg(long, value_name = "URL")]
    from: String,
    /// The S3 address of the node or gateway to write to
    #[arg(long, value_name = "URL")]
    to: String,
    /// Take only the buckets that match, such as 'backup-*'; may be repeated [default: all]
    #[arg(long = "bucket", value_name = "PATTERN")]
    buckets: Vec<String>,
    /// Repeat until SIGINT or SIGTERM, and then make one last pass
    #[arg(long)]
    follow: bool,
    /// Remove the unlocked versions that came from the source, and that it no longer has
    #[arg(long)]
    delete: bool,
    /// Compare both sides with all their bytes, and change nothing
    #[arg(long, conflicts_with_all = ["follow", "delete"])]
    verify: bool,
    /// How many keys to copy at once
    #[arg(long, default_value = "32", value_name = "N")]
    jobs: NonZeroUsize,
    #[command(flatten)]
    format: Format,
}

struct Run {
    importer: Importer,
    format: Format,
    bar: ProgressBar,
    printed: Mutex<HashSet<Finding>>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let source = s3_access::from_environment(&args.from, "SOURCE", "the source", None)?;
    let destination = s3_access::from_environment(&args.to, "AWS", "the destination", None)?;
    let importer = Importer::new(&source, &destination);
    let importer =
        (args.buckets.iter()).fold(importer, |importer, pattern| importer?.bucket(pattern));
    let importer = importer.map_err(|error| Usage(error.to_string()))?;
    let run = Run {
        importer: importer.delete(args.delete).jobs(args.jobs),
        format: args.format,
        bar: progress::spinner("s3-import"),
        printed: Mutex::default(),
    };
    let mut stop = Stop::listen()?;
    if args.follow {
        tokio::select! {
            biased;
            () = stop.requested() => run.note("making the last pass; interrupt again to stop at once"),
            failed = run.follow() => return failed,
        }
    }
    let totals = tokio::select! {
        biased;
        () = stop.requested() => bail!("interrupted; the same command goes on from here"),
        totals = run.pass(if args.verify { Pass::Verify } else { Pass::Last }) => totals?,
    };
    run.bar.finish_and_clear();
    args.format.print(&totals, describe(&totals, args.verify))?;
    ensure!(totals.differences == 0, "the two sides differ; see above");
    ensure!(
        totals.not_carried == 0,
        "not all has been carried over; see above"
    );
    Ok(())
}

fn describe(totals: &ImportTotals, is_verifying: bool) -> String {
    let mut text = format!("buckets: {}; versions: {}", totals.buckets, totals.versions);
    if is_verifying {
        return format!(
            "{text}; compared: {}; differences: {}",
            size(totals.bytes),
            totals.differences
        );
    }
    text += &format!("; copied: {} ({} sent)", totals.copied, size(totals.bytes));
    for (name, count) in [
        ("updated", totals.updated),
        ("dropped by the source", totals.dropped),
        ("deleted", totals.deleted),
        ("not carried over", totals.not_carried),
    ] {
        if count > 0 {
            text += &format!("; {name}: {count}");
        }
    }
    text
}

fn line_of(finding: &Finding) -> String {
    let kind = match finding.kind {
        FindingKind::NotCarried => "not carried over",
        FindingKind::Dropped => "dropped",
        FindingKind::Deleted => "deleted",
        _ => "differs",
    };
    let mut name = format!("s3://{}", finding.bucket);
    name.extend(finding.key.iter().map(|key| format!("/{key}")));
    name.extend(
        finding
            .version_id
            .iter()
            .map(|id| format!("?versionId={id}")),
    );
    printable(&format!("{kind}: {name}: {}", finding.message))
}

impl Run {
    fn note(&self, text: impl std::fmt::Display) {
        self.bar.suspend(|| output::note(text));
    }

    /// Returns only if the first pass cannot begin.
    async fn follow(&self) -> Result<()> {
        for number in 1_u64.. {
            match self.pass(Pass::Interim).await {
                Ok(totals)
                    if number == 1 || totals.copied + totals.updated + totals.deleted > 0 =>
                {
                    self.note(format_args!("pass {number}: {}", describe(&totals, false)));
                }
                Ok(_) => {}
                Err(error) if number == 1 => return Err(error),
                Err(error) => self.note(format_args!("pass {number}: {error}")),
            }
            sleep(PASS_PAUSE).await;
        }
        unreachable!("the numbers do not run out")
    }

    async fn pass(&self, pass: Pass) -> Result<ImportTotals> {
        let print = |finding: Finding| {
            let mut printed = self.printed.lock();
            if pass == Pass::Interim && printed.contains(&finding) {
                return;
            }
            // An import must not end because nobody reads its output. Its exit status still tells.
            let _ = self
                .bar
                .suspend(|| self.format.print(&finding, line_of(&finding)));
            if pass == Pass::Interim && printed.len() < REMEMBERED_MAX {
                printed.insert(finding);
            }
        };
        tokio::select! {
            biased;
            totals = self.importer.pass(pass, &print) => Ok(totals?),
            () = self.show_progress(pass == Pass::Verify) => unreachable!("it never ends"),
        }
    }

    async fn show_progress(&self, is_verifying: bool) {
        let mut last_line = Instant::now();
        loop {
            sleep(BAR_INTERVAL).await;
            let text = describe(&self.importer.totals(), is_verifying);
            if !self.bar.is_hidden() {
                self.bar.set_prefix(text);
            } else if last_line.elapsed() >= LINE_INTERVAL {
                output::note(format_args!("so far: {text}"));
                last_line = Instant::now();
            }
        }
    }
}
