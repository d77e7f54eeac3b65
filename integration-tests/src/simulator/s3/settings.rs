//! The buckets, and which settings each may have had at a time.

use std::mem::discriminant;

use anyhow::{Result, ensure};

use super::history::{Mode, Moment, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bucket {
    /// It starts without versioning.
    Plain,
    Versioned,
    Locked,
    /// It is deleted and created again, and keeps the settings of a new bucket.
    Passing,
}

impl Bucket {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Versioned, Self::Locked, Self::Passing];

    pub fn path(self) -> &'static str {
        ["/plain", "/versioned", "/locked", "/passing"][self as usize]
    }

    pub fn keys(self) -> impl Iterator<Item = Key> {
        Key::ALL.into_iter().filter(move |key| key.bucket == self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub bucket: Bucket,
    pub name: &'static str,
}

impl Key {
    pub const ALL: [Self; 7] = [
        Self::new(Bucket::Plain, "a"),
        Self::new(Bucket::Plain, "ab"),
        Self::new(Bucket::Versioned, "a"),
        Self::new(Bucket::Versioned, "b"),
        Self::new(Bucket::Locked, "a"),
        Self::new(Bucket::Locked, "ab"),
        Self::new(Bucket::Passing, "a"),
    ];

    const fn new(bucket: Bucket, name: &'static str) -> Self {
        Self { bucket, name }
    }

    pub fn path(self) -> String {
        format!("{}/{}", self.bucket.path(), self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Versioning {
    Never,
    Enabled,
    Suspended,
}

/// A lifecycle rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// No other rule of the run has it.
    pub id: usize,
    pub is_disabled: bool,
    pub prefix: &'static str,
    pub needs_tag: bool,
    pub current_days: Option<i64>,
    pub removes_lone_markers: bool,
    pub noncurrent_days: Option<i64>,
    /// So many of the newest noncurrent versions stay.
    pub noncurrent_kept: usize,
    pub upload_days: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Versioning(Versioning),
    /// With its days.
    DefaultRetention(Option<(Mode, i64)>),
    Rules(Vec<Rule>),
}

/// A call that has put or got a setting.
#[derive(Clone, Debug)]
pub struct SettingCall {
    pub bucket: Bucket,
    pub setting: Setting,
    pub window: Window,
    pub is_answered: bool,
}

/// All that a bucket may have had during some time.
#[derive(Default)]
pub struct Possible {
    pub versionings: Vec<Versioning>,
    pub default_retentions: Vec<Option<(Mode, i64)>>,
    pub rules: Vec<Rule>,
}

pub struct SettingsLog {
    pub puts: Vec<SettingCall>,
    pub gets: Vec<SettingCall>,
}

impl Default for SettingsLog {
    fn default() -> Self {
        let of_new_bucket = |bucket| {
            let versioning = match bucket {
                Bucket::Locked => Versioning::Enabled,
                _ => Versioning::Never,
            };
            let settings = [
                Setting::Versioning(versioning),
                Setting::DefaultRetention(None),
                Setting::Rules(Vec::new()),
            ];
            settings.map(|setting| SettingCall {
                bucket,
                setting,
                window: Window::default(),
                is_answered: true,
            })
        };
        Self {
            puts: Bucket::ALL.into_iter().flat_map(of_new_bucket).collect(),
            gets: Vec::new(),
        }
    }
}

impl SettingsLog {
    /// What was put by `end`, and was not surely replaced before `start`.
    fn during(&self, bucket: Bucket, start: Moment, end: Moment) -> impl Iterator<Item = &Setting> {
        let puts = self
            .puts
            .iter()
            .filter(move |put| put.bucket == bucket && put.window.start <= end);
        let others = puts.clone();
        let is_replaced = move |put: &SettingCall| {
            others.clone().any(|later| {
                discriminant(&later.setting) == discriminant(&put.setting)
                    && later.is_answered
                    && put.window.end < later.window.start
                    && later.window.end <= start
            })
        };
        puts.filter(move |put| !is_replaced(put))
            .map(|put| &put.setting)
    }

    pub fn possible(&self, bucket: Bucket, start: Moment, end: Moment) -> Possible {
        let mut possible = Possible::default();
        for setting in self.during(bucket, start, end) {
            match setting {
                Setting::Versioning(versioning) => possible.versionings.push(*versioning),
                Setting::DefaultRetention(default) => possible.default_retentions.push(*default),
                Setting::Rules(rules) => possible
                    .rules
                    .extend(rules.iter().filter(|rule| !rule.is_disabled)),
            }
        }
        possible
    }

    pub fn check_gets(&self) -> Result<()> {
        for get in &self.gets {
            let mut possible = self.during(get.bucket, get.window.start, get.window.end);
            ensure!(
                possible.any(|setting| *setting == get.setting),
                "nothing explains {get:?}"
            );
        }
        Ok(())
    }
}
