//! Server addresses as people type them.

use http::Uri;

use crate::Result;
use crate::grpc::messages::invalid;

const DEFAULT_PORT: u16 = 7420;

/// Completes `text` to `SCHEME://HOST:PORT`. Without a scheme, `tls` picks one.
pub(super) fn complete(text: &str, tls: bool) -> Result<Uri> {
    let text = text.trim();
    if text.contains('@') {
        // Not quoted: what precedes the @ is a secret.
        return Err(invalid(
            "the server's URL holds credentials; pass a token instead",
        ));
    }
    let refuse = |cause: &str| {
        invalid(format!(
            "{text:?} is not a server's URL: {cause}; write it as http://HOST:PORT"
        ))
    };
    let (scheme, rest) = match text.split_once("://") {
        Some((scheme, rest)) => (scheme.to_ascii_lowercase(), rest),
        None => (if tls { "https" } else { "http" }.into(), text),
    };
    if scheme != "http" && scheme != "https" {
        return Err(refuse("the scheme is neither http nor https"));
    }
    let authority: http::uri::Authority = (rest.trim_end_matches('/').parse())
        .map_err(|_| refuse("what follows the scheme is not a host and a port"))?;
    let port = match authority.port_u16() {
        Some(port) => port,
        None if authority.as_str() == authority.host() => DEFAULT_PORT,
        None => return Err(refuse("the port is not a number up to 65535")),
    };
    let host = match authority.host() {
        "" => "127.0.0.1",
        host => host,
    };
    let url = format!("{scheme}://{host}:{port}");
    url.parse().map_err(|_| refuse("the host is malformed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_completed() {
        for (typed, tls, url) in [
            ("localhost", false, "http://localhost:7420/"),
            ("localhost:1", true, "https://localhost:1/"),
            (" HTTP://127.0.0.1:80/ \n", false, "http://127.0.0.1:80/"),
            ("https://[::1]", false, "https://[::1]:7420/"),
            (":9", false, "http://127.0.0.1:9/"),
        ] {
            assert_eq!(complete(typed, tls).unwrap().to_string(), url);
        }
    }

    #[test]
    fn what_is_not_a_server_is_refused() {
        for typed in ["", "ftp://a", "a:99999", "a:b", "http://a/b", "a b", "::1"] {
            assert!(complete(typed, false).is_err(), "{typed}");
        }
        let error = complete("http://me:secret@a", false).unwrap_err();
        assert!(!error.to_string().contains("secret"));
    }
}
