//! How much each waiting client has been served, over its share.
//!
//! This is start-time fair queuing, counted in engine work as in VTC (arXiv 2401.00588). Only a
//! request that waited is counted, and a client that begins to wait starts where the last one
//! served stood, so neither an idle hour nor a busy one alone on the fleet counts later.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::{ClientId, Priority};
use crate::model::Tokens;
use crate::routing::request::Sender;

/// An output token takes a busy engine about this many times as long as a prompt token. It is
/// 3 to 10 on the GPU profiles of `dio mock`.
const OUTPUT_WEIGHT: f64 = 4.0;
/// So that empty requests are not free.
const WORK_OF_ANY_REQUEST: f64 = 16.0;

/// For the models that share engines. Nothing is taken under its lock.
#[derive(Default)]
pub(crate) struct Shares(Mutex<[Standings; 2]>);

/// Of one priority.
#[derive(Default)]
struct Standings {
    served: HashMap<ClientId, f64>,
    /// The most that a client had been served when its turn came.
    clock: f64,
}

/// What a request was counted as, to be corrected when it ends.
pub(crate) struct ShareCharge {
    shares: Arc<Shares>,
    sender: Sender,
    counted: f64,
}

impl Shares {
    /// The client had no request in the line until now.
    pub(crate) fn begin_waiting(&self, client: ClientId, priority: Priority) {
        let Standings { served, clock } = &mut self.0.lock()[priority as usize];
        let served = served.entry(client).or_default();
        *served = served.max(*clock);
    }

    /// A number that sorts as the amount does.
    pub(crate) fn served(&self, client: ClientId, priority: Priority) -> u64 {
        let Standings { served, clock } = &self.0.lock()[priority as usize];
        served.get(&client).unwrap_or(clock).to_bits()
    }

    pub(crate) fn charge(
        self: &Arc<Self>,
        sender: Sender,
        uncached: Tokens,
        output: Tokens,
    ) -> ShareCharge {
        let Standings { served, clock } = &mut self.0.lock()[sender.priority as usize];
        let (served, counted) =
            (served.entry(sender.client).or_insert(*clock), work(uncached, output));
        *clock = clock.max(*served);
        *served += counted / sender.share;
        ShareCharge { shares: self.clone(), sender, counted }
    }

    /// Nobody waits, so nobody is ahead or behind.
    pub(crate) fn forget(&self) {
        *self.0.lock() = Default::default();
    }
}

impl ShareCharge {
    pub(crate) fn settle(self, uncached: Tokens, output: Tokens) {
        let Sender { client, priority, share, .. } = self.sender;
        if let Some(served) = self.shares.0.lock()[priority as usize].served.get_mut(&client) {
            *served = (*served + (work(uncached, output) - self.counted) / share).max(0.0);
        }
    }
}

fn work(uncached: Tokens, output: Tokens) -> f64 {
    /// An engine may report anything.
    const MOST: f64 = 1e8;
    (WORK_OF_ANY_REQUEST + uncached.0.max(0.0) + OUTPUT_WEIGHT * output.0.max(0.0)).min(MOST)
}
