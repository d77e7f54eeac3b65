//! Random S3 calls while the cleaner works, and then a recovery without the checkpoint.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::damage::legal_hold;
use super::rig::{Rig, pattern};
use crate::PutOptions;
use crate::device::sim::SimSpec;
use crate::s3::describe;
use crate::s3::model::garbage::collect_all;

const ROUNDS: usize = 70;
const KEYS: usize = 12;

#[derive(Default)]
struct Version {
    /// Absent for a delete marker.
    body: Option<String>,
    is_held: bool,
    is_deleted: bool,
}

/// Each key's versions by id, so the newest first.
type Model = BTreeMap<String, BTreeMap<String, Version>>;

async fn change_one_key(rig: &Rig, model: &mut Model, random: &mut Xoshiro256PlusPlus) {
    let path = format!("/box/{}", random.random_range(0..KEYS));
    let versions = model.entry(path.clone()).or_default();
    let text = random.random::<u64>().to_string();
    let mut live = Vec::from_iter(versions.iter_mut().filter(|(_, old)| !old.is_deleted));
    let old = (!live.is_empty()).then(|| live.swap_remove(random.random_range(0..live.len())));
    let (reply, body) = match (random.random_range(0..7), old) {
        (0 | 1, Some((id, old))) if !old.is_held => {
            let line = format!("DELETE {path}?versionId={id}");
            old.is_deleted = true;
            return drop(rig.call(&line).await.ok());
        }
        (2, Some((id, old))) if old.body.is_some() => {
            let line = format!("PUT {path}?versionId={id}&legal-hold");
            old.is_held = true;
            return drop(rig.call(&line).body(legal_hold("ON")).await.ok());
        }
        (3, _) => (rig.call(&format!("DELETE {path}")).await, None),
        (4, _) => {
            let copy = rig.call(&format!("PUT {path}"));
            let copy = copy.header("x-amz-copy-source", "box/source");
            (copy.await, Some("copied".into()))
        }
        (5, _) => {
            let (url, xml) = rig.upload(&path, &[text.clone().into()]).await;
            (rig.call(&format!("POST {url}")).body(xml).await, Some(text))
        }
        _ => {
            let put = rig.call(&format!("PUT {path}")).body(text.clone());
            (put.await, Some(text))
        }
    };
    let version = Version {
        body,
        ..Version::default()
    };
    versions.insert(reply.version(), version);
}

/// A third of the segments stay full, so that they keep their old entries. The others are cleaned,
/// and their deletes are forgotten.
async fn churn(rig: &Rig, seed: u64) -> Model {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut model = Model::new();
    for round in 0..ROUNDS {
        for _ in 0..3 {
            change_one_key(rig, &mut model, &mut random).await;
        }
        let is_kept = round % 3 == 0;
        let key = if is_kept { round } else { ROUNDS }.to_string();
        let filler = pattern(0, 1200 << 10);
        let put = rig.store.put(&key, filler, PutOptions::new());
        put.await.unwrap();
    }
    model
}

async fn assert_served(rig: &Rig, path: &str, versions: &BTreeMap<String, Version>) {
    for (id, version) in versions.iter().filter(|(_, version)| !version.is_deleted) {
        let Some(body) = &version.body else { continue };
        let reply = rig.call(&format!("GET {path}?versionId={id}")).await;
        assert_eq!(reply.body, body, "{path} {id}");
        let is_held = reply.headers.contains_key("x-amz-object-lock-legal-hold");
        assert_eq!(is_held, version.is_held, "{path} {id}");
    }
    // A deleted version may come back, but never in front of a live one that is not a marker.
    let newest = versions.values().next();
    let reply = rig.call(&format!("GET {path}")).await;
    match versions.values().find(|version| !version.is_deleted) {
        Some(Version {
            body: Some(body), ..
        }) => assert_eq!(reply.body, body, "{path}"),
        Some(_) if newest.is_some_and(|newest| !newest.is_deleted) => reply.refused("NoSuchKey"),
        _ => {}
    }
}

#[tokio::test(start_paused = true)]
async fn every_version_and_lock_outlasts_a_recovery_that_has_forgotten_deletes() {
    for seed in 0..3 {
        let rig = Rig::on(SimSpec::new(44, 256 << 10)).await;
        rig.enable_lock().await;
        rig.put_parts("/box/source", &["copied".into()]).await;
        let model = churn(&rig, seed).await;
        assert!(rig.store.status().await.unwrap().cleaned_bytes > 0);
        let (rig, report) = rig.recover().await;
        let uploads = rig.call("GET /box?uploads").await;
        for (key, id) in uploads.all("Key").iter().zip(uploads.all("UploadId")) {
            let line = format!("DELETE /box/{key}?uploadId={id}");
            rig.call(&line).await.ok();
        }
        collect_all(&*rig.backend).await.unwrap();
        for (path, versions) in &model {
            assert_served(&rig, path, versions).await;
        }
        for lost in report.lost_chunks.iter().map(|key| describe(key)) {
            let mut live = model.values().flatten().filter(|(_, v)| !v.is_deleted);
            assert!(live.all(|(id, _)| !lost.contains(id)), "{lost}");
        }
    }
}
