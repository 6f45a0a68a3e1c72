//! Sizes in a prompt's blocks.

use crate::model::{Block, ByteCount};

pub(super) fn bytes_before(blocks: &[Block], depth: usize) -> ByteCount {
    depth
        .checked_sub(1)
        .and_then(|last| blocks.get(last))
        .map_or(ByteCount::ZERO, |block| block.end)
}
