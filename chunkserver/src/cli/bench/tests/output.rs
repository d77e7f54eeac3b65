//! Rows, their JSON, and the page.

use std::time::Duration;

use crate::cli::bench::load::Work;
use crate::cli::bench::report;
use crate::cli::bench::results::Results;
use crate::cli::bench::row::{Row, Tally};

/// A hundred requests of 1 MB that take 100, 99, ... 1 ms, in two seconds.
async fn row(rw: Work, jobs: u64) -> Row {
    let mut tally = Tally::default();
    for ms in (1..=100).rev() {
        let request = async {
            tokio::time::advance(Duration::from_millis(ms)).await;
            Ok(())
        };
        tally.time(1_000_000, request).await.unwrap();
    }
    Row::new(rw, jobs, tally, Duration::from_secs(2))
}

#[tokio::test(start_paused = true)]
async fn json_has_the_fields_that_scripts_rely_on() {
    let json = serde_json::to_value(row(Work::Randread, 4).await).unwrap();
    let expected = serde_json::json!({
        "rw": "randread", "jobs": 4, "mb_per_s": 50.0, "ops_per_s": 50.0,
        "p50_ms": 50.0, "p99_ms": 99.0, "errors": 0,
    });
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&json[name], value, "{name}");
    }
}

#[test]
fn a_row_in_which_nothing_succeeded_still_gives_numbers_and_a_page() {
    let row = Row::new(Work::Write, 1, Tally::default(), Duration::ZERO);
    assert!(!serde_json::to_string(&row).unwrap().contains("null"));
    let mut results = Results::new("Nothing", Vec::new());
    results.rows.push(row);
    assert!(!report::page(&results).unwrap().contains("NaN"));
}

#[tokio::test(start_paused = true)]
async fn the_page_plots_every_row_keeps_text_as_text_and_fetches_nothing() {
    let mut results = Results::new("</title><script>", vec!["<img src=x> & co".into()]);
    for (rw, jobs) in [(Work::Write, 1), (Work::Write, 8), (Work::Read, 8)] {
        results.rows.push(row(rw, jobs).await);
    }
    let page = report::page(&results).unwrap();
    assert!(page.contains("&lt;img src=x&gt; &amp; co"));
    for live in ["<script", "<img", "<link", "href"] {
        assert!(!page.contains(live), "{live}");
    }
    assert_eq!(page.matches("<svg").count(), 4);
    assert_eq!(page.matches("<circle").count(), 4 * 3);
}
