//! Where the rows of a sweep go: a table or JSON on stdout, and a page.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::report;
use super::row::Row;
use crate::cli_common::output::{self, Format};
use crate::cli_common::units::size;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    #[command(flatten)]
    format: Format,
    /// Also write a self-contained HTML page, with plots
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

/// The rows so far, and what must be said with them.
pub struct Results {
    pub title: String,
    pub notes: Vec<String>,
    pub rows: Vec<Row>,
}

impl Results {
    pub fn new(title: impl Into<String>, notes: Vec<String>) -> Self {
        Self {
            title: title.into(),
            notes,
            rows: Vec::new(),
        }
    }

    /// Column titles as [`output::table`] takes them, and cells. Empty columns are left out.
    pub fn table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let used = |(_, cell): &&Column| self.rows.iter().any(|row| cell(row).is_some());
        let columns: Vec<&Column> = COLUMNS.iter().filter(used).collect();
        let cells = |row| {
            let cells = columns.iter().map(|(_, cell)| cell(row));
            cells.map(Option::unwrap_or_default).collect()
        };
        let titles = columns.iter().map(|(title, _)| *title).collect();
        (titles, self.rows.iter().map(cells).collect())
    }
}

type Column = (&'static str, fn(&Row) -> Option<String>);

const COLUMNS: &[Column] = &[
    ("allocator", |row| row.allocator.clone()),
    ("rw", |row| Some(row.rw.to_string())),
    (">jobs", |row| Some(row.jobs.to_string())),
    (">MB/s", |row| Some(format!("{:.1}", row.mb_per_s))),
    (">raw MB/s", |row| {
        Some(format!("{:.1}", row.model.as_ref()?.raw_mb_per_s))
    }),
    (">of raw", |row| {
        Some(format!("{:.1}%", row.model.as_ref()?.efficiency * 100.0))
    }),
    (">amplification", |row| {
        let amplification = row.cost.as_ref()?.write_amplification;
        Some(format!(
            "{:.2}",
            amplification.filter(|&times| times > 1.0)?
        ))
    }),
    (">of ideal", |row| {
        Some(format!(
            "{:.1}%",
            row.model.as_ref()?.cleaning?.share_of_ideal * 100.0
        ))
    }),
    (">ops/s", |row| Some(format!("{:.1}", row.ops_per_s))),
    (">p50 ms", |row| Some(format!("{:.2}", row.p50_ms))),
    (">p99 ms", |row| Some(format!("{:.2}", row.p99_ms))),
    (">per seek", |row| {
        Some(size(row.cost.as_ref()?.bytes_per_seek))
    }),
    (">CPU s/GB", |row| Some(format!("{:.3}", row.cpu_s_per_gb?))),
    (">lock ms/GB", |row| {
        Some(format!("{:.1}", row.lock_ms_per_gb?))
    }),
    (">errors", |row| Some(row.errors.to_string())),
];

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
        let (saved, printed) = (self.save_report(&results), self.print(&results));
        outcome.and(saved)?;
        let errors: u64 = results.rows.iter().map(|row| row.errors).sum();
        match results.rows.iter().find_map(|row| row.first_error.as_ref()) {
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

    fn print(&self, results: &Results) -> Result<()> {
        let (titles, cells) = results.table();
        let table = output::table(&titles, cells);
        print_figures(
            self.format,
            &results.title,
            &results.notes,
            &results.rows,
            &table,
        )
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
