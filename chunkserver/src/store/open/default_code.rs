//! The code of a pool whose operator names none.

use crate::format::DriveRecord;
use crate::store::drives::Sizing;

/// The fewest drives for each code. Wider stripes store more, and more drives fail more often.
const CODES: [(usize, (usize, usize)); 4] =
    [(96, (20, 4)), (60, (16, 4)), (24, (12, 4)), (16, (9, 3))];
const SMALL_POOLS_CODE: (usize, usize) = (6, 2);
/// A code suits the failure domains if their limit leaves less than this of the space unused.
const UNUSED_PERCENT_MAX: f64 = 5.0;

/// Returns k and m. If no k suits the drives' failure domains, the domains are left out of it.
pub fn default_code(drives: &[DriveRecord]) -> (usize, usize) {
    let Some(&(_, (k, m))) = CODES.iter().find(|&&(fewest, _)| drives.len() >= fewest) else {
        return SMALL_POOLS_CODE;
    };
    let suits_domains = |&k: &usize| {
        let sizing = Sizing::new(k, m, drives.to_vec());
        sizing.domain_trouble().is_none() && sizing.domain_limit_cost_percent() < UNUSED_PERCENT_MAX
    };
    (
        (m + 1..=k)
            .rev()
            .step_by(m)
            .find(suits_domains)
            .unwrap_or(k),
        m,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The code for shelves with so many drives each. A single one has no label.
    fn code_for(shelves: &[usize]) -> (usize, usize) {
        let drives = shelves.iter().enumerate().flat_map(|(shelf, &count)| {
            let domain = if shelves.len() == 1 {
                String::new()
            } else {
                shelf.to_string()
            };
            vec![
                DriveRecord {
                    domain,
                    zones: 1000,
                    ..DriveRecord::default()
                };
                count
            ]
        });
        default_code(&Vec::from_iter(drives))
    }

    #[test]
    fn the_code_grows_with_the_pool() {
        let codes = [8, 15, 16, 23, 24, 59, 60, 95, 96].map(|drives| code_for(&[drives]));
        assert_eq!(
            codes,
            [
                (6, 2),
                (6, 2),
                (9, 3),
                (9, 3),
                (12, 4),
                (12, 4),
                (16, 4),
                (16, 4),
                (20, 4)
            ]
        );
    }

    #[test]
    fn few_or_uneven_shelves_lower_k_and_never_m() {
        assert_eq!(code_for(&[17; 6]), (20, 4));
        assert_eq!(code_for(&[25; 4]), (12, 4));
        assert_eq!(code_for(&[18, 18, 18, 18, 18, 12]), (16, 4));
        assert_eq!(code_for(&[6; 3]), (6, 3));
        assert_eq!(code_for(&[51; 2]), (20, 4));
        assert_eq!(code_for(&[4; 3]), (6, 2));
    }
}
