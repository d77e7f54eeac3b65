//! Putting and reading objects under the server's key and under a client's.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use s3s::crypto::{Checksum, Md5};

use super::encrypting::Owner::{Client, Server};
use super::encrypting::{DEFAULT, FRAME, METHOD, OWNERS, key};
use super::rig::{Rig, completion, pattern};
use crate::GetOptions;
use crate::s3::model::names::ObjectName;

const CLIENT_KEY: &str = "x-amz-server-side-encryption-customer-key";

fn etag_of(bytes: &[u8]) -> String {
    format!("\"{}\"", hex::encode(Md5::checksum(bytes)))
}

impl Rig {
    async fn drives_hold(&self, bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        for drive in self.store.status().await.unwrap().drives {
            let zones = self.store.zone_map(drive.id).await.unwrap().len() as u32;
            let drive = self.rack.drive(drive.serial.strip_prefix("SIM-").unwrap());
            let has = |zone| String::from_utf8_lossy(&drive.contents(zone)).contains(&*text);
            if (0..zones).any(has) {
                return true;
            }
        }
        false
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_of_any_size_comes_back_and_is_listed_with_that_size() {
    let rig = Rig::new().await.encrypting();
    for owner in OWNERS {
        for size in [0, 1, FRAME - 1, FRAME, FRAME + 1, 2 * FRAME, 20 * FRAME + 5] {
            let bytes = pattern(3, size);
            rig.put_keyed("/box/a", owner, std::slice::from_ref(&bytes))
                .await;
            rig.assert_holds("/box/a", owner, &bytes).await;
            let head = rig.call("HEAD /box/a").keyed(owner).await;
            let head = head.encrypted_by(owner);
            assert_eq!(head.header("content-length"), size.to_string());
            assert_eq!(head.header("etag") == etag_of(&bytes), owner == Server);
            assert_eq!(rig.call("GET /box").await.all("Size"), [size.to_string()]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn ranges_cross_frames_and_parts() {
    let rig = Rig::new().await.encrypting();
    let bytes = pattern(1, 4 * FRAME + 9);
    let cut = 2 * FRAME + 3;
    let parts = vec![bytes.slice(..cut), bytes.slice(cut..), Bytes::new()];
    let places = [
        0,
        FRAME - 1,
        FRAME,
        cut - 1,
        cut,
        cut + FRAME,
        bytes.len() - 1,
    ];
    for (owner, pieces) in [(Server, vec![bytes.clone()]), (Client(9), parts)] {
        rig.put_keyed("/box/a", owner, &pieces).await;
        for first in places {
            for last in places.into_iter().filter(|&last| last >= first) {
                let get = rig.call("GET /box/a").keyed(owner);
                let reply = get.header("range", format!("bytes={first}-{last}")).await;
                assert!(reply.body == bytes[first..=last], "{first}-{last}");
            }
        }
        for (piece, number) in pieces.iter().zip(1..) {
            let path = format!("/box/a?partNumber={number}");
            rig.assert_holds(&path, owner, piece).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_plaintext_and_no_key_is_on_the_drives() {
    let text = |word: &str| Bytes::from(word.repeat(FRAME / 4));
    let rig = Rig::new().await;
    rig.call("PUT /box/plain")
        .body(text("in the clear "))
        .await
        .ok();
    let rig = rig.encrypting();
    let secret = text("confidential ");
    for owner in [Server, Client(b'k')] {
        rig.put_keyed("/box/small", owner, &[secret.slice(..13)])
            .await;
        rig.put_keyed("/box/parts", owner, &[secret.clone(), secret.clone()])
            .await;
        let copy = rig.call("PUT /box/copy").copying("box/parts", owner);
        copy.await.encrypted_by(Server);
        let url = rig.begin_keyed("/box/unfinished", Server).await;
        let part = rig.call(&format!("PUT {url}&partNumber=1"));
        part.copying("box/parts", owner).await.ok();
    }
    rig.store.flush(None).await.unwrap();
    assert!(rig.drives_hold(b"in the clear").await);
    for hidden in ["confidential", "kkkkkkkk", "a2tra2tr", "01010101010101"] {
        assert!(!rig.drives_hold(hidden.as_bytes()).await, "{hidden}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_bytes_are_encrypted_differently_each_time_that_they_are_sent() {
    let rig = Rig::new().await.encrypting();
    let url = rig.begin_keyed("/box/a", Server).await;
    let name = ObjectName::new("box", "a").unwrap();
    let part = name.part(url.split_once('=').unwrap().1, 1);
    for (url, chunk) in [
        ("/box/a".into(), name.current()),
        (url + "&partNumber=1", part),
    ] {
        let mut stored = Vec::new();
        for _ in 0..2 {
            rig.call(&format!("PUT {url}"))
                .body("the same bytes")
                .await
                .ok();
            stored.push(rig.backend.get(&chunk, GetOptions::new()).await.unwrap());
        }
        assert_ne!(stored[0][..14], stored[1][..14]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clients_key_needs_no_master_key_and_every_read_needs_that_key() {
    let rig = Rig::new().await;
    rig.put_keyed("/box/a", Client(9), &["bytes".into()]).await;
    rig.call("PUT /box/plain").await.ok();
    for line in ["GET /box/a", "HEAD /box/a", "GET /box/a?attributes"] {
        let read = |line: &str| rig.call(line).header("x-amz-object-attributes", "ETag");
        read(line).keyed(Client(9)).await.ok();
        read(line).await.says("InvalidRequest", "send that in");
        let wrong = read(line).keyed(Client(8)).await;
        wrong.says("InvalidArgument", "is not the key");
        let plain = read(&line.replace("/a", "/plain")).keyed(Client(9)).await;
        plain.says("InvalidRequest", "is not encrypted with a client");
    }
    let tags = "<Tagging><TagSet></TagSet></Tagging>";
    rig.call("PUT /box/a?tagging").body(tags).await.ok();
    rig.assert_holds("/box/a", Client(9), b"bytes").await;
    rig.clear().await;
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn headers_that_do_not_fit_together_are_refused_and_so_is_a_kms() {
    let rig = Rig::new().await.encrypting();
    let header = |end: &str| format!("{METHOD}{end}");
    for line in ["PUT /box/a", "POST /box/a?uploads"] {
        for (owner, end, value, code) in [
            (Server, "", "aws:kms", "NotImplemented"),
            (Server, "", "aws:kms:dsse", "NotImplemented"),
            (Server, "", "AES128", "InvalidArgument"),
            (Server, "-aws-kms-key-id", "1", "InvalidArgument"),
            (Server, "-context", "e30=", "InvalidArgument"),
            (Server, "-customer-algorithm", "AES256", "InvalidArgument"),
            (Client(9), "", "AES256", "InvalidArgument"),
            (Client(9), "", "aws:kms", "InvalidArgument"),
            (Client(9), "-customer-key", "c2hvcnQ=", "InvalidArgument"),
            (Client(9), "-customer-key-md5", "AAAA", "InvalidArgument"),
            (
                Client(9),
                "-customer-algorithm",
                "DES",
                "InvalidEncryptionAlgorithmError",
            ),
        ] {
            let reply = rig
                .call(line)
                .keyed(owner)
                .header(&header(end), value)
                .await;
            assert_eq!(reply.code(), code, "{line} {end} {value}");
        }
    }
    assert!(rig.call("GET /box").await.all("Key").is_empty());
    assert!(rig.call("GET /box?uploads").await.all("Key").is_empty());
    let put = rig.call("PUT /box/a").header(METHOD, "AES256");
    put.await.encrypted_by(Server);
    let get = rig.call("GET /box/a").header(METHOD, "AES256");
    get.await.refused("InvalidArgument");
    let delete = rig.call("DELETE /box/a").header(CLIENT_KEY, "1");
    delete.await.refused("NotImplemented");
}

#[tokio::test(start_paused = true)]
async fn each_step_of_an_upload_has_the_encryption_that_it_was_begun_with() {
    let rig = Rig::new().await.encrypting();
    let url = rig.begin_keyed("/box/a", Client(9)).await;
    let part = || {
        let put = rig.call(&format!("PUT {url}&partNumber=1")).body("bytes");
        put.header("x-amz-sdk-checksum-algorithm", "CRC32")
    };
    part().await.refused("InvalidRequest");
    part().keyed(Client(8)).await.refused("InvalidArgument");
    part()
        .header(METHOD, "AES256")
        .await
        .refused("InvalidRequest");
    let etag = part().keyed(Client(9)).await.ok().header("etag");

    let list = || rig.call(&format!("GET {url}"));
    assert_eq!(list().await.all("Size"), ["5"]);
    assert!(list().await.all("ChecksumCRC32").is_empty());
    assert_eq!(list().keyed(Client(9)).await.all("ChecksumCRC32").len(), 1);

    let xml = completion(&[(1, etag)]);
    let complete = || rig.call(&format!("POST {url}")).body(xml.clone());
    complete().await.refused("InvalidRequest");
    complete().keyed(Client(8)).await.refused("InvalidArgument");
    complete().keyed(Client(9)).await.encrypted_by(Client(9));
    rig.assert_holds("/box/a", Client(9), b"bytes").await;
}

#[tokio::test(start_paused = true)]
async fn what_was_stored_or_begun_before_the_key_was_set_stays_plain_and_readable() {
    let rig = Rig::new().await;
    rig.call("PUT /box/old").body("old").await.ok();
    let (url, _) = rig.upload("/box/begun", &[]).await;
    let rig = rig.encrypting();
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("begun");
    let xml = completion(&[(1, part.await.ok().header("etag"))]);
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    for name in ["old", "begun"] {
        let reply = rig.call(&format!("GET /box/{name}")).await;
        assert_eq!(reply.body, name);
        assert!(!reply.headers.contains_key(METHOD));
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_with_a_default_takes_no_plain_object() {
    let rig = Rig::new().await;
    let set = rig.call("PUT /box?encryption").body(DEFAULT).await;
    set.says("NotImplemented", "no encryption_key_file");
    // The rig's front has found no store key, and does not look again.
    let keyed = rig.gateway(&key(1));
    for (old, new, code) in [
        ("AES256", "aws:kms", "NotImplemented"),
        ("AES256", "ROT13", "InvalidArgument"),
        (
            "<SSEAlg",
            "<KMSMasterKeyID>1</KMSMasterKeyID><SSEAlg",
            "InvalidArgument",
        ),
        ("</Rule>", "</Rule><Rule></Rule>", "MalformedXML"),
        ("</Rule>", "<Status>Enabled</Status></Rule>", "MalformedXML"),
        ("", "", ""),
    ] {
        let set = keyed.call("PUT /box?encryption");
        set.body(DEFAULT.replace(old, new)).await.refused(code);
    }
    let shown = rig.call("GET /box?encryption").await;
    assert_eq!(shown.all("SSEAlgorithm"), ["AES256"]);
    keyed.call("PUT /box/a").await.encrypted_by(Server);
    for line in ["PUT /box/a", "POST /box/a?uploads"] {
        rig.call(line)
            .await
            .says("NotImplemented", "no encryption_key_file");
    }
    assert_eq!(keyed.call("DELETE /box?encryption").await.status, 204);
    assert_eq!(keyed.call("GET /box?encryption").await.status, 404);
    keyed.call("PUT /box/a").await.encrypted_by(Server);
}

#[tokio::test(start_paused = true)]
async fn a_policy_can_demand_a_clients_key() {
    let rig = Rig::new().await.encrypting();
    let policy = r#"{"Version": "2012-10-17", "Statement": [{"Effect": "Deny", "Principal": "*",
        "Action": "s3:PutObject", "Resource": "arn:aws:s3:::box/*",
        "Condition": {"Null": {"s3:x-amz-server-side-encryption-customer-algorithm": "true"}}}]}"#;
    rig.call("PUT /box?policy").body(policy).await.ok();
    for line in ["PUT /box/a", "POST /box/a?uploads"] {
        rig.call(line).await.refused("AccessDenied");
    }
    rig.put_keyed("/box/a", Client(9), &["one".into(), "two".into()])
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_file_of_a_form_is_encrypted_as_a_put_is() {
    let rig = Rig::new().await.encrypting();
    let file = pattern(4, 2 * FRAME + 1);
    let form = || rig.form("up/a", file.clone()).by(Some("write"));
    form().send().await.encrypted_by(Server);
    rig.assert_holds("/box/up/a", Server, &file).await;
    let key = [9; 32];
    let keyed = form()
        .allowed(&format!("{METHOD}-customer-algorithm"), "AES256")
        .allowed(CLIENT_KEY, &BASE64_STANDARD.encode(key))
        .allowed(
            &format!("{CLIENT_KEY}-md5"),
            &BASE64_STANDARD.encode(Md5::checksum(&key)),
        );
    keyed.send().await.encrypted_by(Client(9));
    rig.assert_holds("/box/up/a", Client(9), &file).await;
}
