//! How many engines a model's present demand needs.
//!
//! ```text
//! at once  = the requests that an engine's slots and KV memory hold
//! cost     = prefill + fixed / at once + output × decode × (1 / at once + added load)
//! busy     = slack / (slack + WAIT_AT_THE_TAIL × cost)      slack = budget − own first token
//! needed   = (arrivals a second + waiting / CATCH_UP) × cost / busy
//! ```
//!
//! It is never less than what the contexts of long conversations fill. Their prefill is counted as
//! if they were kept, so that a cache that thrashes is not counted twice.
//!
//! A server with several ranks is one engine. Models that share engines are each counted alone.

use crate::config::Settings;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::fleet::replica::Replica;
use crate::routing::learning::demand::MeanSizes;
use crate::routing::pool::Pool;
use crate::routing::pricing::admission::LatencyBudget;

/// Those who wait should be served within this.
const CATCH_UP: Millis = Millis::seconds(60.0);
/// In one line with random arrivals and sizes, one wait in twenty is over three times the mean.
const WAIT_AT_THE_TAIL: f64 = 3.0;
/// Where one request alone all but misses the budget, no fleet would hold it.
const LEAST_BUSY: f64 = 0.25;
/// The slots of an engine that has shown none.
const USUAL_SLOTS: usize = 256;
/// Less than this part of an engine is no demand.
const NEGLIGIBLE: f64 = 1e-4;

impl Pool {
    /// In servers like those that it has now.
    pub(super) fn engines_needed(&self, settings: &Settings, now: Instant) -> f64 {
        let (rate, sizes) = {
            let demand = self.demand.lock();
            let waiting =
                (self.waiting() + demand.elsewhere.waiting) as f64 / CATCH_UP.as_seconds();
            (demand.own_rate(now) + demand.elsewhere.rate + waiting, demand.sizes())
        };
        let (budget, replicas) = (
            LatencyBudget::configured(&self.name, settings.of_pool(self.upstream.id)),
            self.replicas.load(),
        );
        let (mut servers, mut capacity) = (0.0, 0.0);
        let (mut memory, mut contexts) = (Tokens::ZERO, Tokens::ZERO);
        for replica in &replicas.all {
            let member = replica.backend.member();
            if !replica.role.backup && !member.spec.is_marked_paid() {
                servers += f64::from(member.rank.is_none_or(|rank| rank == 0));
                capacity += requests_a_second(replica, sizes, budget, settings, now);
                if let Some(cache) = replica.backend.cache.usage() {
                    memory += cache.size;
                    contexts += cache.live.memory;
                }
            }
        }
        contexts += self.held_turns(now).iter().map(|held| held.memory).sum();
        let by_memory = if memory > Tokens::ZERO { contexts / memory } else { 0.0 };
        (servers * (rate / capacity).max(by_memory) - NEGLIGIBLE).max(0.0).ceil()
    }
}

/// What one replica serves within the budget.
fn requests_a_second(
    replica: &Replica,
    MeanSizes { work, context, memory, output }: MeanSizes,
    budget: Millis,
    settings: &Settings,
    now: Instant,
) -> f64 {
    let snapshot = replica.snapshot(settings, now);
    let (speed, max_conns) = (snapshot.speed, replica.backend.member().spec.max_conns);
    let slots = snapshot.load.slots.map_or(USUAL_SLOTS, |slots| slots.count);
    let slots = if max_conns > 0 { slots.min(max_conns) } else { slots } as f64;
    let at_once =
        snapshot.kv_capacity.map_or(slots, |all| (all / (memory + output)).min(slots).max(1.0));
    let prefill = speed.rates.prefill * work;
    let share_of_steps = 1.0 / at_once + speed.context_cost.added_load(1, context + output / 2.0);
    let cost = prefill + speed.rates.fixed / at_once + speed.rates.decode * output * share_of_steps;
    let slack = (budget - WAIT_AT_THE_TAIL * prefill).max(Millis::ZERO);
    (slack / (slack + WAIT_AT_THE_TAIL * cost)).max(LEAST_BUSY) / cost.as_seconds()
}
