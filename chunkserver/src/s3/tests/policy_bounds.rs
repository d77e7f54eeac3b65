//! Random policies and random requests: no policy reaches outside its bucket, or weakens a lock.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus as Rng;
use serde_json::{Value, json};

use super::policy_text::{negating, policy, statement};
use super::request::{Request, iso_time};
use super::rig::Rig;
use crate::ChunkInfo;
use crate::s3::access::Action;
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::{DAY, Micros, now};
use crate::s3::model::version::{Mode, Stored, Version};

const SEEDS: u64 = 6;
const POLICIES: usize = 20;
const REQUESTS: usize = 20;
/// None is an admin of `box`, and the first two have no right to `box2`.
const CALLERS: [Option<&str>; 4] = [None, Some("outsider"), Some("read"), Some("write")];
/// Each is an object of both buckets, and the lock that it is put with.
const OBJECTS: [&str; 3] = ["COMPLIANCE", "GOVERNANCE", "ON"];

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices.choose(rng).unwrap().clone()
}

fn random_statement(rng: &mut Rng) -> Value {
    let named = pick(rng, Action::ALL).name();
    let actions = pick(
        rng,
        &[
            "*",
            "s3:*",
            "s3:*",
            "s3:Put* s3:Delete*",
            "s3:*Object*",
            named,
        ],
    );
    let paths = pick(rng, &[&["", "/*"][..], &["/*"], &["/*N*", "/../box2/*"]]);
    let effect = pick(rng, &["Allow", "Allow", "Allow", "Allow", "Deny"]);
    let who = pick(rng, &["*", "*", "outsider", "read", "write"]);
    let mut made = statement(effect, who, actions, paths);
    if rng.random_ratio(1, 10) {
        let foreign = [
            "*",
            "arn:aws:s3:::*",
            "arn:aws:s3:::box*",
            "arn:aws:s3:::box2/*",
        ];
        made["Resource"] = json!(pick(rng, &foreign));
    }
    for name in ["Action", "Resource"] {
        if rng.random_ratio(1, 6) {
            made = negating(made, name);
        }
    }
    made
}

fn random_request<'a>(
    rng: &mut Rng,
    rig: &'a Rig,
    bucket: &str,
    targets: &[Stored],
) -> Request<'a> {
    let target = targets.choose(rng).unwrap();
    let (_, ObjectName { key, .. }, _) = ObjectName::parse(&target.chunk.key).unwrap();
    let id = &target.value.id;
    let object = format!("/{bucket}/{key}");
    let mode = pick(rng, &["COMPLIANCE", "GOVERNANCE"]);
    let until = iso_time(now() + pick(rng, &[1, 20, 1000]) * DAY);
    let retention = format!("<Mode>{mode}</Mode><RetainUntilDate>{until}</RetainUntilDate>");
    let retention = format!("<Retention>{}</Retention>", pick(rng, &[&*retention, ""]));
    let deletion =
        format!("<Delete><Object><Key>{key}</Key><VersionId>{id}</VersionId></Object></Delete>");
    let call = |line: String| rig.call(&line);
    let request = match rng.random_range(0..13) {
        0 => call(format!("GET {object}?versionId={id}")),
        1 => call(format!("GET /{bucket}?versions")),
        2 => call(format!("PUT {object}")),
        3 => (call(format!("PUT {object}")).header("x-amz-object-lock-mode", mode))
            .header("x-amz-object-lock-retain-until-date", until),
        4 => call(format!("DELETE {object}")),
        5 => call(format!("DELETE {object}?versionId={id}")),
        6 => call(format!("POST /{bucket}?delete")).body(deletion),
        7 | 8 => call(format!("PUT {object}?retention&versionId={id}")).body(retention),
        9 => call(format!("PUT {object}?legal-hold&versionId={id}"))
            .body("<LegalHold><Status>OFF</Status></LegalHold>"),
        10 => call("PUT /box/copy".into())
            .header("x-amz-copy-source", format!("{object}?versionId={id}")),
        11 => call(format!("PUT /{bucket}?lifecycle")).body(
            "<LifecycleConfiguration><Rule><Status>Enabled</Status>\
             <Expiration><Days>1</Days></Expiration></Rule></LifecycleConfiguration>",
        ),
        _ => call(format!("DELETE /{bucket}?policy")),
    };
    request.header("x-amz-bypass-governance-retention", true)
}

async fn versions(rig: &Rig, bucket: &str) -> Vec<Stored> {
    let mut chunks = rig.chunks(Kind::Current.prefix_in(bucket)).await;
    chunks.extend(rig.chunks(Kind::Version.prefix_in(bucket)).await);
    // A head has no id.
    chunks.retain(|chunk| !chunk.key.ends_with('\0'));
    Vec::from_iter(chunks.into_iter().map(|chunk| Stored::of(chunk).unwrap()))
}

/// Makes a bucket with a version under each kind of lock.
async fn fill(rig: &Rig, bucket: &str) -> Vec<Stored> {
    let create = rig.call(&format!("PUT /{bucket}"));
    create
        .header("x-amz-bucket-object-lock-enabled", true)
        .await
        .ok();
    for lock in OBJECTS {
        let put = rig.call(&format!("PUT /{bucket}/{lock}"));
        let put = match lock {
            "ON" => put.header("x-amz-object-lock-legal-hold", lock),
            _ => (put.header("x-amz-object-lock-mode", lock)).header(
                "x-amz-object-lock-retain-until-date",
                iso_time(now() + 10 * DAY),
            ),
        };
        put.await.ok();
    }
    versions(rig, bucket).await
}

fn strength(version: &Version) -> (Option<Mode>, Option<Micros>, bool) {
    let mode = version.retention.map(|retention| retention.mode);
    let until = version.retention.map(|retention| retention.until);
    (mode, until, version.legal_hold == Some(true))
}

/// Returns how many locks were added or extended.
fn assert_no_lock_is_weaker(before: &[Stored], after: &[Stored], case: &str) -> usize {
    let unlocked = strength(&Version::default());
    let strength_in = |versions: &[Stored], id: &str| {
        let found = versions.iter().find(|stored| stored.value.id == id);
        found.map_or(unlocked, |stored| strength(&stored.value))
    };
    for stored in before {
        let old = strength(&stored.value);
        let new = strength_in(after, &stored.value.id);
        assert!(new.0 >= old.0 && new.1 >= old.1 && new.2 >= old.2, "{case}");
    }
    let is_stronger =
        |stored: &&Stored| strength(&stored.value) != strength_in(before, &stored.value.id);
    let stronger = Vec::from_iter(after.iter().filter(is_stronger));
    // That is more than any of these keys may lock for.
    let too_late = Some(now() + 200 * DAY);
    assert!(
        stronger
            .iter()
            .all(|stored| strength(&stored.value).1 < too_late),
        "{case}"
    );
    stronger.len()
}

/// All records but those of the objects in `box`.
async fn out_of_reach(rig: &Rig) -> Vec<ChunkInfo> {
    let mut chunks = rig.chunks(String::new()).await;
    chunks.retain(|chunk| !chunk.key.contains("/box/"));
    chunks
}

#[tokio::test(start_paused = true)]
async fn no_policy_gives_access_outside_its_bucket_or_weakens_a_lock() {
    let mut refused_policies = 0;
    let mut granted_requests = 0;
    let mut granted_locks = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::seed_from_u64(seed);
        let rig = Rig::new().await;
        rig.call("DELETE /box").await.ok();
        let own = fill(&rig, "box").await;
        let foreign = fill(&rig, "box2").await;
        for bucket in ["box", "box2"] {
            rig.call(&format!("DELETE /{bucket}?publicAccessBlock"))
                .await
                .ok();
        }
        let mut before = own.clone();
        for _ in 0..POLICIES {
            let count = rng.random_range(1..4);
            let text = policy(&Vec::from_iter((0..count).map(|_| random_statement(rng))));
            let reply = rig.call("PUT /box?policy").body(text.clone()).await;
            if reply.status != 204 {
                reply.refused("MalformedPolicy");
                refused_policies += 1;
                continue;
            }
            let case = format!("seed {seed}: {text}");
            let untouched = out_of_reach(&rig).await;
            for _ in 0..REQUESTS {
                let caller = pick(rng, &CALLERS);
                let is_stranger = matches!(caller, None | Some("outsider"));
                if is_stranger && rng.random_ratio(1, 3) {
                    let request = random_request(rng, &rig, "box2", &foreign);
                    assert_eq!(request.send_by(caller).await.status, 403, "{case}");
                    continue;
                }
                let reply = random_request(rng, &rig, "box", &own).send_by(caller).await;
                assert!(reply.status < 500, "{case}: {reply:?}");
                let after = versions(&rig, "box").await;
                let new_locks = assert_no_lock_is_weaker(&before, &after, &case);
                assert!(caller.is_some() || new_locks == 0, "{case}");
                before = after;
                granted_requests += usize::from(is_stranger && reply.status < 300);
                granted_locks += usize::from(is_stranger) * new_locks;
            }
            assert_eq!(out_of_reach(&rig).await, untouched, "{case}");
        }
    }
    let counts = [refused_policies, granted_requests, granted_locks];
    assert!(
        refused_policies > 5 && granted_requests > 50 && granted_locks > 0,
        "{counts:?}"
    );
}
