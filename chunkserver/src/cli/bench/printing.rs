//! Where the rows of a sweep go: a table or JSON on stdout, and a page.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::report;
use super::results::Results;
use crate::cli::output::{self, Format};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    #[command(flatten)]
    format: Format,
    /// Also write a self-contained HTML page, with plots
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl Output {
    /// Runs a sweep and shows its rows, even if it ends early. Fails if any request failed.
    pub fn collect(
        &self,
        mut results: Results,
        sweep: impl FnOnce(&mut Results) -> Result<()>,
    ) -> Result<()> {
        self.check_report_path()?;
        let outcome = sweep(&mut results);
        if results.rows.is_empty() {
            return outcome;
        }
        let saved = self.save_report(&results);
        let (titles, cells) = results.table();
        let table = output::table(&titles, cells);
        let Results { title, notes, rows } = &results;
        let printed = print_figures(self.format, title, notes, rows, &table);
        outcome.and(saved)?;
        let errors: u64 = rows.iter().map(|row| row.errors).sum();
        match rows.iter().find_map(|row| row.first_error.as_ref()) {
            Some(first) => bail!("{errors} requests failed; the first: {first}"),
            None => printed,
        }
    }

    /// Finds a bad path before the sweep, and not an hour later.
    fn check_report_path(&self) -> Result<()> {
        let Some(path) = &self.report else {
            return Ok(());
        };
        let writable = match File::create_new(path) {
            Ok(_) => fs::remove_file(path),
            Err(_) if path.exists() => File::options().write(true).open(path).map(drop),
            Err(cause) => Err(cause),
        };
        writable.with_context(|| format!("cannot write the report to {}", path.display()))
    }

    fn save_report(&self, results: &Results) -> Result<()> {
        let Some(path) = &self.report else {
            return Ok(());
        };
        fs::write(path, report::page(results)?)
            .with_context(|| format!("cannot write the report to {}", path.display()))
    }
}

/// Prints figures under their notes. With JSON, the notes go to stderr.
pub fn print_figures(
    format: Format,
    title: &str,
    notes: &[String],
    figures: &impl Serialize,
    text: &str,
) -> Result<()> {
    let lines = std::iter::once(title).chain(notes.iter().map(String::as_str));
    let heading = lines.map(output::printable).collect::<Vec<_>>().join("\n");
    if format.json {
        output::note(&heading);
    }
    format.print(figures, format_args!("{heading}\n\n{text}"))
}
