//! The CRC of an edited chunk, from the CRCs of its parts. A CRC is linear in its bytes.

use chunkserver_ec::crc32c_combine;

/// Moving a CRC past this many bytes leaves it as it is. That lets one be moved backwards too.
const PERIOD_BYTES: u64 = (1 << 31) - 1;

fn shifted(crc: u32, bytes: u64) -> u32 {
    crc32c_combine(crc, 0, bytes)
}

pub fn crc_of_zeros(length: u64) -> u32 {
    !shifted(!0, length)
}

/// The CRC of the `length` bytes that lie between a head and a tail, from the CRC of all three.
pub fn crc_between(whole: u32, head: u32, length: u64, tail: u32, tail_bytes: u64) -> u32 {
    let without_tail = shifted(whole ^ tail, PERIOD_BYTES - tail_bytes % PERIOD_BYTES);
    without_tail ^ shifted(head, length)
}

/// The CRC of a chunk in which `new` takes the place of `old`, with `tail_bytes` after them.
pub fn crc_overwritten(whole: u32, old: u32, new: u32, tail_bytes: u64) -> u32 {
    whole ^ shifted(old ^ new, tail_bytes)
}

#[cfg(test)]
mod tests {
    use chunkserver_ec::crc32c;

    use super::*;

    #[test]
    fn each_formula_agrees_with_a_pass_over_the_bytes() {
        let bytes: Vec<u8> = (0..70_000u32).map(|n| (n % 251) as u8).collect();
        let whole = crc32c(&bytes);
        for (start, end) in [(0, 0), (0, 70_000), (1, 2), (300, 66_000), (69_999, 70_000)] {
            let length = end - start;
            let tail_bytes = (bytes.len() - end) as u64;
            let [head, middle, tail] =
                [&bytes[..start], &bytes[start..end], &bytes[end..]].map(crc32c);
            assert_eq!(
                crc_between(whole, head, length as u64, tail, tail_bytes),
                middle
            );
            let zeros = crc_of_zeros(length as u64);
            assert_eq!(zeros, crc32c(&vec![0; length]));
            let mut edited = bytes.clone();
            edited[start..end].fill(0);
            assert_eq!(
                crc_overwritten(whole, middle, zeros, tail_bytes),
                crc32c(&edited)
            );
        }
    }

    #[test]
    fn a_tail_of_many_gigabytes_can_be_taken_off() {
        let body = crc32c(b"body");
        let tail_bytes = 15 << 30;
        let tail = crc_of_zeros(tail_bytes);
        let whole = crc32c_combine(body, tail, tail_bytes);
        assert_eq!(crc_between(whole, 0, 4, tail, tail_bytes), body);
    }
}
