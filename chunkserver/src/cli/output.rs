//! Results on stdout and notes on stderr. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use comfy_table::{CellAlignment, Table};
use serde::Serialize;

/// The choice between text for people and JSON for programs.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Format {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else `text`.
    pub(crate) fn print(self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { json(value) } else { line(text) }
    }

    /// Prints `value` as JSON, for a command that is otherwise silent.
    pub(crate) fn print_json(self, value: &impl Serialize) -> Result<()> {
        if self.json { json(value) } else { Ok(()) }
    }
}

/// The reader of the output has all it wants, as in `chunkserver ls | head`. The command ends
/// quietly, with exit status 0.
#[derive(Debug, thiserror::Error)]
#[error("the reader of the output has left")]
pub(crate) struct ReaderLeft;

/// Describes a failed write to `target`.
pub(crate) fn write_error(cause: io::Error, target: impl Display) -> anyhow::Error {
    match cause.kind() {
        io::ErrorKind::BrokenPipe => ReaderLeft.into(),
        _ => anyhow::Error::new(cause).context(format!("cannot write to {target}")),
    }
}

/// An error with its causes. The message of one of the library's has its causes already.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut messages = Vec::new();
    for cause in error.chain() {
        messages.push(cause.to_string());
        if cause.is::<chunkserver::Error>() {
            break;
        }
    }
    messages.join(": ")
}

static HAS_READER_LEFT: AtomicBool = AtomicBool::new(false);

/// Writes to stdout. If nobody reads it, the command still ends its work and gives its verdict.
pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(bytes).and_then(|()| stdout.flush());
    match written.map_err(|cause| write_error(cause, "stdout")) {
        Err(error) if error.is::<ReaderLeft>() => HAS_READER_LEFT.store(true, Ordering::Relaxed),
        written => written?,
    }
    Ok(())
}

/// Ends a command whose only work is to go on printing.
pub(crate) fn check_reader() -> Result<(), ReaderLeft> {
    match HAS_READER_LEFT.load(Ordering::Relaxed) {
        true => Err(ReaderLeft),
        false => Ok(()),
    }
}

/// Prints a line on stdout.
pub(crate) fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

/// Prints a value on stdout as one line of JSON.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Prints a line on stderr.
pub(crate) fn note(text: impl Display) {
    let text = text.to_string();
    let lines: Vec<String> = text.lines().map(printable).collect();
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
}

/// Escapes control characters, so that stored text cannot drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Lays out rows under a header. A column whose title starts with `>` is aligned right.
pub(crate) fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.set_header(titles.iter().map(|title| title.trim_start_matches('>')));
    for row in rows {
        table.add_row(row.iter().map(|cell| printable(cell)));
    }
    table.load_style(comfy_table::presets::NOTHING);
    for (column, title) in table.column_iter_mut().zip(titles) {
        column.set_padding((0, 2));
        if title.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
