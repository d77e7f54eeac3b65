//! Races, downloads that outlive their objects, and a full pool.

use futures::future::join_all;

use super::request::Reply;
use super::rig::{MIB, Rig, pattern};
use crate::device::sim::SimSpec;
use crate::s3::model::garbage;

#[tokio::test(start_paused = true)]
async fn one_of_many_conditional_puts_wins() {
    let rig = Rig::new().await;
    let mut condition = ("if-none-match", "*".to_owned());
    for round in 0..2 {
        let puts = (0..8).map(|racer| {
            rig.call("PUT /box/a")
                .body(format!("{round} {racer}"))
                .header(condition.0, &condition.1)
                .into_future()
        });
        let replies = join_all(puts).await;
        let winner = replies
            .iter()
            .position(|reply| reply.status == 200)
            .unwrap();
        assert_eq!(
            replies.iter().filter(|reply| reply.status == 412).count(),
            7
        );
        assert_eq!(
            rig.call("GET /box/a").await.body,
            format!("{round} {winner}")
        );
        condition = ("if-match", replies[winner].header("etag"));
    }
}

#[tokio::test(start_paused = true)]
async fn racing_puts_keep_a_version_each() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let data = |racer: u8| pattern(racer, 1 + 500_000 * usize::from(racer % 16));
    let replies =
        join_all((0..32).map(|racer| rig.call("PUT /box/a").body(data(racer)).into_future())).await;
    let rig = rig.restart().await;
    assert_eq!(
        rig.call("GET /box?versions").await.all("VersionId").len(),
        32
    );
    for (reply, racer) in replies.into_iter().zip(0..) {
        let url = format!("/box/a?versionId={}", reply.version());
        assert!(rig.call(&format!("GET {url}")).await.body == data(racer));
        rig.call(&format!("DELETE {url}")).await.ok();
    }
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_put_that_races_the_deletion_of_its_bucket_leaves_nothing_outside_one() {
    let rig = Rig::new().await;
    let mut outcomes = [0, 0];
    for delay in 0..8 {
        rig.call("PUT /box").await.ok();
        let after = async |turns: i32, line| {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            rig.call(line).await.status < 300
        };
        let (is_put, is_deleted) = tokio::join!(
            after(4 - delay, "PUT /box/a"),
            after(delay - 4, "DELETE /box")
        );
        assert_ne!(is_put, is_deleted);
        outcomes[usize::from(is_put)] += 1;
        rig.call("DELETE /box/a").await;
    }
    assert!(!outcomes.contains(&0));
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_download_ends_with_the_bytes_that_it_began_with() {
    let rig = Rig::new().await;
    let pieces = Vec::from_iter((0..6).map(|seed| pattern(seed, 5 * MIB)));
    for (has_parts, line) in [
        (true, "PUT /box/a"),
        (true, "DELETE /box/a"),
        (false, "PUT /box/a"),
        (false, "DELETE /box/a"),
    ] {
        match has_parts {
            true => rig.put_parts("/box/a", &pieces).await,
            false => drop(rig.call("PUT /box/a").body(pieces.concat()).await.ok()),
        }
        let download = rig.call("GET /box/a").signed().start().await;
        rig.call(line).await.ok();
        garbage::collect_all(&*rig.backend).await.unwrap();
        assert!(Reply::read(download).await.body == pieces.concat());
    }
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_says_so_and_still_deletes() {
    for is_versioned in [false, true] {
        let rig = Rig::on(SimSpec::new(32, 256 << 10)).await;
        if is_versioned {
            rig.set_versioning("Enabled").await;
        }
        rig.put_parts("/box/parts", &["part".into()]).await;
        let ((url, _), mut count) = (rig.upload("/box/upload", &["part".into()]).await, 0);
        for length in [MIB, 30_000, 1] {
            let refusal = loop {
                match rig
                    .call(&format!("PUT /box/{count}"))
                    .body(pattern(0, length))
                    .await
                {
                    reply if reply.status == 200 => count += 1,
                    reply => break reply,
                }
            };
            assert_eq!(refusal.status, 507);
            assert!(refusal.all("Message")[0].contains("the pool is full"));
        }
        rig.call(&format!("DELETE {url}")).await.ok();
        for key in ["parts", "0", "1"] {
            rig.call(&format!("DELETE /box/{key}")).await.ok();
            for id in rig
                .call(&format!("GET /box?versions&prefix={key}&max-keys=2"))
                .await
                .all("VersionId")
            {
                rig.call(&format!("DELETE /box/{key}?versionId={id}"))
                    .await
                    .ok();
            }
        }
        rig.call("PUT /box/again").body(pattern(0, MIB)).await.ok();
    }
}
