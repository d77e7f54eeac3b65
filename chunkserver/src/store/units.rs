//! Sizes and times in messages for operators.

use std::time::Duration;

use bytesize::ByteSize;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

pub fn duration(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs(time.as_secs())).to_string()
}
