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
//!
//! A server with several ranks is one engine. Models that share engines are each counted alone.

use std::sync::Arc;

use crate::config::Settings;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::mean::Mean;
use crate::routing::pricing::estimate::{Estimate, PricingInput};
use crate::routing::{LatencyBudget, Pool, Replica, Router};

/// Arrivals fade at this pace, and sizes look back on so many requests.
const MEMORY: Millis = Millis::seconds(30.0);
const SIZES_MEMORY: u32 = 512;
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

pub(crate) struct Demand {
    /// Fading, as of `at`.
    arrivals: f64,
    at: Instant,
    began_at: Option<Instant>,
    /// Of a request, in tokens.
    work: Mean,
    context: Mean,
    memory: Mean,
    output: Mean,
    /// At the other gateways: requests a second, and those that wait.
    pub(crate) elsewhere: (f64, usize),
}

impl Default for Demand {
    fn default() -> Self {
        let [work, context, memory, output] = [Mean::guess(0.0); 4];
        let (at, elsewhere) = (Instant::START, (0.0, 0));
        Self { arrivals: 0.0, at, began_at: None, work, context, memory, output, elsewhere }
    }
}

impl Demand {
    /// Whether or not it is then served.
    pub(crate) fn arrive(&mut self, now: Instant) {
        self.began_at.get_or_insert(now);
        (self.arrivals, self.at) = (self.arrivals_at(now) + 1.0, self.at.max(now));
    }

    pub(crate) fn note_size(&mut self, input: &PricingInput<'_>, on: &Estimate<'_>) {
        let kept = on
            .cached
            .max(input.long_prompt().map_or(Tokens::ZERO, |it| it.repeated()))
            .min(input.prompt);
        let work = on.snapshot.speed.context_cost.prefill_work(input.prompt - kept, kept);
        self.work.add(work.0, SIZES_MEMORY);
        self.context.add(input.prompt.0, SIZES_MEMORY);
        self.memory.add((input.prompt - input.shared).0, SIZES_MEMORY);
        self.output.add(input.expected_output.0, SIZES_MEMORY);
    }

    /// Requests a second, at this gateway.
    pub(crate) fn own_rate(&self, now: Instant) -> f64 {
        // The first seconds must not be taken for a sample of all that follows.
        let age = (now - self.began_at.unwrap_or(now)).max(MEMORY / 3.0);
        self.arrivals_at(now) / (MEMORY.as_seconds() * (1.0 - (-(age / MEMORY)).exp()))
    }

    fn arrivals_at(&self, now: Instant) -> f64 {
        self.arrivals * (-((now - self.at).max(Millis::ZERO) / MEMORY)).exp()
    }
}

impl Router {
    /// For each model, in servers like those that it has now.
    pub(crate) fn engines_needed(&self, now: Instant) -> Vec<(Arc<Pool>, f64)> {
        let settings = self.settings();
        let needed =
            |pool: &Pool| if pool.is_used() { self.needed_by(pool, &settings, now) } else { 0.0 };
        // With no engine to measure by, zero would tell an autoscaler that there is no demand.
        let pools = self.models().into_iter().filter(|pool| !pool.is_empty());
        pools.map(|pool| (pool.clone(), needed(&pool))).collect()
    }

    pub(in crate::routing) fn needed_by(
        &self,
        pool: &Pool,
        settings: &Settings,
        now: Instant,
    ) -> f64 {
        let (rate, sizes) = {
            let demand = pool.demand.lock();
            let waiting = (pool.waiting() + demand.elsewhere.1) as f64 / CATCH_UP.as_seconds();
            let sizes = [demand.work, demand.context, demand.memory, demand.output];
            (
                demand.own_rate(now) + demand.elsewhere.0 + waiting,
                sizes.map(|mean| Tokens(mean.value)),
            )
        };
        let (budget, replicas) = (
            LatencyBudget::configured(&pool.name, settings.of_pool(pool.upstream.id)),
            pool.replicas.load(),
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
        contexts += pool.held_turns(now).iter().map(|held| held.memory).sum();
        let by_memory = if memory > Tokens::ZERO { contexts / memory } else { 0.0 };
        (servers * (rate / capacity).max(by_memory) - NEGLIGIBLE).max(0.0).ceil()
    }
}

/// What one replica serves within the budget.
fn requests_a_second(
    replica: &Replica,
    [work, context, memory, output]: [Tokens; 4],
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
