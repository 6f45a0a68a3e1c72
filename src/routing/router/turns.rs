//! What the router tells the caches: of the fleet, and of each turn of a long conversation.

use std::sync::atomic::Ordering::Relaxed;

use super::Router;
use crate::config::{Settings, StrategyName};
use crate::model::{Instant, Tokens, Work};
use crate::routing::cache::{Capacity, Expected, OpenTurn, Placement, Via};
use crate::routing::fleet::backend::{Backend, BackendState};
use crate::routing::pool::BackendQuery;
use crate::routing::pricer::latest_start;
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;

impl Router {
    /// Call once for a request, before it is routed. `None` if it is no long conversation's.
    pub(crate) fn begin_turn(&self, query: &mut BackendQuery, now: Instant) -> Option<OpenTurn> {
        let BackendQuery { request, pool, settings, .. } = &*query;
        let is_long =
            || pool.prompt_tokens(request).whole() >= self.caches.shortest_followed.load(Relaxed);
        if request.work != Work::Generate || !self.follows_conversations(settings) || !is_long() {
            return None;
        }
        let open = self.caches.conversations.open(request, pool.profile.salt, Via::Here, now);
        query.tried.turn = Some(open.turn);
        query.tried.held_until = latest_start(query, now);
        Some(open)
    }

    pub(crate) fn end_turn(&self, open: OpenTurn, now: Instant) {
        self.outbox.turn_ended(open.turn.conversation);
        self.caches.conversations.set_time(now);
    }

    /// The request is sent to `winner`, which has to compute `uncached` of it.
    pub(in crate::routing) fn note_in_cache(
        &self,
        input: &PricingInput<'_>,
        winner: &Estimate<'_>,
        uncached: Tokens,
    ) -> Option<Expected> {
        let (cache, written) = (&winner.replica.backend.cache, uncached + input.expected_output);
        self.caches.record(&input.cache, cache, written);
        let (speed, prompt) = (&winner.snapshot.speed, input.long_prompt()?);
        let placement = Placement {
            cached: winner.cached,
            prefill: speed.prefill_time(input.prompt - winner.cached, winner.cached),
            rebuild: speed.prefill_time(input.prompt - input.shared, input.shared),
            written,
            now: input.now,
        };
        Some(self.caches.conversations.place(
            prompt,
            input.cache.shared_blocks(),
            cache,
            &placement,
        ))
    }

    pub(super) fn tick_caches(&self, settings: &Settings, now: Instant) {
        self.caches.conversations.set_time(now);
        let mut pools = settings.upstreams.listed().iter();
        let may_hold = settings.hold
            && (self.follows_conversations(settings)
                || pools.any(|it| self.follows_conversations(it)));
        let tick = |backend: &Backend| {
            let state = backend.lock();
            let (stated, is_idle) = (capacity(&state), state.load.all_requests() == 0);
            drop(state);
            backend.cache.tick(stated, may_hold, is_idle, now);
            stated.map(|it| it.short_prompt().whole())
        };
        let shortest = self.backends().iter().filter_map(|backend| tick(backend)).min();
        self.caches.shortest_followed.store(shortest.unwrap_or(u64::MAX), Relaxed);
    }

    pub(in crate::routing) fn follows_conversations(&self, settings: &Settings) -> bool {
        settings.strategy == StrategyName::Phased
            && settings.engine_metrics
            && !self.pricer().ranking(settings).replaces_ranking()
    }
}

fn capacity(backend: &BackendState) -> Option<Capacity> {
    if let Some(gpu) = backend.kv_capacity() {
        let host = backend.scrape().and_then(|it| it.gauges.host_capacity_tokens);
        return Some(Capacity::Tokens { gpu, host: Tokens(host.unwrap_or(0.0)) });
    }
    let facts = backend.facts()?;
    let [model] = facts.models.as_deref()? else { return None };
    Some(Capacity::Slots { count: facts.slots?, each: Tokens::from(model.context?) })
}
