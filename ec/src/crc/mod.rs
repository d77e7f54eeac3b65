//! CRC32C (Castagnoli).

#[cfg(target_arch = "x86_64")]
mod x86;

use crc_fast::{CrcAlgorithm, Digest};

/// From this length on `crc-fast` is well ahead, because it also uses the vector units.
const LONG_BYTES_MIN: usize = 8 << 10;

/// The generator polynomial without its top term. Bit 31 is x^0, as in a CRC.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;

/// `SHIFTS[i][n]` moves a CRC past `n * 256^i` bytes: it is x to the power of that many bits.
static SHIFTS: [[u32; 256]; 8] = {
    let mut shifts = [[ONE; 256]; 8];
    let mut step = ONE >> 8;
    let mut digit = 0;
    while digit < 8 {
        let mut value = 1;
        while value < 256 {
            shifts[digit][value] = multiply(shifts[digit][value - 1], step);
            value += 1;
        }
        step = multiply(shifts[digit][255], step);
        digit += 1;
    }
    shifts
};

/// The CRC32C of `data`.
pub fn crc32c(data: &[u8]) -> u32 {
    crc32c_append(0, data)
}

/// The CRC32C of the bytes whose CRC is `crc`, followed by `data`.
pub fn crc32c_append(crc: u32, data: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    let (crc, data) = x86::append_spans(crc, data);
    if data.len() < LONG_BYTES_MIN {
        return crc32c::crc32c_append(crc, data);
    }
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!crc));
    digest.update(data);
    digest.finalize() as u32
}

/// The CRC32C of two runs of bytes, one after the other, from their CRCs.
///
/// It takes one multiplication for each non-zero byte of `second_length`. The `crc32c` crate's
/// own squares a 32 by 32 matrix for each bit, which costs more than checksumming a small block.
pub fn crc32c_combine(first: u32, second: u32, second_length: u64) -> u32 {
    let digits = second_length.to_le_bytes().into_iter().zip(&SHIFTS);
    let shifted = digits
        .filter(|(digit, _)| *digit != 0)
        .fold(first, |crc, (digit, shifts)| {
            multiply(crc, shifts[usize::from(digit)])
        });
    shifted ^ second
}

/// Multiplies two polynomials modulo the generator.
const fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    let mut power = 0;
    while power < 32 {
        product ^= right & ((left >> (31 - power)) & 1).wrapping_neg();
        right = times_x(right);
        power += 1;
    }
    product
}

const fn times_x(value: u32) -> u32 {
    (value >> 1) ^ (POLYNOMIAL & (value & 1).wrapping_neg())
}
