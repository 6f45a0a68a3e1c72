//! A simulated prompt, which has no text, as the router sees it.

use dio_mock::BYTES_PER_TOKEN;

use crate::model::{Block, ByteCount, Prompt};
use crate::tools::bench::traffic::{Piece, mix};

/// Cut as the request scan cuts: at the ends of messages, and in blocks that grow with the offset.
pub(crate) fn prompt<'a>(
    messages: impl Iterator<Item = &'a [Piece]>,
    mid_conversation: bool,
) -> Prompt {
    let mut prompt = Prompt { mid_conversation, ..Prompt::default() };
    let (mut chain, mut cut, mut bytes) = (0, 0, 0);
    for pieces in messages {
        for piece in pieces {
            chain = mix(chain, piece.id);
            prompt.opening = if bytes < 256 { chain } else { prompt.opening };
            bytes += (piece.tokens * BYTES_PER_TOKEN) as u64;
            while cut + block_bytes(cut) <= bytes {
                cut += block_bytes(cut);
                prompt.blocks.push(Block { hash: mix(chain, cut), end: ByteCount(cut) });
            }
        }
        if cut < bytes {
            cut = bytes;
            prompt.blocks.push(Block { hash: mix(chain, cut), end: ByteCount(cut) });
        }
    }
    Prompt { bytes: ByteCount(bytes), ..prompt }
}

fn block_bytes(offset: u64) -> u64 {
    1 << (offset / 16).max(256).ilog2()
}
