//! The two forms of a connection string. No error quotes the string, which may hold a password.

use crate::Result;
use crate::api::invalid;

/// Keywords and their values, in the order in which they were written.
pub type Pairs = Vec<(String, String)>;

type Parsed<T> = Result<T, &'static str>;

pub fn parse(text: &str) -> Result<Pairs> {
    let schemes = ["postgresql://", "postgres://"];
    let pairs = match schemes.iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => url(rest),
        None if text.is_empty() => Err("it is empty"),
        None => keywords(text),
    };
    pairs.map_err(|cause| {
        invalid(format!(
            "the catalog's URL is malformed: {cause}; write postgresql://USER@HOST/DATABASE"
        ))
    })
}

/// What precedes and what follows the first `separator`, which may be absent.
fn split(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn decode(text: &str) -> Parsed<String> {
    let decoded = urlencoding::decode(text).map_err(|_| "its % escapes are not UTF-8")?;
    Ok(decoded.into_owned())
}

/// Reads `USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE?KEY=VALUE&KEY=VALUE`. Any part may be absent.
fn url(text: &str) -> Parsed<Pairs> {
    let login = text.split_once('@');
    let login = login.filter(|(login, _)| !login.contains('/'));
    let (login, rest) = login.unwrap_or(("", text));
    let (user, password) = split(login, ':');
    let (rest, query) = split(rest, '?');
    // Part of a password would be taken for a host or a database, and be shown in errors.
    if rest.contains('@') {
        return Err("in a password or a name, @ must be written as %40, and / as %2F");
    }
    let (servers, database) = split(rest, '/');
    let servers = servers.split(',').map(host_and_port);
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.collect::<Parsed<_>>()?;
    let mut pairs = Pairs::new();
    for (keyword, value) in [
        ("password", password),
        ("user", user),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", database),
    ] {
        if !value.is_empty() {
            pairs.push((keyword.into(), decode(value)?));
        }
    }
    for parameter in query.split_terminator('&') {
        pairs.push(match parameter.split_once('=') {
            // JDBC's spelling, which libpq also takes.
            Some(("ssl", "true")) => ("sslmode".into(), "require".into()),
            Some((keyword, value)) => (decode(keyword)?, decode(value)?),
            None => return Err("a parameter lacks its ="),
        });
    }
    Ok(pairs)
}

fn host_and_port(text: &str) -> Parsed<(&str, &str)> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return Ok(split(text, ':'));
    };
    let without_port = bracketed.strip_suffix(']').map(|host| (host, ""));
    without_port
        .or(bracketed.split_once("]:"))
        .ok_or("an IPv6 host must be written as [ADDRESS] or [ADDRESS]:PORT")
}

/// Reads `key=value key = 'a value'`.
fn keywords(text: &str) -> Parsed<Pairs> {
    let mut pairs = Pairs::new();
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let pair = rest.split_once('=');
        let (keyword, after) = pair
            .filter(|(keyword, _)| is_word(keyword.trim_ascii_end()))
            .ok_or("it is neither a URL of PostgreSQL nor key=value pairs")?;
        let (value, after) = value(after.trim_ascii_start())?;
        pairs.push((keyword.trim_ascii_end().into(), value));
        rest = after.trim_ascii_start();
    }
    Ok(pairs)
}

pub fn is_word(text: &str) -> bool {
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    !text.is_empty() && text.chars().all(is_letter)
}

/// The value that `text` starts with, and the text after it.
fn value(text: &str) -> Parsed<(String, &str)> {
    let Some(quoted) = text.strip_prefix('\'') else {
        let (value, rest) = unescape_until(text, |letter| letter.is_ascii_whitespace());
        return Ok((value, rest.unwrap_or_default()));
    };
    let (value, rest) = unescape_until(quoted, |letter| letter == '\'');
    Ok((value, rest.ok_or("a quote is not closed")?))
}

/// Reads up to the first end that no backslash escapes. Also returns the text after that end, if
/// there is an end.
pub fn unescape_until(text: &str, is_end: impl Fn(char) -> bool) -> (String, Option<&str>) {
    let mut value = String::new();
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => value.push(letters.next().unwrap_or('\\')),
            _ if is_end(letter) => return (value, Some(letters.as_str())),
            _ => value.push(letter),
        }
    }
    (value, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_their_pairs() {
        for (text, pairs) in [
            ("postgresql://", ""),
            (
                "postgres://me:a%40:?b@one:1,[::1],[::2]:3/d%20b?user=x@y&ssl=true&",
                "password=a@:?b|user=me|host=one,::1,::2|port=1,,3|dbname=d b|user=x@y|sslmode=require",
            ),
            ("postgresql://%2Frun%2Fpg", "host=/run/pg"),
            ("postgresql:///db?options=a+b", "dbname=db|options=a+b"),
            (
                r"host = one password='it\'s \\ so' user=a\ b dbname=''",
                r"host=one|password=it's \ so|user=a b|dbname=",
            ),
        ] {
            let found = parse(text).unwrap();
            let found = found.iter().map(|(key, value)| format!("{key}={value}"));
            assert_eq!(Vec::from_iter(found).join("|"), pairs);
        }
    }
}
