//! What is known about one version of an object, and what locks it.

use std::collections::BTreeMap;
use std::ops::Not;

use s3s::dto::{ChecksumType, ETag, Timestamp};
use serde::{Deserialize, Serialize};

use super::origin::Origin;
use super::record::{DAY, Micros, Record, SECOND, timestamp};
use super::replication::Mark;
use super::time::Now;
use crate::runtime::random::Random;
use crate::s3::checksum::{Algorithm, Checksum};
use crate::s3::cipher::{Envelope, frames};
use crate::s3::error::Result;

pub type Stored = Record<Version>;
pub type Tags = BTreeMap<String, String>;

/// Every object's is in the index, so the names are short and defaults are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Version {
    /// Newer versions of a key have lesser ids.
    #[serde(rename = "i", skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// When it was put, if that is not the second that its id gives.
    #[serde(rename = "m", skip_serializing_if = "Option::is_none")]
    pub modified: Option<Micros>,
    /// It was written with versioning enabled. S3 calls any other version `null`.
    #[serde(rename = "v", skip_serializing_if = "Not::not")]
    pub is_named: bool,
    #[serde(rename = "d", skip_serializing_if = "Not::not")]
    pub is_marker: bool,
    #[serde(rename = "e", skip_serializing_if = "String::is_empty")]
    pub etag: String,
    /// The ETag that its bytes or its parts give, if an import has kept another.
    #[serde(rename = "n", skip_serializing_if = "Option::is_none")]
    pub own_etag: Option<String>,
    /// Present if the chunk's bytes are a list of parts, and not the object's own.
    #[serde(rename = "p", skip_serializing_if = "Option::is_none")]
    pub parts: Option<Parts>,
    #[serde(rename = "c", skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// Those that a get gives back, users' metadata included.
    #[serde(rename = "h", skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(rename = "t", skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: Tags,
    #[serde(rename = "r", skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    #[serde(rename = "l", skip_serializing_if = "Option::is_none")]
    pub legal_hold: Option<bool>,
    #[serde(rename = "x", skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Envelope>,
    #[serde(rename = "o", skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    #[serde(rename = "q", skip_serializing_if = "Option::is_none")]
    pub mark: Option<Mark>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    /// Of the upload that made them. No two versions share parts.
    pub id: String,
    pub size: u64,
    /// Of the list, if the parts are encrypted. So none can be left out or moved unnoticed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

/// The weaker mode comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Governance,
    Compliance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub mode: Mode,
    pub until: Micros,
}

/// An id that sorts by `order`, and is never made twice.
pub fn new_id(order: u64, random: &Random) -> String {
    format!("{order:016x}{:08x}", random.draw::<u32>())
}

pub fn is_id(text: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.len() == 24 && text.bytes().all(is_digit)
}

/// Whether a version could have this id as its own. Later versions need room before it.
pub fn is_place(text: &str) -> bool {
    const YEAR_10000: u64 = 253_402_300_800 * SECOND as u64;
    is_id(text) && !order_of(text) < YEAR_10000
}

pub fn order_of(id: &str) -> u64 {
    u64::from_str_radix(id.get(..16).unwrap_or_default(), 16).unwrap_or_default()
}

/// The time by which a version with this id sorts.
pub fn time_in(id: &str) -> Micros {
    !order_of(id) as Micros
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Governance => "GOVERNANCE",
            Self::Compliance => "COMPLIANCE",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        [Self::Governance, Self::Compliance]
            .into_iter()
            .find(|mode| mode.name() == name)
    }
}

impl Retention {
    pub fn is_at_least(self, other: Self) -> bool {
        self.mode >= other.mode && self.until >= other.until
    }

    /// Clients see the date to the millisecond.
    pub fn is_like(self, other: Self) -> bool {
        (self.mode, self.until / 1000) == (other.mode, other.until / 1000)
    }
}

impl Stored {
    pub fn size(&self) -> u64 {
        let parts = self.value.parts.as_ref();
        parts.map_or(self.value.size_in(self.chunk.length), |parts| parts.size)
    }
}

impl Version {
    pub fn marker() -> Self {
        Self {
            is_marker: true,
            ..Self::default()
        }
    }

    /// Dates it, and gives it an id that makes it newer than the id `newest`, whatever its date.
    pub fn stamp(&mut self, now: Now, newest: Option<&str>, random: &Random) {
        let after_newest = newest.map_or(0, |newest| !order_of(newest) as Micros + 1);
        let time_in_id = now.later.max(after_newest);
        self.id = new_id(!(time_in_id as u64), random);
        self.modified = Some(now.shown).filter(|shown| shown / SECOND != time_in_id / SECOND);
    }

    /// Gives it an id that makes it older than the version `newer` by `steps`, and keeps its date.
    pub fn move_behind(&mut self, newer: &str, steps: u64) {
        self.modified = Some(self.modified());
        let random = self.id.get(16..).unwrap_or_default();
        self.id = format!("{:016x}{random}", order_of(newer) + steps);
    }

    fn time_in_id(&self) -> Micros {
        time_in(&self.id)
    }

    /// When it was put, as clients are told.
    pub fn modified(&self) -> Micros {
        self.modified.unwrap_or(self.time_in_id())
    }

    /// When its lifecycle periods start: never before the later clock's time at the put. The id
    /// gives that time, unless it had to pass the id of a version that is dated in the future.
    pub fn created(&self) -> Micros {
        let by_id = self.time_in_id().min(self.modified() + DAY);
        match &self.origin {
            Some(origin) => origin.arrived.unwrap_or(by_id.max(self.modified())),
            None => by_id,
        }
    }

    /// When a replica has come. No lifecycle period of it starts earlier.
    pub fn arrived(&self) -> Option<Micros> {
        self.origin.as_ref()?.arrived
    }

    /// Starts the lifecycle periods of a replica anew.
    pub fn arrive(&mut self, now: Micros) {
        if let Some(origin) = &mut self.origin {
            origin.arrived = origin.arrived.and(Some(now));
        }
    }

    pub fn is_replica(&self) -> bool {
        self.arrived().is_some()
    }

    /// Its date in a listing. One from another server is listed as it was there.
    pub fn listed_date(&self) -> Micros {
        match self.origin {
            Some(_) => self.modified(),
            None => self.modified() / SECOND * SECOND,
        }
    }

    /// In whole seconds, which is all that a header holds.
    pub fn last_modified(&self) -> Timestamp {
        timestamp(self.modified() / SECOND * SECOND)
    }

    pub fn has_store_key(&self) -> bool {
        (self.encryption.as_ref()).is_some_and(|envelope| envelope.store_key.is_some())
    }

    pub fn has_client_key(&self) -> bool {
        self.encryption.is_some() && !self.has_store_key()
    }

    /// How many of its bytes a chunk of this length holds.
    pub fn size_in(&self, chunk_length: u64) -> u64 {
        match self.encryption {
            Some(_) => frames::plain_size(chunk_length),
            None => chunk_length,
        }
    }

    /// The length of the chunk that holds so many of its bytes.
    pub fn length_for(&self, size: u64) -> u64 {
        match self.encryption {
            Some(_) => frames::stored_length(size),
            None => size,
        }
    }

    pub fn public_id(&self) -> &str {
        match self.is_named {
            true => self.foreign_id().unwrap_or(&self.id),
            false => "null",
        }
    }

    pub fn foreign_id(&self) -> Option<&str> {
        self.origin.as_ref()?.foreign_id.as_deref()
    }

    /// The ETag that its bytes or its parts give.
    pub fn own_etag(&self) -> &str {
        self.own_etag.as_ref().unwrap_or(&self.etag)
    }

    /// Takes in the ETag of its new bytes. A version from another server keeps the one that it had.
    pub fn with_etag(mut self, own: String) -> Self {
        match self.origin.is_some() && self.etag != own {
            true => self.own_etag = Some(own),
            false => (self.etag, self.own_etag) = (own, None),
        }
        self
    }

    /// Takes over those locks of `other` that weaken none of its own at the time `now`.
    pub fn add_locks(&mut self, other: &Self, now: Micros) {
        let gives_way = |own: Retention| {
            (other.retention)
                .is_some_and(|new| new.is_at_least(own) || (own.until <= now && new.until > now))
        };
        if self.retention.is_none_or(gives_way) {
            self.retention = other.retention;
        }
        if self.legal_hold != Some(true) {
            self.legal_hold = other.legal_hold.or(self.legal_hold);
        }
    }

    /// After [`add_locks`](Self::add_locks), this fails if one retention was the longer and the other the stronger.
    pub fn check_has_retention_of(&self, other: &Self, now: Micros) -> Result<()> {
        let is_given = |wanted| {
            (self.retention).is_some_and(|own| own.is_at_least(wanted) || own.is_like(wanted))
        };
        require!(
            (other.retention).is_none_or(|wanted| wanted.until <= now || is_given(wanted)),
            InvalidRequest,
            "the replica has a retention in the other mode, which this one would weaken; \
             use the same mode at both sites"
        );
        Ok(())
    }

    /// Its checksum, if that was made by `algorithm`.
    pub fn checksum_by(&self, algorithm: Option<Algorithm>) -> Option<&Checksum> {
        self.checksum
            .as_ref()
            .filter(|own| Some(own.0) == algorithm)
    }

    pub fn checksum_type(&self) -> Option<ChecksumType> {
        Some(self.checksum.as_ref()?.type_name().to_owned().into())
    }

    pub fn e_tag(&self) -> ETag {
        ETag::Strong(self.etag.clone())
    }

    /// Whether it can be deleted sooner or more easily than it could as `before`.
    pub fn is_less_locked_than(&self, before: &Self) -> bool {
        let is_kept = |old| self.retention.is_some_and(|new| new.is_at_least(old));
        let is_hold_lifted = before.legal_hold == Some(true) && self.legal_hold != Some(true);
        is_hold_lifted || !before.retention.is_none_or(is_kept)
    }

    /// Fails if a retention is in force that `bypasses_governance` does not lift.
    pub fn check_not_retained(&self, now: Micros, bypasses_governance: bool) -> Result<()> {
        if let Some(Retention { mode, until }) =
            self.retention.filter(|retention| retention.until > now)
        {
            require!(
                mode == Mode::Governance && bypasses_governance,
                AccessDenied,
                "the version is under {} retention until {}",
                mode.name(),
                time::OffsetDateTime::from(timestamp(until))
            );
        }
        Ok(())
    }

    pub fn check_not_locked(&self, now: Micros, bypasses_governance: bool) -> Result<()> {
        require!(
            self.legal_hold != Some(true),
            AccessDenied,
            "the version is under a legal hold"
        );
        self.check_not_retained(now, bypasses_governance)
    }
}
