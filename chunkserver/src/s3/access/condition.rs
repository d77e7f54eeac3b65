//! The conditions of a policy's statement.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::action::{Action, Actions};
use super::caller::Caller;
use super::json::Json;

/// What conditions can ask about a request, beside its caller.
#[derive(Default)]
pub(super) struct Details {
    pub prefix: String,
    pub delimiter: Option<String>,
    pub acl: Option<String>,
    pub encryption: Option<String>,
    pub client_algorithm: Option<String>,
    /// The headers that count are those of CreateMultipartUpload, which has been judged by them.
    pub continues_upload: bool,
}

/// What a condition is about. S3 calls it the condition's key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    SourceIp,
    SecureTransport,
    Prefix,
    Delimiter,
    Acl,
    Encryption,
    /// That of the encryption key that a client sends.
    ClientAlgorithm,
}

const SUBJECTS: [(&str, Subject); 7] = [
    ("aws:SourceIp", Subject::SourceIp),
    ("aws:SecureTransport", Subject::SecureTransport),
    ("s3:prefix", Subject::Prefix),
    ("s3:delimiter", Subject::Delimiter),
    ("s3:x-amz-acl", Subject::Acl),
    ("s3:x-amz-server-side-encryption", Subject::Encryption),
    (
        "s3:x-amz-server-side-encryption-customer-algorithm",
        Subject::ClientAlgorithm,
    ),
];

enum Test {
    Within(Vec<IpNet>),
    HasTls(bool),
    IsAbsent(bool),
    Equals(Vec<String>),
    Like(Vec<WildMatch>),
}

pub(super) struct Condition {
    subject: Subject,
    test: Test,
    is_negated: bool,
    holds_if_absent: bool,
}

impl Subject {
    fn named(name: &str) -> Result<Self, String> {
        let mut subjects = SUBJECTS.into_iter();
        let found = subjects.find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, subject)| subject).ok_or_else(|| {
            let known = SUBJECTS.map(|(known, _)| known).join(", ");
            format!("the condition key {name:?} is not supported; there are {known}")
        })
    }

    fn applies_to(self, action: Action) -> bool {
        match self {
            Self::SourceIp | Self::SecureTransport => true,
            Self::Prefix | Self::Delimiter => action.is_listing(),
            Self::Acl => matches!(
                action,
                Action::PutObject | Action::PutObjectAcl | Action::PutObjectVersionAcl
            ),
            Self::Encryption | Self::ClientAlgorithm => action == Action::PutObject,
        }
    }

    fn text(self, details: &Details) -> Option<&str> {
        match self {
            Self::SourceIp | Self::SecureTransport => None,
            Self::Prefix => Some(&details.prefix),
            Self::Delimiter => details.delimiter.as_deref(),
            Self::Acl => details.acl.as_deref(),
            Self::Encryption => details.encryption.as_deref(),
            Self::ClientAlgorithm => details.client_algorithm.as_deref(),
        }
    }
}

fn parse_network(text: &str) -> Result<IpNet, String> {
    let single = |_| text.parse::<IpAddr>().map(IpNet::from);
    let network = text.parse::<IpNet>().or_else(single);
    network.map_err(|_| format!("{text:?} is not an address, or a range such as 192.0.2.0/24"))
}

fn parse_flag(values: &[String]) -> Result<bool, String> {
    match values {
        [value] => value.to_ascii_lowercase().parse().ok(),
        _ => None,
    }
    .ok_or_else(|| format!("{values:?} must be either true or false"))
}

impl Condition {
    /// Reads the `Condition` of a statement that has these actions.
    pub fn parse_all(json: Json, actions: Actions) -> Result<Vec<Self>, String> {
        let mut conditions = Vec::new();
        for (operator, tests) in json.into_fields("Condition")? {
            for (name, values) in tests.into_fields(&operator)? {
                let condition = Self::parse(&operator, &name, values)?;
                if !actions.has_any(|action| condition.subject.applies_to(action)) {
                    return Err(format!("{name} applies to none of the actions"));
                }
                conditions.push(condition);
            }
        }
        Ok(conditions)
    }

    fn parse(operator: &str, name: &str, values: Json) -> Result<Self, String> {
        let subject = Subject::named(name)?;
        let values = values.into_texts(name)?;
        let if_exists = operator.strip_suffix("IfExists");
        let is_text = !matches!(subject, Subject::SourceIp | Subject::SecureTransport);
        let test = match if_exists.unwrap_or(operator) {
            "IpAddress" | "NotIpAddress" if subject == Subject::SourceIp => {
                let networks = values.iter().map(|text| parse_network(text));
                Test::Within(networks.collect::<Result<_, _>>()?)
            }
            "Bool" if subject == Subject::SecureTransport => Test::HasTls(parse_flag(&values)?),
            "Null" if is_text && if_exists.is_none() => Test::IsAbsent(parse_flag(&values)?),
            "StringEquals" | "StringNotEquals" if is_text => Test::Equals(values),
            "StringLike" | "StringNotLike" if is_text => {
                Test::Like(values.iter().map(|text| WildMatch::new(text)).collect())
            }
            _ => {
                return Err(format!(
                    "the operator {operator:?} is not supported for {name}"
                ));
            }
        };
        Ok(Self {
            subject,
            test,
            is_negated: operator.contains("Not"),
            holds_if_absent: if_exists.is_some(),
        })
    }

    /// `None` if an earlier request of the same upload has settled the matter.
    pub fn holds(&self, action: Action, caller: &Caller, details: &Details) -> Option<bool> {
        let applies = self.subject.applies_to(action);
        let is_of_header = matches!(
            self.subject,
            Subject::Acl | Subject::Encryption | Subject::ClientAlgorithm
        );
        if applies && is_of_header && details.continues_upload {
            return None;
        }
        let text = self.subject.text(details).filter(|_| applies);
        let passes = match (&self.test, text) {
            (Test::Within(networks), _) => {
                let address = caller.address.to_canonical();
                networks.iter().any(|network| network.contains(&address))
            }
            (Test::HasTls(wanted), _) => caller.has_tls == *wanted,
            (Test::IsAbsent(wanted), text) => text.is_none_or(str::is_empty) == *wanted,
            (_, None) => return Some(self.holds_if_absent || self.is_negated),
            (Test::Equals(values), Some(text)) => values.iter().any(|value| value == text),
            (Test::Like(patterns), Some(text)) => patterns.iter().any(|like| like.matches(text)),
        };
        Some(passes != self.is_negated)
    }
}
