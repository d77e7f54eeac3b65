//! HTTP's own headers, in every form that RFC 9110 allows, and the headers that describe an object.

use super::rig::Rig;

const PAST: [&str; 4] = [
    "Sun, 06 Nov 1994 08:49:37 GMT",
    "Sunday, 06-Nov-94 08:49:37 GMT",
    "Sun Nov  6 08:49:37 1994",
    "Sun, 6 Nov 1994 08:49:37 +0000",
];

#[tokio::test(start_paused = true)]
async fn standard_headers_come_back_as_they_were_sent() {
    let rig = Rig::new().await;
    let headers = [
        ("content-disposition", "attachment; filename=\"é.txt\""),
        ("content-type", "text/plain; name=é"),
        ("cache-control", "é"),
        ("expires", "0"),
        ("x-amz-meta-subject", "=?unknown?="),
    ];
    let described = |line| {
        let mut request = rig.call(line);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        request
    };
    described("PUT /box/a").await.ok();
    described("POST /box/a?uploads").await.ok();
    described("PUT /box/b")
        .header("x-amz-copy-source", "box/a")
        .header("x-amz-metadata-directive", "REPLACE")
        .await
        .ok();
    for line in ["GET /box/a", "HEAD /box/b"] {
        let reply = rig.call(line).await.ok();
        for (name, value) in headers {
            assert_eq!(reply.header(name), value);
        }
    }
    let reply = rig.call("GET /box/a?response-expires=-1").await.ok();
    assert_eq!(reply.header("expires"), "-1");
}

#[tokio::test(start_paused = true)]
async fn a_range_that_is_not_one_range_of_bytes_gets_the_whole_object() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("0123456789").await.ok();
    for (range, status, body) in [
        ("bytes=0-1,4-5", 200, "0123456789"),
        ("bytes=5-2", 200, "0123456789"),
        ("bytes=+1-2", 200, "0123456789"),
        ("lines=1-2", 200, "0123456789"),
        ("Bytes=1-2", 206, "12"),
        ("bytes=-2", 206, "89"),
        ("bytes=7-99999999999999999999999", 206, "789"),
    ] {
        let reply = rig.call("GET /box/a").header("range", range).await;
        assert_eq!(reply.status, status, "{range}");
        assert_eq!(reply.body, body, "{range}");
    }
    rig.call("PUT /box/empty").await.ok();
    let tail = rig.call("GET /box/empty").header("range", "bytes=-8");
    assert_eq!(tail.await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_date_is_heeded_in_each_of_its_forms_and_other_text_is_ignored() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").await.ok();
    let copy = || rig.call("PUT /box/b").header("x-amz-copy-source", "box/a");
    for date in PAST {
        for request in [
            rig.call("GET /box/a").header("if-unmodified-since", date),
            rig.call("PUT /box/a").header("if-unmodified-since", date),
            copy().header("x-amz-copy-source-if-unmodified-since", date),
        ] {
            assert_eq!(request.await.status, 412, "{date}");
        }
    }
    for name in ["if-modified-since", "if-unmodified-since"] {
        rig.call("GET /box/a").header(name, "0").await.ok();
    }
    let future = "Fri, 01 Jan 2100 00:00:00 GMT";
    let put = rig.call("PUT /box/a").header("if-modified-since", future);
    put.await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_condition_may_list_several_etags() {
    let rig = Rig::new().await;
    let etag = rig.call("PUT /box/a").body("kept").await.header("etag");
    let listed = format!("\"a,b\", {etag}");
    let weak = format!("W/{etag}");
    for (line, name, value, status) in [
        ("GET /box/a", "if-match", &listed, 200),
        ("GET /box/a", "if-match", &weak, 412),
        ("GET /box/a", "if-none-match", &listed, 304),
        ("GET /box/a", "if-none-match", &weak, 304),
        ("PUT /box/a", "if-none-match", &listed, 412),
        ("POST /box/a?uploads", "if-none-match", &listed, 412),
        ("PUT /box/a", "if-match", &listed, 200),
    ] {
        let reply = rig.call(line).header(name, value).await;
        assert_eq!(reply.status, status, "{line} {name}: {value}");
    }
}

#[tokio::test(start_paused = true)]
async fn not_modified_has_the_headers_for_caches_and_no_body() {
    let rig = Rig::new().await;
    let put = rig.call("PUT /box/a").header("cache-control", "max-age=60");
    let etag = put.header("expires", PAST[0]).await.header("etag");
    let reply = rig.call("GET /box/a").header("if-none-match", &etag).await;
    assert_eq!(reply.status, 304);
    assert_eq!(reply.header("etag"), etag);
    assert_eq!(reply.header("cache-control"), "max-age=60");
    assert_eq!(reply.header("expires"), PAST[0]);
    assert!(!reply.headers.contains_key("content-type"));
    assert_eq!(reply.body, "");
}

#[tokio::test(start_paused = true)]
async fn a_storage_class_is_reported_as_it_was_asked_for() {
    let rig = Rig::new().await;
    let classed = |line, class| rig.call(line).header("x-amz-storage-class", class);
    classed("PUT /box/a", "REDUCED_REDUNDANCY").await.ok();
    let head = rig.call("HEAD /box/a").await;
    assert_eq!(head.header("x-amz-storage-class"), "REDUCED_REDUNDANCY");

    // A copy has the class that its request gives, and may change nothing else.
    for request in [rig.call("PUT /box/b"), classed("PUT /box/a", "STANDARD_IA")] {
        request.header("x-amz-copy-source", "box/a").await.ok();
    }
    for listing in ["", "list-type=2", "versions"] {
        let reply = rig.call(&format!("GET /box?{listing}")).await;
        assert_eq!(reply.all("StorageClass"), ["STANDARD_IA", "STANDARD"]);
    }
    let upload = classed("POST /box/c?uploads", "STANDARD_IA").await;
    for request in [
        rig.call("GET /box/a?attributes")
            .header("x-amz-object-attributes", "StorageClass"),
        rig.call("GET /box?uploads"),
        rig.call(&format!(
            "GET /box/c?uploadId={}",
            upload.all("UploadId")[0]
        )),
    ] {
        assert_eq!(request.await.all("StorageClass"), ["STANDARD_IA"]);
    }
}
