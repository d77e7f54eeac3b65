//! `doctor` beside a running server, on this host.

use serde_json::Value;

use crate::harness::{MIB, Pool, noise};

fn finding<'a>(findings: &'a Value, check: &str, words: &str) -> &'a Value {
    let mut all = findings.as_array().unwrap().iter();
    let found =
        all.find(|f| f["check"] == check && f["evidence"].as_str().unwrap().contains(words));
    found.unwrap_or_else(|| panic!("no {check} with {words:?} in {findings:#}"))
}

#[test]
fn doctor_reports_on_the_servers_pool_and_fails_a_budget_beyond_ram_as_the_log_did() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&["--memory-budget", "100TB"]);
    daemon.put("key", &noise(1, MIB));
    assert!(
        daemon.log().contains("a budget of 100.00 TB"),
        "{}",
        daemon.log()
    );

    let ran = daemon.run(&["doctor", "--json", "--interval", "100ms"]);
    let findings = ran.exits(1, "").json();
    assert_eq!(
        finding(&findings, "memory", "100.00 TB")["severity"],
        "fail"
    );
    for (check, words) in [
        ("drives", "8 drives on"),
        ("fullness", "% full"),
        ("server", "is healthy"),
        ("server", "puts spend"),
    ] {
        finding(&findings, check, words);
    }
    daemon.stop();
}
