//! The largest objects.

use super::rig::{Rig, completion};
use crate::Compose;
use crate::device::sim::SimSpec;
use crate::s3::model::names::ObjectName;
use crate::s3::model::parts::PartDigests;
use crate::s3::model::record::holding;

#[tokio::test(start_paused = true)]
async fn parts_may_add_up_to_more_than_5_tib() {
    const PART_BYTES: u64 = 5 << 30;
    let rig = Rig::on(SimSpec::smr_30tb()).await;
    let (url, _) = rig.upload("/box/a", &[]).await;
    let id = url.split_once('=').unwrap().1;
    let name = ObjectName::new("box", "a").unwrap();
    let digests = PartDigests {
        etag: "0".repeat(32),
        checksums: Vec::new(),
    };
    // Zeros count against the capacity, but are not written.
    let add = async |number| {
        let part = holding(Compose::new().length(PART_BYTES), &digests);
        let key = name.part(id, number);
        rig.backend.compose(&key, part).await.unwrap();
        (number, digests.etag.clone())
    };
    let parts = futures::future::join_all((1..=1025).map(add)).await;
    let complete = rig.call(&format!("POST {url}"));
    complete.body(completion(&parts)).await.ok();
    let tail = rig.call("GET /box/a").header("range", "bytes=-1").await;
    let size = 1025 * PART_BYTES;
    assert!(tail.header("content-range").ends_with(&format!("/{size}")));
    assert_eq!(tail.body, [0][..]);
}
