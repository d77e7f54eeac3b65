//! Bodies in `aws-chunked` encoding. `s3s` holds each chunk whole, whatever its size, and takes a
//! body that ends between two chunks for complete.

use bytes::{Bytes, BytesMut};

use super::raw::Raw;
use crate::runtime::memory::{Budget, Permit};
use crate::s3::error::Result;

const SIGNED_CHUNK_BYTES_MAX: usize = 16 << 20;
const WITHOUT_PERMIT_BYTES_MAX: usize = 16 << 10;
const LINE_BYTES_MAX: usize = 256;

/// Passes a body on in chunks that are safe to hold. An unsigned chunk is cut up as it arrives,
/// because some clients send a whole object as one. A signed one needs a permit.
pub(super) struct Framing {
    raw: Raw,
    memory: Budget,
    /// What is left of the present unsigned chunk.
    left_bytes: usize,
    /// Covers the chunk that was passed on last.
    permit: Option<Permit>,
    has_ended: bool,
}

fn parse_size(digits: &[u8]) -> Option<usize> {
    let size = usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    digits.iter().all(u8::is_ascii_hexdigit).then_some(size)
}

impl Framing {
    pub fn new(raw: Raw, memory: Budget) -> Self {
        Self {
            raw,
            memory,
            left_bytes: 0,
            permit: None,
            has_ended: false,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.permit = None;
        if self.has_ended {
            // The trailer, which `s3s` limits.
            return self.raw.next(usize::MAX).await;
        } else if self.left_bytes == 0 {
            let line = self.line().await?;
            let mut fields = line[..].split(|byte| b";\r".contains(byte));
            let digits = fields.next().unwrap_or_default();
            let message = "a chunk of the body does not start with its size";
            let size = parse_size(digits).ok_or_else(|| refusal!(InvalidRequest, "{message}"))?;
            // `s3s` reads no more than 8 digits, and would see other chunks than these.
            require!(
                digits.len() <= 8 || (size > 0 && !line.contains(&b';')),
                InvalidRequest,
                "the size of a chunk has too many digits"
            );
            self.has_ended = size == 0;
            if self.has_ended {
                return Ok(Some(line.freeze()));
            } else if line.contains(&b';') {
                return self.signed_chunk(line, size).await.map(Some);
            }
            self.left_bytes = size;
        }
        let piece = self.raw.more(self.left_bytes).await?;
        self.left_bytes -= piece.len();
        if self.left_bytes == 0 {
            require!(
                self.line().await? == "\r\n",
                InvalidRequest,
                "a chunk of the body is longer than it says"
            );
        }
        let line = format!("{:x}\r\n", piece.len());
        Ok(Some([line.as_bytes(), &piece, b"\r\n"].concat().into()))
    }

    async fn line(&mut self) -> Result<BytesMut> {
        let mut line = BytesMut::new();
        while !line.ends_with(b"\n") {
            require!(
                line.len() < LINE_BYTES_MAX,
                InvalidRequest,
                "a chunk of the body starts with too long a line"
            );
            line.extend_from_slice(&self.raw.more(1).await?);
        }
        Ok(line)
    }

    async fn signed_chunk(&mut self, line: BytesMut, size: usize) -> Result<Bytes> {
        require!(
            size <= SIGNED_CHUNK_BYTES_MAX,
            EntityTooLarge,
            "a signed chunk has {size} bytes; the limit is {SIGNED_CHUNK_BYTES_MAX}"
        );
        if size > WITHOUT_PERMIT_BYTES_MAX {
            self.permit = Some(self.memory.take_for_stream(size).await);
        }
        let length = line.len() + size + 2;
        self.raw.assemble(line, length, self.permit.as_ref()).await
    }
}
