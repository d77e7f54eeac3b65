//! Storing one version at another server.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use s3s::dto::TimestampFormat;

use super::documents::{Document, escape};
use super::endpoint::Call;
use super::{Failure, FarBucket, Outcome, Reply, insist};
use crate::s3::checksum::etag_of_parts;
use crate::s3::model::import::{HEADER, Import};
use crate::s3::model::record::{Micros, date_text, timestamp};
use crate::s3::model::version::Version;
use crate::s3::streamed::streamed;

const PARTS_AT_ONCE: usize = 4;
const PART_ATTEMPTS_MAX: u32 = 2;
const MD5_BYTES: usize = 16;

/// A version on its way.
pub(in crate::s3) struct Outgoing<'a> {
    pub bucket: &'a FarBucket,
    pub key: &'a str,
    /// Its headers, tags, locks and checksum count.
    pub version: &'a Version,
    /// Then it is never stored as plaintext.
    pub is_encrypted: bool,
    /// `None` for a server that is not one of ours.
    pub import: Option<Import>,
}

/// The bytes of an object or a part.
pub(in crate::s3) struct Piece {
    pub length: u64,
    /// In hexadecimal, if it is known. Any other text is ignored.
    pub md5: Option<String>,
    pub bytes: BoxStream<'static, Outcome<Bytes>>,
}

pub(in crate::s3) fn lock_date(until: Micros) -> String {
    date_text(&timestamp(until), TimestampFormat::DateTime)
}

fn version_id(reply: &Reply) -> String {
    reply.header("x-amz-version-id").unwrap_or("null".into())
}

impl Piece {
    fn add_to(self, call: Call<'_>) -> Call<'_> {
        let md5 = self.md5.and_then(|md5| hex::decode(md5).ok());
        let md5 = md5.filter(|md5| md5.len() == MD5_BYTES);
        let call = call.header_if("content-md5", md5.map(|md5| BASE64_STANDARD.encode(md5)));
        call.body(self.length, streamed(self.bytes))
    }
}

impl Call<'_> {
    /// For a put or a copy.
    pub fn with_locks_of(mut self, version: &Version) -> Self {
        if let Some(retention) = version.retention {
            let until = lock_date(retention.until);
            self = self.header("x-amz-object-lock-mode", retention.mode.name());
            self = self.header("x-amz-object-lock-retain-until-date", until);
        }
        let is_held = version.legal_hold == Some(true);
        self.header_if("x-amz-object-lock-legal-hold", is_held.then_some("ON"))
    }
}

impl<'a> Outgoing<'a> {
    fn call(&self, method: Method) -> Call<'a> {
        self.bucket.call_on(method, self.key)
    }

    fn tagged(&self, method: Method, import: Option<&Import>) -> Call<'a> {
        let encode = |(name, value): (&String, &String)| {
            format!(
                "{}={}",
                urlencoding::encode(name),
                urlencoding::encode(value)
            )
        };
        let tags = Vec::from_iter(self.version.tags.iter().map(encode)).join("&");
        let json = |import| serde_json::to_string(import).expect("it has only text as keys");
        let call = self.call(method).header_if(HEADER, import.map(json));
        call.header_if("x-amz-tagging", Some(tags).filter(|tags| !tags.is_empty()))
    }

    fn described(&self, method: Method) -> Call<'a> {
        let mut call = self.tagged(method, self.import.as_ref());
        for (name, value) in &self.version.headers {
            call = call.header(name, value);
        }
        if self.import.is_none() {
            call = call.with_locks_of(self.version);
        }
        call.header_if(
            "x-amz-server-side-encryption",
            self.is_encrypted.then_some("AES256"),
        )
    }

    /// Brings the tags and locks up to date at one of our servers. False if it lacks the version.
    pub async fn update(&self) -> Outcome<bool> {
        let import = self.import.clone().map(|import| Import {
            is_update: true,
            ..import
        });
        let call = self.tagged(Method::PUT, import.as_ref());
        let reply = call
            .body(0, Default::default())
            .send_expecting(&[404])
            .await?;
        let is_there = reply.status.is_success();
        // A connection is used again only once its reply has been read.
        reply.bytes().await?;
        Ok(is_there)
    }

    /// This and the other ways to store the version return the id that it has got.
    pub async fn put_marker(&self) -> Outcome<String> {
        let call = match &self.import {
            Some(import) => self
                .tagged(Method::PUT, Some(import))
                .body(0, Default::default()),
            None => self.call(Method::DELETE),
        };
        Ok(version_id(&call.send().await?))
    }

    pub async fn put_whole(&self, piece: Piece) -> Outcome<String> {
        let mut call = self.described(Method::PUT);
        let checksum = self
            .version
            .checksum
            .as_ref()
            .filter(|_| self.import.is_some());
        if let Some(checksum) = checksum.filter(|checksum| !checksum.is_composite()) {
            call = call.header(checksum.0.header(), &checksum.1);
        }
        Ok(version_id(&piece.add_to(call).send().await?))
    }

    /// `open` gives each of the `count` parts by its number, from 1. They must make the ETag
    /// `expected`, if that is given. One of our servers keeps the parts of an attempt that was broken off.
    pub async fn put_parts<F: Future<Output = Outcome<Piece>> + Send>(
        &self,
        count: u32,
        expected: Option<&str>,
        open: impl Fn(u32) -> F + Sync,
    ) -> Outcome<String> {
        let mut call = self.described(Method::POST).with("uploads", "");
        if let Some(checksum) = self
            .version
            .checksum
            .as_ref()
            .filter(|_| self.import.is_some())
        {
            call = call.header("x-amz-checksum-algorithm", checksum.0.name());
            call = call.header("x-amz-checksum-type", checksum.type_name());
        }
        let upload: Document = call.body(0, Default::default()).read().await?;
        let id = &upload.upload_id;
        let outcome = async {
            let etags = self.send_parts(id, count, &open).await?;
            if expected.is_some_and(|expected| {
                expected != etag_of_parts(etags.values().map(|etag| &**etag))
            }) {
                return Err(Failure::lasting(
                    "its parts do not have the bytes that its ETag stands for",
                ));
            }
            self.complete(id, &etags).await
        };
        let outcome = outcome.await;
        if (outcome.as_ref()).is_err_and(|failure| !failure.is_passing || self.import.is_none()) {
            // If this fails too, the upload stays until someone aborts it.
            let _ = self.call(Method::DELETE).with("uploadId", id).send().await;
        }
        outcome
    }

    async fn send_parts<F: Future<Output = Outcome<Piece>> + Send>(
        &self,
        id: &str,
        count: u32,
        open: &(impl Fn(u32) -> F + Sync),
    ) -> Outcome<BTreeMap<u32, String>> {
        let mut etags = BTreeMap::<u32, String>::new();
        let mut has_more = self.import.is_some();
        while has_more {
            let after = etags.last_key_value().map(|(number, _)| *number);
            let call = self.call(Method::GET).with("uploadId", id);
            let page: Document = call.with_some("part-number-marker", after).read().await?;
            has_more = page.is_truncated && !page.part.is_empty();
            let parts = page.part.into_iter();
            etags.extend(parts.map(|part| (part.part_number, part.etag.trim_matches('"').into())));
        }
        etags.retain(|number, _| *number <= count);
        let send = |number: u32| {
            insist(PART_ATTEMPTS_MAX, move |_| async move {
                let call = self
                    .call(Method::PUT)
                    .with("uploadId", id)
                    .with("partNumber", number);
                let reply = open(number).await?.add_to(call).send().await?;
                Ok((number, reply.etag()))
            })
        };
        let missing = Vec::from_iter((1..=count).filter(|number| !etags.contains_key(number)));
        let mut sent = stream::iter(missing)
            .map(send)
            .buffer_unordered(PARTS_AT_ONCE)
            .boxed();
        while let Some((number, etag)) = sent.try_next().await? {
            etags.insert(number, etag);
        }
        Ok(etags)
    }

    async fn complete(&self, id: &str, etags: &BTreeMap<u32, String>) -> Outcome<String> {
        let part = |(number, etag): (&u32, &String)| {
            format!(
                "<Part><PartNumber>{number}</PartNumber><ETag>\"{}\"</ETag></Part>",
                escape(etag)
            )
        };
        let parts = String::from_iter(etags.iter().map(part));
        let xml = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        let call = self.call(Method::POST).with("uploadId", id);
        let reply = call
            .header("content-type", "application/xml")
            .document(xml)
            .send()
            .await?;
        let id = version_id(&reply);
        reply.document::<Document>().await?.check_is_stored()?;
        Ok(id)
    }
}
