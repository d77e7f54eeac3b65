//! `salvage`: copy every readable chunk and S3 object into a directory, with a manifest.

mod names;

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use chunkserver::Salvageable;
use chunkserver::offline::Salvage;
use chunkserver::s3::{SalvageReader, Salvaged, for_each_salvaged};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use names::Names;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::admin;
use super::offline::Drives;
use super::record::Record;
use crate::cli::output::{self, Format};
use crate::cli::{process, progress, units};

const MANIFEST: &str = "manifest.jsonl";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The directory to fill; it is created for you alone, and nothing in it is overwritten
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    decryption: Decryption,
    #[command(flatten)]
    drives: Drives,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(super) struct Decryption {
    /// Decrypt S3 objects with the master key, and any keys of clients, in this file
    #[arg(long, value_name = "FILE", requires = "to")]
    encryption_key_file: Option<PathBuf>,
}

impl Decryption {
    pub(super) fn reader(&self) -> Result<SalvageReader> {
        let path = self.encryption_key_file.as_deref();
        let reader = path.map(SalvageReader::with_key_file).transpose()?;
        Ok(reader.unwrap_or_default())
    }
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
    let reader = args.decryption.reader()?;
    let (paths, tools) = args.drives.with_tools()?;
    let search = Salvage::open_with(paths, &tools);
    save(search, reader, doubt, &args.to, args.format).await
}

/// Copies out all that a `search` finds. If that is not exact, it then fails and gives `doubt`.
pub(super) async fn save(
    search: impl Future<Output = chunkserver::Result<impl Salvageable>>,
    mut reader: SalvageReader,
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
    reader.unlock(&salvage).await?;
    drop(spinner);
    if let Some(reason) = reader.lockout() {
        output::note(format_args!(
            "encrypted objects may be left out: {reason}; see --encryption-key-file"
        ));
    }
    let report = process::interruptible(copy_all(&salvage, &reader, directory, &manifest))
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
    format.print(&report, text)?;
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
    Ok(())
}

async fn copy_all(
    salvage: &dyn Salvageable,
    reader: &SalvageReader,
    directory: &Path,
    manifest: &Path,
) -> Result<Report> {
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
    let save = async |mut found: Salvaged| {
        // Only its owner may read a temporary file, and it keeps that mode under its final name.
        let draft = NamedTempFile::with_prefix_in(".chunkserver-", directory)?;
        let copied = copy(salvage, reader, &mut found, draft.as_file(), &bar).await?;
        let chunk = &found.chunk;
        let outcome = match copied {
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
/// An object that it has decrypted gets the CRC of the copy.
async fn copy(
    salvage: &dyn Salvageable,
    reader: &SalvageReader,
    found: &mut Salvaged,
    mut file: &File,
    bar: &ProgressBar,
) -> io::Result<chunkserver::Result<()>> {
    let mut download = reader.read(salvage, found);
    let mut plain_crc = found.is_encrypted().then_some(0);
    loop {
        match download.try_next().await {
            Ok(Some(piece)) => {
                file.write_all(&piece)?;
                plain_crc = plain_crc.map(|crc| crc32c::crc32c_append(crc, &piece));
                bar.inc(piece.len() as u64);
            }
            Ok(None) => break,
            Err(error) => return Ok(Err(error)),
        }
    }
    drop(download);
    found.chunk.crc32c = plain_crc.unwrap_or(found.chunk.crc32c);
    file.set_modified(found.chunk.modified).map(Ok)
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
