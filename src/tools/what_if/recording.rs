//! A recording in memory. A request takes a fixed size, whatever its prompt: it names the request
//! whose start it shares.

use std::collections::BTreeMap;

use crate::tools::bench::Ms;
use crate::tools::bench::traffic::{Piece, mix};
use crate::trace::{TracedFleet, TracedReplica};

#[derive(Default)]
pub(crate) struct Recording {
    /// In the order in which they ended.
    pub(super) requests: Vec<Recorded>,
    pub(super) models: Vec<String>,
    pub(super) backends: Vec<String>,
    pub(super) started: String,
    /// The last that was written.
    pub(super) fleet: TracedFleet,
    /// The last of each, by model and backend, with those that have left.
    pub(super) replicas: BTreeMap<(String, String), TracedReplica>,
    /// Requests that the recorder left out.
    pub(super) missed: u64,
    pub(super) notes: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Recorded {
    pub(super) arrived: Ms,
    pub(super) prompt: u32,
    pub(super) output: u32,
    pub(super) cached: Option<u32>,
    pub(super) max_tokens: Option<u32>,
    /// An earlier request, and the tokens at its start that this one has too.
    pub(super) base: Option<(u32, u32)>,
    /// The tokens at its start that some other conversation has too.
    pub(super) lent: u32,
    /// The first turn of its conversation, and the next.
    pub(super) opening: u32,
    pub(super) next: Option<u32>,
    pub(super) model: u32,
    pub(super) backend: Option<u32>,
    pub(super) queued: f32,
    /// Only where it was seen as it was made.
    pub(super) first_token: Option<f32>,
    pub(super) total: f32,
    pub(super) ending: Ending,
    pub(super) was_retried: bool,
    pub(super) is_batch: bool,
    pub(super) stream: bool,
    pub(super) tools: bool,
    pub(super) is_embedding: bool,
    pub(super) continues: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Served,
    /// The engine did the work so far, but the time says nothing.
    ClientLeft,
    /// Shed or failed. It is replayed with a usual reply.
    Unserved,
}

impl Recorded {
    pub(super) fn ended(&self) -> Ms {
        self.arrived + f64::from(self.total)
    }

    /// Whether a person waited for all of it.
    pub(super) fn counts(&self) -> bool {
        !self.is_batch && self.ending != Ending::ClientLeft
    }
}

impl Recording {
    /// A request's prompt. In a `copy` of its conversation, only what others have too is the same.
    pub(super) fn pieces(&self, index: usize, copy: u64) -> Vec<Piece> {
        let (mut pieces, mut next) = (Vec::new(), Some((index as u32, u32::MAX)));
        while let Some((index, limit)) = next {
            let request = &self.requests[index as usize];
            let end = limit.min(request.prompt);
            let start = request.base.map_or(0, |(_, shared)| shared).min(end);
            let split = if copy == 0 { end } else { request.lent.clamp(start, end) };
            let piece =
                |copy, tokens: u32| Piece { id: mix(copy, index.into()), tokens: tokens as usize };
            pieces.extend([piece(copy, end - split), piece(0, split - start)]);
            next = request.base.map(|(base, _)| (base, start));
        }
        pieces.into_iter().rev().filter(|piece| piece.tokens > 0).collect()
    }
}
