//! An admin's calls: on buckets and their settings, and on the clocks.

use anyhow::{Context, Result, bail, ensure};
use chunkserver::OnLoss;

use super::clocks::{date_of, time_of};
use super::history::{Action, DAY, Date, Mode};
use super::objects::done;
use super::reply::{Request, TAG, element, elements};
use super::session::{Change, Session};
use super::settings::{Bucket, Key, Rule, Setting, SettingCall, Versioning};
use super::world::Gateway;
use crate::simulator::world::in_time;

fn tagged(name: &str, content: impl std::fmt::Display) -> String {
    format!("<{name}>{content}</{name}>")
}

fn rule_xml(rule: &Rule) -> String {
    let mut filter = tagged("Prefix", rule.prefix);
    if rule.needs_tag {
        filter = tagged("And", filter + TAG);
    }
    let status = if rule.is_disabled {
        "Disabled"
    } else {
        "Enabled"
    };
    let mut xml = tagged("ID", rule.id) + &tagged("Status", status) + &tagged("Filter", filter);
    if let Some(days) = rule.current_days {
        xml += &tagged("Expiration", tagged("Days", days));
    }
    if rule.removes_lone_markers {
        xml += &tagged("Expiration", tagged("ExpiredObjectDeleteMarker", true));
    }
    if let Some(days) = rule.noncurrent_days {
        let kept = (rule.noncurrent_kept > 0)
            .then(|| tagged("NewerNoncurrentVersions", rule.noncurrent_kept));
        xml += &tagged(
            "NoncurrentVersionExpiration",
            tagged("NoncurrentDays", days) + &kept.unwrap_or_default(),
        );
    }
    if let Some(days) = rule.upload_days {
        xml += &tagged(
            "AbortIncompleteMultipartUpload",
            tagged("DaysAfterInitiation", days),
        );
    }
    tagged("Rule", xml)
}

fn request_to_put(bucket: Bucket, setting: &Setting) -> Request {
    let put = |name, xml: String| {
        Request::new("PUT", bucket.path())
            .parameter(name, "")
            .body(xml)
    };
    match setting {
        Setting::Versioning(status) => put(
            "versioning",
            tagged(
                "VersioningConfiguration",
                tagged("Status", format!("{status:?}")),
            ),
        ),
        Setting::DefaultRetention(default) => {
            let fields =
                default.map(|(mode, days)| tagged("Mode", mode.name()) + &tagged("Days", days));
            let rule = fields.map(|fields| tagged("Rule", tagged("DefaultRetention", fields)));
            let xml = tagged("ObjectLockEnabled", "Enabled") + &rule.unwrap_or_default();
            put("object-lock", tagged("ObjectLockConfiguration", xml))
        }
        Setting::Rules(rules) if rules.is_empty() => {
            Request::new("DELETE", bucket.path()).parameter("lifecycle", "")
        }
        Setting::Rules(rules) => put(
            "lifecycle",
            tagged(
                "LifecycleConfiguration",
                String::from_iter(rules.iter().map(rule_xml)),
            ),
        ),
    }
}

impl Session<'_> {
    fn some_rule(&self) -> Rule {
        let dice = self.dice;
        let days = |chance| dice.chance(chance).then(|| 1 + dice.below(3) as i64);
        let mut rules = self.memory.rules.borrow_mut();
        let mut rule = Rule {
            id: rules.len(),
            is_disabled: dice.chance(0.1),
            prefix: dice.pick(&["", "", "a", "ab"]),
            needs_tag: dice.chance(0.2),
            current_days: days(0.5),
            noncurrent_kept: dice.pick(&[0, 0, 1, 2]),
            ..Rule::default()
        };
        rule.noncurrent_days = days(if rule.current_days.is_some() {
            0.6
        } else {
            1.0
        });
        if !rule.needs_tag {
            rule.removes_lone_markers = rule.current_days.is_none() && dice.chance(0.5);
            rule.upload_days = days(0.5);
        }
        rules.push(rule);
        rule
    }

    pub fn some_rules(&self, count: usize) -> Setting {
        Setting::Rules(Vec::from_iter((0..count).map(|_| self.some_rule())))
    }

    pub fn some_default_retention(&self) -> Setting {
        let mode = self
            .dice
            .pick(&[None, Some(Mode::Governance), Some(Mode::Compliance)]);
        Setting::DefaultRetention(mode.map(|mode| (mode, 1 + self.dice.below(6) as i64)))
    }

    pub async fn put_setting(&self, bucket: Bucket, setting: Setting) -> Result<Option<()>> {
        self.log(format_args!("{bucket:?} is to get {setting:?}"));
        let request = request_to_put(bucket, &setting);
        let Some(reply) = self
            .send(request, &[Change::Setting(bucket, setting.clone())])
            .await?
        else {
            return Ok(None);
        };
        ensure!(
            reply.refusal.is_none(),
            "{setting:?} was refused: {}",
            reply.xml()
        );
        self.count("put_setting.ok");
        let put = SettingCall {
            bucket,
            setting,
            window: reply.window,
            is_answered: true,
        };
        self.memory.background.borrow_mut().settings.puts.push(put);
        Ok(Some(()))
    }

    /// `name` is the parameter that asks for it.
    pub async fn get_setting(&self, bucket: Bucket, name: &'static str) -> Result<Option<()>> {
        let request = Request::new("GET", bucket.path()).parameter(name, "");
        let Some(reply) = self.send(request, &[]).await? else {
            return Ok(None);
        };
        let xml = reply.xml();
        let setting = match (name, reply.refusal.as_deref()) {
            ("versioning", None) => Setting::Versioning(match elements(xml, "Status")[..] {
                ["Enabled"] => Versioning::Enabled,
                ["Suspended"] => Versioning::Suspended,
                _ => Versioning::Never,
            }),
            ("object-lock", None) => Setting::DefaultRetention(match elements(xml, "Mode")[..] {
                [mode] => Mode::parse(mode).zip(Some(element(xml, "Days")?.parse()?)),
                _ => None,
            }),
            ("lifecycle", None | Some("NoSuchLifecycleConfiguration")) => {
                let sent = self.memory.rules.borrow();
                let rule = |id: &str| {
                    sent.get(id.parse::<usize>()?)
                        .copied()
                        .context("an unknown rule")
                };
                Setting::Rules(
                    elements(xml, "ID")
                        .into_iter()
                        .map(rule)
                        .collect::<Result<_>>()?,
                )
            }
            _ => bail!("a get of {name} was refused: {xml}"),
        };
        let get = SettingCall {
            bucket,
            setting,
            window: reply.window,
            is_answered: true,
        };
        self.memory.background.borrow_mut().settings.gets.push(get);
        Ok(Some(()))
    }

    /// Changes or reads a setting of the key's bucket, or else makes the bucket come or go.
    pub async fn administer(&self, key: Key) -> Result<()> {
        let bucket = key.bucket;
        let setting = match (bucket, self.dice.below(10)) {
            (Bucket::Passing, _) => return self.delete_and_create(key).await,
            (_, 0) => {
                return self
                    .get_setting(bucket, self.dice.pick(&["versioning", "lifecycle"]))
                    .await
                    .map(drop);
            }
            (Bucket::Locked, 1..5) => self.some_default_retention(),
            (Bucket::Versioned, 1..6) | (Bucket::Plain, 1..3) => Setting::Versioning(
                self.dice
                    .pick(&[Versioning::Enabled, Versioning::Suspended]),
            ),
            _ => self.some_rules(self.dice.pick(&[0, 1, 1, 2])),
        };
        self.put_setting(bucket, setting).await.map(drop)
    }

    async fn delete_and_create(&self, key: Key) -> Result<()> {
        if self.dice.chance(0.7) {
            self.delete(key).await?;
        }
        for (method, action) in [
            ("DELETE", Action::DeleteBucket),
            ("PUT", Action::CreateBucket),
        ] {
            if self.may_write(key) {
                self.write(key, action, Request::new(method, key.bucket.path()), done)
                    .await?;
            }
            // Other clients seldom come while the bucket is gone.
            if method == "DELETE" && self.may_write(key) && self.dice.chance(0.3) {
                self.put(key).await?;
            }
        }
        Ok(())
    }

    pub fn set_host_clock(&self, host: usize, date: Date) {
        self.log(format_args!("the clock of host {host} jumps to {date}"));
        self.memory.background.borrow_mut().clocks.jumps.push(date);
        self.world.set_host_clock(host, time_of(date));
    }

    /// Lets time pass as if all servers had been stopped: only the hosts' clocks move.
    pub fn skip(&self, seconds: Date) {
        self.memory.date_at_start.update(|date| date + seconds);
        for host in 0..self.world.hosts() {
            self.set_host_clock(host, self.right_date());
        }
    }

    /// Sets the store's clock to that of some host.
    pub async fn accept_clock(&self, on_loss: OnLoss) -> Result<Option<()>> {
        let host = self.dice.below(self.world.hosts());
        let Some(Gateway { front, ended }) = self.world.gateway(host) else {
            return Ok(None);
        };
        let accepted = (self.now(), date_of(self.world.host_clock(host)));
        let log = || self.memory.background.borrow_mut();
        log().clocks.accepted.push(accepted);
        log().clocks.jumps.push(accepted.1);
        self.log(format_args!(
            "the clock of host {host} is to be accepted: {accepted:?}"
        ));
        let outcome = tokio::select! {
            biased;
            () = ended => return Ok(None),
            outcome = in_time("accepting the clock", front.accept_clock(on_loss)) => outcome?,
        };
        // The store's clock has jumped at some time until now.
        log().clocks.jumps.push(accepted.1);
        match outcome {
            Ok(_) => self.count("clock_accepted"),
            Err(error) if error.needs_accept_loss() => {
                log().clocks.accepted.retain(|other| *other != accepted);
                self.count("clock_refused");
            }
            // The count of what the date would cost fails if a bucket's rules change under it.
            Err(error) if on_loss == OnLoss::Refuse => self.log(format_args!("{error}")),
            Err(error) => return self.excuse(&error.to_string()).map(|()| None),
        }
        Ok(Some(()))
    }

    /// Days pass, or one host's clock goes wrong or is corrected. The operator may then accept.
    pub async fn disturb_clocks(&self) -> Result<()> {
        let mut chance = 0.1;
        if self.dice.chance(0.55) {
            self.skip(self.dice.below(3 * DAY as usize) as Date);
            chance = 0.85;
        } else {
            let error = self.dice.pick(&[
                -400 * DAY,
                -3 * DAY,
                -DAY / 3,
                0,
                DAY / 3,
                5 * DAY,
                400 * DAY,
            ]);
            self.count(if error < 0 {
                "host_set_back"
            } else {
                "host_set_ahead"
            });
            self.set_host_clock(
                self.dice.below(self.world.hosts()),
                self.right_date() + error,
            );
        }
        if self.dice.chance(chance) {
            self.accept_clock(
                self.dice
                    .pick(&[OnLoss::Accept, OnLoss::Accept, OnLoss::Refuse]),
            )
            .await?;
        }
        Ok(())
    }
}
