//! Logs on stderr, as text or as one JSON object a line.

use std::io::{self, IsTerminal};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::cli::config::{LogFormat, LogLevel};

/// The target of the store's events that say that opening or closing has moved on.
const PROGRESS_TARGET: &str = "chunkserver::progress";

/// The running logger.
pub(super) struct Logs(reload::Handle<Targets, Registry>);

impl Logs {
    /// Calls `on_progress` at each progress event, whatever the level. Start it once in a process.
    pub(super) fn start(level: LogLevel, format: LogFormat, on_progress: fn()) -> Self {
        let progress = Targets::new().with_target(PROGRESS_TARGET, Level::DEBUG);
        let (filter, handle) = reload::Layer::new(filter(level));
        // Reporting a failed write to stderr on stderr would panic.
        let lines = fmt::layer()
            .with_writer(io::stderr)
            .log_internal_errors(false);
        let lines = match format {
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
            LogFormat::Text if io::stderr().is_terminal() => lines.with_target(false).boxed(),
            LogFormat::Text => lines.with_target(false).with_ansi(false).boxed(),
        };
        tracing_subscriber::registry()
            .with(lines.with_filter(filter))
            .with(OnEvent(on_progress).with_filter(progress))
            .init();
        Self(handle)
    }

    pub(super) fn set_level(&self, level: LogLevel) {
        self.0
            .reload(filter(level))
            .expect("the logger lives as long as the process");
    }
}

struct OnEvent(fn());

impl<S: Subscriber> Layer<S> for OnEvent {
    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        self.0();
    }
}

/// Other crates stay at warnings: their debug output may hold request headers, and so tokens.
/// `s3s` would log each refused request as an error, with its headers.
fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    Targets::new()
        .with_target("chunkserver", level)
        .with_target("s3s", LevelFilter::OFF)
        .with_default(level.min(Level::WARN))
}
