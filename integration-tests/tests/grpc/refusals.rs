//! Bad writes get their stated status and reason, and leave the old version as it was.

use bytes::Bytes;
use chunkserver::{ChunkInfo, ErrorKind, GetOptions, PutOptions};
use chunkserver_ec::{Codec, crc32c};
use chunkserver_proto::v1 as pb;
use futures::stream;
use pb::put_request::Part;
use tonic::Code;
use tonic_types::StatusExt;

use crate::harness::{MIB, Node, call, end, frame, header, header_with, kind, noise, request};

const INVALID: (Code, &str) = (Code::InvalidArgument, "INVALID_ARGUMENT");
const CORRUPT: (Code, &str) = (Code::DataLoss, "CORRUPT_IN_TRANSIT");

struct Target {
    node: Node,
    old: ChunkInfo,
}

impl Target {
    async fn new() -> Self {
        let node = Node::start().await;
        node.seed("k", "old").await;
        let old = node.store.stat("k").await.unwrap();
        Self { node, old }
    }

    async fn refuses(&self, parts: Vec<Part>, expected: (Code, &str), words: &str) {
        let requests = stream::iter(parts.into_iter().map(request).collect::<Vec<_>>());
        let status = self.node.stubs().await.put(requests).await.unwrap_err();
        let reason = status.get_details_error_info().map(|info| info.reason);
        let found = (status.code(), reason.as_deref().unwrap_or_default());
        assert_eq!(found, expected, "{status}");
        assert!(status.message().contains(words), "{words:?}: {status}");
        self.is_intact().await;
    }

    async fn refuses_part(&self, part: Part, expected: (Code, &str), words: &str) {
        let parts = vec![header("k"), frame("good", None), part, end()];
        self.refuses(parts, expected, words).await;
    }

    async fn is_intact(&self) {
        let store = &self.node.store;
        assert_eq!(store.stat("k").await.unwrap(), self.old);
        assert_eq!(store.get("k", GetOptions::new()).await.unwrap(), "old");
        assert_eq!(store.status().await.unwrap().chunks, 1);
    }
}

fn shard(data: Bytes) -> pb::Shard {
    let crc32c = crc32c(&data);
    pb::Shard { data, crc32c }
}

/// A valid 6+2 stripe, after `spoil`.
fn stripe(shard_bytes: usize, spoil: impl FnOnce(&mut pb::Stripe)) -> Part {
    let mut shards: Vec<_> = (0..6).map(|seed| noise(seed, shard_bytes)).collect();
    let mut p = vec![0; shard_bytes];
    let mut q = vec![0; shard_bytes];
    let data: Vec<&[u8]> = shards.iter().map(|shard| &shard[..]).collect();
    let codec = Codec::new(6, 2).unwrap();
    codec.encode(&data, &mut [&mut p, &mut q]).unwrap();
    shards.extend([p.into(), q.into()]);
    let mut stripe = pb::Stripe {
        data_length: 6 * shard_bytes as u32,
        shards: shards.into_iter().map(shard).collect(),
    };
    spoil(&mut stripe);
    Part::Stripe(stripe)
}

fn attributes(bytes: usize) -> chunkserver::Attributes {
    [("a".into(), "v".repeat(bytes - 1))].into()
}

#[tokio::test]
async fn wrong_crc_is_corruption_in_transit() {
    let target = Target::new().await;
    for length in [10, MIB] {
        let data = noise(1, length);
        let part = frame(data.clone(), Some(crc32c(&data) ^ 1));
        target.refuses_part(part, CORRUPT, "a frame").await;
    }
    for index in 0..8 {
        let part = stripe(10_000, |s| s.shards[index].data = noise(99, 10_000));
        (target.refuses_part(part, CORRUPT, &format!("shard {index}"))).await;
    }
    let end = Part::End(pb::End {
        crc32c: Some(crc32c(b"ba")),
        ..Default::default()
    });
    let parts = vec![header("k"), frame("a", None), frame("b", None), end];
    target.refuses(parts, CORRUPT, "the stream's data").await;
}

#[tokio::test]
async fn wrong_parity_with_right_crcs_is_invalid() {
    let target = Target::new().await;
    for (index, shard_bytes) in [(0, 1), (5, 4096), (6, 4097), (7, MIB)] {
        let part = stripe(shard_bytes, |stripe| {
            let mut bytes = stripe.shards[index].data.to_vec();
            bytes[shard_bytes - 1] ^= 1;
            stripe.shards[index] = shard(bytes.into());
        });
        target.refuses_part(part, INVALID, "parity").await;
    }
}

#[tokio::test]
async fn misshapen_stripes_are_invalid() {
    let target = Target::new().await;
    let countless = vec![pb::Shard::default(); 100_000];
    for (part, words) in [
        (stripe(9, |s| s.shards.truncate(7)), "7 shards"),
        (stripe(9, |s| s.shards.clear()), "6+2"),
        (stripe(9, |s| s.shards = countless), "100000 shards"),
        (stripe(9, |s| s.shards[3] = shard(noise(1, 8))), "differ"),
        (stripe(9, |s| s.data_length = 55), "data length"),
        (stripe(9, |s| s.data_length = 0), "data length"),
        (stripe(9, |s| s.data_length = 40), "zeros"),
        (stripe(0, |_| ()), "1 byte to 1 MiB"),
        (stripe(MIB + 1, |_| ()), "1 MiB"),
        (stripe(2 * MIB, |_| ()), "1 MiB"),
    ] {
        target.refuses_part(part, INVALID, words).await;
    }
}

#[tokio::test]
async fn parts_out_of_order_are_invalid() {
    let target = Target::new().await;
    for (parts, words) in [
        (vec![], "header"),
        (vec![frame("x", None), end()], "header"),
        (vec![header("k"), header("k"), end()], "second header"),
        (vec![header("k")], "without an end"),
        (
            vec![header("k"), frame(noise(1, MIB), None)],
            "without an end",
        ),
        (
            vec![header("k"), end(), frame("x", None)],
            "follows the end",
        ),
    ] {
        target.refuses(parts, INVALID, words).await;
    }
}

#[tokio::test]
async fn each_limit_is_named() {
    let target = Target::new().await;
    for (key, words) in [
        (String::new(), "1024"),
        ("k".repeat(1025), "1024"),
        ("k".repeat(MIB), "1024"),
        ("a\nb".into(), "control"),
    ] {
        target
            .refuses(vec![header(&key), end()], INVALID, words)
            .await;
        let stat = pb::StatRequest { key };
        let status = target.node.stubs().await.stat(stat).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().contains(words), "{status}");
    }
    for bytes in [2049, MIB] {
        let options = pb::WriteOptions {
            attributes: attributes(bytes),
            ..Default::default()
        };
        let parts = vec![header_with("k", options), end()];
        target.refuses(parts, INVALID, "2048").await;
        let late = Part::End(pb::End {
            attributes: attributes(bytes),
            crc32c: None,
        });
        target
            .refuses(vec![header("k"), late], INVALID, "2048")
            .await;
    }
    let options = pb::WriteOptions {
        length_hint: Some((16 << 30) + 1),
        ..Default::default()
    };
    let parts = vec![header_with("k", options), end()];
    target.refuses(parts, INVALID, "16 GiB").await;
    let part = frame(vec![0; 9 * MIB], None);
    target.refuses_part(part, INVALID, "the limit is").await;
}

#[tokio::test]
async fn write_that_cannot_fit_exhausts_the_pool() {
    let target = Target::new().await;
    let options = pb::WriteOptions {
        length_hint: Some(15 << 30),
        ..Default::default()
    };
    let full = (Code::ResourceExhausted, "POOL_FULL");
    let parts = vec![header_with("k", options), end()];
    target.refuses(parts, full, "").await;
}

#[tokio::test]
async fn key_that_is_not_utf8_is_invalid() {
    let node = Node::start().await;
    for method in ["Stat", "Get", "Delete", "List", "Put"] {
        let path = format!("/chunkserver.v1.Chunks/{method}");
        // Bytes encode as a message with them in field 1.
        let outcome = call(node.channel().await, &path, None, vec![0xff_u8]).await;
        assert_eq!(outcome.unwrap_err().code(), Code::InvalidArgument, "{path}");
    }
}

#[tokio::test]
async fn dropped_upload_stores_nothing() {
    let target = Target::new().await;
    let client = target.node.client().await;
    for key in ["k", "new"] {
        let mut upload = client.put_stream(key, PutOptions::new()).await.unwrap();
        upload.write(noise(1, 8 * MIB)).await.unwrap();
        upload.flush_hint().await.unwrap();
        target
            .node
            .metric_reaches("chunkserver_grpc_streams 1")
            .await;
        drop(upload);
        target
            .node
            .metric_reaches("chunkserver_grpc_streams 0")
            .await;
    }
    target.is_intact().await;
    assert_eq!(kind(client.stat("new").await), ErrorKind::NotFound);
}
