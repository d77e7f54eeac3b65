//! A bucket's CORS rules, which tell browsers what the pages of other origins may do with it.

use serde::{Deserialize, Serialize};

/// As a [document](super::document), the rules are a JSON array.
#[derive(Serialize, Deserialize)]
pub struct CorsRules(pub Vec<CorsRule>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CorsRule {
    pub id: Option<String>,
    /// Each of these and of the `headers` may have one `*`.
    pub origins: Vec<String>,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub exposed_headers: Vec<String>,
    pub max_age_seconds: Option<i32>,
}

/// Neither origins nor the names of headers depend on case.
fn matches(pattern: &str, text: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    let text = text.to_ascii_lowercase();
    match pattern.split_once('*') {
        Some((start, end)) => (text.strip_prefix(start)).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

impl CorsRules {
    pub fn parse(_bucket: &str, text: &str) -> Result<Self, String> {
        serde_json::from_str(text).map_err(|error| error.to_string())
    }

    /// The first rule that allows all of a request.
    pub fn find(&self, origin: &str, method: &str, headers: &[&str]) -> Option<&CorsRule> {
        let lists = |patterns: &[String], text: &str| patterns.iter().any(|one| matches(one, text));
        self.0.iter().find(|rule| {
            lists(&rule.origins, origin)
                && rule.methods.iter().any(|allowed| allowed == method)
                && headers.iter().all(|name| lists(&rule.headers, name))
        })
    }
}
