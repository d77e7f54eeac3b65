//! Listings, page by page, and what a page costs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::rig::Rig;
use crate::device::sim::SimSpec;
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::holding;
use crate::s3::model::time::Now;
use crate::s3::model::version::Version;
use crate::{Batch, Compose};

/// The keys and the common prefixes of all pages, and the ids of their versions.
async fn list(rig: &Rig, query: &str) -> (BTreeSet<String>, Vec<String>) {
    let mut names = BTreeSet::new();
    let mut ids = Vec::new();
    let mut next = String::new();
    loop {
        let page = rig.call(&format!("GET /box?{query}{next}")).await.ok();
        for prefix in page.all("CommonPrefixes") {
            assert!(names.insert(prefix.replace("<Prefix>", "").replace("</Prefix>", "")));
        }
        names.extend(page.all("Key"));
        ids.extend(page.all("VersionId"));
        if page.all("IsTruncated") == ["false"] {
            ids.sort();
            return (names, ids);
        }
        let markers = [
            ("marker", "Marker"),
            ("continuation-token", "ContinuationToken"),
            ("key-marker", "KeyMarker"),
            ("version-id-marker", "VersionIdMarker"),
        ];
        next = String::from_iter(markers.iter().filter_map(|(parameter, element)| {
            Some(format!(
                "&{parameter}={}",
                urlencoding::encode(page.all(&format!("Next{element}")).first()?)
            ))
        }));
    }
}

#[tokio::test(start_paused = true)]
async fn listings_of_any_page_size_agree_with_a_model_of_the_versions() {
    const KEYS: [&str; 7] = ["a", "a-", "a/", "a/b", "a/b/c", "a0", "b/c"];
    let rig = Rig::new().await;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    // Each key's versions, the newest last: the id, and the body unless it is a delete marker.
    let mut model = BTreeMap::<&str, Vec<(String, Option<String>)>>::new();
    for step in 0..300 {
        if step % 30 == 0 {
            rig.set_versioning(["Suspended", "Enabled"][step / 30 % 2])
                .await;
        }
        let key = *KEYS.choose(&mut random).unwrap();
        let versions = model.entry(key).or_default();
        if let Some((id, _)) = versions
            .choose(&mut random)
            .filter(|_| random.random_bool(0.4))
            .cloned()
        {
            rig.call(&format!("DELETE /box/{key}?versionId={id}"))
                .await
                .ok();
            versions.retain(|version| version.0 != id);
        } else {
            let body = random.random_bool(0.7).then(|| step.to_string());
            let method = body.as_ref().map_or("DELETE", |_| "PUT");
            let reply = rig
                .call(&format!("{method} /box/{key}"))
                .body(body.clone().unwrap_or_default())
                .await
                .ok();
            let id = if step / 30 % 2 == 1 {
                reply.version()
            } else {
                "null".into()
            };
            versions.retain(|version| version.0 != id);
            versions.push((id, body));
        }
        let reply = rig.call(&format!("GET /box/{key}")).await;
        let expected = versions.last().and_then(|version| version.1.clone());
        assert_eq!(
            (reply.status != 404).then_some(reply.body),
            expected.map(Into::into)
        );

        let delimiter = ["", "/"][step % 2];
        let size = 1 + step % 3;
        let name = |key: &str| {
            key.find('/')
                .filter(|_| step % 2 == 1)
                .map_or(key, |at| &key[..=at])
                .to_owned()
        };
        let options = format!(
            "delimiter={}&max-keys={size}",
            urlencoding::encode(delimiter)
        );
        let current = model
            .iter()
            .filter(|(_, versions)| versions.last().is_some_and(|last| last.1.is_some()));
        let kind = ["", "list-type=2&"][step / 2 % 2];
        assert_eq!(
            list(&rig, &format!("{kind}{options}")).await.0,
            current.map(|(key, _)| name(key)).collect()
        );
        let present = model.iter().filter(|(_, versions)| !versions.is_empty());
        let listed = present
            .clone()
            .filter(|(key, _)| delimiter.is_empty() || !key.contains('/'));
        let mut ids = Vec::from_iter(
            listed
                .flat_map(|(_, versions)| versions)
                .map(|version| version.0.clone()),
        );
        ids.sort();
        assert_eq!(
            list(&rig, &format!("versions&{options}")).await,
            (present.map(|(key, _)| name(key)).collect(), ids)
        );
    }
}

/// Writes the records of empty objects, or of deleted ones with a version and a marker each.
async fn fill(rig: &Rig, prefix: &str, count: usize, are_deleted: bool) {
    let add = |mut batch: Batch, number: usize| {
        let name = ObjectName::new("box", format!("{prefix}/{number:07}")).unwrap();
        let mut version = Version {
            etag: "0".repeat(32),
            is_named: true,
            ..Version::default()
        };
        version.stamp(Now::of(&*rig.backend), None, rig.backend.random());
        if !are_deleted {
            return batch.compose(name.current(), holding(Compose::new(), &version));
        }
        let mut marker = Version {
            is_named: true,
            ..Version::marker()
        };
        marker.stamp(
            Now::of(&*rig.backend),
            Some(&version.id),
            rig.backend.random(),
        );
        for version in [Version::default(), version, marker] {
            batch = batch.compose(
                name.with_id(Kind::Version, &version.id),
                holding(Compose::new(), &version),
            );
        }
        batch
    };
    for start in (0..count).step_by(250) {
        rig.backend
            .batch((start..start + 250).fold(Batch::new(), add))
            .await
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "a benchmark"]
async fn cost_of_a_page() {
    for count in [10_000, 1_000_000] {
        let rig = Rig::on(SimSpec::new(64, 64 << 20)).await;
        rig.set_versioning("Enabled").await;
        fill(&rig, "deleted", count, true).await;
        fill(&rig, "present", count, false).await;
        rig.store.checkpoint().await.unwrap();
        // The store's background work shares this thread, and would count as the listing's.
        tokio::time::sleep(std::time::Duration::from_secs(600)).await;
        let middle = count / 2;
        for (query, entries) in [
            ("list-type=2".into(), 1000),
            (
                format!("list-type=2&start-after=present%2F{middle:07}"),
                1000,
            ),
            ("list-type=2&delimiter=%2F".into(), 0),
            (format!("versions&key-marker=deleted%2F{middle:07}"), 1000),
        ] {
            let mut times = Vec::new();
            for _ in 0..101 {
                let started = Instant::now();
                let page = rig.call(&format!("GET /box?{query}")).await;
                times.push(started.elapsed());
                assert_eq!(page.ok().all("Key").len(), entries);
            }
            times.sort();
            println!("{count} objects, {query}: median {:?}", times[50]);
        }
    }
}
