//! A bucket's public-access block.

use super::Backend;
use super::bucket::{PublicAccess, PublicAccessBlock as Block, Settings};
use crate::s3::error::Result;

/// What a new bucket has.
const FULL_BLOCK: Block = Block {
    block_public_acls: true,
    ignore_public_acls: true,
    block_public_policy: true,
    restrict_public_buckets: true,
};

/// The block that is in force. `None` if an admin has deleted it.
pub fn block(backend: &Backend, settings: &Settings) -> Option<Block> {
    match settings.public_access {
        // A restore since then may have lost the change that blocked access again.
        Some(set) if set.restored_below == backend.restored_below().0 => set.block,
        _ => Some(FULL_BLOCK),
    }
}

pub fn set_block(backend: &Backend, settings: &mut Settings, block: Option<Block>) -> Result<()> {
    if block == Some(FULL_BLOCK) {
        settings.public_access = None;
        return Ok(());
    }
    let restored_below = backend.restored_below().0;
    require!(
        restored_below != u64::MAX,
        ServiceUnavailable,
        "this gateway has yet to check its catalog; try again"
    );
    settings.public_access = Some(PublicAccess {
        block,
        restored_below,
    });
    Ok(())
}
