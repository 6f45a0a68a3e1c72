//! Who waits for a model at the other gateways.
//!
//! A gateway that frees a place would give it to its own line for ever. So while the first in
//! another's line should go before its own, it leaves alone the backends that this waiter can use,
//! though never for long, since it may be waiting for something else.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::config::{ClientId, Priority};
use crate::model::{Instant, Millis};
use crate::routing::Sender;
use crate::routing::queue::shares::Shares;

/// Another gateway takes a place within two rounds of the store. Judgements, as are the margins:
/// a closer order is not worth a place that stands empty.
const LONGEST_YIELD: Millis = Millis(300.0);
const AGE_MARGIN: Millis = Millis(500.0);
const WORK_MARGIN: f64 = 8000.0;

/// In one gateway's line, the first that waits for some backend.
#[derive(Clone)]
pub(crate) struct Front {
    pub(crate) client: ClientId,
    pub(crate) priority: Priority,
    pub(crate) since: Instant,
    /// The keys of the backends that it can use. Empty is all.
    pub(crate) backends: Vec<u64>,
}

/// The backends that a line leaves to the other gateways for now.
pub(crate) enum Yield {
    All,
    /// By their keys.
    Only(Vec<u64>),
}

#[derive(Default)]
pub(crate) struct PeerLines {
    has_any: AtomicBool,
    /// Only the shares' lock is taken under this one.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fronts: Vec<Front>,
    /// By priority.
    yielding_since: [Option<Instant>; 2],
}

impl PeerLines {
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub(crate) fn set(&self, fronts: Vec<Front>) {
        self.has_any.store(!fronts.is_empty(), Relaxed);
        self.state.lock().fronts = fronts;
    }

    /// What the first in this gateway's line, which has waited `since`, leaves to the others.
    pub(crate) fn yields(
        &self,
        own: Sender,
        since: Instant,
        shares: &Shares,
        now: Instant,
    ) -> Yield {
        if self.is_empty() {
            return Yield::Only(Vec::new());
        }
        let State { fronts, yielding_since } = &mut *self.state.lock();
        let served = |client| f64::from_bits(shares.served(client, own.priority));
        let is_ahead = |front: &Front| match front.priority == own.priority {
            false => front.priority < own.priority,
            true if front.client == own.client => front.since + AGE_MARGIN < since,
            true => served(front.client) + WORK_MARGIN / own.share < served(own.client),
        };
        let began = &mut yielding_since[own.priority as usize];
        let yields = fronts.iter().any(is_ahead) && now - *began.get_or_insert(now) < LONGEST_YIELD;
        began.take_if(|_| !yields);
        let ahead = fronts.iter().filter(|front| yields && is_ahead(front));
        if ahead.clone().any(|front| front.backends.is_empty()) {
            return Yield::All;
        }
        Yield::Only(ahead.flat_map(|front| &front.backends).copied().collect())
    }
}
