//! Freeing space, and rewriting what wastes it.

use std::time::Duration;

use chunkserver::{
    Chunks, Compose, Condition, DeleteOptions, ErrorKind, GetOptions, PutOptions, Source,
};
use futures::TryStreamExt;
use integration_tests::trial::{Trial, until};
use tokio::time::sleep;

use crate::ledger::{HASTY, content, noise, put, verify};

/// Several times the garbage grace.
const LONG: Duration = Duration::from_secs(12);

async fn until_empty(trial: &Trial, nodes: u16) {
    until("the nodes hold no shard", async || {
        trial.shards(1..=nodes).await.is_empty()
    })
    .await;
    let rows = [
        "blobs",
        "shards",
        "uses",
        "intents",
        "garbage_shards",
        "chunks",
    ]
    .map(|table| format!("(select count(*) from {table})"));
    until("the catalog is empty", async || {
        trial.sql(&format!("select {}", rows.join(" + "))) == "0"
    })
    .await;
    let status = trial.cluster().await.status().await.unwrap();
    assert_eq!((status.chunks, status.live_bytes), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_copy_and_a_download_outlive_their_source_and_then_nothing_is_left() {
    let trial = Trial::start("data=2 parity=1 nodes=4 gateways=2", HASTY);
    let (one, two, large) = (
        trial.client("gateway-1").await,
        trial.client("gateway-2").await,
        noise(1, 60 << 20),
    );
    put(&one, 0..8).await;
    one.compose("copy", Compose::new().source("3"))
        .await
        .unwrap();
    one.compose("cut", Compose::new().source(Source::new("7").offset(9)))
        .await
        .unwrap();
    one.put("large", large.clone(), PutOptions::new())
        .await
        .unwrap();
    // The download needs its second blob only after the pause.
    one.append("large", large.len() as u64, "end", PutOptions::new())
        .await
        .unwrap();
    let download = one.get_stream("large", GetOptions::new()).await.unwrap();
    let refused = one
        .put(
            "3",
            content(7),
            PutOptions::new().condition(Condition::IfAbsent),
        )
        .await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConditionFailed);
    let mut dropped = one.put_stream("dropped", PutOptions::new()).await.unwrap();
    dropped.write(large.slice(..8 << 20)).await.unwrap();
    drop(dropped);

    for key in (0..8)
        .map(|number| number.to_string())
        .chain(["large".into()])
    {
        two.delete(&key, DeleteOptions::new()).await.unwrap();
    }
    sleep(LONG).await;
    assert!(two.get("copy", GetOptions::new()).await.unwrap() == content(3));
    assert!(two.get("cut", GetOptions::new()).await.unwrap() == content(7)[9..]);
    assert!(
        download.map_ok(Vec::from).try_concat().await.unwrap() == [&large[..], b"end"].concat()
    );
    two.delete_prefix("").await.unwrap();
    until_empty(&trial, 4).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_slow_upload_keeps_its_intent_and_one_whose_gateway_was_paused_fails() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=2", HASTY);
    let gateway = trial.client("gateway-1").await;
    for is_paused in [false, true] {
        let mut upload = gateway.put_stream("3", PutOptions::new()).await.unwrap();
        upload
            .write(content(3 + 4 * u64::from(is_paused)))
            .await
            .unwrap();
        until("the intent is recorded", async || {
            trial.sql("select count(*) from intents") == "1"
        })
        .await;
        trial.control(if is_paused {
            "kill STOP gateway-1"
        } else {
            "kill CONT gateway-1"
        });
        sleep(LONG).await;
        trial.control("kill CONT gateway-1");
        assert_eq!(
            upload.finish().await.err().map(|error| error.kind()),
            is_paused.then_some(ErrorKind::Aborted)
        );
        verify(&gateway, [3]).await;
    }
    gateway.delete("3", DeleteOptions::new()).await.unwrap();
    // Shards that arrive after their intent has gone are unclaimed.
    trial.ok(
        "chunkserver cluster scrub --wait; chunkserver cluster unclaimed --delete --accept-loss",
    );
    until_empty(&trial, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn scattered_narrow_and_mostly_dead_chunks_are_rewritten_and_keep_their_versions() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=2", HASTY);
    let (gateway, mut scattered) = (trial.client("gateway-1").await, content(3).to_vec());
    gateway
        .put("scattered", scattered.clone(), PutOptions::new())
        .await
        .unwrap();
    for at in (0..scattered.len()).step_by(50_000) {
        scattered[at] ^= 1;
        gateway
            .write(
                "scattered",
                at as u64,
                vec![scattered[at]].into(),
                PutOptions::new(),
            )
            .await
            .unwrap();
    }
    let mut sparse = vec![0; 200_001];
    for at in (0..sparse.len()).step_by(10_000) {
        sparse[at] = 1;
        gateway
            .write("sparse", at as u64, vec![1].into(), PutOptions::new())
            .await
            .unwrap();
    }
    gateway
        .put("cut", content(7), PutOptions::new())
        .await
        .unwrap();
    gateway
        .truncate("cut", 200_000, Condition::Always)
        .await
        .unwrap();
    gateway
        .compose("cut too", Compose::new().source("cut"))
        .await
        .unwrap();
    trial.control("kill KILL node-1");
    until("a narrow write succeeds", async || {
        gateway
            .put("narrow", content(11), PutOptions::new())
            .await
            .is_ok()
    })
    .await;
    assert_eq!(
        trial.sql("select count(*) from blobs where length > 1000000 and data_shards = 1"),
        "1"
    );
    let before = gateway.list(Default::default()).await.unwrap();
    trial.control("up node-1");

    let tidy = "select count(*), min(data_shards), sum(length) = sum(used_bytes) from blobs";
    until("each chunk is one whole blob", async || {
        trial.sql(tidy) == "5|2|t"
    })
    .await;
    assert_eq!(gateway.list(Default::default()).await.unwrap(), before);
    for (key, data) in [
        ("scattered", scattered.into()),
        ("cut", content(7).slice(..200_000)),
        ("cut too", content(7).slice(..200_000)),
        ("narrow", content(11)),
        ("sparse", sparse.into()),
    ] {
        assert!(
            gateway.get(key, GetOptions::new()).await.unwrap() == data,
            "{key}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_s3_download_outlives_a_delete_through_another_gateway() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=2", HASTY);
    trial.ok(
        "head -c 100M /dev/urandom >object; aws s3 mb s3://box; aws s3 cp object s3://box/a
         export AWS_CONFIG_FILE=$PWD/aws.conf; aws configure set s3.signature_version s3v4
         curl -fsS --noproxy '*' $(aws s3 presign s3://box/a) | {
           dd bs=1 count=1 status=none; touch began; until [[ -f resume ]]; do sleep 0.1; done; cat
         } >copy 2>/dev/null &
         until [[ -f began ]]; do sleep 0.1; done
         aws --endpoint-url ${AWS_ENDPOINT_URL%0}1 s3 rb --force s3://box
         sleep 15; touch resume; wait; cmp object copy",
    );
    until_empty(&trial, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn s3_versions_that_are_deleted_together_or_expired_leave_nothing() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
    trial.ok(
        r#"head -c 9M /dev/urandom >object; aws s3 mb s3://box; aws s3 cp object s3://box/a
        aws s3api put-bucket-lifecycle-configuration --bucket box --lifecycle-configuration \
          '{"Rules":[{"Status":"Enabled","Prefix":"","Expiration":{"Date":"2020-01-01T00:00:00Z"}}]}'
        while aws s3 ls s3://box/a; do sleep 1; done
        aws s3api delete-bucket-lifecycle --bucket box
        aws s3api put-bucket-versioning --bucket box --versioning-configuration Status=Enabled
        echo first | aws s3 cp - s3://box/a
        aws s3 cp object s3://box/a; aws s3 rm s3://box/a; aws s3 cp object s3://box/a
        delete() {
          aws s3api list-object-versions --bucket box --output json >versions.json \
            --query "{Objects: [$1][].{Key: Key, VersionId: VersionId}}"
          aws s3api delete-objects --bucket box --delete file://versions.json
        }
        delete 'Versions[:2], DeleteMarkers'
        [[ $(aws s3 cp s3://box/a -) == first ]]
        delete Versions; aws s3 rb s3://box"#,
    );
    until_empty(&trial, 3).await;
}
