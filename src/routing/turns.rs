//! What the router tells the working set: of the fleet, and of each turn of a long conversation.

use super::working_set::{Capacity, Placement, Sighting};
use super::{Backend, CacheCheck, Inquiry, Router, Turn};
use crate::config::{Settings, StrategyName};
use crate::model::{Instant, Tokens, Usage};
use crate::routing::pricing::estimate::{Estimate, Question};

impl Router {
    /// Call once for a request, before it is routed. It must then wait while the turn is held.
    pub(crate) fn begin_turn(&self, inquiry: &mut Inquiry, now: Instant) -> Option<Turn> {
        let is_used = self.uses_working_set(&inquiry.settings);
        let turn = is_used.then(|| self.working_set.begin_turn(inquiry, now))??;
        inquiry.tried.conversation = Some(turn.conversation);
        inquiry.tried.was_held = turn.held_until.is_some();
        Some(turn)
    }

    /// `usage` is the reply's, if there was one.
    pub(crate) fn end_turn(&self, turn: Turn, usage: Usage, check: CacheCheck, now: Instant) {
        // Other gateways would blame the miss on the size.
        let shared = if check.tells_of_size() { usage } else { Usage::default() };
        self.outbox.turn_ended(turn.conversation, shared);
        self.working_set.end_turn(turn, usage, check, now);
    }

    pub(super) fn place_turn(&self, question: &Question<'_>, winner: &Estimate<'_>) {
        let Some(id) = question.tried.conversation else { return };
        let (speed, prompt) = (&winner.snapshot.speed, question.prompt);
        let placement = Placement {
            slot: winner.replica.backend.cache.slot(),
            shared: question.cache.shared_blocks(),
            cached: winner.cached,
            prefill: speed.prefill_time(prompt - winner.cached, winner.cached),
            rebuild: speed.prefill_time(prompt - question.shared, question.shared),
        };
        self.working_set.place(id, &question.prompted(), &placement);
    }

    pub(super) fn tick_working_set(&self, settings: &Settings, now: Instant) {
        let (backends, is_used) = (self.backends(), self.uses_working_set(settings));
        let fleet = backends.iter().filter(|_| is_used);
        let fleet: Vec<_> = fleet.map(|backend| sighting(backend, now)).collect();
        self.working_set.tick(&fleet, is_used && settings.hold, now);
    }

    pub(super) fn uses_working_set(&self, settings: &Settings) -> bool {
        settings.strategy == StrategyName::Phased
            && settings.engine_metrics
            && !self.ranking(settings).replaces_ranking()
    }
}

fn sighting(backend: &Backend, now: Instant) -> Sighting {
    let state = backend.lock();
    let slots = || {
        let facts = state.facts()?;
        let [model] = facts.models.as_deref()? else { return None };
        Some(Capacity::Slots { count: facts.slots?, each: Tokens::from(model.context?) })
    };
    Sighting {
        slot: backend.cache.slot(),
        epoch: backend.cache.epoch(),
        capacity: state.kv_capacity().map(Capacity::Tokens).or_else(slots),
        can_serve: state.can_serve(now) && !state.spec().backup,
        is_idle: state.load.all_requests() == 0,
        never_hits: state.scrape().is_some_and(|scrape| scrape.gauges.prefix_hits == Some(0.0)),
    }
}
