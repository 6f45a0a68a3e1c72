//! One request on one backend. While it lives the backend counts it as load, and it reports what
//! the reply shows of the backend.

mod expectations;
mod lesson;
mod stream;

use std::sync::Arc;

use arc_swap::ArcSwap;

use self::expectations::Expectations;
pub(crate) use self::lesson::{Dropped, Lesson};
use self::stream::StreamProgress;
use crate::api::Needs;
use crate::config::Settings;
use crate::engines::Engine;
use crate::model::{Instant, Millis, Tokens, Work};
use crate::routing::cache::Expected;
use crate::routing::fleet::backend::{Findings, Fitness, InFlight, Member};
use crate::routing::fleet::replica::Replica;
use crate::routing::history::DecisionRecord;
use crate::routing::pricing::estimate::{Estimate, Forecast};
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::profile::TrafficProfile;
use crate::routing::pricing::strategy::Reason;
use crate::routing::request::Request;
use crate::routing::shares::{ShareCharge, Shares};

/// A request that says nothing for this many times its forecast is overdue.
const PATIENCE: f64 = 3.0;
/// The first forecasts guess at a GPU, and a healthy CPU was measured to take this many times
/// as long.
const PATIENCE_WITH_A_GUESS: f64 = 100.0;
/// A reply is taken to be at most this many times the usual length.
const LONGEST_REPLY: f64 = 8.0;

/// A request is late, which alone proves nothing, after this many times its forecast and this much
/// more.
const LATE_AFTER_FORECASTS: f64 = 1.5;
const LATE_MARGIN: Millis = Millis(200.0);
/// A real request that tests a hung backend goes elsewhere after this many times its forecast and
/// this much more. Each failed trial adds a share, in case the backend has only become slow.
const TRIAL_FORECASTS: f64 = 2.0;
const TRIAL_MARGIN: Millis = Millis(500.0);
const MORE_FOR_EACH_TRIAL: f64 = 0.25;
const LONGEST_TRIAL: Millis = Millis::seconds(30.0);

pub(crate) struct Assignment {
    pub(crate) backend: AssignedBackend,
    context: Circumstances,
    plan: Expectations,
    stream: StreamProgress,
    late_at: Instant,
    client_slow: bool,
    /// Towards its client's share, if it waited.
    charge: Option<ShareCharge>,
    counted: Counted,
}

/// The backend as it was when the request was sent.
#[derive(Clone)]
pub(crate) struct AssignedBackend {
    pub(crate) replica: Replica,
    pub(crate) member: Arc<Member>,
    pub(crate) engine: Engine,
    pub(crate) needs: Needs,
    pub(crate) findings: Findings,
    pub(crate) is_paid: bool,
    /// It was picked for want of a healthy backend.
    pub(crate) last_resort: bool,
    /// It was known to be out, so its failure says nothing about the request.
    pub(crate) was_out: bool,
    /// It was hung, and another could serve: how long it has to show that it works again.
    pub(crate) trial_patience: Option<Millis>,
    pub(crate) serves_others: bool,
    pub(crate) context_too_small: bool,
    pub(crate) affinity_hit: bool,
    pub(crate) forecast: Forecast,
    /// The winning cost, if the strategy gives that as its prediction.
    pub(crate) score: Option<Millis>,
    /// Why it was chosen. `None` for a request with no prompt.
    pub(crate) decision: Option<Arc<DecisionRecord>>,
}

struct Circumstances {
    request: Arc<Request>,
    profile: Arc<TrafficProfile>,
    settings: Arc<Settings>,
}

/// The request's entry in its backend's load. Dropping it removes the entry, so that no failure
/// can leak a count.
struct Counted {
    replica: Replica,
    key: usize,
}

/// A decision that is to be carried out.
pub(crate) struct NewAssignment<'a> {
    pub(crate) request: &'a Arc<Request>,
    pub(crate) settings: &'a Arc<Settings>,
    pub(crate) profile: &'a Arc<TrafficProfile>,
    pub(crate) shares: &'a ArcSwap<Shares>,
    pub(crate) input: &'a PricingInput<'a>,
    pub(crate) winner: &'a Estimate<'a>,
    pub(crate) reason: Reason,
    /// A healthy backend could have had the request.
    pub(crate) has_alternative: bool,
    /// Time in the gateway's queue.
    pub(crate) queued: Millis,
    pub(crate) is_from_line: bool,
    /// Batch work waits in the gateway.
    pub(crate) batch_waits: bool,
    pub(crate) uses_slopes: bool,
}

impl Assignment {
    /// `None` if another thread took the last place meanwhile, or has shut the engine to rest it.
    pub(crate) fn start(new: &NewAssignment<'_>) -> Option<Box<Self>> {
        let NewAssignment { request, settings, profile, shares, input, winner, .. } = *new;
        let (replica, now) = (winner.replica, input.now);
        let (mut backend, mut model) = (replica.backend.lock(), replica.state.lock());
        let has_prompt = request.work != Work::Opaque;
        let out_of_slots = backend.slots(&model, now).is_some_and(|slots| slots.are_exhausted());
        if backend.is_at_max_conns()
            || backend.is_at_rate_limit(now)
            || (has_prompt && out_of_slots)
            || (backend.away.is_some() && !input.rights.takes_it_as_it_is())
        {
            return None;
        }
        let mut plan = Expectations::new(new, &backend, &model);
        let patience = if profile.is_measured() { PATIENCE } else { PATIENCE_WITH_A_GUESS };
        let entry = InFlight {
            request: request.clone(),
            model: replica.state.clone(),
            sent_at: now,
            started: false,
            client_slow: false,
            due: now + patience * longest_silence(input, &winner.forecast),
            ends_at: now + winner.forecast.total(),
            context: input.prompt,
            memory: input.prompt - input.shared,
            prefill_from: backend.load.prefill.sent(),
            shown_work: if request.shows_first_token() { plan.work } else { Tokens::ZERO },
        };
        backend.count_towards_rate_limit(now);
        backend.load.batch.note_turn(request, new.batch_waits);
        let charge = (new.is_from_line && has_prompt && !input.tried.is_retry)
            .then(|| shares.load().charge(request.sender, plan.uncached, plan.expected_output));
        let affinity_hit = input.cache.is_hit(&replica.backend.cache);
        let key = backend.load.add(entry, affinity_hit);
        backend.load.prefill.add(plan.uncached, plan.work, plan.rates.prefill, now);
        backend.health.dispatched(now);
        let (forecast, condition) = (winner.forecast, winner.snapshot.condition);
        let first_sign =
            if request.shows_first_token() { forecast.first_token } else { forecast.total() };
        let late_at = now + LATE_AFTER_FORECASTS * first_sign + LATE_MARGIN;
        let is_trial = has_prompt && condition == Fitness::Hung && new.has_alternative;
        (plan.load_factor, plan.prefill_until) =
            (backend.load.factor(plan.context_cost), backend.load.prefill.sent());
        if request.is_batch() && !request.shows_first_token() {
            backend.load.batch.add_hidden(plan.work, plan.rates, plan.load_factor, now);
        }
        model.in_flight += 1;
        if has_prompt {
            (model.last_sent_at, model.measure_again) = (now, false);
            backend.load.silence.sent(late_at);
        }
        Some(Box::new(Self {
            backend: AssignedBackend {
                replica: replica.clone(),
                member: backend.member().clone(),
                engine: backend.engine(),
                needs: winner.snapshot.needs,
                findings: model.findings,
                is_paid: backend.is_paid(),
                last_resort: winner.drawbacks.serious.condition != Fitness::Up,
                was_out: !condition.can_serve(),
                trial_patience: is_trial
                    .then(|| trial_patience(first_sign, backend.health.failed_trials())),
                serves_others: backend.health.serves_others(now),
                context_too_small: !input.fits(replica),
                affinity_hit,
                forecast: winner.forecast,
                score: new.uses_slopes.then_some(winner.price.terms.total_ms),
                decision: None,
            },
            context: Circumstances {
                request: request.clone(),
                profile: profile.clone(),
                settings: settings.clone(),
            },
            plan,
            stream: StreamProgress::new(now),
            late_at,
            client_slow: false,
            charge,
            counted: Counted { replica: replica.clone(), key },
        }))
    }

    /// Counts one more call in the same place, if the backend's `requests_per_minute` allows it.
    pub(crate) fn take_further_call(&self, now: Instant) -> bool {
        let mut backend = self.backend.replica.backend.lock();
        let is_allowed = !backend.is_at_rate_limit(now);
        if is_allowed {
            backend.count_towards_rate_limit(now);
        }
        is_allowed
    }

    /// What its reply should say of the cache, if it is a long conversation's.
    pub(crate) fn expect(&mut self, expected: Option<Expected>) {
        self.plan.expected = expected;
    }

    /// The strategy's own prediction of the whole attempt.
    pub(crate) fn predicted(&self) -> Millis {
        self.plan.predicted
    }

    /// Whether it counts towards its client's share.
    pub(crate) fn is_charged(&self) -> bool {
        self.charge.is_some()
    }

    /// The prompt tokens that the backend lacks.
    pub(crate) fn uncached(&self) -> Tokens {
        self.plan.uncached
    }

    /// Estimates the tokens made so far.
    pub(crate) fn output_so_far(&self, now: Instant) -> Tokens {
        let (plan, request) = (&self.plan, &self.context.request);
        match request.work {
            Work::Opaque | Work::Encode => Tokens::ZERO,
            Work::Generate if request.stream => {
                let made = plan.sizes.output_tokens(self.stream.output);
                request.max_tokens.map_or(made, |limit| made.min(limit))
            }
            Work::Generate => {
                let decoding = now - plan.sent_at - plan.forecast.first_token;
                let longest = request.max_tokens.unwrap_or(LONGEST_REPLY * plan.expected_output);
                Tokens(decoding / plan.decoding(Tokens(1.0))).max(Tokens::ZERO).min(longest)
            }
        }
    }

    /// The client reads slower than the engine writes, so the timing says nothing of the engine.
    pub(crate) fn mark_client_slow(&mut self) {
        self.client_slow = true;
        self.counted.replica.backend.lock().load.mark_client_slow(self.counted.key);
    }
}

fn trial_patience(first_sign: Millis, failed_trials: u32) -> Millis {
    let growth = 1.0 + MORE_FOR_EACH_TRIAL * f64::from(failed_trials);
    let longest = LONGEST_TRIAL.max(LATE_AFTER_FORECASTS * first_sign);
    ((TRIAL_FORECASTS * first_sign + TRIAL_MARGIN) * growth).min(longest)
}

/// How long the request should take to show that the engine works on it.
fn longest_silence(input: &PricingInput<'_>, forecast: &Forecast) -> Millis {
    let (request, usual) = (input.request, input.expected_output);
    if request.work == Work::Opaque {
        return Millis::FOREVER;
    }
    if request.shows_first_token() {
        return forecast.first_token;
    }
    let longest = LONGEST_REPLY * usual;
    let longest = request.max_tokens.map_or(longest, |limit| limit.min(longest));
    forecast.first_token + forecast.reply * (longest / usual.max(Tokens(1.0))).max(1.0)
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut backend = self.replica.backend.lock();
        backend.load.remove(self.key);
        self.replica.state.lock().in_flight -= 1;
    }
}
