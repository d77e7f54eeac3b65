//! A bucket's settings. The destination gets those that it lacks, and keeps any of its own.

use http::Method;

use super::bucket::{ATTEMPTS_MAX, BucketPass};
use crate::s3::client::{Failure, FarBucket, Outcome, escape, insist, outline};

/// A setting's parameter in a URL, and its name.
type Subject = (&'static str, &'static str);

const LIFECYCLE: Subject = ("lifecycle", "lifecycle rules");
const CARRIED: [Subject; 4] = [
    ("object-lock", "lock settings"),
    ("encryption", "default encryption"),
    ("tagging", "tags"),
    ("cors", "CORS rules"),
];
/// These name things of the source's own. Once the destination has such a setting too, that is
/// taken for the operator's answer.
const LEFT_BEHIND: [(Subject, &str); 6] = [
    (
        ("policy", "policy"),
        "it names the source's users; put one that names keys",
    ),
    (("acl", "public ACL"), "ACLs are off; put a policy"),
    (
        ("replication", "replication rules"),
        "add a remote, and put rules that name it",
    ),
    (("website", "website"), "websites are not served"),
    (("notification", "notifications"), "none are sent"),
    (
        ("logging", "access logging"),
        "there is an audit log instead",
    ),
];
/// The outline of lock settings without a default retention.
const ONLY_LOCK: &str = "<ObjectLockEnabled>Enabled</ObjectLockEnabled>";

struct Setting {
    document: Vec<u8>,
    outline: String,
}

/// `None` if the bucket lacks the setting, or its server has no such thing.
async fn read(bucket: &FarBucket, (parameter, name): Subject) -> Outcome<Option<Setting>> {
    let get = |_| async {
        let call = bucket.call(Method::GET).with(parameter, "");
        let reply = call.send_expecting(&[400, 404, 405, 501]).await?;
        let is_set = reply.status.is_success();
        Ok(Some(reply.bytes().await?).filter(|_| is_set))
    };
    let document = insist(ATTEMPTS_MAX, get).await;
    let document =
        document.map_err(|failure| failure.within(format!("its {name} cannot be read")))?;
    let setting = document.map(|document| Setting {
        outline: outline(&document)
            .unwrap_or_else(|| String::from_utf8_lossy(&document).trim().into()),
        document,
    });
    Ok(setting.filter(|setting| match parameter {
        "acl" => setting.outline.contains("<URI>"),
        // A server that does not know the parameter may list the bucket.
        _ => !setting.outline.is_empty() && !setting.outline.contains("<MaxKeys>"),
    }))
}

impl BucketPass<'_> {
    fn tell_of_bucket(&self, outcome: Outcome<()>) {
        if let Err(failure) = outcome {
            self.tell(self.kind_of_failure(), None, None, failure);
        }
    }

    async fn both(&self, subject: Subject) -> Outcome<[Option<Setting>; 2]> {
        Ok([
            read(&self.source, subject).await?,
            read(&self.destination, subject).await?,
        ])
    }

    async fn put(&self, (parameter, name): Subject, document: &[u8]) -> Outcome<()> {
        let put = |_| {
            self.destination
                .call(Method::PUT)
                .with(parameter, "")
                .document(document.to_vec())
                .send()
        };
        let put = insist(ATTEMPTS_MAX, put).await;
        put.map(drop)
            .map_err(|failure| failure.within(format!("its {name} cannot be put")))
    }

    /// Fails unless the destination has the bucket, and that is not the source's own.
    async fn reach_destination(&self) -> Outcome<()> {
        let ours = insist(ATTEMPTS_MAX, |_| self.destination.identity()).await?;
        if ours.is_some() && insist(ATTEMPTS_MAX, |_| self.source.identity()).await? == ours {
            return Err(Failure::lasting(
                "the source and the destination are the same store",
            ));
        }
        Ok(())
    }

    async fn create(&self) -> Outcome<()> {
        let create = |_| {
            self.destination
                .call(Method::PUT)
                .body(0, Default::default())
                .send_expecting(&[409])
        };
        insist(ATTEMPTS_MAX, create).await.map(drop)
    }

    /// Makes the bucket ready for its versions.
    pub async fn carry_settings(&self, versioning: &str) -> Outcome<()> {
        if let Err(failure) = self.reach_destination().await {
            if !failure.has_status(&[404]) {
                return Err(failure);
            }
            self.create().await?;
        }
        // Only a setting that the source has too is safe with versions that keep their old dates.
        if let Some(ours) = read(&self.destination, LIFECYCLE).await?
            && ours.outline.contains("<Status>Enabled</Status>")
            && (read(&self.source, LIFECYCLE).await?)
                .is_none_or(|theirs| theirs.outline != ours.outline)
        {
            return Err(Failure::lasting(
                "the destination has other lifecycle rules than the source, which could expire versions \
                 as they come; disable them there until the import is whole",
            ));
        }
        let ours = insist(ATTEMPTS_MAX, |_| self.destination.versioning()).await?;
        if ours != versioning
            && (versioning == "Enabled" || (ours.is_empty() && !versioning.is_empty()))
        {
            let xml = format!(
                "<VersioningConfiguration><Status>{}</Status></VersioningConfiguration>",
                escape(versioning)
            );
            self.put(("versioning", "versioning"), xml.as_bytes())
                .await?;
        } else {
            self.tell_of_bucket(compare_versioning(versioning, &ours));
        }
        for subject in CARRIED {
            self.tell_of_bucket(self.carry(subject).await);
        }
        self.tell_what_is_left_behind().await;
        Ok(())
    }

    async fn carry(&self, subject: Subject) -> Outcome<()> {
        match self.both(subject).await? {
            [Some(theirs), ours]
                if ours.as_ref().is_none_or(|ours| {
                    ours.outline == ONLY_LOCK && theirs.outline != ONLY_LOCK
                }) =>
            {
                self.put(subject, &theirs.document).await
            }
            both => compare(subject, both),
        }
    }

    pub async fn carry_lifecycle(&self, is_whole: bool) {
        let outcome = match is_whole {
            true => self.carry(LIFECYCLE).await,
            false => self.both(LIFECYCLE).await.and_then(|both| match both {
                [Some(_), None] => Err(Failure::lasting(
                    "its lifecycle rules are left out until all its versions are there",
                )),
                both => compare(LIFECYCLE, both),
            }),
        };
        self.tell_of_bucket(outcome);
    }

    async fn tell_what_is_left_behind(&self) {
        for (subject, reason) in LEFT_BEHIND {
            let check = async {
                let answer = if subject.0 == "acl" {
                    LEFT_BEHIND[0].0
                } else {
                    subject
                };
                if read(&self.source, subject).await?.is_some()
                    && read(&self.destination, answer).await?.is_none()
                {
                    return Err(Failure::lasting(format!(
                        "the destination lacks its {}: {reason}",
                        subject.1
                    )));
                }
                Ok(())
            };
            self.tell_of_bucket(check.await);
        }
    }

    pub async fn compare_settings(&self, versioning: &str) -> Outcome<()> {
        let ours = insist(ATTEMPTS_MAX, |_| self.destination.versioning()).await?;
        self.reach_destination().await?;
        self.tell_of_bucket(compare_versioning(versioning, &ours));
        for subject in CARRIED.into_iter().chain([LIFECYCLE]) {
            self.tell_of_bucket(
                self.both(subject)
                    .await
                    .and_then(|both| compare(subject, both)),
            );
        }
        Ok(())
    }
}

fn compare_versioning(theirs: &str, ours: &str) -> Outcome<()> {
    match theirs.is_empty() || theirs == ours {
        true => Ok(()),
        false => Err(Failure::lasting(format!(
            "its versioning is {theirs:?} at the source, and {ours:?} at the destination"
        ))),
    }
}

/// A setting that only the destination has is no loss.
fn compare((_, name): Subject, both: [Option<Setting>; 2]) -> Outcome<()> {
    match both {
        [Some(_), None] => Err(Failure::lasting(format!(
            "the destination lacks its {name}"
        ))),
        [Some(theirs), Some(ours)] if theirs.outline != ours.outline => Err(Failure::lasting(
            format!("the two sides differ in their {name}; the destination keeps its own"),
        )),
        _ => Ok(()),
    }
}
