//! The patterns that limit a key to some buckets.

use glob::Pattern;
use s3s::path::check_bucket_name;

use crate::api::invalid;

/// All that a bucket's name may hold. The first ones may stand anywhere in it.
const NAME_CHARACTERS: &str = "abcdefghijklmnopqrstuvwxyz0123456789-.";

/// Fails, with the reason, if `text` is not a pattern that the name of some bucket would match.
pub fn check_bucket_pattern(text: &str) -> crate::Result<()> {
    parse(text).map(drop).map_err(invalid)
}

pub(super) fn parse(text: &str) -> Result<Pattern, String> {
    let pattern =
        Pattern::new(text.trim()).map_err(|error| format!("the pattern {text:?}: {error}"))?;
    let has_name =
        |filler| example(pattern.as_str(), filler).is_some_and(|name| check_bucket_name(&name));
    if ["aaa", "a", ""].into_iter().any(has_name) {
        return Ok(pattern);
    }
    Err(format!(
        "the pattern {text:?} can match no bucket; a name has 3 to 63 small letters, digits, dots \
        and hyphens, and starts and ends with a letter or a digit"
    ))
}

/// A text of [`NAME_CHARACTERS`] that matches a valid pattern, with `filler` for each `*`.
fn example(mut pattern: &str, filler: &str) -> Option<String> {
    let mut name = String::new();
    while let Some(first) = pattern.chars().next() {
        let length = match first {
            '[' => {
                // The first member of a class may be a bracket.
                let members = if pattern.starts_with("[!") { 2 } else { 1 };
                let mut later = pattern.char_indices().skip(members + 1);
                later.find(|&(_, character)| character == ']')?.0 + 1
            }
            _ => first.len_utf8(),
        };
        let (token, rest) = pattern.split_at(length);
        pattern = rest;
        if token == "*" {
            name.push_str(filler);
            continue;
        }
        let token = Pattern::new(token).ok()?;
        let mut characters = NAME_CHARACTERS.chars();
        name.push(characters.find(|character| token.matches(&character.to_string()))?);
    }
    Some(name)
}
