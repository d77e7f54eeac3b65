//! Chunks come back as they were sent.

use bytes::Bytes;
use chunkserver::server::ServerOptions;
use chunkserver::{
    ClientOptions, Condition, DeleteOptions, ErrorKind, GetOptions, ListOptions, OnLoss, PutOptions,
};
use chunkserver_ec::crc32c;
use chunkserver_proto::v1 as pb;
use futures::{TryStreamExt, stream};
use prost::Message;

use crate::harness::{MIB, Node, end, frame, header, kind, noise, request};

#[tokio::test]
async fn chunks_of_awkward_sizes_come_back_as_frames_and_as_stripes() {
    let node = Node::start().await;
    for stripes in [false, true] {
        let options = ClientOptions::new().stripes(stripes).connections(2);
        let client = node.connect(options).await.unwrap();
        for length in [0, 1, 7, 16_370, 16_385, MIB / 4 + 1, 6 * MIB, 13 * MIB + 5] {
            let data = noise(length as u64 + u64::from(stripes), length);
            let receipt = client.put("k", data.clone(), PutOptions::new()).await;
            let chunk = receipt.unwrap().chunk;
            assert_eq!((chunk.length, chunk.crc32c), (length as u64, crc32c(&data)));
            assert_eq!(chunk, node.store.stat("k").await.unwrap());
            assert_eq!(chunk, client.stat("k").await.unwrap());
            assert!(client.get("k", GetOptions::new()).await.unwrap() == data);
        }
    }
}

#[tokio::test]
async fn streamed_put_takes_hints_and_late_attributes() {
    let node = Node::start().await;
    let data = noise(1, 15 * MIB);
    for stripes in [false, true] {
        let client = node.connect(ClientOptions::new().stripes(stripes));
        let client = client.await.unwrap();
        let options = PutOptions::new().attribute("early", "1");
        let mut upload = client.put_stream("k", options).await.unwrap();
        for range in [0..0, 0..5, 5..MIB, MIB..5 * MIB, 5 * MIB..15 * MIB] {
            upload.write(data.slice(range.clone())).await.unwrap();
            if range.end < MIB {
                upload.flush_hint().await.unwrap();
            }
        }
        upload.set_attribute("late", "2");
        let chunk = upload.finish().await.unwrap().chunk;
        assert!(chunk.attributes.keys().eq(["early", "late"]));

        let download = client.get_stream("k", GetOptions::new()).await.unwrap();
        assert_eq!(download.chunk(), &chunk);
        let pieces: Vec<Bytes> = download.try_collect().await.unwrap();
        assert!(pieces.concat() == data);
    }
}

#[tokio::test]
async fn ranges_are_exact() {
    let node = Node::start().await;
    let client = node.client().await;
    let data = noise(2, 3 * MIB);
    node.seed("k", data.clone()).await;
    for (offset, length) in [(0, 0), (5, 1), (MIB - 1, MIB), (1, 9 * MIB), (3 * MIB, 1)] {
        let range = GetOptions::new().offset(offset as u64);
        let bytes = client.get("k", range.length(length as u64)).await.unwrap();
        assert!(bytes == data[offset..data.len().min(offset + length)]);
    }
    let past = GetOptions::new().offset(3 * MIB as u64 + 1);
    assert_eq!(kind(client.get("k", past).await), ErrorKind::OutOfRange);
}

#[tokio::test]
async fn conditions_hold_for_every_call_that_takes_one() {
    let node = Node::start().await;
    let client = node.client().await;
    let when = |condition| PutOptions::new().condition(condition);
    let old = client.put("k", "a", when(Condition::IfAbsent)).await;
    let old = old.unwrap().chunk.version;
    let new = client.append("k", 1, "b", when(Condition::IfVersion(old)));
    let new = new.await.unwrap().chunk.version;

    let failures = [
        kind(client.put("k", "x", when(Condition::IfAbsent)).await),
        kind(client.put("k", "x", when(Condition::IfVersion(old))).await),
        kind(client.append("k", 1, "x", PutOptions::new()).await),
        kind(
            client
                .append("k", 2, "x", when(Condition::IfVersion(old)))
                .await,
        ),
        kind(client.get("k", GetOptions::new().if_version(old)).await),
        kind(
            client
                .delete("k", DeleteOptions::new().if_version(old))
                .await,
        ),
    ];
    assert_eq!(failures, [ErrorKind::ConditionFailed; 6]);
    let current = GetOptions::new().if_version(new);
    assert_eq!(client.get("k", current).await.unwrap(), "ab");
    let current = DeleteOptions::new().if_version(new);
    client.delete("k", current).await.unwrap();
    assert_eq!(kind(client.stat("k").await), ErrorKind::NotFound);
}

#[tokio::test]
async fn refusal_of_a_long_upload_reaches_its_writer_and_stays() {
    let node = Node::start().await;
    let client = node.client().await;
    node.seed("k", "old").await;
    let mut upload = client
        .append_stream("k", 99, PutOptions::new())
        .await
        .unwrap();
    let data = noise(3, MIB);
    for _ in 0..32 {
        if let Err(error) = upload.write(data.clone()).await {
            assert_eq!(error.kind(), ErrorKind::ConditionFailed, "{error}");
        }
    }
    assert_eq!(kind(upload.finish().await), ErrorKind::ConditionFailed);
}

#[tokio::test]
async fn flushed_buffered_put_survives_power_loss() {
    let node = Node::start().await;
    let client = node.client().await;
    let buffered = PutOptions::new().buffered(true);
    let token = client.put("k", "kept", buffered).await.unwrap().token;
    assert!(token.is_some());
    client.flush(token).await.unwrap();

    let rack = node.rack.fork(2);
    rack.power_loss();
    let store = chunkserver::Store::open(rack, Default::default());
    let bytes = store.await.unwrap().get("k", GetOptions::new()).await;
    assert_eq!(bytes.unwrap(), "kept");
}

#[tokio::test]
async fn listing_of_the_longest_keys_and_most_attributes_fits_default_messages() {
    let node = Node::start().await;
    // Short names take the most room on the wire for their 2 KiB.
    let names = (0x80..0x480).filter_map(char::from_u32);
    let options = names.fold(PutOptions::new().buffered(true), |options, name| {
        options.attribute(name, "")
    });
    let keys: Vec<_> = (0..600).map(|n| format!("{n:01024}")).collect();
    for key in &keys {
        node.store.put(key, "", options.clone()).await.unwrap();
    }

    let client = node.client().await;
    let mut listed = Vec::new();
    let mut page_options = ListOptions::new();
    loop {
        let page = client.list(page_options).await.unwrap();
        listed.extend(page.chunks.into_iter().map(|chunk| chunk.key));
        page_options = ListOptions::new().start_after(listed.last().unwrap());
        if !page.truncated {
            break;
        }
    }
    assert!(listed == keys);
    let few = ListOptions::new().prefix(&keys[10][..1023]).limit(3);
    let page = client.list(few).await.unwrap();
    assert!(page.truncated && page.chunks.iter().map(|c| &c.key).eq(&keys[10..13]));
}

#[tokio::test]
async fn full_stripe_of_the_widest_code_is_accepted() {
    let node = Node::with_shards(ServerOptions::new(), 29, 3).await;
    let client = node.connect(ClientOptions::new().stripes(true));
    let client = client.await.unwrap();
    let data = noise(4, 29 * MIB);
    assert_eq!(client.info().await.unwrap().data_shards, 29);
    client
        .put("k", data.clone(), PutOptions::new())
        .await
        .unwrap();
    assert!(client.get("k", GetOptions::new()).await.unwrap() == data);
}

#[tokio::test]
async fn stripes_of_6_and_2_and_of_each_code_that_the_pool_has_had_are_accepted() {
    let connect = async |node: &Node| {
        node.connect(ClientOptions::new().stripes(true))
            .await
            .unwrap()
    };
    let node = Node::with_shards(ServerOptions::new(), 8, 4).await;
    let mut clients = vec![connect(&node).await];
    // 5+3 has as many shards as 6+2.
    for (k, m) in [(5, 3), (9, 3)] {
        clients[0].set_code(k, m, OnLoss::Refuse).await.unwrap();
        clients.push(connect(&node).await);
    }
    let data = noise(4, 10 * MIB);
    for client in &clients {
        client
            .put("k", data.clone(), PutOptions::new())
            .await
            .unwrap();
        assert!(client.get("k", GetOptions::new()).await.unwrap() == data);
    }
    // The parity of equal data shards is those same bytes, in any code.
    let shard = pb::Shard {
        data: "ab".into(),
        crc32c: crc32c(b"ab"),
    };
    let stripe = pb::Stripe {
        data_length: 12,
        shards: vec![shard; 8],
    };
    let parts = [
        header("common"),
        pb::put_request::Part::Stripe(stripe),
        end(),
    ];
    let mut stubs = node.stubs().await;
    stubs
        .put(futures::stream::iter(parts.map(request)))
        .await
        .unwrap();
    assert_eq!(
        node.store.get("common", GetOptions::new()).await.unwrap(),
        "ab".repeat(6)
    );
}

#[tokio::test]
async fn generated_stubs_need_no_crcs_and_no_settings() {
    let node = Node::start().await;
    let mut stubs = node.stubs().await;
    let data = noise(5, 5 * MIB);
    let parts = [
        header("k"),
        frame("", None),
        frame(data.clone(), None),
        end(),
    ];
    stubs.put(stream::iter(parts.map(request))).await.unwrap();

    let get = pb::GetRequest {
        key: "k".into(),
        ..Default::default()
    };
    let replies = stubs.get(get).await.unwrap().into_inner();
    let replies: Vec<_> = replies.try_collect().await.unwrap();
    assert_eq!(replies[0].chunk.as_ref().unwrap().crc32c, crc32c(&data));
    assert!(replies[1..].iter().all(|reply| reply.chunk.is_none()));
    assert!(replies.iter().all(|r| r.crc32c == crc32c(&r.data)));
    let pieces: Vec<_> = replies.into_iter().map(|reply| reply.data).collect();
    assert!(pieces.concat() == data);
}

/// A `PutRequest` whose header or frame is already encoded.
#[derive(Message)]
struct RawPut {
    #[prost(bytes = "vec", optional, tag = "1")]
    header: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "2")]
    frame: Option<Vec<u8>>,
    #[prost(message, optional, tag = "5")]
    end: Option<()>,
}

#[tokio::test]
async fn frame_may_have_its_fields_in_any_order() {
    let node = Node::start().await;
    let data = noise(6, MIB);
    let encode = |data, crc32c| pb::Frame { data, crc32c }.encode_to_vec();
    let crc_first = [
        encode(Bytes::new(), Some(crc32c(&data))),
        encode(data.clone(), None),
    ];
    let mut messages: [RawPut; 3] = Default::default();
    messages[0].header = Some(String::from("k").encode_to_vec());
    messages[1].frame = Some(crc_first.concat());
    messages[2].end = Some(());

    let mut grpc = tonic::client::Grpc::new(node.channel().await);
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<_, pb::Receipt>::default();
    let path = "/chunkserver.v1.Chunks/Put".parse().unwrap();
    let request = tonic::Request::new(stream::iter(messages));
    grpc.client_streaming(request, path, codec).await.unwrap();
    assert!(node.store.get("k", GetOptions::new()).await.unwrap() == data);
}

#[tokio::test]
async fn the_append_call_adds_only_at_the_chunks_length() {
    use pb::append_request::Part;

    let node = Node::start().await;
    node.seed("log", "one").await;
    let mut stubs = node.stubs().await;
    let requests = |at| {
        let header = pb::AppendHeader {
            key: "log".into(),
            at,
            options: None,
        };
        let frame = pb::Frame {
            data: "two".into(),
            crc32c: None,
        };
        let end = pb::End::default();
        let parts = [Part::Header(header), Part::Frame(frame), Part::End(end)];
        futures::stream::iter(parts.map(|part| pb::AppendRequest { part: Some(part) }))
    };
    let refusal = stubs.append(requests(2)).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::FailedPrecondition);
    let receipt = stubs.append(requests(3)).await.unwrap().into_inner();
    assert_eq!(receipt.chunk.unwrap().length, 6);
    let stored = node.store.get("log", GetOptions::new()).await;
    assert_eq!(stored.unwrap(), "onetwo");
}
