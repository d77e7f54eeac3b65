//! Sizes and durations, as people write them.

use std::time::Duration;

/// Reads `64MiB`, `64 MB` or `65536`.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim())
        .map_err(|cause| format!("{cause}; write a size such as 65536, 64MiB or \"1.5 GB\""))
}

/// Reads `500ms`, `1h 30m` or `30 days`.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|cause| format!("{cause}; write a duration such as 500ms, 10m or \"30 days\""))
}

/// Shows a size in powers of 1,000, as drives are sold: `1.50 GB`.
pub(crate) fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

/// Shows a rough duration: `3 hours`.
pub(crate) fn duration(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds) {
        Ok(duration) => indicatif::HumanDuration(duration).to_string(),
        Err(_) => "an unknown time".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, bytes) in [
            ("65536", 65536),
            ("64MiB", 64 << 20),
            ("64 mib", 64 << 20),
            (" 64 MB ", 64_000_000),
            ("1.5GB", 1_500_000_000),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "64 parsecs", "1,5 GB", "99999 EB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(parse_duration("1h 30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("500 ms"), Ok(Duration::from_millis(500)));
        assert!(parse_duration("30").is_err());
    }
}
