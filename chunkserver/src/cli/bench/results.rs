//! The rows of a sweep, and their columns.

use super::row::Row;
use crate::cli::units::size;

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

    /// Column titles as `output::table` takes them, and cells. Empty columns are left out.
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
        Some(format!("{:.2}", row.amplification()?))
    }),
    (">of ideal", |row| {
        let share = row.model.as_ref()?.cleaning?.share_of_ideal;
        Some(format!("{:.1}%", share * 100.0))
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
