//! The `Range` header of a read.

use s3s::dto::Range;

/// `None` for anything but one range of bytes. The reply is then the whole object, as in S3.
pub(super) fn parse(header: &str) -> Option<Range> {
    let (unit, range) = header.split_once('=')?;
    let (first, last) = range.trim().split_once('-')?;
    if !unit.eq_ignore_ascii_case("bytes") {
        return None;
    } else if first.is_empty() {
        return Some(Range::Suffix {
            length: position(last)?,
        });
    }
    let first = position(first)?;
    let last = if last.is_empty() {
        u64::MAX
    } else {
        position(last)?
    };
    (first <= last).then_some(Range::Int {
        first,
        last: Some(last),
    })
}

/// A number of any length.
fn position(digits: &str) -> Option<u64> {
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}
