//! From a query to what pricing is given.

use crate::config::Settings;
use crate::model::{Instant, Millis};
use crate::routing::cache::Caches;
use crate::routing::fleet::replicas::Replicas;
use crate::routing::pool::BackendQuery;
use crate::routing::pricing::admission::LatencyBudget;
use crate::routing::pricing::input::{Ahead, PricingInput};
use crate::routing::pricing::policy::Policy;
use crate::routing::pricing::strategy::{self, Customised, Ranking};

/// Of a deadline, the share that holding and the rebuilding after it may use.
const SHARE_OF_DEADLINE: f64 = 0.8;

/// The part of the router that a decision reads, beside the query and its pool.
#[derive(Clone, Copy)]
pub(super) struct Pricer<'a> {
    pub(super) caches: &'a Caches,
    pub(super) policy: &'a Policy,
}

impl<'a> Pricer<'a> {
    pub(super) fn ranking(self, settings: &Settings) -> Customised<'a> {
        Customised { built_in: strategy::of(settings.strategy), policy: self.policy }
    }

    pub(super) fn input(
        self,
        BackendQuery { request, pool, settings, rights, tried }: &'a BackendQuery,
        replicas: &'a Replicas,
        ahead: &'a Ahead,
        now: Instant,
    ) -> PricingInput<'a> {
        let clocks = replicas.all.iter().map(|replica| &*replica.backend.cache);
        let affinity = self.ranking(settings).affinity();
        let needs_forecast =
            LatencyBudget::of(request, &pool.name, settings).enforced || !self.policy.is_empty();
        let mut cache =
            self.caches.look_up(request, pool.profile.salt, affinity, needs_forecast, clocks);
        let sizes = *pool.profile.sizes.lock();
        if tried.turn.is_some_and(|turn| turn.extends(&request.prompt, cache.longest())) {
            cache.ignore_fork();
        }
        let shared = sizes.prompt_tokens(cache.shared());
        PricingInput {
            canary: replicas.canaries.for_request(request, &replicas.all, &cache),
            request,
            rights,
            tried,
            settings,
            profile: &pool.profile,
            replicas,
            sizes,
            prompt: sizes.prompt_tokens(request.prompt.bytes),
            shared,
            expected_output: sizes.expected_output(request),
            cache,
            ahead,
            queued_ahead: ahead.waiters as f64 / replicas.all.len().max(1) as f64,
            now,
        }
    }
}

impl Ahead {
    pub(crate) fn of_newcomer(
        query @ BackendQuery { request, pool, tried, .. }: &BackendQuery,
    ) -> Self {
        Self {
            waiters: if tried.is_retry { 0 } else { pool.waiting_before(query) },
            has_held: tried.turn.is_some() && pool.has_held_before(request.priority()),
            ..Self::default()
        }
    }
}

/// When a turn that has just arrived goes through, if it is held. `None` if it may not be.
pub(crate) fn latest_start(query: &BackendQuery, now: Instant) -> Option<Instant> {
    let BackendQuery { request, pool, settings, rights, tried } = query;
    let turn = tried.turn.filter(|turn| turn.is_returning && !rights.is_pinned())?;
    let timeouts = settings.queue_timeout_of(request.priority()).min(settings.first_token_timeout);
    let budget = LatencyBudget::of(request, &pool.name, settings).enforced_limit();
    let deadline = budget.unwrap_or(Millis::FOREVER).min(timeouts.into());
    let by_deadline = now + (SHARE_OF_DEADLINE * deadline - turn.last?.rebuild);
    Some(by_deadline.min(turn.waiting_since + settings.max_hold.into()))
}
