//! Encrypted objects whose bytes are changed behind the front, or that are recovered or salvaged.

use bytes::Bytes;
use futures::TryStreamExt;

use super::encrypting::Owner::{Client, Server};
use super::encrypting::{FRAME, OWNERS, Owner, key, read_salvaged};
use super::rig::{Rig, completion, pattern};
use crate::offline::Salvage;
use crate::s3::cipher::frames::STORED_BYTES;
use crate::s3::model::names::{Kind, ObjectName};
use crate::{Compose, GetOptions, PutOptions};

fn name(key: &str) -> ObjectName {
    ObjectName::new("box", key).unwrap()
}

/// Three parts of three frames, the last of which is short.
fn parts() -> [Bytes; 3] {
    [1, 2, 3].map(|seed| pattern(seed, 2 * FRAME + 100))
}

impl Rig {
    async fn part_keys(&self, key: &str) -> Vec<String> {
        let parts = self.chunks(name(key).with_id(Kind::Part, "")).await;
        parts.into_iter().map(|part| part.key).collect()
    }

    async fn stored(&self, chunk_key: &str) -> Vec<u8> {
        let bytes = self.backend.get(chunk_key, GetOptions::new()).await;
        bytes.unwrap().into()
    }

    /// Gives a chunk other bytes with right CRCs, and keeps its record.
    async fn replace_bytes(&self, chunk_key: &str, bytes: Vec<u8>) {
        let record = self.backend.stat(chunk_key).await.unwrap().attributes;
        let options = PutOptions::new().attribute("s3", &record["s3"]);
        self.backend
            .put(chunk_key, bytes.into(), options)
            .await
            .unwrap();
    }

    /// Asserts that a get fails or breaks off, and gives no wrong byte before that.
    async fn assert_unreadable(&self, owner: Owner, right: &[u8], case: &str) {
        let get = self.call("GET /box/a").keyed(owner);
        let response = get.signed().start().await;
        if response.status() == 500 {
            return;
        }
        assert_eq!(response.status(), 200, "{case}");
        let mut body = response.into_body();
        let mut given = Vec::new();
        while let Ok(piece) = body.try_next().await {
            given.extend_from_slice(&piece.unwrap_or_else(|| panic!("{case}: no error")));
        }
        assert!(
            given.len() < right.len() && right.starts_with(&given),
            "{case}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_swapped_or_dropped_frame_is_an_error() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 10] = [
        ("a changed byte", |bytes| bytes[STORED_BYTES + 5] ^= 1),
        ("a changed tag", |bytes| *bytes.last_mut().unwrap() ^= 1),
        ("swapped frames", |bytes| {
            bytes[..2 * STORED_BYTES].rotate_left(STORED_BYTES)
        }),
        ("a frame for another", |bytes| {
            bytes.copy_within(..STORED_BYTES, STORED_BYTES)
        }),
        ("no first frame", |bytes| drop(bytes.drain(..STORED_BYTES))),
        ("no middle frame", |bytes| {
            drop(bytes.drain(STORED_BYTES..2 * STORED_BYTES))
        }),
        ("no last frame", |bytes| bytes.truncate(2 * STORED_BYTES)),
        ("only a tag", |bytes| bytes.truncate(16)),
        ("no frame", |bytes| bytes.clear()),
        ("a further frame", |bytes| {
            bytes.extend_from_within(..STORED_BYTES)
        }),
    ];
    let rig = Rig::new().await.encrypting();
    for owner in OWNERS {
        for pieces in [&parts()[..1], &parts()] {
            rig.put_keyed("/box/a", owner, pieces).await;
            let last_part = rig.part_keys("a").await.pop();
            let chunk_key = last_part.unwrap_or(name("a").current());
            let stored = rig.stored(&chunk_key).await;
            for (case, damage) in damages {
                let mut bytes = stored.clone();
                damage(&mut bytes);
                rig.replace_bytes(&chunk_key, bytes).await;
                rig.assert_unreadable(owner, &pieces.concat(), case).await;
                let copy = rig.call("PUT /box/copy").copying("box/a", owner);
                assert_eq!(copy.keyed(Client(8)).await.status, 500, "{case}");
            }
            rig.replace_bytes(&chunk_key, stored).await;
            rig.assert_holds("/box/a", owner, &pieces.concat()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_part_in_another_place_or_a_changed_list_is_an_error() {
    let rig = Rig::new().await.encrypting();
    let right = parts().concat();
    for owner in OWNERS {
        rig.put_keyed("/box/other", owner, &parts()).await;
        let foreign = rig.part_keys("other").await.remove(1);
        for (is_foreign, with_record) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            rig.put_keyed("/box/a", owner, &parts()).await;
            let own = rig.part_keys("a").await;
            let source = if is_foreign { &foreign } else { &own[0] };
            if with_record {
                let compose = Compose::new().source(source);
                rig.backend.compose(&own[1], compose).await.unwrap();
            } else {
                rig.replace_bytes(&own[1], rig.stored(source).await).await;
            }
            rig.assert_unreadable(owner, &right, "a moved part").await;
        }
        rig.put_keyed("/box/a", owner, &parts()).await;
        for list in ["[[1,2,SIZE]]", "[[2,2,SIZE],[1,1,SIZE]]"] {
            let list = list.replace("SIZE", &parts()[0].len().to_string());
            rig.replace_bytes(&name("a").current(), list.into()).await;
            rig.assert_unreadable(owner, &right, "a changed list").await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_recovery_keeps_the_parts_that_are_left_readable() {
    let rig = Rig::new().await.encrypting();
    let parts = parts();
    for path in ["/box/holed", "/box/intact", "/box/unlisted"] {
        rig.put_keyed(path, Server, &parts).await;
    }
    rig.lose(&rig.part_keys("holed").await[2]).await;
    rig.lose(&name("unlisted").current()).await;
    let rig = rig.recover().await.0.encrypting();
    rig.assert_holds("/box/intact", Server, &parts.concat())
        .await;
    rig.assert_holds("/box/holed?partNumber=2", Server, &parts[1])
        .await;
    assert_eq!(rig.call("GET /box/holed?partNumber=3").await.status, 500);

    let id = rig.call("GET /box?uploads").await.all("UploadId").remove(0);
    let url = format!("/box/unlisted?uploadId={id}");
    let etags = rig.call(&format!("GET {url}")).await.all("ETag");
    let xml = completion(&Vec::from_iter((1..).zip(etags)));
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    rig.assert_holds("/box/unlisted", Server, &parts.concat())
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_salvage_gives_the_plaintext_or_an_error() {
    let rig = Rig::new().await;
    rig.call("PUT /box/plain").body("plain").await.ok();
    let rig = rig.encrypting();
    let parts = parts();
    rig.put_keyed("/box/a", Server, &parts[..1]).await;
    rig.put_keyed("/box/b", Server, &parts).await;
    let (url, _) = rig.upload("/box/c", &parts[..1]).await;
    rig.put_keyed("/box/d", Client(9), &parts).await;
    rig.put_keyed("/box/e", Server, &parts[..1]).await;
    let mut damaged = rig.stored(&name("e").current()).await;
    damaged[STORED_BYTES] ^= 1;
    rig.replace_bytes(&name("e").current(), damaged).await;
    let salvage = Salvage::open(rig.lose_checkpoint().await).await.unwrap();

    let first = || Ok(parts[0].to_vec());
    let all = || Ok(parts.concat());
    let found = read_salvaged(&salvage, &(key(1) + &key(9))).await;
    let (names, outcomes): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    let loose = format!("s3:/{url}&partNumber=1");
    assert_eq!(names[1..4], ["s3://box/b", &loose, "s3://box/d"]);
    assert!(outcomes[..4] == [first(), all(), first(), all()]);
    assert!(outcomes[4].as_ref().unwrap_err().contains("frame 1"));
    for (file, cause) in [
        (String::new(), "no encryption key file"),
        (key(2), "has only"),
    ] {
        let mut found = read_salvaged(&salvage, &file).await;
        assert_eq!(found.pop().unwrap().1.unwrap(), b"plain");
        assert!(found.remove(3).1.unwrap_err().contains("a client's key"));
        assert_eq!(found.len(), 4);
        for (_, outcome) in found {
            assert!(outcome.unwrap_err().contains(cause));
        }
    }
}
