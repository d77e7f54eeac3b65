//! The bytes of an encrypted object or part: frames of AES-256-GCM, each followed by its tag.
//!
//! A frame's nonce is its number and whether it is the last, so it opens only in its own place.
//! Each direction copies a byte once, and then works on it in place.

use std::ops::Range;

use bytes::{Buf, Bytes, BytesMut};
use ring::aead::{Aad, LessSafeKey, NONCE_LEN, Nonce};

use super::envelope::DataKey;
use super::secret::Secret;
use crate::{Error, ErrorKind, Result};

/// The plaintext of each frame but the last. Every transfer holds up to one frame in memory.
pub const PLAIN_BYTES: usize = 32 << 10;
const TAG_BYTES: usize = 16;
pub const STORED_BYTES: usize = PLAIN_BYTES + TAG_BYTES;

/// The length of the chunk that holds `size` bytes. No frame is empty.
pub fn stored_length(size: u64) -> u64 {
    size + size.div_ceil(PLAIN_BYTES as u64) * TAG_BYTES as u64
}

/// How many bytes a chunk of this length holds.
pub fn plain_size(length: u64) -> u64 {
    length.saturating_sub(length.div_ceil(STORED_BYTES as u64) * TAG_BYTES as u64)
}

/// Where the frames lie that hold a range of `size` bytes.
pub fn covering(range: &Range<u64>, size: u64) -> Range<u64> {
    let start = range.start - range.start % PLAIN_BYTES as u64;
    let end = range.end.next_multiple_of(PLAIN_BYTES as u64).min(size);
    stored_length(start)..stored_length(end)
}

fn nonce(number: u64, is_last: bool) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    nonce[8] = is_last.into();
    Nonce::assume_unique_for_key(nonce)
}

/// Encrypts one object or part. It draws the data key itself, so that no key is used twice.
pub struct Sealer {
    key: DataKey,
    cipher: LessSafeKey,
    number: u64,
    /// Between calls, the plaintext of the frame that may be the last.
    buffer: BytesMut,
}

impl Sealer {
    pub fn with_new_key() -> Self {
        let secret = Secret::random();
        Self {
            cipher: secret.cipher(),
            key: DataKey { secret, size: 0 },
            number: 0,
            buffer: BytesMut::new(),
        }
    }

    /// Takes more plaintext, and returns the frames that are now known not to be the last.
    pub fn seal(&mut self, mut plain: &[u8]) -> Bytes {
        self.key.size += plain.len() as u64;
        let tags = plain.len() / PLAIN_BYTES + 2;
        self.buffer.reserve(plain.len() + tags * TAG_BYTES);
        let mut sealed_bytes = 0;
        loop {
            let room = sealed_bytes + PLAIN_BYTES - self.buffer.len();
            let (fitting, rest) = plain.split_at(room.min(plain.len()));
            self.buffer.extend_from_slice(fitting);
            if rest.is_empty() {
                return take_front(&mut self.buffer, sealed_bytes);
            }
            self.seal_from(sealed_bytes, false);
            sealed_bytes = self.buffer.len();
            plain = rest;
        }
    }

    /// Returns the last frame, and the key of all.
    pub fn finish(mut self) -> (Bytes, DataKey) {
        if !self.buffer.is_empty() {
            self.seal_from(0, true);
        }
        (self.buffer.freeze(), self.key)
    }

    /// Makes a frame of the buffer's bytes from `start` on.
    fn seal_from(&mut self, start: usize, is_last: bool) {
        let nonce = nonce(self.number, is_last);
        let frame = &mut self.buffer[start..];
        let tag = (self.cipher).seal_in_place_separate_tag(nonce, Aad::empty(), frame);
        let tag = tag.expect("a frame is short");
        self.buffer.extend_from_slice(tag.as_ref());
        self.number += 1;
    }
}

/// An empty result shares no memory, so the buffer can go on growing in place.
fn take_front(buffer: &mut BytesMut, bytes: usize) -> Bytes {
    match bytes {
        0 => Bytes::new(),
        _ => buffer.split_to(bytes).freeze(),
    }
}

/// Decrypts the frames [`covering`] a range. It gives out no byte before its frame is verified.
pub struct Opener {
    cipher: LessSafeKey,
    size: u64,
    /// The plaintext that has yet to be given out.
    wanted: Range<u64>,
    /// Of the frame that is arriving.
    number: u64,
    /// Between calls, the start of that frame.
    buffer: BytesMut,
}

fn damaged(cause: String) -> Error {
    let message = format!("the encrypted bytes are not those that were stored: {cause}");
    Error::new(ErrorKind::DataLoss, message)
}

impl Opener {
    pub fn new(key: &DataKey, wanted: Range<u64>) -> Self {
        Self {
            cipher: key.secret.cipher(),
            size: key.size,
            number: wanted.start / PLAIN_BYTES as u64,
            wanted,
            buffer: BytesMut::new(),
        }
    }

    /// Where the plaintext of the arriving frame starts.
    fn position(&self) -> u64 {
        self.size.min(self.number * PLAIN_BYTES as u64)
    }

    /// Takes more stored bytes, and returns what is wanted of the frames that they complete.
    pub fn open(&mut self, mut stored: &[u8]) -> Result<Bytes> {
        let start = self.position();
        self.buffer.reserve(stored.len());
        let mut opened_bytes = 0;
        while !stored.is_empty() {
            let left = self.size - self.position();
            let plain_bytes = left.min(PLAIN_BYTES as u64) as usize;
            let end = opened_bytes + plain_bytes + TAG_BYTES;
            let lacking = end - self.buffer.len();
            let (fitting, rest) = stored.split_at(lacking.min(stored.len()));
            self.buffer.extend_from_slice(fitting);
            stored = rest;
            if self.buffer.len() == end {
                self.open_from(opened_bytes, left == plain_bytes as u64)?;
                opened_bytes += plain_bytes;
            }
        }
        let mut plain = take_front(&mut self.buffer, opened_bytes);
        if !plain.is_empty() {
            plain.truncate(self.wanted.end.saturating_sub(start) as usize);
            plain.advance(plain.len().min((self.wanted.start - start) as usize));
            self.wanted.start = self.position();
        }
        Ok(plain)
    }

    /// Replaces the frame that lies in the buffer from `start` on with its plaintext.
    fn open_from(&mut self, start: usize, is_last: bool) -> Result<()> {
        let number = self.number;
        let frame = &mut self.buffer[start..];
        let opened = (self.cipher).open_in_place(nonce(number, is_last), Aad::empty(), frame);
        opened.map_err(|_| damaged(format!("frame {number} has been changed or moved")))?;
        self.buffer.truncate(self.buffer.len() - TAG_BYTES);
        self.number += 1;
        Ok(())
    }

    /// Fails unless the stored bytes have ended where they should.
    pub fn finish(&self) -> Result<()> {
        match self.wanted.is_empty() && self.buffer.is_empty() {
            true => Ok(()),
            false => Err(damaged(format!("frame {} is cut short", self.number))),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FRAME: u64 = PLAIN_BYTES as u64;

    fn seal(plain: &[u8], piece_bytes: usize) -> (Vec<u8>, DataKey) {
        let mut sealer = Sealer::with_new_key();
        let mut stored = Vec::new();
        for piece in plain.chunks(piece_bytes) {
            stored.extend_from_slice(&sealer.seal(piece));
        }
        let (last, key) = sealer.finish();
        stored.extend_from_slice(&last);
        (stored, key)
    }

    fn open(key: &DataKey, stored: &[u8], range: Range<u64>, piece: usize) -> Result<Vec<u8>> {
        let mut opener = Opener::new(key, range);
        let mut plain = Vec::new();
        for piece in stored.chunks(piece) {
            plain.extend_from_slice(&opener.open(piece)?);
        }
        opener.finish().map(|()| plain)
    }

    fn near_a_border() -> impl Strategy<Value = u64> {
        let offset = prop_oneof![0..3u64, 0..FRAME, FRAME - 2..FRAME];
        (0..4u64, offset).prop_map(|(frames, offset)| frames * FRAME + offset)
    }

    proptest! {
        #[test]
        fn any_range_comes_back_however_the_bytes_are_cut(
            mut places in [near_a_border(), near_a_border(), near_a_border()],
            pieces in [near_a_border(), near_a_border()],
        ) {
            places.sort();
            let [start, end, size] = places;
            let [sent, read] = pieces.map(|bytes| bytes.max(500) as usize);
            let period = Vec::from_iter(0..251);
            let plain = &period.repeat(size as usize / 251 + 1)[..size as usize];
            let (stored, key) = seal(plain, sent);
            assert_eq!(stored.len() as u64, stored_length(size));
            assert_eq!(plain_size(stored.len() as u64), size);
            let frames = covering(&(start..end), size);
            let frames = &stored[frames.start as usize..frames.end as usize];
            let opened = open(&key, frames, start..end, read).unwrap();
            assert!(opened == plain[start as usize..end as usize]);
        }
    }

    #[test]
    fn frames_that_end_early_or_go_on_are_refused_even_if_the_size_agrees() {
        let (stored, key) = seal(&[7; 2 * PLAIN_BYTES], PLAIN_BYTES);
        let first = &stored[..STORED_BYTES];
        open(&key, first, 0..2 * FRAME, 1000).unwrap_err();
        open(&key, &[&stored, first].concat(), 0..2 * FRAME, 1000).unwrap_err();
        let shorter = DataKey { size: FRAME, ..key };
        open(&shorter, first, 0..FRAME, 1000).unwrap_err();
    }
}
