//! The patterns of buckets in the keys file.

use crate::s3::Keys;

fn load(pattern: &str) -> Result<Keys, String> {
    let entry = "[[key]]\naccess_key = 'a'\nsecret_key = 'b'\nrole = 'read'";
    Keys::parse(&format!("{entry}\nbuckets = ['{pattern}']"))
}

#[test]
fn a_pattern_that_no_bucket_can_match_is_refused() {
    let long = "a".repeat(64);
    for pattern in [
        "Backup-*",
        "s3://photos",
        "photos/*",
        "a,b*",
        "my_*",
        "ab",
        "",
        "-*",
        "*-",
        "[A-Z]*",
        "é*",
        &long,
    ] {
        let error = load(pattern).err().expect(pattern);
        assert!(error.contains("can match no bucket"), "{error}");
    }
    for pattern in [
        "*",
        "**",
        "???",
        "a*",
        " backup-* ",
        "*.logs",
        "team-[0-9]",
        "[!a]*",
        "[]A-Zb]*",
        "*-*",
        "10.0.0.?",
        &long[1..],
    ] {
        assert_eq!(load(pattern).err(), None);
    }
}
