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
use crate::routing::line::Wait;
use crate::routing::request::Sender;
use crate::routing::shares::Shares;

/// Another gateway takes a place within two rounds of the store. A closer order is not worth a
/// place that stands empty.
const LONGEST_YIELD: Millis = Millis(300.0);
const AGE_MARGIN: Millis = Millis(500.0);
const WORK_MARGIN: f64 = 8000.0;
/// Gateways learn of each other's waits with a delay, and two must never each think the other first.
const CLOCK_ERROR: Millis = Millis(20.0);

/// In one gateway's line, the first that waits for some backend.
#[derive(Clone)]
pub(crate) struct Front {
    pub(crate) wait: Wait,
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
    /// By the kind of wait.
    has_any: [AtomicBool; 2],
    /// Only the shares' lock is taken under this one.
    state: Mutex<KnownLines>,
}

#[derive(Default)]
struct KnownLines {
    fronts: Vec<Front>,
    /// By priority.
    yielding_since: [Option<Instant>; 2],
}

impl Front {
    fn is_ahead(&self, own: Sender, since: Instant, shares: &Shares) -> bool {
        let served = |client| f64::from_bits(shares.served(client, own.priority));
        match self.priority == own.priority {
            false => self.priority < own.priority,
            true if self.client == own.client => self.since < since,
            true => served(self.client) + WORK_MARGIN / own.share < served(own.client),
        }
    }
}

impl PeerLines {
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_any.iter().any(|has| has.load(Relaxed))
    }

    /// For room.
    pub(crate) fn has_waiters(&self) -> bool {
        self.has_any[Wait::ForRoom as usize].load(Relaxed)
    }

    /// Of this priority, or of a more urgent one.
    pub(crate) fn holds_any(&self, priority: Priority) -> bool {
        let is_one = |it: &Front| it.wait == Wait::ForMemory && it.priority <= priority;
        self.has_held() && self.state.lock().fronts.iter().any(is_one)
    }

    fn has_held(&self) -> bool {
        self.has_any[Wait::ForMemory as usize].load(Relaxed)
    }

    pub(crate) fn set(&self, fronts: Vec<Front>) {
        for wait in [Wait::ForRoom, Wait::ForMemory] {
            self.has_any[wait as usize].store(fronts.iter().any(|it| it.wait == wait), Relaxed);
        }
        self.state.lock().fronts = fronts;
    }

    /// Whether another gateway holds a turn that goes before the first that is held here.
    pub(crate) fn has_held_before(&self, own: Sender, since: Instant, shares: &Shares) -> bool {
        let is_ahead = |it: &Front| {
            it.wait == Wait::ForMemory && it.is_ahead(own, since - CLOCK_ERROR, shares)
        };
        self.has_held() && self.state.lock().fronts.iter().any(is_ahead)
    }

    /// What the first in this gateway's line, which has waited `since`, leaves to the others.
    pub(crate) fn yields(
        &self,
        own: Sender,
        since: Instant,
        shares: &Shares,
        now: Instant,
    ) -> Yield {
        if !self.has_waiters() {
            return Yield::Only(Vec::new());
        }
        let KnownLines { fronts, yielding_since } = &mut *self.state.lock();
        let is_ahead =
            |it: &Front| it.wait == Wait::ForRoom && it.is_ahead(own, since - AGE_MARGIN, shares);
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
