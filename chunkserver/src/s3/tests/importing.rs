//! `s3-import` from one store to another.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::damage::EXPIRE;
use super::encrypting::Owner;
use super::imported_versions::{foreign_id, marker, version};
use super::policy_text::statement;
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern};
use super::sites::{Wire, access};
use crate::s3::model::record::{DAY, now};
use crate::s3::{FindingKind, ImportTotals, Importer, Pass};

struct Sites {
    source: Rig,
    destination: Rig,
    wires: [Arc<Wire>; 2],
}

impl Sites {
    /// Only the source has `box`.
    async fn new(source: Rig) -> Self {
        let destination = Rig::new().await;
        destination.call("DELETE /box").await.ok();
        let wires = [source.wire(), destination.wire()];
        Self {
            source,
            destination,
            wires,
        }
    }

    fn importer(&self, source_host: &str) -> Importer {
        let [from, to] = self.wires.clone();
        Importer::over(
            &access(source_host, "read"),
            from,
            &access("to", "admin"),
            to,
        )
        .unwrap()
    }

    /// Returns the totals, and the kind and the message of each finding.
    async fn run(
        &self,
        importer: Importer,
        pass: Pass,
    ) -> (ImportTotals, Vec<(FindingKind, String)>) {
        let found = Mutex::new(Vec::new());
        let note = |finding: crate::s3::Finding| found.lock().push((finding.kind, finding.message));
        let totals = importer.pass(pass, &note).await.unwrap();
        assert_eq!(self.wires[0].changes.load(Ordering::Relaxed), 0);
        (totals, found.into_inner())
    }

    async fn pass(&self, pass: Pass) -> (ImportTotals, Vec<(FindingKind, String)>) {
        self.run(self.importer("from"), pass).await
    }

    #[track_caller]
    fn assert_found(found: &[(FindingKind, String)], expected: &[(FindingKind, &str)]) {
        let fits = |((kind, message), (wanted, part)): (&(_, String), &(_, &str))| {
            kind == wanted && message.contains(part)
        };
        assert!(
            found.len() == expected.len() && found.iter().zip(expected).all(fits),
            "{found:?}"
        );
    }

    async fn assert_alike(&self) {
        assert_eq!(
            self.source.versions().await,
            self.destination.versions().await
        );
        assert_eq!(self.pass(Pass::Verify).await.1, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_comes_with_its_history_and_a_later_pass_brings_what_has_changed() {
    let source = Rig::new().await;
    source
        .call("PUT /box/a")
        .body("before versioning")
        .await
        .ok();
    source.enable_lock().await;
    source.import(&version("old", 9)).await.ok();
    source.import(&marker("gone", 8)).await.ok();
    source
        .put_parts("/box/parts", &[pattern(1, 5 * MIB), pattern(2, 9)])
        .await;
    for key in ["a", "%20a%2Bb%25%01%0D%C3%BC%26/../", "dir/"] {
        let put = source.call(&format!("PUT /box/{key}")).body(key);
        let put = put
            .header("x-amz-meta-note", "grüße")
            .header("content-type", "text/x");
        put.header("x-amz-tagging", "a%20b=c%2Bd").await.ok();
    }
    source.call("DELETE /box/dir/").await.ok();
    source.set_rule("box", EXPIRE).await;
    let sites = Sites::new(source).await;

    let (totals, found) = sites.pass(Pass::Interim).await;
    assert_eq!((totals.versions, totals.copied, found), (8, 8, vec![]));
    let Sites {
        source,
        destination,
        ..
    } = &sites;
    destination
        .call("GET /box?lifecycle")
        .await
        .refused("NoSuchLifecycleConfiguration");
    let old = destination.call(&format!("GET /box/a?versionId={}", foreign_id("old")));
    assert_eq!(old.await.body, "old");
    assert_eq!(
        destination.call("GET /box/parts?partNumber=2").await.body,
        pattern(2, 9)
    );

    let until = iso_time(now() + DAY);
    let retention = format!(
        "<Retention><Mode>COMPLIANCE</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
    );
    source
        .call("PUT /box/parts?retention")
        .body(retention)
        .await
        .ok();
    source.call("DELETE /box/a?tagging").await.ok();
    source.call("PUT /box/new").await.ok();
    let (totals, found) = sites.pass(Pass::Last).await;
    assert_eq!((totals.copied, totals.updated, found), (1, 2, vec![]));
    destination.call("GET /box?lifecycle").await.ok();
    sites.assert_alike().await;
    let changes = || sites.wires[1].changes.load(Ordering::Relaxed);
    let before = changes();
    assert_eq!(
        (sites.pass(Pass::Last).await.1, changes()),
        (vec![], before)
    );
}

#[tokio::test(start_paused = true)]
async fn an_object_without_versioning_follows_its_source_even_within_one_second() {
    let sites = Sites::new(Rig::new().await).await;
    for body in ["first", "second", "third"] {
        sites.source.call("PUT /box/a").body(body).await.ok();
        assert_eq!(sites.pass(Pass::Last).await.1, []);
        assert_eq!(sites.destination.call("GET /box/a").await.body, body);
    }
    sites.assert_alike().await;
    sites
        .destination
        .call("PUT /box/a")
        .body("after the move")
        .await
        .ok();
    Sites::assert_found(
        &sites.pass(Pass::Last).await.1,
        &[(FindingKind::NotCarried, "not older")],
    );
    assert_eq!(
        sites.destination.call("GET /box/a").await.body,
        "after the move"
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_version_goes_only_if_that_is_asked_and_it_is_unlocked_and_from_that_source() {
    let source = Rig::new().await;
    source.enable_lock().await;
    let mut deletes = Vec::new();
    for key in ["held", "plain"] {
        let id = source.call(&format!("PUT /box/{key}")).await.version();
        deletes.push(format!("DELETE /box/{key}?versionId={id}"));
    }
    let sites = Sites::new(source).await;
    sites.pass(Pass::Last).await;
    let Sites {
        source,
        destination,
        ..
    } = &sites;
    let hold = "<LegalHold><Status>ON</Status></LegalHold>";
    destination
        .call("PUT /box/held?legal-hold")
        .body(hold)
        .await
        .ok();
    destination.call("PUT /box/own").await.ok();
    Sites::assert_found(
        &sites.pass(Pass::Last).await.1,
        &[(FindingKind::NotCarried, "weakens no lock")],
    );
    for delete in deletes {
        source.call(&delete).await.ok();
    }
    let keys = async || destination.call("GET /box").await.all("Key");

    assert_eq!(sites.pass(Pass::Last).await.0.dropped, 2);
    let of_another_source = sites.importer("elsewhere").delete(true);
    assert_eq!(sites.run(of_another_source, Pass::Last).await.1, []);
    assert_eq!(keys().await, ["held", "own", "plain"]);
    let (totals, _) = sites
        .run(sites.importer("from").delete(true), Pass::Last)
        .await;
    assert_eq!(
        (totals.dropped, totals.deleted, totals.not_carried),
        (1, 1, 0)
    );
    assert_eq!(keys().await, ["held", "own"]);
    assert_eq!(sites.pass(Pass::Verify).await.0.differences, 2);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_carried_over_is_named_and_keeps_the_lifecycle_rules_off() {
    let source = Rig::versioned().await;
    source
        .call("PUT /box/secret")
        .keyed(Owner::Client(9))
        .body("x")
        .await
        .ok();
    source.call("PUT /box/z").await.ok();
    source
        .set_policy(&[statement("Deny", "append", "s3:*", &["/*"])])
        .await;
    source.set_rule("box", EXPIRE).await;
    let sites = Sites::new(source).await;
    let named = ["its policy", "client's key", "lifecycle rules are left out"];
    Sites::assert_found(
        &sites.pass(Pass::Last).await.1,
        &named.map(|part| (FindingKind::NotCarried, part)),
    );
    sites.destination.call("GET /box/z").await.ok();
    sites
        .destination
        .call("GET /box?lifecycle")
        .await
        .refused("NoSuchLifecycleConfiguration");
}

#[tokio::test(start_paused = true)]
async fn a_slip_that_would_lose_something_stops_the_import_before_it_copies() {
    let source = Rig::new().await;
    source.enable_lock().await;
    source.call("PUT /box/a").await.ok();
    let sites = Sites::new(source).await;
    let assert_stops = async |cause: &str| {
        let (totals, found) = sites.pass(Pass::Last).await;
        let is_told = found.iter().any(|(_, message)| message.contains(cause));
        assert!(totals.copied == 0 && is_told, "{found:?}");
    };

    sites.wires[1].is_plain.store(true, Ordering::Relaxed);
    let error = sites
        .importer("from")
        .pass(Pass::Last, &|_| {})
        .await
        .unwrap_err();
    assert!(error.to_string().contains("swapped"), "{error}");
    assert_eq!(sites.wires[1].changes.load(Ordering::Relaxed), 0);
    sites.wires[1].is_plain.store(false, Ordering::Relaxed);

    sites
        .source
        .set_policy(&[statement("Deny", "read", "s3:GetObjectRetention", &["/*"])])
        .await;
    assert_stops("may not read an object's retention").await;
    sites.source.call("DELETE /box?policy").await.ok();

    sites.destination.set_rule("box", EXPIRE).await;
    assert_stops("other lifecycle rules").await;

    *sites.wires[1].far_end.lock() = sites.source.other_front();
    assert_stops("the same store").await;
}

#[tokio::test(start_paused = true)]
async fn a_verification_finds_other_bytes_under_the_same_etag() {
    let sites = Sites::new(Rig::versioned().await).await;
    sites.pass(Pass::Last).await;
    sites.source.import(&version("a", 1)).await.ok();
    sites
        .destination
        .import(&version("a", 1))
        .body("b")
        .header("x-amz-tagging", "a=1")
        .await
        .ok();
    Sites::assert_found(
        &sites.pass(Pass::Verify).await.1,
        &[(FindingKind::Differs, "its bytes, tags")],
    );
}

#[tokio::test(start_paused = true)]
async fn a_version_that_did_not_come_from_this_source_keeps_its_tags() {
    let sites = Sites::new(Rig::versioned().await).await;
    sites.pass(Pass::Last).await;
    for (rig, tags) in [
        (&sites.source, "expire=yes"),
        (&sites.destination, "expire=no"),
    ] {
        rig.import(&version("a", 9))
            .header("x-amz-tagging", tags)
            .await
            .ok();
    }
    let (_, found) = sites.pass(Pass::Last).await;
    Sites::assert_found(&found, &[(FindingKind::NotCarried, "keeps its own tags")]);
    assert_eq!(
        sites
            .destination
            .call("GET /box/a?tagging")
            .await
            .all("Value"),
        ["no"]
    );
}
