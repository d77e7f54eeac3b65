//! `salvage`: copy every readable chunk and S3 object into a directory, with a manifest.

mod names;

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use chunkserver::offline::Salvage;
use chunkserver::s3::{Salvaged, for_each_salvaged};
use chunkserver::{Error, ErrorKind, Salvageable};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use names::Names;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::admin;
use super::offline::Drives;
use super::record::Record;
use crate::cli::output::Format;
use crate::cli::{process, progress, units};

const MANIFEST: &str = "manifest.jsonl";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The directory to fill; it is created for you alone, and nothing in it is overwritten
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    drives: Drives,
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Serialize)]
struct Report {
    salvaged_chunks: u64,
    salvaged_bytes: u64,
    lost_chunks: Vec<String>,
    /// False if chunks may be missing, be at an earlier version, or have been deleted.
    exact: bool,
    manifest: String,
}

/// A line of the manifest.
#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    chunk: Record<'a>,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    /// The name of the copy.
    File(String),
    /// Why the drives could not supply the chunk.
    Error(String),
}

pub(super) async fn run(args: Args) -> Result<()> {
    let doubt = "the index or part of the log could not be used, so chunks may be missing \
                 without being named, a chunk may be at an earlier version, and deleted chunks may \
                 have come back; name every drive that still works";
    let (paths, tools) = args.drives.with_tools()?;
    let search = Salvage::open_with(paths, &tools);
    save(search, doubt, &args.to, args.format).await
}

/// Copies out all that a `search` finds. If that is not exact, it then fails and gives `doubt`.
pub(super) async fn save(
    search: impl Future<Output = chunkserver::Result<impl Salvageable>>,
    doubt: &str,
    directory: &Path,
    format: Format,
) -> Result<()> {
    let manifest = directory.join(MANIFEST);
    ensure!(
        !manifest.exists(),
        "{} already exists; choose another directory for --to",
        manifest.display()
    );
    let spinner = progress::spinner("looking for chunks");
    let salvage = search.await?;
    drop(spinner);
    let report = process::interruptible(copy_all(&salvage, directory, &manifest))
        .await
        .with_context(|| format!("salvage to {} stopped", directory.display()))?;
    let text = format!(
        "salvaged chunks  {}, holding {}\nmanifest         {}\nexact            {}\n{}",
        report.salvaged_chunks,
        units::size(report.salvaged_bytes),
        report.manifest,
        if report.exact { "yes" } else { "no" },
        admin::lost_chunks(&report.lost_chunks),
    );
    let printed = format.print(&report, text);
    let lost = report.lost_chunks.len();
    let mut problems = Vec::new();
    if lost > 0 {
        problems.push(format!(
            "chunks that could not be read: {lost}; the manifest says why"
        ));
    }
    if !report.exact {
        problems.push(format!("the copy is not exact: {doubt}"));
    }
    ensure!(problems.is_empty(), "{}", problems.join("; and "));
    printed
}

async fn copy_all(salvage: &dyn Salvageable, directory: &Path, manifest: &Path) -> Result<Report> {
    let mut report = Report {
        exact: salvage.is_exact(),
        manifest: manifest.display().to_string(),
        ..Report::default()
    };
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700).create(directory)?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let mut manifest = options.open(manifest)?;
    let bar = progress::bytes("salvage", None);
    let mut names = Names::default();
    let save = async |found: Salvaged| {
        let chunk = &found.chunk;
        // Only its owner may read a temporary file, and it keeps that mode under its final name.
        let draft = NamedTempFile::with_prefix_in(".chunkserver-", directory)?;
        let outcome = match copy(salvage, &found, draft.as_file(), &bar).await? {
            Ok(()) => {
                report.salvaged_chunks += 1;
                report.salvaged_bytes += chunk.length;
                Outcome::File(keep(draft, directory, || names.next(&chunk.key))?)
            }
            Err(error) => {
                report.lost_chunks.push(chunk.key.clone());
                Outcome::Error(error.to_string())
            }
        };
        let entry = Entry {
            chunk: chunk.into(),
            outcome: &outcome,
        };
        manifest.write_all((serde_json::to_string(&entry)? + "\n").as_bytes())?;
        anyhow::Ok(())
    };
    for_each_salvaged(salvage, save).await?;
    // The drives may be wiped next.
    rustix::fs::syncfs(&manifest)?;
    Ok(report)
}

/// The outer error is the destination's and ends the run. The inner one costs only this chunk.
async fn copy(
    salvage: &dyn Salvageable,
    Salvaged { chunk, pieces, .. }: &Salvaged,
    mut file: &File,
    bar: &ProgressBar,
) -> io::Result<chunkserver::Result<()>> {
    let missing = || Error::new(ErrorKind::DataLoss, "a part of the object was not found");
    let mut download = stream::iter(pieces)
        .map(|piece| piece.as_ref().map(|p| salvage.read(p)).ok_or_else(missing))
        .try_flatten();
    loop {
        match download.try_next().await {
            Ok(Some(piece)) => {
                file.write_all(&piece)?;
                bar.inc(piece.len() as u64);
            }
            Ok(None) => return file.set_modified(chunk.modified).map(Ok),
            Err(error) => return Ok(Err(error)),
        }
    }
}

/// Gives the draft the first name that no file has.
fn keep(
    mut draft: NamedTempFile,
    directory: &Path,
    mut next_name: impl FnMut() -> String,
) -> io::Result<String> {
    loop {
        let name = next_name();
        match draft.persist_noclobber(directory.join(&name)) {
            Ok(_) => return Ok(name),
            Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => draft = taken.file,
            Err(failed) => return Err(failed.error),
        }
    }
}
