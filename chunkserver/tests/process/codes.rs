//! Choosing a pool's code and changing it, through the command line.

use serde_json::json;

use crate::harness::{MIB, Pool, noise};

#[test]
fn format_picks_the_code_by_the_drives_and_says_what_it_survives() {
    let formatted = Pool::unformatted(16).format(&[]).ok();
    for words in ["9+3 on 16 drives", "any 3 of them", "% of their size"] {
        assert!(formatted.text().contains(words), "{}", formatted.text());
    }
    let pool = Pool::unformatted(16)
        .format(&["--data", "10", "--json"])
        .ok()
        .json();
    assert_eq!(
        json!([pool["data_shards"], pool["parity_shards"]]),
        json!([10, 2])
    );
}

#[test]
fn pool_code_converts_a_serving_pool_which_then_survives_more_drives() {
    let pool = Pool::new(10);
    let daemon = pool.serve(&[]);
    let data = noise(1, 3 * MIB);
    daemon.put("old", &data);
    let change = |data, parity| {
        daemon.run(&[
            "pool", "code", "--data", data, "--parity", parity, "--wait", "--json",
        ])
    };
    change("3", "3").exits(2, "--data must be above");
    change("20", "4").exits(1, "take 24 drives, and 10 are in service");
    let result = change("6", "4").ok().json();
    assert_eq!(
        json!([result["finished"], result["failures_tolerated"]]),
        json!([true, 4])
    );
    daemon.stop();

    (0..4).for_each(|drive| pool.delete_drive(drive));
    let daemon = pool.serve(&[]);
    assert_eq!(daemon.status()["parity_shards"], 4);
    daemon.assert_holds("old", &data);
}
