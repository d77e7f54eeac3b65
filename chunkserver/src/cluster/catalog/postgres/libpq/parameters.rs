//! The parameters of a connection, from its string or else from the environment.
//!
//! An error names a parameter and never its value, which after a typing slip may be a password.

use std::collections::HashMap;
use std::env;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use self::Takes::{Anything, Nothing, OneOf};
use super::syntax;
use crate::api::invalid;
use crate::{Error, Result};

/// The values that are supported.
enum Takes {
    Anything,
    /// Separated by `, `.
    OneOf(&'static str),
    Nothing,
}

/// The keywords of libpq, each with its variable if it has one.
#[rustfmt::skip]
const KNOWN: &[(&str, &str, Takes)] = &[
    ("application_name", "PGAPPNAME", Anything),
    ("channel_binding", "PGCHANNELBINDING", OneOf("disable, prefer, require")),
    ("client_encoding", "PGCLIENTENCODING", OneOf("UTF8, UTF-8, utf8, utf-8, auto")),
    ("connect_timeout", "PGCONNECT_TIMEOUT", Anything),
    ("dbname", "PGDATABASE", Anything),
    ("fallback_application_name", "", Anything),
    ("gssdelegation", "PGGSSDELEGATION", OneOf("0")),
    ("gssencmode", "PGGSSENCMODE", OneOf("disable, prefer")),
    ("gsslib", "PGGSSLIB", Nothing),
    ("host", "PGHOST", Anything),
    ("hostaddr", "PGHOSTADDR", Anything),
    ("keepalives", "", Anything),
    ("keepalives_count", "", Anything),
    ("keepalives_idle", "", Anything),
    ("keepalives_interval", "", Anything),
    ("krbsrvname", "PGKRBSRVNAME", Nothing),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", OneOf("disable, random")),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION", OneOf("3.0, 3.2, latest")),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", OneOf("3.0")),
    ("options", "PGOPTIONS", Anything),
    ("passfile", "PGPASSFILE", Anything),
    ("password", "PGPASSWORD", Anything),
    ("port", "PGPORT", Anything),
    ("replication", "", Nothing),
    ("require_auth", "PGREQUIREAUTH", Nothing),
    ("requirepeer", "PGREQUIREPEER", Nothing),
    ("requiressl", "PGREQUIRESSL", Nothing),
    ("service", "PGSERVICE", Nothing),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", OneOf("TLSv1.3")),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", OneOf("TLSv1, TLSv1.1, TLSv1.2, TLSv1.3")),
    ("sslcert", "PGSSLCERT", Anything),
    ("sslcertmode", "PGSSLCERTMODE", OneOf("disable, allow")),
    ("sslcompression", "PGSSLCOMPRESSION", OneOf("0")),
    ("sslcrl", "PGSSLCRL", Nothing),
    ("sslcrldir", "PGSSLCRLDIR", Nothing),
    ("sslkey", "PGSSLKEY", Anything),
    ("sslmode", "PGSSLMODE", OneOf("disable, allow, prefer, require, verify-ca, verify-full")),
    ("sslnegotiation", "PGSSLNEGOTIATION", OneOf("postgres")),
    ("sslpassword", "", Nothing),
    ("sslrootcert", "PGSSLROOTCERT", Anything),
    ("sslsni", "PGSSLSNI", OneOf("0, 1")),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", OneOf("any, read-write, read-only, primary, standby, prefer-standby")),
    ("tcp_user_timeout", "", Anything),
    ("user", "PGUSER", Anything),
];

/// Gives the value of a variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn process_environment(variable: &str) -> Option<String> {
    let value = match variable {
        "HOME" => env::home_dir()?.into_os_string(),
        _ => env::var_os(variable)?,
    };
    Some(value.to_string_lossy().into())
}

struct Value {
    text: String,
    /// The keyword or the variable that gave it.
    source: &'static str,
}

pub struct Parameters {
    values: HashMap<&'static str, Value>,
    home: Option<PathBuf>,
}

impl Parameters {
    /// Refuses whatever is unknown or not supported.
    pub fn read(url: &str, environment: Environment<'_>) -> Result<Self> {
        let written = syntax::parse(url)?;
        refuse_unknown(&written)?;
        let mut parameters = Self {
            values: HashMap::new(),
            home: environment("HOME").map(PathBuf::from),
        };
        for (keyword, variable, takes) in KNOWN {
            let last = written.iter().rfind(|(written, _)| written == keyword);
            let (text, source) = match (last, environment(variable)) {
                (Some((_, text)), _) => (text.clone(), *keyword),
                (None, Some(text)) if !text.is_empty() => (text, *variable),
                (None, _) => continue,
            };
            let fault = match takes {
                OneOf(choices) if !choices.split(", ").any(|choice| choice == text) => {
                    Some(format!("the supported values are {choices}"))
                }
                Nothing if !text.is_empty() => Some("it is not supported; leave it out".into()),
                _ => None,
            };
            parameters.values.insert(keyword, Value { text, source });
            if let Some(fault) = fault {
                return Err(parameters.refuse(keyword, fault));
            }
        }
        Ok(parameters)
    }

    /// `None` for an empty value too, which asks for the default.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        debug_assert!(KNOWN.iter().any(|(known, ..)| *known == keyword));
        let text = self.values.get(keyword).map(|value| value.text.as_str());
        text.filter(|text| !text.is_empty())
    }

    /// The items between commas, of which any may be empty.
    pub fn list(&self, keyword: &str) -> Vec<&str> {
        let items = self.get(keyword).map(|text| text.split(','));
        items.into_iter().flatten().collect()
    }

    pub fn number<T: FromStr>(&self, keyword: &str) -> Result<Option<T>> {
        let number = self.get(keyword).map(|text| text.trim().parse());
        let refusal = |_| self.refuse(keyword, "it is not a whole number, or is out of range");
        number.transpose().map_err(refusal)
    }

    /// The file that a parameter names, or else the default one in the home directory if it exists.
    pub fn file(&self, keyword: &str, default: &str) -> Option<PathBuf> {
        let in_home = self.home.as_ref().map(|home| home.join(default));
        let named = self.get(keyword).map(PathBuf::from);
        named.or(in_home.filter(|path| path.exists()))
    }

    /// An error that names the parameter as the operator has set it.
    pub fn refuse(&self, keyword: &str, cause: impl Display) -> Error {
        let value = self.values.get(keyword);
        let name = value.map_or(keyword, |value| value.source);
        invalid(format!("the catalog's parameter {name}: {cause}"))
    }
}

fn refuse_unknown(written: &syntax::Pairs) -> Result<()> {
    let mut previous = "";
    for (keyword, value) in written {
        if KNOWN.iter().any(|(known, ..)| known == keyword) {
            previous = keyword;
            continue;
        }
        // It may be the rest of a password that lacks its quotes or escapes.
        let name = if previous.ends_with("password") {
            "after the password"
        } else if value.contains('@') || !syntax::is_word(keyword) {
            "with a stray character in it"
        } else {
            keyword
        };
        return Err(invalid(format!(
            "the catalog's parameter {name} is not known; correct it, or leave it out"
        )));
    }
    Ok(())
}
