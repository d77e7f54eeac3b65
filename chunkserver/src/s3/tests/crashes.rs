//! A power loss at every request to a drive.

use bytes::Bytes;

use super::rig::Rig;
use crate::device::sim::SimSpec;

#[tokio::test(start_paused = true)]
async fn a_change_happens_whole_or_not_at_all_and_leaks_nothing() {
    for versioning in [None, Some("Enabled"), Some("Suspended")] {
        let pool = Rig::on(SimSpec::new(32, 1 << 20)).await;
        if let Some(status) = versioning {
            pool.set_versioning(status).await;
        }
        pool.put_parts("/box/a", &["old".into()]).await;
        pool.put_parts("/box/source", &["copied".into()]).await;
        let (url, xml) = pool.upload("/box/a", &["completed".into()]).await;
        pool.call(&format!("PUT {url}&partNumber=2"))
            .body("left out")
            .await
            .ok();
        pool.store.close().await.unwrap();
        for (line, body, source, new) in [
            ("PUT /box/a".into(), "put", None, Some("put")),
            ("PUT /box/a".into(), "", Some("box/source"), Some("copied")),
            (format!("POST {url}"), &xml, None, Some("completed")),
            (format!("DELETE {url}"), "", None, Some("old")),
            ("DELETE /box/a".into(), "", None, None),
        ] {
            for requests in 0.. {
                let rig = Rig::open(pool.rack.fork(requests)).await;
                rig.rack.power_off_after(requests);
                let request = rig.call(&line).body(body.to_owned());
                let request = source.into_iter().fold(request, |request, source| {
                    request.header("x-amz-copy-source", source)
                });
                let is_acknowledged = tokio::select! {
                    biased;
                    reply = request => reply.status < 300,
                    () = rig.rack.powered_off() => false,
                };
                let has_ended = rig.rack.is_powered();
                assert!(is_acknowledged || !has_ended, "{line}");
                let rig = rig.restart().await;
                crate::s3::model::garbage::collect_all(&*rig.backend)
                    .await
                    .unwrap();
                let reply = rig.call("GET /box/a").await;
                let found = (reply.status != 404).then_some(reply.body);
                let is_old = found == Some("old".into());
                assert!(
                    found == new.map(Bytes::from) || (is_old && !is_acknowledged),
                    "{line} after {requests}: {found:?}"
                );
                if is_old && new == Some("completed") {
                    rig.call(&line).body(xml.clone()).await.ok();
                }
                assert_eq!(rig.call("GET /box/source").await.body, "copied");
                rig.clear().await;
                rig.assert_empty().await;
                if has_ended {
                    assert!(requests > 8, "{line}");
                    break;
                }
            }
        }
    }
}
