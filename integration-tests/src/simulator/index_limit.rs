//! The memory that a store's index may take. Little of it puts the index on the drives.

use chunkserver::offline::Tools;

use super::config::AMPLE_INDEX_BYTES;
use super::dice::Dice;
use super::world::World;

/// The least leaves a cache of one page, and tables of a few records.
const LIMITS: [u64; 6] = [
    2 << 10,
    6 << 10,
    16 << 10,
    16 << 10,
    64 << 10,
    AMPLE_INDEX_BYTES,
];

pub(super) fn draw_limit(dice: &Dice) -> u64 {
    dice.pick(&LIMITS)
}

/// The limit for the next life. It may be lower than the index that the last life left.
pub(super) fn draw_index_limit(world: &World) -> u64 {
    if !world.config.limits_index {
        return AMPLE_INDEX_BYTES;
    }
    let limit = draw_limit(&world.dice);
    world.log(format_args!("the index may take {limit} bytes"));
    limit
}

/// The tools for a stopped pool get such a limit too.
pub(super) fn tools(world: &World) -> Tools {
    Tools::new().index_limit(draw_index_limit(world))
}
