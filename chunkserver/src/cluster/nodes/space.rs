//! How much hosts of some sizes can hold, and what has to move so that they can.

/// The data that domains of these sizes hold in blobs of `data` + `parity` shards. With too few
/// domains, those that are lacking are taken to be like the smallest.
pub fn usable_bytes(mut sizes: Vec<u64>, data: usize, parity: usize) -> u64 {
    sizes.sort_unstable();
    let mut width = (data + parity).min(sizes.len()) as u64;
    let mut total = sizes.iter().sum::<u64>();
    // A domain that could take a shard of every blob has room that cannot be used.
    while let Some(largest) = sizes.pop_if(|largest| *largest > total / width) {
        width -= 1;
        total -= largest;
    }
    total.checked_div(width).unwrap_or(0) * data as u64
}

#[derive(Clone, Copy)]
pub struct Space {
    pub capacity: u64,
    pub room: u64,
}

/// Bytes to move from one domain to another, by their indexes.
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub bytes: u64,
}

/// The least that has to move so that blobs of `width` shards can fill all domains.
///
/// A new blob has one shard at most in a domain. So a domain with more than one part in `width` of
/// all free space would have some left over, and old shards must fill that.
pub fn transfers(domains: &[Space], width: usize) -> Vec<Transfer> {
    if domains.len() <= width {
        return Vec::new();
    }
    let capacities = domains.iter().map(|domain| domain.capacity);
    let filled_max = usable_bytes(capacities.collect(), 1, width - 1);
    let usable_room =
        |domain: &Space| (domain.room).saturating_sub(domain.capacity.saturating_sub(filled_max));
    let rooms = Vec::from_iter(domains.iter().map(usable_room));
    let room_max = rooms.iter().sum::<u64>() / width as u64;
    let lacks = Vec::from_iter(rooms.iter().map(|&room| room_max.saturating_sub(room)));
    let all_lack = u128::from(lacks.iter().sum::<u64>().max(1));
    let mut transfers = Vec::new();
    for (to, room) in rooms.iter().enumerate() {
        let excess = room.saturating_sub(room_max);
        if excess <= domains[to].capacity.min(filled_max) / 100 {
            continue;
        }
        for (from, &lack) in lacks.iter().enumerate().filter(|(_, lack)| **lack > 0) {
            let bytes = (u128::from(excess) * u128::from(lack) / all_lack) as u64;
            transfers.push(Transfer { from, to, bytes });
        }
    }
    transfers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_domain_counts_only_for_one_shard_of_each_blob() {
        for (sizes, usable) in [
            (&[10, 10, 10][..], 20),
            (&[10, 90, 10], 20),
            (&[10, 10, 10, 90], 30),
            (&[10, 20], 20),
            (&[0, 5, 5], 0),
            (&[], 0),
        ] {
            assert_eq!(usable_bytes(sizes.into(), 2, 1), usable, "{sizes:?}");
        }
    }

    #[test]
    fn only_what_new_blobs_could_not_fill_is_moved() {
        let full = (900, 0);
        for (domains, moved) in [
            (&[full, full, full, (900, 900)][..], 600),
            (&[full, full, full, (900, 900), (900, 900)], 600),
            (&[full, full, full, (900, 900), (900, 900), (900, 900)], 0),
            (&[(900, 700), (900, 700), (900, 700), (900, 900)], 0),
            // The large one has a shard of every blob already.
            (&[(900, 300), (900, 300), (900, 300), (9000, 8100)], 0),
            (&[full, full, (900, 900)], 0),
        ] {
            let spaces = domains
                .iter()
                .map(|&(capacity, room)| Space { capacity, room });
            let transfers = transfers(&Vec::from_iter(spaces), 3);
            let bytes = transfers.iter().map(|transfer| transfer.bytes);
            assert_eq!(bytes.sum::<u64>(), moved, "{domains:?}");
        }
    }
}
