//! Progress bars. They go to stderr, only on a terminal, and vanish when dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::printable;

/// Counts bytes, towards `total` if it is known.
pub(crate) fn bytes(label: &str, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => {
            "{prefix:.30!} {wide_bar} {decimal_bytes}/{decimal_total_bytes} \
             {decimal_bytes_per_sec} {eta} left"
        }
        None => "{prefix:.30!} {spinner} {decimal_bytes} {decimal_bytes_per_sec}",
    };
    bar(label, total, template)
}

/// Counts things.
pub(crate) fn count(label: &str, total: u64) -> ProgressBar {
    let template = "{prefix} {wide_bar} {human_pos}/{human_len} {eta} left";
    bar(label, Some(total), template)
}

/// Shows that work of unknown size goes on.
pub(crate) fn spinner(label: &str) -> ProgressBar {
    bar(label, None, "{prefix} {spinner} {elapsed}")
}

fn bar(label: &str, total: Option<u64>, template: &'static str) -> ProgressBar {
    let bar = total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
        .with_prefix(printable(label))
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}
