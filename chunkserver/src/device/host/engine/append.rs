//! A write, cut into the system calls that carry it out one after another.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};

use bytes::{Buf, Bytes};

use crate::device::{AlignedBuf, BLOCK_BYTES};

/// The kernel's `UIO_MAXIOV`.
const PARTS_MAX: usize = 1024;

/// What is left of a write.
pub(in crate::device::host) struct Append {
    position: u64,
    parts: VecDeque<Bytes>,
    call_bytes_max: usize,
}

impl Append {
    /// Copies only the parts that direct I/O cannot take where they are.
    pub fn new(position: u64, parts: Vec<Bytes>, direct: bool, call_bytes_max: usize) -> Self {
        let align = |part: Bytes| {
            if !direct || part.as_ptr().addr().is_multiple_of(BLOCK_BYTES) {
                return part;
            }
            let mut copy = AlignedBuf::new(part.len());
            copy.copy_from_slice(&part);
            copy.freeze()
        };
        let parts = parts.into_iter().filter(|part| !part.is_empty());
        Self {
            position,
            parts: parts.map(align).collect(),
            call_bytes_max,
        }
    }

    /// Carries out the write with blocking calls.
    pub fn write_to(mut self, file: &File) -> io::Result<()> {
        while let Some((position, parts)) = self.next_call() {
            let slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
            let call = || rustix::io::pwritev(file, &slices, position);
            self.advance(rustix::io::retry_on_intr(call)?)?;
        }
        Ok(())
    }

    /// Leaves out the bytes before `position`, which the medium has already.
    pub fn skip_to(&mut self, position: u64) -> io::Result<()> {
        let left_bytes: u64 = self.parts.iter().map(|part| part.len() as u64).sum();
        match position.checked_sub(self.position) {
            Some(0) => Ok(()),
            Some(written) if written <= left_bytes => self.advance(written as usize),
            _ => Err(io::Error::other(
                "the zone's write pointer lies outside the write that was interrupted",
            )),
        }
    }

    pub(super) fn next_call(&self) -> Option<(u64, Vec<Bytes>)> {
        let mut room = self.call_bytes_max;
        let fitting = self.parts.iter().take(PARTS_MAX).map_while(|part| {
            let length = part.len().min(room);
            room -= length;
            (length > 0).then(|| part.slice(..length))
        });
        let parts: Vec<_> = fitting.collect();
        (!parts.is_empty()).then_some((self.position, parts))
    }

    /// Notes what a call wrote, which may be less than it was given.
    pub(super) fn advance(&mut self, mut written: usize) -> io::Result<()> {
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.position += written as u64;
        while let Some(part) = self.parts.pop_front_if(|part| part.len() <= written) {
            written -= part.len();
        }
        if let Some(part) = self.parts.front_mut() {
            part.advance(written);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limited_and_short_calls_write_every_byte_once_and_in_order() {
        let data: Bytes = (0..40_960).map(|n| (n % 251) as u8).collect();
        let parts = [0..4096, 4096..4096, 4096..32_768, 32_768..40_960];
        for accepted_max in [512, 4096, 8192, usize::MAX] {
            let parts = parts.clone().map(|part| data.slice(part)).to_vec();
            let mut append = Append::new(100, parts, true, 12_288);
            let mut medium = Vec::new();
            while let Some((position, parts)) = append.next_call() {
                let offered = parts.concat();
                assert!(offered.len() <= 12_288);
                assert_eq!(position, 100 + medium.len() as u64);
                let accepted = offered.len().min(accepted_max);
                medium.extend(&offered[..accepted]);
                append.advance(accepted).unwrap();
            }
            assert_eq!(medium, data);
        }
    }

    #[test]
    fn an_interrupted_write_goes_on_only_from_a_pointer_within_it() {
        let rest = |pointer| {
            let parts = vec![Bytes::from("abc"), Bytes::from("def")];
            let mut append = Append::new(100, parts, false, usize::MAX);
            append.skip_to(pointer).ok()?;
            Some(append.next_call().map(|(at, parts)| (at, parts.concat())))
        };
        assert_eq!(rest(100), Some(Some((100, b"abcdef".into()))));
        assert_eq!(rest(104), Some(Some((104, b"ef".into()))));
        assert_eq!(rest(106), Some(None));
        assert_eq!([rest(99), rest(107)], [None, None]);
    }

    #[test]
    fn only_unaligned_parts_are_copied() {
        let buffer = AlignedBuf::new(8192).freeze();
        let parts = vec![buffer.slice(4096..), buffer.slice(1..4097)];
        let (_, call) = Append::new(0, parts, true, usize::MAX).next_call().unwrap();
        assert_eq!(call[0].as_ptr(), buffer[4096..].as_ptr());
        assert!(call[1].as_ptr().addr().is_multiple_of(BLOCK_BYTES));
        assert_eq!(call[1], buffer[1..4097]);
    }
}
