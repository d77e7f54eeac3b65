//! The clients' calls on multipart uploads.

use anyhow::Result;

use super::history::{Action, ETag, Id, Outcome};
use super::objects::{done, made_version};
use super::reply::{Reply, Request, element, elements, etag_of, md5, unquoted};
use super::session::Session;
use super::settings::Key;

const PARTS_MAX: usize = 3;

fn request(method: &'static str, key: Key, upload: &Id) -> Request {
    Request::new(method, key.path()).parameter("uploadId", upload)
}

impl Session<'_> {
    /// Begins an upload and adds parts. It mostly completes it too.
    pub async fn upload(&self, key: Key) -> Result<()> {
        let labels = self.some_labels(key);
        let begin = Request::new("POST", key.path())
            .parameter("uploads", "")
            .labels(labels);
        let made = |reply: &Reply| Ok(Outcome::Made(element(reply.xml(), "UploadId")?.into()));
        let Some(Outcome::Made(upload)) = self
            .write(key, Action::Begin { labels }, begin, made)
            .await?
        else {
            return Ok(());
        };
        self.known(key).uploads.entry(upload.clone()).or_default();
        for number in 1..=1 + self.dice.below(PARTS_MAX) {
            if self.may_write(key) {
                self.add_part(key, &upload, number as u32).await?;
            }
        }
        if self.dice.chance(0.8) && self.may_write(key) {
            self.complete(key, &upload).await?;
        }
        Ok(())
    }

    /// Makes one call on an upload that any client has begun, and that may have ended.
    pub async fn meddle(&self, key: Key) -> Result<()> {
        let uploads = Vec::from_iter(self.known(key).uploads.keys().cloned());
        let Some(newest) = uploads.last() else {
            return self.upload(key).await;
        };
        let upload = &self.dice.pick(&[newest.clone(), self.dice.pick(&uploads)]);
        match self.dice.below(8) {
            0..3 => {
                self.add_part(key, upload, 1 + self.dice.below(PARTS_MAX) as u32)
                    .await
            }
            3..6 => self.complete(key, upload).await,
            6 => self.abort(key, upload).await,
            _ => self.list_parts(key, upload).await.map(drop),
        }
    }

    async fn add_part(&self, key: Key, upload: &Id, number: u32) -> Result<()> {
        let request = request("PUT", key, upload).parameter("partNumber", number);
        let action = |etag: &ETag| Action::AddPart {
            upload: upload.clone(),
            number,
            etag: etag.clone(),
        };
        let source = self.dice.chance(0.25).then(|| self.some_source()).flatten();
        let whole = source
            .as_ref()
            .map(|source| self.content(&source.etag))
            .transpose()?;
        let (etag, outcome) = match source.zip(whole.filter(|whole| !whole.is_empty())) {
            Some((source, whole)) => {
                let first = self.dice.below(whole.len());
                let last = first + self.dice.below(whole.len() - first);
                let etag = self.remember(whole.slice(first..=last));
                let request =
                    request.header("x-amz-copy-source-range", format!("bytes={first}-{last}"));
                self.count("part_copy");
                (
                    etag.clone(),
                    self.copy_from(source, key, action(&etag), request).await?,
                )
            }
            None => {
                let (etag, bytes) = self.new_content(1);
                (
                    etag.clone(),
                    self.write(key, action(&etag), request.body(bytes), done)
                        .await?,
                )
            }
        };
        if !matches!(outcome, Some(Outcome::Refused(_))) {
            self.known(key)
                .uploads
                .entry(upload.clone())
                .or_default()
                .insert(number, etag);
        }
        Ok(())
    }

    async fn complete(&self, key: Key, upload: &Id) -> Result<()> {
        let mut parts = Vec::from_iter(
            self.known(key)
                .uploads
                .get(upload)
                .cloned()
                .unwrap_or_default(),
        );
        if parts.is_empty() {
            return Ok(());
        } else if parts.len() > 1 && self.dice.chance(0.2) {
            parts.remove(self.dice.below(parts.len()));
        }
        let mut xml = String::new();
        let mut bytes = Vec::new();
        let mut digests = Vec::new();
        for (number, etag) in &parts {
            let part = self.content(etag)?;
            xml += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>");
            digests.extend(md5(&part));
            bytes.extend_from_slice(&part);
        }
        let etag = ETag::from(format!("{}-{}", etag_of(&digests), parts.len()));
        self.memory
            .contents
            .borrow_mut()
            .insert(etag.clone(), bytes.into());
        self.known(key).targeted.insert(upload.clone());
        let request = request("POST", key, upload).body(format!(
            "<CompleteMultipartUpload>{xml}</CompleteMultipartUpload>"
        ));
        let action = Action::Complete {
            upload: upload.clone(),
            parts,
            etag: etag.clone(),
        };
        let outcome = self.write(key, action, request, made_version).await?;
        self.note_version(key, &outcome, Some(etag));
        Ok(())
    }

    async fn abort(&self, key: Key, upload: &Id) -> Result<()> {
        self.known(key).targeted.insert(upload.clone());
        let action = Action::Abort {
            upload: upload.clone(),
        };
        self.write(key, action, request("DELETE", key, upload), done)
            .await
            .map(drop)
    }

    pub async fn list_parts(&self, key: Key, upload: &Id) -> Result<Option<()>> {
        let Some(reply) = self.send(request("GET", key, upload), &[]).await? else {
            return Ok(None);
        };
        let mut parts = Vec::new();
        for part in elements(reply.xml(), "Part") {
            parts.push((
                element(part, "PartNumber")?.parse()?,
                unquoted(element(part, "ETag")?),
            ));
        }
        let action = Action::ListParts {
            upload: upload.clone(),
        };
        self.record(
            key,
            action,
            reply.outcome(Outcome::Parts(parts)),
            reply.window,
        );
        Ok(Some(()))
    }
}
