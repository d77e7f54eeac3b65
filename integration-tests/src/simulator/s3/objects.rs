//! The clients' calls on objects and versions.

use anyhow::{Result, ensure};

use super::clocks::date_of;
use super::history::{
    Action, Condition, DAY, Date, ETag, Id, Labels, Mode, NULL, Outcome, Retention,
};
use super::reply::{Reply, Request, TAG, date_text, element, elements, unquoted};
use super::session::{Change, Session};
use super::settings::{Bucket, Key};

/// The refusals that are about the source of a copy.
const OF_SOURCE: [&str; 4] = [
    "NoSuchKey",
    "NoSuchVersion",
    "MethodNotAllowed",
    "PreconditionFailed",
];

pub fn done(_: &Reply) -> Result<Outcome> {
    Ok(Outcome::Done)
}

pub fn made_version(reply: &Reply) -> Result<Outcome> {
    Ok(Outcome::Made(reply.version_id()))
}

/// What a copy is to read. It names the ETag, so its bytes are known even if no reply comes.
pub struct Source {
    key: Key,
    id: Option<Id>,
    pub etag: ETag,
}

impl Session<'_> {
    /// The id of a version that was there, or of one that never was.
    fn some_id(&self, key: Key) -> Id {
        let ids = Vec::from_iter(self.known(key).versions.keys().cloned());
        match self.dice.below(10) {
            _ if ids.is_empty() => NULL.into(),
            0 => NULL.into(),
            1..4 => ids[0].clone(),
            _ => self.dice.pick(&ids),
        }
    }

    /// Like [`some_id`](Self::some_id), or else none, for the newest version.
    pub fn some_version(&self, key: Key) -> Option<Id> {
        self.dice.chance(0.6).then(|| self.some_id(key))
    }

    fn some_retention(&self) -> Retention {
        let hosts = (0..self.world.hosts()).map(|host| date_of(self.world.host_clock(host)));
        Retention {
            mode: self.dice.pick(&[Mode::Governance, Mode::Compliance]),
            until: hosts.max().unwrap_or(0) + DAY / 2 + self.dice.below(8 * DAY as usize) as Date,
        }
    }

    pub fn some_labels(&self, key: Key) -> Labels {
        let has_lock = key.bucket == Bucket::Locked;
        Labels {
            retention: (has_lock && self.dice.chance(0.4)).then(|| self.some_retention()),
            is_held: has_lock && self.dice.chance(0.2),
            is_tagged: self.dice.chance(0.3),
        }
    }

    /// An object that has been seen, more often one with parts.
    pub fn some_source(&self) -> Option<Source> {
        let mut sources = Vec::new();
        for key in Key::ALL
            .into_iter()
            .filter(|key| key.bucket != Bucket::Passing)
        {
            for (id, etag) in &self.known(key).versions {
                let copies = etag
                    .iter()
                    .flat_map(|etag| vec![etag; if etag.contains('-') { 3 } else { 1 }]);
                sources.extend(copies.map(|etag| (key, id.clone(), etag.clone())));
            }
        }
        let (key, id, etag) = (!sources.is_empty()).then(|| self.dice.pick(&sources))?;
        Some(Source {
            key,
            id: self.dice.chance(0.85).then_some(id),
            etag,
        })
    }

    pub fn note_version(&self, key: Key, outcome: &Option<Outcome>, etag: Option<ETag>) {
        if let Some(Outcome::Made(id)) = outcome {
            self.known(key).versions.insert(id.clone(), etag);
        }
    }

    pub async fn put(&self, key: Key) -> Result<()> {
        let (etag, bytes) = self.new_content(0);
        let labels = self.some_labels(key);
        let request = Request::new("PUT", key.path()).labels(labels).body(bytes);
        let newest = self.known(key).versions.values().next().cloned().flatten();
        let (condition, request) = match (self.dice.below(8), newest) {
            (0, _) => (Condition::IfAbsent, request.header("if-none-match", "*")),
            (1, Some(old)) => (
                Condition::IfMatch(old.clone()),
                request.header("if-match", old),
            ),
            _ => (Condition::Always, request),
        };
        let action = Action::Add {
            etag: Some(etag.clone()),
            labels,
            condition,
        };
        let outcome = self.write(key, action, request, made_version).await?;
        self.note_version(key, &outcome, Some(etag));
        Ok(())
    }

    /// Sends a request that reads `source` and changes `key`, and logs what it says about each.
    pub async fn copy_from(
        &self,
        source: Source,
        key: Key,
        action: Action,
        request: Request,
    ) -> Result<Option<Outcome>> {
        let query = source.id.as_ref().map(|id| format!("?versionId={id}"));
        let request = request
            .header(
                "x-amz-copy-source",
                source.key.path() + &query.unwrap_or_default(),
            )
            .header("x-amz-copy-source-if-match", &source.etag);
        let Some(reply) = self
            .send(request, &[Change::Key(key, action.clone())])
            .await?
        else {
            return Ok(None);
        };
        let is_of_source = reply
            .refusal
            .as_deref()
            .map(|code| OF_SOURCE.contains(&code));
        if is_of_source != Some(false) {
            let read = Action::Read {
                id: source.id,
                if_match: Some(source.etag),
            };
            self.record(source.key, read, reply.outcome(Outcome::Done), reply.window);
        }
        let outcome = reply.outcome(Outcome::Made(reply.version_id()));
        if is_of_source != Some(true) {
            self.record(key, action, outcome.clone(), reply.window);
        }
        Ok(Some(outcome))
    }

    pub async fn copy(&self, key: Key) -> Result<()> {
        let Some(source) = self.some_source() else {
            return self.put(key).await;
        };
        let etag = source.etag.clone();
        let labels = self.some_labels(key);
        let request = Request::new("PUT", key.path())
            .labels(labels)
            .header("x-amz-metadata-directive", "REPLACE")
            .header("x-amz-tagging-directive", "REPLACE");
        let action = Action::Add {
            etag: Some(etag.clone()),
            labels,
            condition: Condition::Always,
        };
        let outcome = self.copy_from(source, key, action, request).await?;
        if etag.contains('-') && matches!(outcome, Some(Outcome::Made(_))) {
            self.count("parts_copied");
        }
        self.note_version(key, &outcome, Some(etag));
        Ok(())
    }

    pub async fn delete(&self, key: Key) -> Result<()> {
        let action = Action::Add {
            etag: None,
            labels: Labels::default(),
            condition: Condition::Always,
        };
        let request = Request::new("DELETE", key.path());
        let outcome = self.write(key, action, request, made_version).await?;
        self.note_version(key, &outcome, None);
        Ok(())
    }

    pub async fn delete_some_version(&self, key: Key) -> Result<()> {
        self.delete_version(key, self.some_id(key)).await.map(drop)
    }

    pub async fn delete_version(&self, key: Key, id: Id) -> Result<Option<Outcome>> {
        let bypasses_governance = self.dice.chance(0.3);
        let request = Request::new("DELETE", key.path())
            .parameter("versionId", &id)
            .bypassing_governance(bypasses_governance);
        self.known(key).targeted.insert(id.clone());
        self.write(
            key,
            Action::Remove {
                id,
                bypasses_governance,
            },
            request,
            done,
        )
        .await
    }

    /// Deletes two versions with one DeleteObjects.
    pub async fn delete_versions(&self, key: Key) -> Result<()> {
        let mut ids = vec![self.some_id(key), self.some_id(key)];
        ids.dedup();
        self.known(key).targeted.extend(ids.clone());
        let objects = ids.iter().map(|id| {
            format!(
                "<Object><Key>{}</Key><VersionId>{id}</VersionId></Object>",
                key.name
            )
        });
        let xml = format!("<Delete>{}</Delete>", String::from_iter(objects));
        let request = Request::new("POST", key.bucket.path())
            .parameter("delete", "")
            .body(xml);
        let remove = |id: &Id| Action::Remove {
            id: id.clone(),
            bypasses_governance: false,
        };
        let changes = Vec::from_iter(ids.iter().map(|id| Change::Key(key, remove(id))));
        let Some(reply) = self.send(request, &changes).await? else {
            return Ok(());
        };
        for (id, change) in ids.iter().zip(changes) {
            let mut errors = elements(reply.xml(), "Error")
                .into_iter()
                .filter(|_| reply.refusal.is_none());
            let error = errors.find(|error| elements(error, "VersionId") == [&**id]);
            let outcome = match error.map(|error| element(error, "Code")).transpose()? {
                None => reply.outcome(Outcome::Done),
                Some(code @ ("AccessDenied" | "NoSuchBucket")) => Outcome::Refused(code.into()),
                Some(_) => {
                    self.excuse(reply.xml())?;
                    self.record_unknown(change, reply.window);
                    continue;
                }
            };
            self.record(key, remove(id), outcome, reply.window);
        }
        Ok(())
    }

    /// Reads a version whole, or its end, or only its headers.
    pub async fn read_some(&self, key: Key) -> Result<()> {
        let id = self.some_version(key);
        let method = self.dice.pick(&["GET", "GET", "HEAD"]);
        let suffix = self.dice.chance(0.2).then(|| 1 + self.dice.below(4000));
        self.read(key, id, method, suffix).await.map(drop)
    }

    pub async fn read(
        &self,
        key: Key,
        id: Option<Id>,
        method: &'static str,
        suffix: Option<usize>,
    ) -> Result<Option<Outcome>> {
        let mut request = Request::new(method, key.path()).version(&id);
        if let Some(length) = suffix {
            request = request.header("range", format!("bytes=-{length}"));
        }
        let Some(reply) = self.send(request, &[]).await? else {
            return Ok(None);
        };
        let mut outcome = reply.outcome(Outcome::Done);
        if reply.refusal.is_none() {
            let etag = unquoted(reply.header("etag")?);
            let whole = self.content(&etag)?;
            let wanted = &whole[whole.len().saturating_sub(suffix.unwrap_or(usize::MAX))..];
            let is_right = reply.header("content-length")? == wanted.len().to_string()
                && (method == "HEAD" || reply.body == wanted);
            ensure!(
                is_right,
                "{method} {} {id:?} has not given the bytes of {etag}",
                key.path()
            );
            if method == "GET" && etag.contains('-') {
                self.count("parts_read");
            }
            outcome = Outcome::Found {
                id: reply.version_id(),
                etag,
                labels: reply.labels()?,
            };
        }
        self.record(
            key,
            Action::Read { id, if_match: None },
            outcome.clone(),
            reply.window,
        );
        Ok(Some(outcome))
    }

    pub async fn retain(&self, key: Key) -> Result<()> {
        let id = self.some_version(key);
        let retention = self.dice.chance(0.8).then(|| self.some_retention());
        let bypasses_governance = self.dice.chance(0.3);
        let fields = retention.map(|Retention { mode, until }| {
            format!(
                "<Mode>{}</Mode><RetainUntilDate>{}</RetainUntilDate>",
                mode.name(),
                date_text(until)
            )
        });
        let request = Request::new("PUT", key.path())
            .parameter("retention", "")
            .version(&id)
            .bypassing_governance(bypasses_governance)
            .body(format!(
                "<Retention>{}</Retention>",
                fields.unwrap_or_default()
            ));
        let action = Action::Retain {
            id,
            retention,
            bypasses_governance,
        };
        self.write(key, action, request, done).await.map(drop)
    }

    pub async fn hold(&self, key: Key, id: Option<Id>, is_on: bool) -> Result<()> {
        let status = if is_on { "ON" } else { "OFF" };
        let xml = format!("<LegalHold><Status>{status}</Status></LegalHold>");
        let request = Request::new("PUT", key.path())
            .parameter("legal-hold", "")
            .version(&id)
            .body(xml);
        self.write(key, Action::Hold { id, is_on }, request, done)
            .await
            .map(drop)
    }

    pub async fn tag(&self, key: Key) -> Result<()> {
        let id = self.some_version(key);
        let is_on = self.dice.chance(0.5);
        let request = match is_on {
            true => Request::new("PUT", key.path())
                .body(format!("<Tagging><TagSet>{TAG}</TagSet></Tagging>")),
            false => Request::new("DELETE", key.path()),
        };
        let request = request.parameter("tagging", "").version(&id);
        self.write(key, Action::Tag { id, is_on }, request, done)
            .await
            .map(drop)
    }
}
