//! Usage and quotas through two gateways, and as the operator sees them.

use chunkserver::testing::s3::{S3Front, S3Request};
use integration_tests::trial::Trial;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_quota_holds_at_once_at_every_gateway_and_shows_in_the_commands_and_the_metrics() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
    let clusters = [trial.cluster().await, trial.cluster().await];
    let fronts = clusters
        .each_ref()
        .map(|cluster| S3Front::new(cluster, 5 << 20).unwrap());
    let put = async |front: usize, path: &str, length: usize| {
        let request = S3Request {
            method: "PUT",
            path: path.into(),
            body: vec![7; length].into(),
            ..S3Request::default()
        };
        fronts[front].send(request).await.status
    };
    assert_eq!(put(0, "/team-a", 0).await, 200);
    assert_eq!(put(1, "/team-b", 0).await, 200);
    trial.ok("chunkserver bucket quota 'team-*' 250kB");
    assert_eq!(put(0, "/team-a/1", 100_000).await, 200);
    assert_eq!(put(1, "/team-b/1", 100_000).await, 200);
    assert_eq!(put(0, "/team-a/2", 100_000).await, 403);
    fronts[0].check_usage().await.unwrap();

    let fields = "map([.name, .objects, .versions, .bytes, .locked_bytes, .quota_bytes])";
    assert_eq!(
        trial.ok(&format!("chunkserver bucket ls --json | jq -c '{fields}'")),
        r#"[["team-a",1,1,100000,0,250000],["team-b",1,1,100000,0,250000]]"#
    );
    assert!(trial.ok("chunkserver bucket quota").contains("team-*"));
    let get = |path| {
        let address = trial.address("metrics-1");
        trial.ok(&format!("curl -fsS --noproxy '*' http://{address}{path}"))
    };
    assert!(get("/").contains("team-b"));
    let metrics = get("/metrics");
    for sample in [
        r#"chunkserver_s3_bucket_bytes{bucket="team-a"} 100000"#,
        r#"chunkserver_s3_quota_bytes{pattern="team-*"} 250000"#,
        "chunkserver_s3_usage_exact 1",
    ] {
        assert!(metrics.contains(sample), "{sample} is not in {metrics}");
    }
    trial.refused(
        "chunkserver bucket quota 'Team*' 1GB",
        "can match no bucket",
    );
    trial.ok("chunkserver bucket quota 'team-*' none");
    assert_eq!(put(0, "/team-a/2", 100_000).await, 200);
}
