//! Which hosts may be reached without TLS.

use std::net::IpAddr;

/// How an operator allows connections without TLS to any host.
pub const WAY_OUT: &str = "allow it with --insecure, or `insecure = true`";

/// Whether a host is `localhost` or a loopback address. No name is looked up, so every gateway
/// gives the same answer.
pub fn is_loopback(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback(),
        Err(_) => host.trim_end_matches('.').eq_ignore_ascii_case("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_localhost_and_loopback_addresses_count() {
        for host in ["LocalHost.", "127.0.1.1", "[::1]", "::ffff:127.0.0.1"] {
            assert!(is_loopback(host), "{host}");
        }
        for host in [
            "localhost.example",
            "127.0.0.1.example",
            "192.0.2.1",
            "::",
            "",
        ] {
            assert!(!is_loopback(host), "{host}");
        }
    }
}
