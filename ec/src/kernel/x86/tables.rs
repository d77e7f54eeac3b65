//! Multiplication by each element of GF(2^8), in the forms that vector instructions take.

/// The field's polynomial, x^8 + x^4 + x^3 + x^2 + 1, without its top term.
const POLYNOMIAL: u8 = 0x1d;

/// For `PSHUFB`: the products with each low nibble, and with each high nibble.
pub(super) static NIBBLES: [[[u8; 16]; 2]; 256] = {
    let mut tables = [[[0; 16]; 2]; 256];
    let mut at = 0;
    while at < 256 * 16 {
        let (weight, nibble) = (at / 16, at % 16);
        tables[weight][0][nibble] = multiply(weight as u8, nibble as u8);
        tables[weight][1][nibble] = multiply(weight as u8, (nibble as u8) << 4);
        at += 1;
    }
    tables
};

/// For `GF2P8AFFINEQB`: byte 7 - i marks the bits of the input whose sum is bit i of the product.
pub(super) static MATRICES: [u64; 256] = {
    let mut matrices = [0; 256];
    let mut at = 0;
    while at < 256 * 64 {
        let (weight, from, to) = (at / 64, at / 8 % 8, at % 8);
        let bit = multiply(weight as u8, 1 << from) >> to & 1;
        matrices[weight] |= (bit as u64) << (8 * (7 - to) + from);
        at += 1;
    }
    matrices
};

const fn multiply(mut left: u8, mut right: u8) -> u8 {
    let mut product = 0;
    while right != 0 {
        product ^= left * (right & 1);
        left = (left << 1) ^ (POLYNOMIAL * (left >> 7));
        right >>= 1;
    }
    product
}

#[cfg(test)]
mod tests {
    use reed_solomon_erasure::galois_8;

    use super::*;

    /// One byte of `GF2P8AFFINEQB`, as Intel's manual defines it.
    fn affine(matrix: u64, byte: u8) -> u8 {
        let bit = |i: usize| ((matrix.to_le_bytes()[7 - i] & byte).count_ones() as u8 & 1) << i;
        (0..8).map(bit).sum()
    }

    #[test]
    fn both_tables_give_every_product_of_the_reference() {
        assert_eq!(MATRICES[1], 0x0102_0408_1020_4080, "the identity");
        for weight in 0..=255u8 {
            let [low, high] = NIBBLES[usize::from(weight)];
            for byte in 0..=255u8 {
                let product = galois_8::mul(weight, byte);
                let halves = low[usize::from(byte & 15)] ^ high[usize::from(byte >> 4)];
                assert_eq!(halves, product);
                assert_eq!(affine(MATRICES[usize::from(weight)], byte), product);
            }
        }
    }
}
