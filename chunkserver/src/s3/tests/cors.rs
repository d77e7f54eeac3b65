//! CORS rules, preflights, and the headers of replies to other origins.

use super::policy_text::statement;
use super::request::Reply;
use super::rig::Rig;

const APP: &str = "https://app.example.com";
const RULES: &str = "<CORSRule><ID>app</ID><AllowedOrigin>https://*.example.com</AllowedOrigin>\
    <AllowedMethod>PUT</AllowedMethod><AllowedMethod>GET</AllowedMethod>\
    <AllowedHeader>Content-Type</AllowedHeader><AllowedHeader>x-amz-*</AllowedHeader>\
    <ExposeHeader>ETag</ExposeHeader><MaxAgeSeconds>600</MaxAgeSeconds></CORSRule>\
    <CORSRule><AllowedOrigin>*</AllowedOrigin><AllowedMethod>GET</AllowedMethod></CORSRule>";

async fn put_rules(rig: &Rig, rules: &str) -> Reply {
    let xml = format!("<CORSConfiguration>{rules}</CORSConfiguration>");
    rig.call("PUT /box?cors").body(xml).await
}

async fn with_rules() -> Rig {
    let rig = Rig::new().await;
    put_rules(&rig, RULES).await.ok();
    rig
}

fn allowed_origin(reply: &Reply) -> Option<&str> {
    let origin = reply.headers.get("access-control-allow-origin");
    origin.map(|origin| origin.to_str().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_preflight_is_answered_by_the_first_rule_that_allows_all_of_it() {
    let rig = with_rules().await.restart().await;
    let ask = |path: &str, origin, method, headers| {
        (rig.call(&format!("OPTIONS {path}"))
            .header("origin", origin))
        .header("access-control-request-method", method)
        .header("access-control-request-headers", headers)
    };
    for (origin, method, headers, allowed) in [
        (APP, "PUT", "content-type, X-Amz-Meta-A", Some(APP)),
        (APP, "GET", "", Some(APP)),
        (APP, "PUT", "content-type,authorization", None),
        (APP, "DELETE", "", None),
        ("https://example.org", "GET", "", Some("*")),
        ("https://example.com", "PUT", "", None),
        ("http://app.example.com", "PUT", "", None),
        ("https://app.example.com.example.org", "PUT", "", None),
    ] {
        let reply = ask("/box/a", origin, method, headers).send().await;
        assert_eq!(
            allowed_origin(&reply),
            allowed,
            "{origin} {method} {headers}"
        );
        assert_eq!(reply.status, if allowed.is_some() { 200 } else { 403 });
        let has_credentials = reply
            .headers
            .contains_key("access-control-allow-credentials");
        assert_eq!(has_credentials, allowed == Some(APP));
    }
    // The URL's signature is that of the request to come.
    let hosted = ask("/a?X-Amz-Signature=1", APP, "PUT", "x-amz-acl");
    let reply = hosted.header("host", "box.s3.test").send().await.ok();
    assert_eq!(reply.header("access-control-allow-methods"), "PUT, GET");
    assert_eq!(reply.header("access-control-allow-headers"), "x-amz-acl");
    assert_eq!(reply.header("access-control-max-age"), "600");
    rig.call("OPTIONS /box/a")
        .send()
        .await
        .refused("BadRequest");

    rig.call("DELETE /box?cors").await.ok();
    rig.assert_empty().await;
    for path in ["/box/a", "/absent/a"] {
        let reply = ask(path, APP, "GET", "").send().await;
        reply.refused("AccessForbidden");
    }
}

#[tokio::test(start_paused = true)]
async fn rules_let_a_page_read_replies_and_refusals_but_give_no_access() {
    let rig = with_rules().await;
    let from_app = |line| rig.call(line).header("origin", APP);
    let put = rig.call("PUT /box/a").presigned(60).header("origin", APP);
    let put = put.header("content-length", 0).send().await.ok();
    assert_eq!(put.header("access-control-expose-headers"), "ETag");
    for (request, status, allowed) in [
        (from_app("GET /box/a"), 403, Some(APP)),
        (from_app("GET /box/a").signed(), 200, Some(APP)),
        (from_app("GET /box/b").signed(), 404, Some(APP)),
        (from_app("DELETE /box/b").signed(), 204, None),
    ] {
        let reply = request.send().await;
        assert_eq!((reply.status, allowed_origin(&reply)), (status, allowed));
    }
    rig.publish(&[statement("Allow", "*", "s3:GetObject", &["/*"])])
        .await;
    let by_link = rig.call("GET /box/a").send().await.ok();
    assert_eq!(allowed_origin(&by_link), None);
    assert!(by_link.header("vary").starts_with("Origin"));
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_cannot_work_is_refused_and_the_old_ones_stay() {
    let rig = with_rules().await;
    for (old, new, code) in [
        ("PUT", "PATCH", "InvalidRequest"),
        ("*.example", "*.*", "InvalidRequest"),
        (".com<", ".com/<", "InvalidRequest"),
        ("https://*", "app", "InvalidRequest"),
        ("ETag", "ETag, Date", "InvalidRequest"),
        ("600", "-1", "InvalidRequest"),
        ("app", &"a".repeat(17_000), "InvalidRequest"),
        ("MaxAgeSeconds", "MaxAge", "NotImplemented"),
        ("<AllowedOrigin>*</AllowedOrigin>", "", "MalformedXML"),
    ] {
        let reply = put_rules(&rig, &RULES.replace(old, new)).await;
        assert_eq!(reply.code(), code, "{old}");
    }
    let rules = rig.call("GET /box?cors").await.ok();
    assert_eq!(rules.all("AllowedOrigin"), ["https://*.example.com", "*"]);
    assert_eq!(rules.all("AllowedHeader"), ["Content-Type", "x-amz-*"]);
    assert_eq!(rules.all("ID"), ["app"]);
}
