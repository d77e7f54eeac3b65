//! The catalog in PostgreSQL: its suite, and the versions of its records.

use chunkserver::testing::check_catalog;
use chunkserver::{
    Chunks, ClusterOptions, Compose, DeleteOptions, ErrorKind, GetOptions, ListOptions, PutOptions,
};
use integration_tests::trial::Trial;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgresql_passes_the_suite() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=0", "");
    trial.sql("drop owned by current_user");
    let url = trial.ok("echo $CHUNKSERVER_CATALOG");
    check_catalog(ClusterOptions::new(&url)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_record_that_is_newer_or_damaged_is_refused_and_stays_as_it_is() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=0", "");
    let cluster = trial.cluster().await;
    let options = PutOptions::new().attribute("a", "b");
    cluster.put("key", "bytes".into(), options).await.unwrap();
    let pairs = "0a060a0161120162";
    let row = || trial.sql("select encode(attributes, 'hex'), version from chunks");
    assert!(row().starts_with(&format!("{pairs}1001|")));

    for (rest, kind) in [
        ("1002", ErrorKind::NewerFormat),
        ("10011801", ErrorKind::NewerFormat),
        ("0aff", ErrorKind::DataLoss),
    ] {
        trial.sql(&format!(
            "update chunks set attributes = decode('{pairs}{rest}', 'hex')"
        ));
        let before = row();
        let refusals = [
            cluster.stat("key").await.err(),
            cluster.list(ListOptions::new()).await.err(),
            cluster
                .append("key", 5, "more".into(), PutOptions::new())
                .await
                .err(),
            cluster
                .compose("copy", Compose::new().source("key"))
                .await
                .err(),
            cluster.delete("key", DeleteOptions::new()).await.err(),
        ];
        for refusal in refusals.map(Option::unwrap) {
            assert_eq!(refusal.kind(), kind);
            assert!(
                refusal.to_string().contains("record of \"key\""),
                "{refusal}"
            );
        }
        assert_eq!(row(), before);
    }

    // The first release wrote no version.
    trial.sql(&format!(
        "update chunks set attributes = decode('{pairs}', 'hex')"
    ));
    assert_eq!(cluster.stat("key").await.unwrap().attributes["a"], "b");
    trial.sql("update chunks set extents = substring(extents for 35)");
    let refusal = cluster.get("key", GetOptions::new()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::DataLoss);
}
