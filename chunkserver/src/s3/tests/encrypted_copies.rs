//! Copies between plain objects and those under each kind of key.

use super::encrypting::Owner::{Client, Server};
use super::encrypting::{FRAME, OWNERS};
use super::rig::{Rig, completion, pattern};
use crate::s3::model::names::{Kind, ObjectName};

impl Rig {
    /// The CRCs of the chunks of an object or an upload. Those of bytes that were encrypted again differ.
    async fn stored_crcs(&self, key: &str) -> Vec<u32> {
        let name = ObjectName::new("box", key).unwrap();
        let mut chunks = self.chunks(name.with_id(Kind::Part, "")).await;
        if chunks.is_empty() {
            chunks.push(self.backend.stat(&name.current()).await.unwrap());
        }
        Vec::from_iter(chunks.iter().map(|chunk| chunk.crc32c))
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_takes_any_key_and_shares_bytes_only_under_the_servers() {
    let rig = Rig::new().await.encrypting();
    let bytes = pattern(2, 3 * FRAME);
    let parts = vec![bytes.slice(..FRAME + 1), bytes.slice(FRAME + 1..)];
    for pieces in [vec![bytes.clone()], parts] {
        for from in OWNERS {
            for to in [Server, Client(9), Client(8)] {
                rig.put_keyed("/box/source", from, &pieces).await;
                let copy = rig.call("PUT /box/copy").copying("box/source", from);
                let copy = copy.header("x-amz-checksum-algorithm", "CRC32C");
                let reply = copy.keyed(to).await.encrypted_by(to);
                let crc = crc32c::crc32c(&bytes).to_be_bytes();
                let crc = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, crc);
                assert_eq!(reply.all("ChecksumCRC32C"), [crc]);
                let is_shared = rig.stored_crcs("source").await == rig.stored_crcs("copy").await;
                assert_eq!(is_shared, (from, to) == (Server, Server));
                rig.call("DELETE /box/source").await.ok();
                rig.assert_holds("/box/copy", to, &bytes).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_needs_the_key_of_its_source() {
    let rig = Rig::new().await;
    rig.put_keyed("/box/a", Client(9), &["bytes".into()]).await;
    let (url, _) = rig.upload("/box/b", &[]).await;
    for line in ["PUT /box/b".into(), format!("PUT {url}&partNumber=1")] {
        let copy = |owner| rig.call(&line).copying("box/a", owner);
        copy(Server).await.refused("InvalidRequest");
        copy(Client(8)).await.refused("InvalidArgument");
        copy(Client(9)).await.ok();
    }
    assert_eq!(rig.call("GET /box/b").await.body, "bytes");
}

#[tokio::test(start_paused = true)]
async fn a_copy_onto_itself_encrypts_an_old_object_or_changes_its_key() {
    let rig = Rig::new().await;
    let put = rig.call("PUT /box/a").header("x-amz-meta-kept", "yes");
    put.body("bytes").await.ok();
    let rig = rig.encrypting();
    for (from, to) in [
        (Server, Server),
        (Server, Client(9)),
        (Client(9), Client(8)),
        (Client(8), Server),
    ] {
        let copy = rig.call("PUT /box/a").copying("box/a", from);
        copy.keyed(to).await.encrypted_by(to);
        rig.assert_holds("/box/a", to, b"bytes").await;
    }
    assert_eq!(
        rig.call("HEAD /box/a").await.header("x-amz-meta-kept"),
        "yes"
    );
    let idle = rig.call("PUT /box/a").copying("box/a", Server);
    idle.await.refused("InvalidRequest");
}

#[tokio::test(start_paused = true)]
async fn a_copy_onto_itself_never_undoes_a_put() {
    let rig = Rig::new().await.encrypting();
    for turns in [0, 1, 2, 4, 8, 16] {
        rig.put_keyed("/box/a", Client(9), &[pattern(0, 20 * FRAME)])
            .await;
        let copy = rig.call("PUT /box/a").copying("box/a", Client(9));
        let put = async {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            rig.put_keyed("/box/a", Client(9), &["newer".into()]).await;
        };
        let (copied, ()) = tokio::join!(copy.keyed(Client(9)).into_future(), put);
        copied.ok();
        rig.assert_holds("/box/a", Client(9), b"newer").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_part_is_copied_from_any_range_and_shares_only_a_whole_chunk() {
    let rig = Rig::new().await;
    let bytes = pattern(2, 3 * FRAME);
    rig.call("PUT /box/plain").body(bytes.clone()).await.ok();
    let rig = rig.encrypting();
    let cut = FRAME + 1;
    let parts = [bytes.slice(..cut), bytes.slice(cut..)];
    rig.put_keyed("/box/whole", Server, std::slice::from_ref(&bytes))
        .await;
    rig.put_keyed("/box/parts", Server, &parts).await;
    rig.put_keyed("/box/theirs", Client(9), &parts).await;
    let all = 0..bytes.len();
    let copies = [
        ("whole", Server, all.clone(), true),
        ("parts", Server, cut..all.end, true),
        ("parts", Server, 0..cut, true),
        ("whole", Server, 0..FRAME, false),
        ("parts", Server, all.clone(), false),
        ("parts", Server, 5..cut + 5, false),
        ("theirs", Client(9), 0..cut, false),
        ("plain", Server, all, false),
    ];
    for to in OWNERS {
        let url = rig.begin_keyed("/box/copy", to).await;
        let mut listed = Vec::new();
        let mut expected = Vec::new();
        for ((source, from, range, is_whole), number) in copies.clone().into_iter().zip(1..) {
            let header = format!("bytes={}-{}", range.start, range.end - 1);
            let copy = rig
                .call(&format!("PUT {url}&partNumber={number}"))
                .keyed(to);
            let copy = copy.copying(&format!("box/{source}"), from);
            let reply = copy.header("x-amz-copy-source-range", header).await;
            listed.push((number, reply.encrypted_by(to).all("ETag").remove(0)));
            expected.extend_from_slice(&bytes[range]);
            let crc = rig.stored_crcs("copy").await.pop().unwrap();
            let is_shared = rig.stored_crcs(source).await.contains(&crc);
            assert_eq!(is_shared, is_whole && to == Server, "part {number}");
        }
        rig.call(&format!("POST {url}"))
            .body(completion(&listed))
            .await
            .ok();
        rig.assert_holds("/box/copy", to, &expected).await;
        rig.call("DELETE /box/copy").await.ok();
    }
}
