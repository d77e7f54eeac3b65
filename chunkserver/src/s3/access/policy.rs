//! A bucket's policy: reading it, and finding the statements that apply to a request.
//!
//! Whatever is not evaluated is refused, and so is a statement that could never apply. Either
//! would leave an admin believing in a protection that is not there.

use wildmatch::WildMatch;

use super::action::{Action, Actions, Grantee, Scope};
use super::caller::Caller;
use super::condition::{Condition, Details};
use super::json::{Fields, Json, check_all_taken};

const VERSIONS: [&str; 2] = ["2012-10-17", "2008-10-17"];
const KEY_ARN: &str = "arn:aws:iam:::user/";
const BUCKET_ARN: &str = "arn:aws:s3:::";

/// It does not hold its bucket's name, so it can say nothing about another bucket.
pub(in crate::s3) struct Policy {
    statements: Vec<Statement>,
}

/// What an action is asked for, within one bucket.
#[derive(Clone, Copy)]
pub(super) enum Resource<'a> {
    Bucket,
    Object(&'a str),
    /// One of the objects that the request's body will name.
    SomeObject,
}

/// One action that a request wants to do.
pub(super) struct Question<'a> {
    pub caller: &'a Caller,
    pub details: &'a Details,
    pub action: Action,
    pub resource: Resource<'a>,
}

struct Statement {
    allows: bool,
    principals: Principals,
    actions: Actions,
    resources: Resources,
    conditions: Vec<Condition>,
}

enum Principals {
    Everyone,
    /// The keys with these names.
    Keys(Vec<String>),
    /// Unsigned requests, and the keys with other names.
    AllBut(Vec<String>),
}

#[derive(Default)]
struct Resources {
    has_bucket: bool,
    keys: Vec<WildMatch>,
    is_negated: bool,
}

impl Policy {
    pub fn parse(bucket: &str, text: &str) -> Result<Self, String> {
        let json: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut fields = json.into_fields("the policy")?;
        if let Some(version) = fields.remove("Version")
            && !VERSIONS.contains(&&*version.into_text("Version")?)
        {
            return Err(format!("Version must be {}", VERSIONS[0]));
        }
        fields.remove("Id");
        let listed = fields.remove("Statement");
        check_all_taken(&fields)?;
        let listed = listed.ok_or("there is no Statement")?;
        let numbered = listed.into_list("Statement")?.into_iter().zip(1..);
        let statements = numbered.map(|(json, number)| {
            Statement::parse(bucket, json).map_err(|cause| format!("statement {number}: {cause}"))
        });
        Ok(Self {
            statements: statements.collect::<Result<_, _>>()?,
        })
    }

    /// Whether it allows anything to everyone. A condition on the address makes no exception,
    /// because behind a load balancer everyone has the same one.
    pub fn is_public(&self) -> bool {
        self.statements.iter().any(Statement::is_public)
    }

    pub fn key_names(&self) -> impl Iterator<Item = &String> {
        self.statements
            .iter()
            .flat_map(|statement| match &statement.principals {
                Principals::Everyone => &[],
                Principals::Keys(names) | Principals::AllBut(names) => &names[..],
            })
    }

    pub(super) fn allows(&self, question: &Question<'_>, is_public_blocked: bool) -> bool {
        let is_blocked = |statement: &Statement| is_public_blocked && statement.is_public();
        self.statements.iter().any(|statement| {
            statement.allows && !is_blocked(statement) && statement.applies_to(question)
        })
    }

    /// The number of the first statement that denies it.
    pub(super) fn denial(&self, question: &Question<'_>) -> Option<usize> {
        let denies = |statement: &Statement| !statement.allows && statement.applies_to(question);
        Some(self.statements.iter().position(denies)? + 1)
    }
}

/// Takes out the element `name`, or else its negation. Says whether it was the negation.
fn take_either(fields: &mut Fields, name: &str) -> Result<(Json, bool), String> {
    match (fields.remove(name), fields.remove(&format!("Not{name}"))) {
        (Some(json), None) => Ok((json, false)),
        (None, Some(json)) => Ok((json, true)),
        _ => Err(format!("it needs either {name} or Not{name}")),
    }
}

impl Statement {
    fn parse(bucket: &str, json: Json) -> Result<Self, String> {
        let mut fields = json.into_fields("it")?;
        fields.remove("Sid");
        let effect = fields.remove("Effect");
        let principals = take_either(&mut fields, "Principal");
        let actions = take_either(&mut fields, "Action");
        let resources = take_either(&mut fields, "Resource");
        let conditions = fields.remove("Condition");
        check_all_taken(&fields)?;

        let allows = match effect {
            Some(Json::Text(effect)) if effect == "Allow" => true,
            Some(Json::Text(effect)) if effect == "Deny" => false,
            _ => return Err("Effect must be Allow or Deny".into()),
        };
        let principals = Principals::parse(principals?, allows)?;
        let actions = parse_actions(actions?, allows)?;
        let resources = Resources::parse(resources?, bucket)?;
        if !actions.has_any(|action| resources.may_match(action.scope())) {
            return Err(format!(
                "no action applies to any of its resources; actions on the bucket need \
                 {BUCKET_ARN}{bucket}, and those on objects {BUCKET_ARN}{bucket}/*"
            ));
        }
        let conditions = conditions.map(|json| Condition::parse_all(json, actions));
        Ok(Self {
            allows,
            principals,
            actions,
            resources,
            conditions: conditions.transpose()?.unwrap_or_default(),
        })
    }

    fn is_public(&self) -> bool {
        self.allows && matches!(self.principals, Principals::Everyone)
    }

    /// What is settled by another request, or not yet known, counts in the caller's favor.
    fn applies_to(&self, question: &Question<'_>) -> bool {
        let holds = |condition: &Condition| {
            let holds = condition.holds(question.action, question.caller, question.details);
            holds.unwrap_or(self.allows)
        };
        self.actions.contains(question.action)
            && self.principals.include(question.caller)
            && (self.resources.include(question.resource)).unwrap_or(self.allows)
            && self.conditions.iter().all(holds)
    }
}

fn parse_actions((json, is_negated): (Json, bool), allows: bool) -> Result<Actions, String> {
    let mut named = Vec::new();
    for text in json.into_texts("Action")? {
        let pattern = WildMatch::new_case_insensitive(&text);
        let matched = Actions::such_that(|action| pattern.matches(action.name()));
        if !matched.has_any(|_| true) {
            return Err(format!("the action {text:?} is not supported"));
        }
        if allows && !is_negated && !matched.has_any(|action| action.grantee() != Grantee::Nobody) {
            return Err(format!(
                "a policy cannot allow {text:?}; only a key's role gives that"
            ));
        }
        named.push(matched);
    }
    let is_named = |action| named.iter().any(|matched| matched.contains(action));
    Ok(Actions::such_that(|action| is_named(action) != is_negated))
}

impl Principals {
    fn parse((json, is_negated): (Json, bool), allows: bool) -> Result<Self, String> {
        let texts = match json {
            Json::Object(mut fields) => {
                let listed = fields.remove("AWS");
                check_all_taken(&fields)?;
                listed.ok_or("Principal is empty")?.into_texts("AWS")?
            }
            json => json.into_texts("Principal")?,
        };
        let named = texts.iter().filter(|text| *text != "*");
        let names = named.map(|text| key_name(text));
        let names: Vec<_> = names.collect::<Result<_, _>>()?;
        let has_everyone = names.len() < texts.len();
        match is_negated {
            false if has_everyone => Ok(Self::Everyone),
            false => Ok(Self::Keys(names)),
            true if allows || has_everyone => {
                Err("NotPrincipal needs the effect Deny, and the names of keys".into())
            }
            true => Ok(Self::AllBut(names)),
        }
    }

    fn include(&self, caller: &Caller) -> bool {
        let is_among =
            |names: &[String]| (caller.key.as_ref()).is_some_and(|key| names.contains(&key.name));
        match self {
            Self::Everyone => true,
            Self::Keys(names) => is_among(names),
            Self::AllBut(names) => !is_among(names),
        }
    }
}

fn key_name(principal: &str) -> Result<String, String> {
    match principal.strip_prefix(KEY_ARN) {
        Some(name) if !name.is_empty() && !name.contains(['*', '?', '/']) => Ok(name.into()),
        _ => Err(format!(
            "the principal {principal:?} is not supported; write \"*\", or {KEY_ARN}NAME with the \
             name of one key"
        )),
    }
}

impl Resources {
    fn parse((json, is_negated): (Json, bool), bucket: &str) -> Result<Self, String> {
        let mut resources = Self {
            is_negated,
            ..Self::default()
        };
        let own = format!("{BUCKET_ARN}{bucket}");
        for text in json.into_texts("Resource")? {
            let rest = text.strip_prefix(&own);
            match rest.and_then(|rest| rest.strip_prefix('/')) {
                Some(pattern) if !pattern.is_empty() => {
                    resources.keys.push(WildMatch::new(pattern));
                }
                _ if text == own => resources.has_bucket = true,
                _ => {
                    return Err(format!(
                        "the resource {text:?} must be {own}, or {own}/ and a pattern of keys"
                    ));
                }
            }
        }
        Ok(resources)
    }

    fn may_match(&self, scope: Scope) -> bool {
        match scope {
            Scope::Service => false,
            Scope::Bucket => self.has_bucket != self.is_negated,
            Scope::Object => self.is_negated || !self.keys.is_empty(),
        }
    }

    /// `None` if that depends on a key that is not yet known.
    fn include(&self, resource: Resource<'_>) -> Option<bool> {
        match resource {
            Resource::Bucket => Some(self.may_match(Scope::Bucket)),
            Resource::Object(key) => {
                Some(self.keys.iter().any(|pattern| pattern.matches(key)) != self.is_negated)
            }
            Resource::SomeObject if self.may_match(Scope::Object) => None,
            Resource::SomeObject => Some(false),
        }
    }
}
