//! What the server and the client share: how the API's values, errors and stripes travel.

pub(crate) mod admin;
mod buckets;
pub(crate) mod chunk;
pub(crate) mod edit;
pub(crate) mod error;
#[cfg(feature = "s3")]
pub(crate) mod keys;
#[cfg(feature = "s3")]
mod remotes;
pub(crate) mod stripe;

pub(crate) use crate::api::invalid;
use crate::{Error, ErrorKind};

/// The largest HTTP/2 frame that either end accepts. It holds a whole data frame.
pub(crate) const HTTP2_FRAME_BYTES_MAX: u32 = 512 << 10;

/// The metadata entry by which a caller says that it is a gateway, and its value.
pub(crate) const CALLER_HEADER: &str = "chunkserver-caller";
pub(crate) const GATEWAY_CALLER: &str = "gateway";

/// What precedes each message: a compression flag and a length.
pub(crate) const PREFIX_BYTES: usize = 5;

/// The first bytes of an upload's frame and of its data: the field's number, then wire type 2.
pub(crate) const REQUEST_FRAME_TAG: u8 = 2 << 3 | 2;
pub(crate) const FRAME_DATA_TAG: u8 = 1 << 3 | 2;

/// Compares the CRC that came with `what` to that of the bytes that came.
pub(crate) fn check_crc(
    what: impl std::fmt::Display,
    claimed: u32,
    actual: u32,
) -> crate::Result<()> {
    if claimed == actual {
        return Ok(());
    }
    let message = format!(
        "{what} arrived with CRC32C {actual:#010x}, but was sent as {claimed:#010x}; try again"
    );
    Err(Error::new(ErrorKind::CorruptInTransit, message))
}

/// Shortens `text` to `bytes_max` by leaving out its middle.
fn abridge(text: String, bytes_max: usize) -> String {
    if text.len() <= bytes_max {
        return text;
    }
    let half = (bytes_max - '…'.len_utf8()) / 2;
    let head = &text[..text.floor_char_boundary(half)];
    let tail = &text[text.ceil_char_boundary(text.len() - half)..];
    format!("{head}…{tail}")
}
