//! What other gateways, and the other processes of an upgrade, have on a backend.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::model::Tokens;

/// One gateway's requests there, or the sum of several. Its fields are a part of the bulletin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 6]", into = "[u32; 6]")]
pub(crate) struct PeerLoad {
    pub(crate) requests: u16,
    /// Those that have had their first token, those that are batch work, and those that are not.
    pub(super) streaming: u16,
    pub(super) batch: u16,
    pub(super) interactive: u16,
    /// In tokens, as in the gateway's own load.
    context: u32,
    memory: u32,
}

impl PeerLoad {
    pub(super) fn new(counts: [usize; 4], context: Tokens, memory: Tokens) -> Self {
        let [a, b, c, d] = counts.map(|count| count as u32);
        Self::from([a, b, c, d, context.0 as u32, memory.0 as u32])
    }

    /// Of requests of which nothing else is known.
    pub(crate) fn of_requests(count: usize) -> Self {
        Self::new([count, 0, 0, count], Tokens::ZERO, Tokens::ZERO)
    }

    pub(super) fn context(self) -> Tokens {
        Tokens(self.context.into())
    }

    pub(super) fn memory(self) -> Tokens {
        Tokens(self.memory.into())
    }

    /// Contexts grow with every token, which alone is no news.
    pub(crate) fn has_same_counts(self, other: Self) -> bool {
        (self.requests, self.streaming) == (other.requests, other.streaming)
    }
}

impl Add for PeerLoad {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let (own, other) = (<[u32; 6]>::from(self), <[u32; 6]>::from(other));
        Self::from(std::array::from_fn(|at| own[at].saturating_add(other[at])))
    }
}

impl From<[u32; 6]> for PeerLoad {
    fn from([requests, streaming, batch, interactive, context, memory]: [u32; 6]) -> Self {
        let requests = requests.try_into().unwrap_or(u16::MAX);
        let [streaming, batch, interactive] =
            [streaming, batch, interactive].map(|part| part.min(requests.into()) as u16);
        Self { requests, streaming, batch, interactive, context, memory }
    }
}

impl From<PeerLoad> for [u32; 6] {
    fn from(it: PeerLoad) -> Self {
        [
            it.requests.into(),
            it.streaming.into(),
            it.batch.into(),
            it.interactive.into(),
            it.context,
            it.memory,
        ]
    }
}
