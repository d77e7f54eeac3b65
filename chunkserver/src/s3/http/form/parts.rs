//! Reading `multipart/form-data`: a few fields, and then a file as a stream.
//!
//! The crates for this read ahead without a bound, and do not say how much of the body is left.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use memchr::memmem;

use crate::s3::error::{Refusal, Result};
use crate::s3::http::raw::Raw;

/// For all that comes before the file's bytes, and again for all that follows them.
pub(super) const FIELDS_BYTES_MAX: usize = 20 << 10;
/// The file is taken from the connection in pieces of this size.
const PIECE_BYTES: usize = 32 << 10;
const BOUNDARY_BYTES_MAX: usize = 70;
const PART_HEADERS_MAX: usize = 8;

/// By their names, in small letters.
pub(super) type Fields = BTreeMap<String, String>;

pub(super) struct Reader {
    raw: Raw,
    /// What ends each part.
    delimiter: Vec<u8>,
    buffer: BytesMut,
    /// Of the body's declared length, what has yet to reach the buffer.
    unread_bytes: u64,
    /// How much more may come before the file.
    allowed_bytes: usize,
    has_file_ended: bool,
}

fn malformed(cause: &str) -> Refusal {
    refusal!(MalformedPOSTRequest, "the form cannot be read: {cause}")
}

/// The parameter `wanted` of a header such as `form-data; name="a"; filename="b;c"`. Browsers
/// write a quotation mark as `%22`, and leave a backslash as it is.
fn parameter<'a>(header: &'a str, wanted: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let mut pieces = header.split(|character| {
        is_quoted ^= character == '"';
        character == ';' && !is_quoted
    });
    pieces.find_map(|piece| {
        let (name, value) = piece.split_once('=')?;
        let is_it = name.trim().eq_ignore_ascii_case(wanted);
        is_it.then(|| value.trim().trim_matches('"'))
    })
}

/// The `Content-Disposition` among the headers of a part.
fn disposition(head: &[u8]) -> Option<&str> {
    let mut headers = [httparse::EMPTY_HEADER; PART_HEADERS_MAX];
    let httparse::Status::Complete((_, headers)) =
        httparse::parse_headers(head, &mut headers).ok()?
    else {
        return None;
    };
    let is_it =
        |header: &&httparse::Header<'_>| header.name.eq_ignore_ascii_case("content-disposition");
    str::from_utf8(headers.iter().find(is_it)?.value).ok()
}

impl Reader {
    pub fn new(raw: Raw, content_type: &str, length: u64) -> Result<Self> {
        let boundary = parameter(content_type, "boundary")
            .filter(|boundary| (1..=BOUNDARY_BYTES_MAX).contains(&boundary.len()))
            .ok_or_else(|| malformed("its Content-Type has no valid boundary"))?;
        Ok(Self {
            raw,
            delimiter: format!("\r\n--{boundary}").into(),
            // The first delimiter need not follow a line break.
            buffer: BytesMut::from("\r\n"),
            unread_bytes: length,
            allowed_bytes: FIELDS_BYTES_MAX,
            has_file_ended: false,
        })
    }

    async fn fill(&mut self, bytes_max: usize) -> Result<()> {
        let piece = self.raw.more(bytes_max).await?;
        self.unread_bytes = self.unread_bytes.saturating_sub(piece.len() as u64);
        self.buffer.extend_from_slice(&piece);
        Ok(())
    }

    /// Takes all up to the next `end`, with that.
    async fn take_through(&mut self, end: &[u8]) -> Result<BytesMut> {
        let mut searched = 0;
        loop {
            if let Some(at) = memmem::find(&self.buffer[searched..], end) {
                return Ok(self.buffer.split_to(searched + at + end.len()));
            }
            if self.allowed_bytes == 0 {
                let message =
                    format!("the fields before the file may have {FIELDS_BYTES_MAX} bytes");
                let code = "MaxPostPreDataLengthExceeded";
                return Err(Refusal::custom(
                    http::StatusCode::BAD_REQUEST,
                    code,
                    message,
                ));
            }
            let length = self.buffer.len();
            searched = length.saturating_sub(end.len());
            self.fill(self.allowed_bytes).await?;
            self.allowed_bytes -= self.buffer.len() - length;
        }
    }

    /// Reads up to the bytes of the field `file`. Returns the fields before it, and its file name.
    pub async fn fields(&mut self) -> Result<(Fields, String)> {
        let delimiter = self.delimiter.clone();
        let mut fields = Fields::new();
        self.take_through(&delimiter).await?;
        loop {
            while self.buffer.len() < 2 {
                self.fill(2).await?;
            }
            require!(
                !self.buffer.starts_with(b"--"),
                InvalidArgument,
                "the form has no field \"file\""
            );
            self.take_through(b"\r\n").await?;
            let head = self.take_through(b"\r\n\r\n").await?;
            let disposition = disposition(&head).unwrap_or_default();
            let name =
                parameter(disposition, "name").ok_or_else(|| malformed("a part has no name"))?;
            let name = name.to_ascii_lowercase();
            if name == "file" {
                let path = parameter(disposition, "filename").unwrap_or_default();
                let file_name = path.rsplit(['/', '\\']).next().unwrap_or_default();
                return Ok((fields, file_name.into()));
            }
            let part = self.take_through(&delimiter).await?;
            let value = str::from_utf8(&part[..part.len() - delimiter.len()]);
            let value =
                value.map_err(|_| malformed(&format!("the field {name:?} is not UTF-8")))?;
            require!(
                fields.insert(name.clone(), value.into()).is_none(),
                InvalidArgument,
                "the form has the field {name:?} twice"
            );
        }
    }

    /// The most that the file can have, once the [fields](Self::fields) have been read. It has
    /// less if more follows it, but by no more than [`FIELDS_BYTES_MAX`].
    pub fn file_bytes_max(&self) -> u64 {
        self.left_bytes()
            .saturating_sub(self.closing_bytes() as u64)
    }

    /// Of the last delimiter, which ends in two hyphens.
    fn closing_bytes(&self) -> usize {
        self.delimiter.len() + 2
    }

    fn left_bytes(&self) -> u64 {
        self.unread_bytes.saturating_add(self.buffer.len() as u64)
    }

    /// The next piece of the file. `None` only once the whole body has arrived.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.has_file_ended {
            let end = memmem::find(&self.buffer, &self.delimiter);
            self.has_file_ended = end.is_some();
            // The last bytes may be the start of the delimiter.
            let length = end.unwrap_or(self.buffer.len().saturating_sub(self.closing_bytes()));
            if length > 0 {
                return Ok(Some(self.buffer.split_to(length).freeze()));
            } else if !self.has_file_ended {
                self.fill(PIECE_BYTES).await?;
            }
        }
        self.skip_rest().await.map(|()| None)
    }

    /// As in S3, fields after the file are ignored.
    async fn skip_rest(&mut self) -> Result<()> {
        if self.left_bytes() > FIELDS_BYTES_MAX as u64 {
            return Err(malformed(
                "too much follows the file, which must be the last field",
            ));
        }
        while self.unread_bytes > 0 {
            self.fill(FIELDS_BYTES_MAX).await?;
        }
        let closing = [&self.delimiter[..], b"--"].concat();
        if memmem::find(&self.buffer, &closing).is_none() {
            return Err(malformed("it lacks its last boundary"));
        }
        Ok(())
    }
}
