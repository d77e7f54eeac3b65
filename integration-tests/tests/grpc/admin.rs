//! The admin service does what the store does.

use chunkserver::{DriveState, ErrorKind, FormatOptions, GetOptions, Health, Store, ZoneUse};

use crate::harness::{MIB, Node, drive_spec, eventually, kind, noise};

#[tokio::test]
async fn status_and_zone_map_match_the_stores() {
    let node = Node::start().await;
    let client = node.client().await;
    node.seed("k", noise(1, 7 * MIB)).await;
    client.get("k", GetOptions::new()).await.unwrap();
    client.checkpoint().await.unwrap();

    // Background work may fall between two snapshots, but not between all.
    eventually("equal snapshots", async {
        loop {
            let mut remote = client.status().await.unwrap();
            let local = node.store.status().await.unwrap();
            remote.uptime_seconds = local.uptime_seconds;
            let zones = client.zone_map(3).await.unwrap();
            if remote == local && zones == node.store.zone_map(3).await.unwrap() {
                assert_eq!(
                    (remote.chunks, remote.drives.len(), zones.len()),
                    (1, 8, 48)
                );
                assert!(zones.contains(&ZoneUse::Root));
                break;
            }
        }
    })
    .await;
    assert_eq!(
        client.info().await.unwrap(),
        node.store.info().await.unwrap()
    );
    assert_eq!(kind(client.zone_map(99).await), ErrorKind::NotFound);
}

#[tokio::test]
async fn drives_are_added_replaced_drained_and_failed() {
    let node = Node::start().await;
    let client = node.client().await;
    let data = noise(2, 7 * MIB);
    node.seed("k", data.clone()).await;
    for spare in ["a", "b", "c"] {
        node.rack.add(spare, drive_spec());
        let labelled = Store::format_spare(node.rack.only([spare]), FormatOptions::new());
        labelled.await.unwrap();
    }
    let ids = async || {
        eventually("the rebuild", client.wait_for_rebuild())
            .await
            .unwrap();
        let drives = client.status().await.unwrap().drives;
        let online = drives.iter().filter(|d| d.state == DriveState::Online);
        online.map(|drive| drive.id).collect::<Vec<_>>()
    };
    let old = ids().await;

    let a = client.replace_drive(old[0], "a").await.unwrap();
    assert_eq!(ids().await, [&old[1..], &[a]].concat());
    let b = client.add_drive("b").await.unwrap();
    client.drain_drive(old[1]).await.unwrap();
    assert_eq!(ids().await, [&old[2..], &[a, b]].concat());
    let c = client.add_drive("c").await.unwrap();
    client.fail_drive(old[2]).await.unwrap();
    assert_eq!(ids().await, [&old[3..], &[a, b, c]].concat());

    client.label_drive(a, "left").await.unwrap();
    let status = client.status().await.unwrap();
    assert!(
        status
            .drives
            .iter()
            .all(|drive| (drive.id == a) == (drive.domain == "left"))
    );
    assert_eq!(status.advice, node.store.status().await.unwrap().advice);
    assert_eq!(status.advice[0].subject, "failure domains");
    client.cancel_drain(a).await.unwrap();
    assert_eq!(kind(client.cancel_drain(99).await), ErrorKind::NotFound);

    client.start_scrub().await.unwrap();
    let report = eventually("the scrub", client.scrub()).await.unwrap();
    assert!(report.checked_bytes >= 7 * MIB as u64 && report.lost_chunks.is_empty());
    assert_eq!(client.status().await.unwrap().health, Health::Ok);
    assert!(client.get("k", GetOptions::new()).await.unwrap() == data);
    assert_eq!(kind(client.fail_drive(99).await), ErrorKind::NotFound);
}

#[tokio::test]
async fn info_tells_a_client_that_data_cannot_be_read() {
    let node = Node::start().await;
    let client = node.client().await;
    node.seed("chunk", noise(1, 4 * MIB)).await;
    assert!(!client.info().await.unwrap().has_unreadable_data);
    for drive in &node.rack.drives()[..3] {
        drive.vanish();
    }
    eventually("info to say so", async {
        while !client.info().await.unwrap().has_unreadable_data {
            let _ = client.get("chunk", GetOptions::new()).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    })
    .await;
}
