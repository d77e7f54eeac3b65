//! The `Range` header of a read.

use s3s::dto::Range;

/// `None` for anything but one range of bytes. The reply is then the whole object, as in S3.
pub(super) fn parse(header: &str) -> Option<Range> {
    let (unit, range) = header.split_once('=')?;
    let (first, last) = range.trim().split_once('-')?;
    if !unit.eq_ignore_ascii_case("bytes") {
        return None;
    } else if first.is_empty() {
        return position(last).map(|length| Range::Suffix { length });
    }
    let first = position(first)?;
    let last = match last {
        "" => u64::MAX,
        digits => position(digits)?,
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
