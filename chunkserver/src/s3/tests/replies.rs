//! The raw XML of replies, which clients parse in their own ways.

use super::rig::Rig;

#[tokio::test(start_paused = true)]
async fn versions_and_delete_markers_are_listed_in_one_sequence() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let mut made = Vec::new();
    for line in ["PUT c", "DELETE c", "PUT c", "PUT b", "PUT a", "DELETE a"] {
        let id = rig.call(&line.replace(' ', " /box/")).await.version();
        let element = if line.starts_with("PUT") {
            "Version"
        } else {
            "DeleteMarker"
        };
        made.insert(0, format!("{element} {id}"));
    }
    let reply = rig.call("GET /box?versions").await.ok();
    let tags = str::from_utf8(&reply.body).unwrap().split(['<', '>']);
    let elements = tags.filter(|tag| ["Version", "DeleteMarker"].contains(tag));
    let listed = elements.zip(reply.all("VersionId"));
    let listed = listed.map(|(element, id)| format!("{element} {id}"));
    assert_eq!(Vec::from_iter(listed), made);
    assert_eq!(reply.all("Key").concat(), "aabccc");
    assert!(reply.body.ends_with(b"</ListVersionsResult>"));
}

#[tokio::test(start_paused = true)]
async fn a_carriage_return_is_sent_as_a_character_reference() {
    let rig = Rig::new().await;
    rig.call("PUT /box/Icon%0D").body("<a>\r</a>").await.ok();
    rig.upload("/box/Icon%0D", &[]).await;
    for listing in ["", "list-type=2", "versions", "uploads"] {
        let reply = rig.call(&format!("GET /box?{listing}")).await;
        assert_eq!(reply.all("Key"), ["Icon&#13;"], "{listing}");
    }
    let get = rig.call("GET /box/Icon%0D?response-content-type=application%2Fxml");
    assert_eq!(get.await.body, "<a>\r</a>");
    let xml = "<Delete><Object><Key>Icon&#13;</Key></Object></Delete>";
    let deleted = rig.call("POST /box?delete").body(xml).await.ok();
    assert_eq!(deleted.all("Key"), ["Icon&#13;"]);
    assert!(rig.call("GET /box").await.all("Key").is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_prefix_of_a_first_version_listing_survives_decoding() {
    let rig = Rig::new().await;
    let url = "/box?prefix=a%2Bb%25%20c";
    let encoded = rig.call(&format!("GET {url}&encoding-type=url")).await;
    assert_eq!(encoded.all("Prefix"), ["a%2Bb%25 c"]);
    let plain = rig.call(&format!("GET {url}")).await;
    assert_eq!(plain.all("Prefix"), ["a+b% c"]);
}

#[tokio::test(start_paused = true)]
async fn a_range_outside_an_object_is_refused_with_the_objects_size() {
    let rig = Rig::new().await;
    rig.call("PUT /box/empty").await.ok();
    let reply = rig
        .call("GET /box/empty")
        .header("range", "bytes=0-9")
        .await;
    assert_eq!(reply.status, 416);
    assert_eq!(reply.all("ActualObjectSize"), ["0"]);
    assert_eq!(reply.header("content-type"), "application/xml");
}

#[tokio::test(start_paused = true)]
async fn a_region_that_cannot_be_checked_is_answered_with_the_right_one() {
    let rig = Rig::new().await;
    let list = |region| {
        let mut request = rig.call("GET /");
        request.region = region;
        request
    };
    let reply = list("US").await;
    assert_eq!(reply.all("Region"), ["us-east-1"]);
    reply.refused("AuthorizationHeaderMalformed");
    list("eu-west-1").await.ok();
}

#[tokio::test(start_paused = true)]
async fn every_error_has_a_message_and_a_content_type() {
    let rig = Rig::new().await;
    let mut forged = rig.call("GET /box");
    forged.secret = "guess";
    for request in [
        forged,
        rig.call("GET /Box"),
        rig.call("GET /box/%FF"),
        rig.call("GET /box/absent"),
        rig.call(&format!("GET /box/{}", "x".repeat(1025))),
        rig.call("PUT /box?versioning"),
        rig.call("PUT /box?versioning").body("<Delete/>"),
    ] {
        let reply = request.await;
        assert!(reply.status >= 400, "{reply:?}");
        assert_eq!(reply.all("Message").len(), 1, "{reply:?}");
        assert_eq!(reply.header("content-type"), "application/xml");
    }
}

#[tokio::test(start_paused = true)]
async fn the_health_path_is_open_and_fails_when_requests_would() {
    let rig = Rig::new().await;
    let statuses = async || {
        // An answer is good for a second.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        let puts = rig.call("GET /_health/write").send().await;
        let reads = rig.call("HEAD /_health").send().await;
        [puts.status, reads.status]
    };
    assert_eq!(statuses().await, [200, 200]);

    let hosted = |line| rig.call(line).header("host", "box.s3.test");
    hosted("PUT /_health").body("an object").await.ok();
    assert_eq!(hosted("GET /_health").await.body, "an object");

    for name in ["0", "1"] {
        rig.rack.drive(name).vanish();
    }
    assert_eq!(rig.call("PUT /box/a").body("text").await.status, 503);
    assert_eq!(statuses().await, [503, 200]);

    let _ = rig.store.close().await;
    assert_eq!(rig.call("GET /box").await.status, 503);
    assert_eq!(statuses().await, [503, 503]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_has_the_metadata_and_the_tags_if_it_asks_for_them() {
    let rig = Rig::new().await;
    let put = rig.call("PUT /box/a").header("x-amz-meta-mc-attrs", "<1>");
    let put = put.header("x-amz-meta-it's", "no name for an element");
    put.header("x-amz-tagging", "keep=yes&a=b%20c").await.ok();
    for query in ["list-type=2", "versions"] {
        let plain = rig.call(&format!("GET /box?{query}")).await.ok();
        assert_eq!(plain.all("UserTags"), [""; 0]);
        let line = format!("GET /box?{query}&metadata=true");
        let body = rig.call(&line).await.ok().body;
        let expected = "<UserMetadata><X-Amz-Meta-Mc-Attrs>&lt;1&gt;</X-Amz-Meta-Mc-Attrs>\
                        </UserMetadata><UserTags>a=b+c&amp;keep=yes</UserTags>";
        assert!(
            String::from_utf8_lossy(&body).contains(expected),
            "{body:?}"
        );
    }
}
