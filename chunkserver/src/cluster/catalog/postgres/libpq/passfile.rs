//! Password files, whose lines are `HOST:PORT:DATABASE:USER:PASSWORD`.

use super::parameters::Parameters;
use super::syntax::unescape_until;
use crate::runtime::credentials;

#[derive(Default)]
pub struct Passfile(String);

impl Passfile {
    /// A file that cannot be used gives only a warning, since the server may ask for no password.
    pub fn read(parameters: &Parameters) -> Self {
        let path = parameters.file("passfile", ".pgpass");
        let Some(path) = path.filter(|_| parameters.get("password").is_none()) else {
            return Self::default();
        };
        Self(credentials::read_secret(&path).unwrap_or_else(|error| {
            let cause = error.to_string();
            tracing::warn!(cause, "the catalog's passfile is not used");
            String::new()
        }))
    }

    /// The password in the first line that matches a host, a port, a database and a user.
    pub fn find(&self, login: [&str; 4]) -> Option<String> {
        let mut lines = self.0.lines().filter(|line| !line.starts_with('#'));
        let rest = lines.find_map(|line| login.into_iter().try_fold(line, skip_field))?;
        Some(unescape_until(rest, is_separator).0)
    }
}

fn is_separator(letter: char) -> bool {
    letter == ':'
}

/// The rest of a line, if its first field matches.
fn skip_field<'a>(line: &'a str, wanted: &str) -> Option<&'a str> {
    let (field, rest) = unescape_until(line, is_separator);
    rest.filter(|_| field == wanted || line.starts_with("*:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let lines = [
            "one:1:db",
            r"\*:*:*:*:starred",
            r"\:\:1:1:db:me:a\:b\\c:comment",
            "one:*:*:me:first\r",
            "*:1:db:me:second",
        ];
        let file = Passfile(lines.join("\n"));
        let find = |host, user| file.find([host, "1", "db", user]);
        assert_eq!(find("::1", "me").unwrap(), r"a:b\c");
        assert_eq!(find("one", "me").unwrap(), "first");
        assert_eq!(find("two", "me").unwrap(), "second");
        assert_eq!(find("one", "you"), None);
    }
}
