//! One key as S3 defines it: what each call and each lifecycle rule may make of it.
//!
//! Each function gives all the states that may follow. A call that no state follows from cannot
//! have had its outcome there.

use std::collections::BTreeMap;

use super::history::{
    Action, Call, Condition, DAY, Date, ETag, Id, Labels, Listed, Mode, NULL, Outcome, Retention,
};
use super::settings::{Possible, Rule, Versioning};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    /// Absent until a client has been told.
    id: Option<Id>,
    /// Absent for a delete marker.
    etag: Option<ETag>,
    labels: Labels,
    /// Its retention is a default that no client has seen yet, and may end later.
    is_retained_longer: bool,
    created_min: Date,
    /// When it became noncurrent, at the earliest.
    replaced_min: Date,
    /// The most noncurrent versions that have been newer. A rule may go by any such count.
    newer_max: usize,
    /// It is noncurrent and was due, and no client has looked since.
    may_have_expired: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Upload {
    id: Option<Id>,
    labels: Labels,
    begun_min: Date,
    parts: BTreeMap<u32, ETag>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct State {
    lacks_bucket: bool,
    /// The newest first.
    versions: Vec<Version>,
    uploads: Vec<Upload>,
}

/// What a key is subject to at some time.
pub struct Surroundings {
    /// Its rules are those whose prefix the key has.
    pub settings: Possible,
    /// No lock has ended after this, and no period.
    pub now_max: Date,
    /// The lowest date that the store's clock has been set back to.
    pub set_back_min: Date,
    /// A DeleteBucket is under way, which aborts uploads before it can know that it will succeed.
    pub is_bucket_going: bool,
}

impl Surroundings {
    /// The end of a period, if it may have come. It is the first midnight after the days.
    fn period_end(&self, start: Date, days: Option<i64>) -> Option<Date> {
        let end = ((start + DAY - 1) / DAY + days?) * DAY;
        (end <= self.now_max).then_some(end)
    }

    fn rules_for(&self, version: &Version) -> impl Iterator<Item = &Rule> {
        let is_tagged = version.labels.is_tagged;
        self.settings
            .rules
            .iter()
            .filter(move |rule| is_tagged || !rule.needs_tag)
    }

    /// When a version has expired as the newest, if it may have.
    fn current_expiry(&self, version: &Version) -> Option<Date> {
        let rules = self.rules_for(version);
        rules
            .filter_map(|rule| self.period_end(version.created_min, rule.current_days))
            .min()
    }
}

impl Version {
    fn new(etag: Option<ETag>, created_min: Date) -> Self {
        Self {
            etag,
            created_min,
            replaced_min: Date::MAX / 2,
            ..Self::default()
        }
    }

    fn is_null(&self) -> bool {
        self.id.as_deref() == Some(NULL)
    }

    /// Takes `id` for its own, if that can be. A client has then seen that it is there.
    fn seen_as(&self, id: &Id) -> Option<Self> {
        let fits = self.id.as_ref().map_or(&**id != NULL, |own| own == id);
        fits.then(|| Self {
            id: Some(id.clone()),
            may_have_expired: false,
            ..self.clone()
        })
    }

    /// The end of its retention, unless the request gets past that.
    fn retained_until(&self, bypasses_governance: bool) -> Option<Date> {
        let retention = self.labels.retention?;
        (!bypasses_governance || retention.mode == Mode::Compliance).then_some(retention.until)
    }

    fn may_be_free(&self, bypasses_governance: bool, now_max: Date) -> bool {
        self.retained_until(bypasses_governance)
            .is_none_or(|until| until <= now_max)
    }

    fn may_be_retained(&self, bypasses_governance: bool, now_min: Date) -> bool {
        let until = self.retained_until(bypasses_governance);
        until.is_some_and(|until| self.is_retained_longer || until >= now_min)
    }
}

impl State {
    /// Notes which noncurrent versions the rules may have removed.
    pub fn age(&mut self, around: &Surroundings) {
        // A pass may go by a listing that is newer than what a client's listing has shown.
        let newest = self.versions.first().filter(|newest| newest.etag.is_some());
        let coming =
            usize::from(newest.is_some_and(|newest| around.current_expiry(newest).is_some()));
        for version in self.versions.iter_mut().skip(1) {
            let is_due = around.rules_for(version).any(|rule| {
                version.newer_max + coming >= rule.noncurrent_kept
                    && around
                        .period_end(version.replaced_min, rule.noncurrent_days)
                        .is_some()
            });
            let is_free = !version.labels.is_held && version.may_be_free(false, around.now_max);
            version.may_have_expired |= is_due && is_free;
        }
    }

    /// What one action of a rule on the newest version or on an upload may make of the key.
    pub fn expire(&self, around: &Surroundings) -> Vec<Self> {
        let mut next = Vec::new();
        for (index, upload) in self.uploads.iter().enumerate() {
            let is_due = |rule: &Rule| {
                around
                    .period_end(upload.begun_min, rule.upload_days)
                    .is_some()
            };
            if around.settings.rules.iter().any(is_due)
                || (around.is_bucket_going && self.versions.is_empty())
            {
                next.push(self.with(|state| drop(state.uploads.remove(index))));
            }
        }
        let Some((newest, older)) = self.versions.split_first() else {
            return next;
        };
        let due = around.current_expiry(newest);
        if newest.etag.is_none() {
            let is_due = due.is_some()
                || around
                    .rules_for(newest)
                    .any(|rule| rule.removes_lone_markers);
            if is_due && older.iter().all(|version| version.may_have_expired) {
                next.push(self.with(|state| state.versions.clear()));
            }
        } else if let Some(due) = due {
            let marker = Version::new(None, due.min(around.set_back_min));
            let versionings = around.settings.versionings.iter();
            next.extend(versionings.filter_map(|&versioning| self.add(marker.clone(), versioning)));
        }
        next
    }

    /// Whether the rules have nothing left to do.
    pub fn has_nothing_due(&self, around: &Surroundings, uploads_may_stay: bool) -> bool {
        let mut state = self.clone();
        state.uploads.retain(|_| !uploads_may_stay);
        for (newer, version) in state.versions.iter_mut().skip(1).enumerate() {
            version.newer_max = newer;
            version.may_have_expired = false;
        }
        state.age(around);
        state.expire(around).is_empty()
            && !state
                .versions
                .iter()
                .any(|version| version.may_have_expired)
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut state = self.clone();
        change(&mut state);
        state
    }

    fn current(&self) -> Option<&Version> {
        self.versions.first().filter(|newest| newest.etag.is_some())
    }

    /// `None` if the version cannot have its id, or the key cannot be in such a bucket.
    fn add(&self, mut version: Version, versioning: Versioning) -> Option<Self> {
        let mut state = self.clone();
        if versioning == Versioning::Enabled {
            // Listings go by the order of ids, so the newest must have the least.
            let newest = self.versions.first().filter(|newest| !newest.is_null());
            let ids = version
                .id
                .as_ref()
                .zip(newest.and_then(|newest| newest.id.as_ref()));
            if version.is_null() || ids.is_some_and(|(new, old)| new >= old) {
                return None;
            }
        } else {
            version.id.get_or_insert_with(|| NULL.into());
            let has_history = self
                .versions
                .iter()
                .any(|old| !old.is_null() || old.etag.is_none());
            if !version.is_null() || (versioning == Versioning::Never && has_history) {
                return None;
            }
            state.versions.retain(|old| !old.is_null());
        }
        for (newer, old) in state.versions.iter_mut().enumerate() {
            old.replaced_min = old.replaced_min.min(version.created_min);
            old.newer_max = old.newer_max.max(newer);
        }
        if version.etag.is_some() || versioning != Versioning::Never {
            state.versions.insert(0, version);
        }
        Some(state)
    }

    /// Any version that may have expired may be the next to be the newest.
    fn remove(mut self, index: usize) -> Vec<Self> {
        let mut next = Vec::new();
        self.versions.remove(index);
        while let Some(newest) = self.versions.first_mut() {
            let may_have_expired = std::mem::take(&mut newest.may_have_expired);
            // A delete marker keeps its record, so a pass that has found it due may still remove it.
            if newest.etag.is_some() {
                newest.replaced_min = Date::MAX / 2;
                newest.newer_max = 0;
            }
            if !may_have_expired {
                break;
            }
            next.push(self.clone());
            self.versions.remove(0);
        }
        next.push(self);
        next
    }

    /// Each place that the version `id` may have, if any, and the state in which it has that.
    fn find(&self, id: &Id) -> Vec<(Self, Option<usize>)> {
        let known = self
            .versions
            .iter()
            .position(|version| version.id.as_ref() == Some(id));
        let mut found = Vec::new();
        for (index, version) in self.versions.iter().enumerate() {
            if let Some(seen) = version
                .seen_as(id)
                .filter(|_| known.is_none_or(|known| known == index))
            {
                found.push((self.with(|state| state.versions[index] = seen), Some(index)));
            }
        }
        match known {
            None => found.push((self.clone(), None)),
            Some(index) if self.versions[index].may_have_expired => {
                found.push((self.with(|state| drop(state.versions.remove(index))), None));
            }
            Some(_) => {}
        }
        found
    }

    /// The states in which `call` may leave the key, if it takes effect now.
    pub fn apply(&self, call: &Call, around: &Surroundings) -> Vec<Self> {
        let mut step = Step {
            call,
            around,
            next: Vec::new(),
        };
        step.take(self);
        step.next
    }
}

/// Each way in which `versions` can be what a listing has shown.
fn as_listed(versions: &[Version], listed: &[Listed]) -> Vec<Vec<Version>> {
    let Some((first, rest)) = versions.split_first() else {
        return Vec::from_iter(listed.is_empty().then(Vec::new));
    };
    let mut ways = Vec::new();
    if let Some(((id, etag), others)) = listed.split_first()
        && let Some(seen) = first.seen_as(id).filter(|seen| seen.etag == *etag)
    {
        ways = as_listed(rest, others);
        ways.iter_mut().for_each(|way| way.insert(0, seen.clone()));
    }
    if first.may_have_expired {
        ways.extend(as_listed(rest, listed));
    }
    ways
}

/// Gathers the states that agree with the outcome of one call.
struct Step<'a> {
    call: &'a Call,
    around: &'a Surroundings,
    next: Vec<State>,
}

impl Step<'_> {
    fn may_refuse(&mut self, state: &State, code: &str) {
        if matches!(&self.call.outcome, Outcome::Refused(given) if given == code) {
            self.next.push(state.clone());
        }
    }

    fn may_succeed(&mut self, states: impl IntoIterator<Item = State>) {
        if !matches!(self.call.outcome, Outcome::Refused(_)) {
            self.next.extend(states);
        }
    }

    fn made_id(&self) -> Option<Id> {
        match &self.call.outcome {
            Outcome::Made(id) => Some(id.clone()),
            _ => None,
        }
    }

    fn take(&mut self, state: &State) {
        if self.call.window.saw_clock_jump {
            // The date of a retention may have passed.
            self.may_refuse(state, "InvalidArgument");
        }
        let call = self.call;
        match &call.action {
            Action::CreateBucket => {
                self.may_succeed([state.with(|state| state.lacks_bucket = false)])
            }
            Action::List => self.list(state),
            _ if state.lacks_bucket => self.may_refuse(state, "NoSuchBucket"),
            Action::DeleteBucket if state.versions.is_empty() => {
                self.may_succeed([State {
                    lacks_bucket: true,
                    ..State::default()
                }]);
            }
            Action::DeleteBucket => self.may_refuse(state, "BucketNotEmpty"),
            Action::Add {
                etag,
                labels,
                condition,
            } => match (condition, state.current()) {
                (Condition::IfMatch(_), None) => self.may_refuse(state, "NoSuchKey"),
                (Condition::IfMatch(wanted), Some(current))
                    if current.etag.as_ref() != Some(wanted) =>
                {
                    self.may_refuse(state, "PreconditionFailed");
                }
                (Condition::IfAbsent, Some(_)) => self.may_refuse(state, "PreconditionFailed"),
                _ => self.add(state, etag.clone(), *labels),
            },
            Action::Remove {
                id,
                bypasses_governance,
            } => self.remove(state, id, *bypasses_governance),
            Action::Read { id, if_match } => {
                for (state, index) in self.objects(state, id) {
                    self.read(state, index, if_match);
                }
            }
            Action::Retain {
                id,
                retention,
                bypasses_governance,
            } => {
                for (state, index) in self.objects(state, id) {
                    self.retain(state, index, *retention, *bypasses_governance);
                }
            }
            Action::Hold { id, is_on } => self.label(state, id, |labels| labels.is_held = *is_on),
            Action::Tag { id, is_on } => self.label(state, id, |labels| labels.is_tagged = *is_on),
            Action::Begin { labels } => {
                let upload = Upload {
                    id: self.made_id(),
                    labels: *labels,
                    begun_min: call.window.later_min,
                    parts: BTreeMap::new(),
                };
                self.may_succeed([state.with(|state| {
                    state.uploads.push(upload);
                    state.uploads.sort();
                })]);
            }
            Action::AddPart { upload, .. }
            | Action::Complete { upload, .. }
            | Action::Abort { upload }
            | Action::ListParts { upload } => {
                match state
                    .uploads
                    .iter()
                    .position(|other| other.id.as_ref() == Some(upload))
                {
                    Some(index) => self.use_upload(state.clone(), index),
                    None => self.miss_upload(state),
                }
            }
        }
    }

    fn add(&mut self, state: &State, etag: Option<ETag>, labels: Labels) {
        let now = self.call.window.later_min;
        let settings = &self.around.settings;
        for default in &settings.default_retentions {
            let mut version = Version {
                id: self.made_id(),
                labels,
                ..Version::new(etag.clone(), now)
            };
            if let Some((mode, days)) =
                default.filter(|_| etag.is_some() && labels.retention.is_none())
            {
                version.labels.retention = Some(Retention {
                    mode,
                    until: now + days * DAY,
                });
                version.is_retained_longer = true;
            }
            let versionings = settings.versionings.iter();
            self.may_succeed(
                versionings.filter_map(|&versioning| state.add(version.clone(), versioning)),
            );
        }
    }

    fn remove(&mut self, state: &State, id: &Id, bypasses_governance: bool) {
        for (state, index) in state.find(id) {
            let Some(index) = index else {
                self.may_succeed([state]);
                continue;
            };
            let version = &state.versions[index];
            let is_held = version.labels.is_held;
            if is_held || version.may_be_retained(bypasses_governance, self.call.window.earlier_min)
            {
                self.may_refuse(&state, "AccessDenied");
            }
            if !is_held && version.may_be_free(bypasses_governance, self.around.now_max) {
                self.may_succeed(state.remove(index));
            }
        }
    }

    /// Like [`State::find`], for a call that is refused unless it finds an object.
    fn objects(&mut self, state: &State, id: &Option<Id>) -> Vec<(State, usize)> {
        let Some(id) = id else {
            if state.current().is_none() {
                self.may_refuse(state, "NoSuchKey");
            }
            return Vec::from_iter(state.current().map(|_| (state.clone(), 0)));
        };
        let mut objects = Vec::new();
        for (state, index) in state.find(id) {
            match index {
                None => self.may_refuse(&state, "NoSuchVersion"),
                Some(index) if state.versions[index].etag.is_none() => {
                    self.may_refuse(&state, "MethodNotAllowed")
                }
                Some(index) => objects.push((state, index)),
            }
        }
        objects
    }

    fn read(&mut self, mut state: State, index: usize, if_match: &Option<ETag>) {
        let version = &mut state.versions[index];
        if if_match.is_some() && *if_match != version.etag {
            return self.may_refuse(&state, "PreconditionFailed");
        }
        if let Outcome::Found { id, etag, labels } = &self.call.outcome {
            if let Some((own, shown)) = version.labels.retention.as_mut().zip(labels.retention)
                && std::mem::take(&mut version.is_retained_longer)
            {
                own.until = own.until.max(shown.until);
            }
            let is_same = version.etag.as_ref() == Some(etag) && version.labels == *labels;
            match version.seen_as(id).filter(|_| is_same) {
                Some(seen) => *version = seen,
                None => return,
            }
        }
        self.may_succeed([state]);
    }

    fn retain(
        &mut self,
        mut state: State,
        index: usize,
        new: Option<Retention>,
        bypasses_governance: bool,
    ) {
        let version = &state.versions[index];
        let both = new
            .zip(version.labels.retention)
            .filter(|(new, old)| new.mode == old.mode);
        let extends =
            both.is_some_and(|(new, old)| new.until > old.until && !version.is_retained_longer);
        if !extends && version.may_be_retained(bypasses_governance, self.call.window.earlier_min) {
            self.may_refuse(&state, "AccessDenied");
        }
        if both.is_some_and(|(new, old)| new.until >= old.until)
            || version.may_be_free(bypasses_governance, self.around.now_max)
        {
            state.versions[index].labels.retention = new;
            state.versions[index].is_retained_longer = false;
            self.may_succeed([state]);
        }
    }

    fn label(&mut self, state: &State, id: &Option<Id>, change: impl Fn(&mut Labels)) {
        for (mut state, index) in self.objects(state, id) {
            change(&mut state.versions[index].labels);
            self.may_succeed([state]);
        }
    }

    fn use_upload(&mut self, mut state: State, index: usize) {
        let call = self.call;
        let stored = &mut state.uploads[index].parts;
        match (&call.action, &call.outcome) {
            (Action::AddPart { number, etag, .. }, _) => drop(stored.insert(*number, etag.clone())),
            (Action::Complete { parts, etag, .. }, _) => {
                if parts
                    .iter()
                    .any(|(number, etag)| stored.get(number) != Some(etag))
                {
                    return self.may_refuse(&state, "InvalidPart");
                }
                let labels = state.uploads.remove(index).labels;
                return self.add(&state, Some(etag.clone()), labels);
            }
            (Action::Abort { .. }, _) => drop(state.uploads.remove(index)),
            (_, Outcome::Parts(listed)) if Vec::from_iter(stored.clone()) == *listed => {}
            _ => return,
        }
        self.may_succeed([state]);
    }

    /// A call looks for its upload first and for the parts later, when they may have begun to go.
    fn miss_upload(&mut self, state: &State) {
        self.may_refuse(state, "NoSuchUpload");
        let call = self.call;
        match &call.action {
            Action::ListParts { .. } => self.may_succeed([state.clone()]),
            Action::Complete { etag, .. } => {
                self.may_refuse(state, "InvalidPart");
                // A client that asks again is told of the version that it has made.
                let is_made = |current: &&Version| current.etag.as_ref() == Some(etag);
                let made = state.current().filter(is_made).zip(self.made_id());
                let seen = made.and_then(|(current, id)| current.seen_as(&id));
                self.may_succeed(seen.map(|seen| state.with(|state| state.versions[0] = seen)));
            }
            _ => {}
        }
    }

    /// A listing looks for its bucket first, so it may be empty in place of being refused.
    fn list(&mut self, state: &State) {
        match &self.call.outcome {
            Outcome::Current(etag)
                if state.current().and_then(|current| current.etag.as_ref()) == etag.as_ref() =>
            {
                self.next.push(state.clone());
            }
            Outcome::Versions(listed) => {
                let ways = as_listed(&state.versions, listed).into_iter();
                self.next
                    .extend(ways.map(|versions| state.with(|state| state.versions = versions)));
            }
            // Clients use no upload that they were not told of, so those need no ids.
            Outcome::Uploads(ids) => {
                let mut known = state.uploads.iter().filter_map(|upload| upload.id.as_ref());
                if ids.len() == state.uploads.len() && known.all(|id| ids.contains(id)) {
                    self.next.push(state.clone());
                }
            }
            _ if state.lacks_bucket => self.may_refuse(state, "NoSuchBucket"),
            _ => {}
        }
    }
}
