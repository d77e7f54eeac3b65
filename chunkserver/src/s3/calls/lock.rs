//! Object lock: a bucket's default, and the retention and the legal hold of a version.

use s3s::dto::{self, Timestamp, TimestampFormat};

use super::Call;
use crate::s3::access::Action;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::{DefaultRetention, Settings, Versioning};
use crate::s3::model::names::ObjectName;
use crate::s3::model::record::{DAY, Micros, SECOND, micros_of, timestamp};
use crate::s3::model::version::{Mode, Retention, Version};

const YEARS_MAX: i32 = 100;
/// As far as the clock of a client may be behind.
pub(super) const SKEW: Micros = 900 * SECOND;
/// The `retention_max` of a key that has none, in a bucket without a default retention.
const RETENTION_MAX_DEFAULT: Micros = 130 * DAY;

const RETENTION_RULE: &str =
    "a retention needs a mode, GOVERNANCE or COMPLIANCE, and a retain-until date";

pub(super) fn hold_name(is_on: bool) -> &'static str {
    if is_on { "ON" } else { "OFF" }
}

fn parse_hold(name: &str) -> Option<bool> {
    [true, false]
        .into_iter()
        .find(|&is_on| hold_name(is_on) == name)
}

fn retention(call: &Call, mode: Mode, until: Timestamp) -> Result<Retention> {
    let until = micros_of(until);
    require!(
        until > call.now().host,
        InvalidArgument,
        "the retain-until date must be in the future"
    );
    Ok(Retention { mode, until })
}

/// The strongest and longest retention that a caller below `admin` may ask for. Nobody can remove
/// a compliance lock, so without a limit a stolen key could fill the pool for ever.
fn retention_limit(call: &Call, settings: &Settings) -> Retention {
    let now = call.now().later;
    let default = settings.default_retention.map(|default| default.from(now));
    let up_to = |until| Retention {
        mode: Mode::Compliance,
        until,
    };
    let key = call.caller.key.as_ref();
    match (key.and_then(|key| key.retention_max), default) {
        (Some(period), _) => {
            let period = Micros::try_from(period.as_micros()).unwrap_or(Micros::MAX);
            let least = default.map_or(now, |default| default.until);
            up_to(now.saturating_add(period).max(least))
        }
        (None, Some(default)) => Retention {
            mode: default.mode,
            until: default.until + DAY,
        },
        (None, None) => up_to(now + RETENTION_MAX_DEFAULT),
    }
}

pub(super) fn check_may_retain(call: &Call, settings: &Settings, wanted: Retention) -> Result<()> {
    if call.permission.role() == KeyRole::Admin {
        return Ok(());
    }
    let limit = retention_limit(call, settings);
    require!(
        wanted.mode <= limit.mode && wanted.until <= limit.until.saturating_add(SKEW),
        AccessDenied,
        "this key may lock for at most {} days in this bucket{}; to allow more, use a key \
         with a longer retention_max",
        (limit.until - call.now().later + DAY / 2) / DAY,
        if limit.mode == Mode::Governance {
            ", and only in GOVERNANCE mode"
        } else {
            ""
        }
    );
    Ok(())
}

impl Call {
    /// Whether the request asks to bypass governance retention, and may.
    pub async fn bypasses_governance(&self, name: &ObjectName) -> bool {
        let header = self.header("x-amz-bypass-governance-retention");
        let asks = header.is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let action = Action::BypassGovernanceRetention;
        asks && (self
            .permission
            .judge_object(action, KeyRole::Admin, name)
            .await)
            .is_ok()
    }
}

/// A version with nothing but the locks that the headers of a request name.
pub(super) fn of_headers(call: &Call) -> Result<Version> {
    let [mode, until, hold] = ["mode", "retain-until-date", "legal-hold"]
        .map(|name| call.header(&format!("x-amz-object-lock-{name}")));
    let mut version = Version::default();
    if let Some(name) = hold {
        let refusal = || refusal!(InvalidArgument, "a legal hold is ON or OFF");
        version.legal_hold = Some(parse_hold(name).ok_or_else(refusal)?);
    }
    if mode.or(until).is_some() {
        let until = until.and_then(|text| Timestamp::parse(TimestampFormat::DateTime, text).ok());
        let both = mode.and_then(Mode::parse).zip(until);
        let (mode, until) = both.ok_or_else(|| refusal!(InvalidArgument, "{RETENTION_RULE}"))?;
        version.retention = Some(retention(call, mode, until)?);
    }
    Ok(version)
}

/// Gives a new version the locks that the headers of its request ask for.
pub(super) fn apply_headers(call: &Call, settings: &Settings, version: &mut Version) -> Result<()> {
    let asked = of_headers(call)?;
    if asked.retention.is_some() || asked.legal_hold.is_some() {
        settings.check_has_lock()?;
    }
    version.legal_hold = asked.legal_hold;
    version.retention = asked.retention;
    let Some(retention) = asked.retention else {
        return Ok(());
    };
    check_may_retain(call, settings, retention)?;
    if let Some(default) = settings.default_retention
        && !retention.is_at_least(default.from(call.now().host - SKEW))
    {
        let action = "a retention that is weaker than the bucket's default";
        call.check_role(KeyRole::Admin, action)?;
    }
    Ok(())
}

/// An upload may take so long that the retention which it asked for falls behind the default.
pub(super) fn keep_up_with_default(call: &Call, settings: &Settings, version: &mut Version) {
    if let Some((retention, default)) = version.retention.as_mut().zip(settings.default_retention)
        && call.permission.role() < KeyRole::Admin
    {
        let least = default.from(call.now().later - SKEW);
        *retention = Retention {
            mode: retention.mode.max(least.mode),
            until: retention.until.max(least.until),
        };
    }
}

pub(super) async fn get_object_lock_configuration(
    call: &mut Call,
    input: dto::GetObjectLockConfigurationInput,
) -> Result<dto::GetObjectLockConfigurationOutput> {
    let settings = call.settings(&input.bucket).await?;
    require!(
        settings.has_lock,
        ObjectLockConfigurationNotFoundError,
        "object lock is not enabled for this bucket"
    );
    let rule = |DefaultRetention { mode, days, years }| dto::ObjectLockRule {
        default_retention: Some(dto::DefaultRetention {
            days: (days > 0).then_some(days),
            mode: Some(dto::ObjectLockRetentionMode::from_static(mode.name())),
            years: (years > 0).then_some(years),
        }),
    };
    let enabled = dto::ObjectLockEnabled::from_static(dto::ObjectLockEnabled::ENABLED);
    Ok(dto::GetObjectLockConfigurationOutput {
        object_lock_configuration: Some(dto::ObjectLockConfiguration {
            object_lock_enabled: Some(enabled),
            rule: settings.default_retention.map(rule),
        }),
    })
}

fn default_retention(default: dto::DefaultRetention) -> Result<DefaultRetention> {
    let has_one_period = default.days.is_some() != default.years.is_some();
    let mode = default.mode.and_then(|mode| Mode::parse(mode.as_str()));
    let mode = mode.filter(|_| has_one_period).ok_or_else(|| {
        refusal!(
            MalformedXML,
            "a default retention has a mode, GOVERNANCE or COMPLIANCE, and either days or years"
        )
    })?;
    let days = default.days.unwrap_or(0);
    let years = default.years.unwrap_or(0);
    if !(1..=365 * YEARS_MAX).contains(&days) && !(1..=YEARS_MAX).contains(&years) {
        let message = format!("a default retention lasts from 1 day to {YEARS_MAX} years");
        let status = http::StatusCode::BAD_REQUEST;
        return Err(Refusal::custom(status, "InvalidRetentionPeriod", message));
    }
    Ok(DefaultRetention { mode, days, years })
}

pub(super) async fn put_object_lock_configuration(
    call: &mut Call,
    input: dto::PutObjectLockConfigurationInput,
) -> Result<dto::PutObjectLockConfigurationOutput> {
    let configuration = input.object_lock_configuration.unwrap_or_default();
    let is_enabled = configuration
        .object_lock_enabled
        .is_some_and(|status| status.as_str() == dto::ObjectLockEnabled::ENABLED);
    require!(
        is_enabled,
        MalformedXML,
        "ObjectLockEnabled must be Enabled; object lock cannot be turned off"
    );
    let default = configuration
        .rule
        .map(|rule| default_retention(rule.default_retention.unwrap_or_default()))
        .transpose()?;
    let change = |settings: &mut Settings| {
        require!(
            settings.versioning == Versioning::Enabled,
            InvalidBucketState,
            "object lock needs versioning to be enabled"
        );
        settings.has_lock = true;
        settings.default_retention = default;
        Ok(())
    };
    call.update_bucket(&input.bucket, change).await?;
    Ok(Default::default())
}

fn not_set(message: &str) -> Refusal {
    refusal!(NoSuchObjectLockConfiguration, "{message}")
}

async fn lockable(call: &Call, name: ObjectName, id: Option<String>) -> Result<Version> {
    let found = retrying!(call.find(&name, id.as_deref()).await)?;
    found.history.bucket.value.check_has_lock()?;
    Ok(found.stored.value)
}

pub(super) async fn get_object_retention(
    call: &mut Call,
    input: dto::GetObjectRetentionInput,
) -> Result<dto::GetObjectRetentionOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let version = lockable(call, name, input.version_id).await?;
    let unset = || not_set("the version has no retention");
    let Retention { mode, until } = version.retention.ok_or_else(unset)?;
    let mode = Some(dto::ObjectLockRetentionMode::from_static(mode.name()));
    Ok(dto::GetObjectRetentionOutput {
        retention: Some(dto::ObjectLockRetention {
            mode,
            retain_until_date: Some(timestamp(until)),
        }),
    })
}

pub(super) async fn put_object_retention(
    call: &mut Call,
    input: dto::PutObjectRetentionInput,
) -> Result<dto::PutObjectRetentionOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let wanted = input.retention.unwrap_or_default();
    call.settings(&name.bucket).await?.check_has_lock()?;
    let mode = wanted.mode.map(|mode| Mode::parse(mode.as_str()));
    let new = match (mode, wanted.retain_until_date) {
        (None, None) => None,
        (Some(Some(mode)), Some(until)) => Some(retention(call, mode, until)?),
        _ => return Err(refusal!(MalformedXML, "{RETENTION_RULE}")),
    };
    let bypasses_governance = call.bypasses_governance(&name).await;
    let change = |settings: &Settings, version: &mut Version| {
        settings.check_has_lock()?;
        if let Some(new) = new {
            check_may_retain(call, settings, new)?;
        }
        // Clients see the date to the millisecond, and may send that back.
        let is_extension = new
            .zip(version.retention)
            .is_some_and(|(new, old)| new.mode == old.mode && new.until >= old.until / 1000 * 1000);
        if !is_extension {
            version.check_not_retained(call.now().earlier, bypasses_governance)?;
        }
        version.retention = new;
        Ok(())
    };
    call.update(&name, input.version_id.as_deref(), change)
        .await?;
    Ok(Default::default())
}

pub(super) async fn get_object_legal_hold(
    call: &mut Call,
    input: dto::GetObjectLegalHoldInput,
) -> Result<dto::GetObjectLegalHoldOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let version = lockable(call, name, input.version_id).await?;
    let unset = || not_set("no legal hold has been set for the version");
    let hold = hold_name(version.legal_hold.ok_or_else(unset)?);
    let status = Some(dto::ObjectLockLegalHoldStatus::from_static(hold));
    Ok(dto::GetObjectLegalHoldOutput {
        legal_hold: Some(dto::ObjectLockLegalHold { status }),
    })
}

pub(super) async fn put_object_legal_hold(
    call: &mut Call,
    input: dto::PutObjectLegalHoldInput,
) -> Result<dto::PutObjectLegalHoldOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let is_on = input
        .legal_hold
        .and_then(|hold| parse_hold(hold.status?.as_str()));
    require!(
        is_on.is_some(),
        MalformedXML,
        "the status of a legal hold is ON or OFF"
    );
    let change = |settings: &Settings, version: &mut Version| {
        version.legal_hold = is_on;
        settings.check_has_lock()
    };
    call.update(&name, input.version_id.as_deref(), change)
        .await?;
    Ok(Default::default())
}
