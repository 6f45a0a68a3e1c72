//! One decision: price the backends, apply admission and choose. It changes nothing, so routing a
//! request and explaining it are the same call.

use std::sync::Arc;

use fastrand::Rng;

use super::admission::{self, BudgetCheck, LatencyBudget};
use super::estimate::{Estimate, Exclusion};
use super::holding::{Hold, HoldReason};
use super::input::PricingInput;
use super::strategy::{Ranking, Reason, Selection, lowest};
use super::waking::{Wake, Waking};
use crate::config::AdmissionMode;
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::Fitness;

/// A budget that is all but spent is still checked, and is never zero.
const LEAST_BUDGET: Millis = Millis(1.0);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Refusal {
    NoBackend,
    /// No engine that has the model serves this route.
    RouteNotServed,
    /// Only paid backends have the model, and the client may use none.
    PaidNotAllowed,
    /// The backends that are left have had all the requests that they may in a minute.
    AtRateLimit,
    Shed {
        predicted: Millis,
        retry_after: Millis,
    },
    QueueFull {
        predicted: Millis,
    },
    QueueTimeout {
        waited: Millis,
    },
    /// The engines rest, and it asks for no model that one would be woken for.
    NothingToWake,
    /// Its model's engines rest, and none can be woken now or was in time.
    NotAwake {
        cause: Arc<str>,
        retry_after: Millis,
    },
}

/// Where a request stands when it is decided.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    Arriving,
    /// It arrives while others wait, and must not take the place that they are about to be given.
    ArrivingBehindOthers,
    Waiting(Millis),
    /// It is only being explained: every backend is priced, and one is chosen even if it is shed.
    DryRun,
}

pub(crate) struct Decision<'a> {
    /// The backends among which the strategy chose.
    pub(crate) options: Vec<Estimate<'a>>,
    /// The others that were priced: they have a drawback that those lack, or would miss the budget.
    pub(crate) passed_over: Vec<Estimate<'a>>,
    /// By the index of the replica.
    pub(crate) excluded: Vec<(usize, Exclusion)>,
    /// `None` if the budget was not checked.
    pub(crate) admission: Option<Admission>,
    pub(crate) refusal: Option<Refusal>,
    /// The turn must wait for memory.
    pub(crate) hold: Option<Hold>,
    /// It needs an engine that rests. It waits for that, unless it is refused or has options left.
    pub(crate) wake: Option<Wake>,
    pub(crate) choice: Option<Selection>,
}

pub(crate) struct Admission {
    /// By how much the budget is missed on the best backend, under the configured mode.
    pub(crate) excess: Option<Millis>,
    pub(crate) enforced: bool,
}

pub(crate) fn decide<'a>(
    input: &PricingInput<'a>,
    ranking: &dyn Ranking,
    standing: Standing,
    rng: &mut Rng,
) -> Decision<'a> {
    let sample = (standing != Standing::DryRun).then(|| ranking.sample(input, rng)).flatten();
    let mut decision = sample
        .map(|indices| Decision::priced(input, ranking, indices.into_iter()))
        .filter(|sampled| sampled.can_start_at_once(input))
        .unwrap_or_else(|| Decision::priced(input, ranking, 0..input.replicas.all.len()));
    decision.shortlist();
    if input.replicas.has_on_demand && decision.is_settled_by_waking(input, standing) {
        return decision;
    }
    if decision.options.is_empty() {
        decision.refusal = Some(decision.why_none_is_left(input));
        return decision;
    }
    decision.hold = decision.why_held(input);
    if decision.hold.is_none() {
        decision.admit(input, standing);
    }
    let may_choose = decision.refusal.is_none()
        && decision.hold.is_none()
        && standing != Standing::ArrivingBehindOthers;
    if may_choose || standing == Standing::DryRun {
        decision.choice = choose(input, ranking, &decision.options, rng);
    }
    decision
}

impl<'a> Decision<'a> {
    /// The backend to send the request to now, if there is one.
    pub(crate) fn winner(&self) -> Option<(&Estimate<'a>, Reason)> {
        let choice = self.choice.filter(|_| self.refusal.is_none())?;
        Some((&self.options[choice.option], choice.reason)).filter(|(winner, _)| !winner.full)
    }

    /// Whether no other request could start either. One that is only ruled out here might serve it.
    pub(crate) fn whole_pool_is_full(&self) -> bool {
        self.excluded.is_empty() && self.options.iter().chain(&self.passed_over).all(|one| one.full)
    }

    /// The backends whose next place a waiter would take. It has declined those that have room,
    /// unless it is about to start.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = &Estimate<'a>> {
        let starts = self.winner().is_some();
        self.options.iter().filter(move |option| starts || option.full)
    }

    /// Whether a request keeps its place while its model's backends are away or still loading. A
    /// newcomer does not, since its client can try again at no loss.
    pub(crate) fn waits_for_successor(&self, input: &PricingInput<'_>, standing: Standing) -> bool {
        let tried = input.tried;
        let has_waited =
            matches!(standing, Standing::Waiting(_)) || (tried.was_held && !tried.is_retry);
        let is_expected = || match &self.refusal {
            Some(refusal) => *refusal == Refusal::NoBackend && input.replicas.are_away,
            None => self.options.iter().all(|it| it.snapshot.condition == Fitness::Loading),
        };
        has_waited && !tried.has_fallback && !input.rights.is_pinned() && is_expected()
    }

    pub(crate) fn waits_for_wake(&self) -> bool {
        self.wake.is_some() && self.refusal.is_none() && self.options.is_empty()
    }

    /// Resting is no fault, so a request waits for a wake rather than go to a backup or a last resort.
    /// Only its budget changes that.
    fn is_settled_by_waking(&mut self, input: &PricingInput<'_>, standing: Standing) -> bool {
        let ready_in = match input.waking(&self.options, &mut self.excluded) {
            Some(Waking::Needed(wake)) => self.wake.insert(wake).ready_in,
            Some(Waking::Impossible(obstacle)) if self.options.is_empty() => {
                let left = Some(obstacle.until - input.now).filter(|it| it.0.is_finite());
                let (cause, retry_after) = (obstacle.cause, left.unwrap_or_default());
                self.refusal = Some(Refusal::NotAwake { cause, retry_after });
                return true;
            }
            Some(Waking::Impossible(_)) | None => return false,
        };
        let waited = if let Standing::Waiting(waited) = standing { waited } else { Millis::ZERO };
        let is_admitted = input.tried.is_retry || input.tried.was_held;
        let limit = budget_of(input).enforced_limit().filter(|_| !is_admitted);
        if limit.is_some_and(|limit| waited + ready_in > limit) {
            if self.has_healthy_option() {
                return false;
            }
            self.refusal = Some(Refusal::Shed { predicted: ready_in, retry_after: ready_in });
        }
        self.keep(|_| false);
        true
    }

    fn why_held(&self, input: &PricingInput<'_>) -> Option<Hold> {
        let is_held = self
            .options
            .iter()
            .all(|it| it.drawbacks.serious.thrashing && it.snapshot.condition.can_serve());
        // What is left of its context will be gone too, by the time that it goes.
        let memory = input.prompt - input.shared + input.expected_output;
        let reason =
            if input.ahead.has_held { HoldReason::BehindOthers } else { HoldReason::MemoryFull };
        is_held.then_some(Hold { reason, memory })
    }

    fn why_none_is_left(&self, input: &PricingInput<'_>) -> Refusal {
        let count = |reason| self.excluded.iter().filter(|(_, why)| *why == reason).count();
        match self.excluded.len() {
            0 => Refusal::NoBackend,
            all if all == count(Exclusion::RouteNotServed) => Refusal::RouteNotServed,
            all if all == count(Exclusion::PaidNotAllowed) => Refusal::PaidNotAllowed,
            _ if count(Exclusion::AtRateLimit) > 0 => Refusal::AtRateLimit,
            _ if count(Exclusion::Resting) > 0 && !input.rights.may_wake() => {
                Refusal::NothingToWake
            }
            _ => Refusal::NoBackend,
        }
    }

    pub(crate) fn has_healthy_option(&self) -> bool {
        self.options.iter().any(|option| option.snapshot.condition.can_serve())
    }

    pub(crate) fn earliest_first_token(&self) -> Millis {
        let first_tokens = self.options.iter().map(|option| option.forecast.first_token);
        first_tokens.fold(Millis::FOREVER, Millis::min)
    }

    fn priced(
        input: &PricingInput<'a>,
        ranking: &dyn Ranking,
        indices: impl ExactSizeIterator<Item = usize>,
    ) -> Self {
        let (mut options, mut excluded) = (Vec::with_capacity(indices.len()), Vec::new());
        for index in indices {
            match input.estimate(index) {
                Ok(estimate) => options.push(estimate),
                Err(exclusion) => excluded.push((index, exclusion)),
            }
        }
        for estimate in &mut options {
            estimate.price = ranking.price(input, estimate);
            estimate.drawbacks.serious.blocked = estimate.price.blocked;
        }
        if options.len() + excluded.len() == input.replicas.all.len() {
            excuse_translation(&mut options);
        }
        spare_backups(&mut options);
        mark_those_that_lose_replies(&mut options, input.now);
        Self {
            options,
            passed_over: Vec::new(),
            excluded,
            admission: None,
            refusal: None,
            hold: None,
            wake: None,
            choice: None,
        }
    }

    fn can_start_at_once(&self, input: &PricingInput<'_>) -> bool {
        let check = budget_of(input).enforced_limit().map(|limit| budget_check(input, limit));
        let mode = admission::mode(input.settings);
        self.options.iter().any(|option| {
            option.drawbacks.are_none()
                && !option.full
                && !option.crowded
                && check.as_ref().is_none_or(|check| excess(check, mode, option).is_none())
        })
    }

    /// Keeps the options with the fewest drawbacks. A backup, say, comes in only once the others
    /// are full; and they stay in, as they may be worth waiting for.
    fn shortlist(&mut self) {
        let Some(least) = self.options.iter().map(|one| one.drawbacks.serious).min() else {
            return;
        };
        self.keep(|one| one.drawbacks.serious == least);
        let with_room = self.options.iter().filter(|one| !one.full);
        if let Some(least) = with_room.map(|one| one.drawbacks.minor).min() {
            self.keep(|one| {
                one.drawbacks.minor == least || (one.full && one.drawbacks.minor < least)
            });
        }
    }

    fn keep(&mut self, is_kept: impl Fn(&Estimate<'_>) -> bool) {
        self.passed_over.extend(self.options.extract_if(.., |option| !is_kept(option)));
    }

    /// Refuses the request, or keeps the options that meet its budget.
    fn admit(&mut self, input: &PricingInput<'_>, standing: Standing) {
        let (budget, mode) = (budget_of(input), admission::mode(input.settings));
        let is_admitted = input.tried.is_retry || input.tried.was_held;
        let Some(limit) = budget.limit.filter(|_| !is_admitted) else { return };
        let waited = match standing {
            // Only this mode judges a waiter again, on what is left of its budget.
            Standing::Waiting(waited) if budget.enforced && mode == AdmissionMode::Empirical => {
                waited
            }
            Standing::Waiting(_) => return,
            _ => Millis::ZERO,
        };
        let left = (limit - waited).max(LEAST_BUDGET);
        // With nothing to enforce, all that is asked is whether some backend would do.
        let will_do =
            |it: &Estimate<'_>| BudgetCheck::is_needless(mode, &it.forecast, is_idle(it), left);
        if !budget.enforced && self.options.iter().any(will_do) {
            self.admission = Some(Admission { excess: None, enforced: false });
            return;
        }
        let check = budget_check(input, left);
        let mut excesses = self.options.iter().map(|option| excess(&check, mode, option));
        let least = excesses.try_fold(Millis::FOREVER, |least, excess| Some(excess?.min(least)));
        let admission = Admission { excess: least, enforced: budget.enforced };
        match admission.excess {
            _ if !budget.enforced => {}
            Some(retry_after) => {
                let predictions = self.options.iter().map(|one| check.predicted(&one.forecast));
                let predicted = predictions.fold(Millis::FOREVER, Millis::min);
                self.refusal = Some(Refusal::Shed { predicted, retry_after });
            }
            None => self.keep(|option| excess(&check, mode, option).is_none()),
        }
        self.admission = Some(admission);
    }
}

/// A translation is no drawback unless a backend that has the route could start the request now.
fn excuse_translation(options: &mut [Estimate<'_>]) {
    let is_ready = |one: &Estimate<'_>| !one.full && !one.crowded && one.drawbacks.are_none();
    if options.iter().any(|one| !one.has_route)
        && !options.iter().any(|one| one.has_route && is_ready(one))
    {
        options.iter_mut().for_each(|one| one.drawbacks.minor.lacks_route = false);
    }
}

/// A turn that the others would hold does not spill to a backup, which may cost money.
fn spare_backups(options: &mut [Estimate<'_>]) {
    if options.iter().any(|it| it.drawbacks.serious.thrashing && !it.snapshot.setup.backup) {
        let backups = options.iter_mut().filter(|it| it.snapshot.setup.backup);
        backups.for_each(|it| {
            it.drawbacks.serious.thrashing |= !it.prospect.is_some_and(|it| it.is_home)
        });
    }
}

fn mark_those_that_lose_replies(options: &mut [Estimate<'_>], now: Instant) {
    let usual = options.iter().filter(|one| one.drawbacks.are_none());
    let least = usual.map(|one| one.snapshot.losses.share()).fold(1.0, f64::min);
    for option in options {
        // One that is out has its trials.
        option.drawbacks.minor.loses_replies =
            option.snapshot.condition.can_serve() && option.snapshot.losses.stand_out(least, now);
    }
}

/// The rules that come before any strategy's, and then the strategy's.
fn choose(
    input: &PricingInput<'_>,
    ranking: &dyn Ranking,
    options: &[Estimate<'_>],
    rng: &mut Rng,
) -> Option<Selection> {
    if options.iter().all(|option| option.full) {
        let option = lowest(options.iter().enumerate(), rng)?;
        return Some(Selection { option, reason: Reason::AllFull });
    }
    let on_trial = options.iter().position(|it| it.snapshot.due_a_trial && it.may_be_tested());
    match on_trial {
        Some(option) if !input.tried.is_retry && input.has_no_cache_to_lose() => {
            Some(Selection { option, reason: Reason::Trial })
        }
        _ => ranking.choose(input, options, rng),
    }
}

pub(crate) fn budget_of(input: &PricingInput<'_>) -> LatencyBudget {
    LatencyBudget::of(input.request, &input.profile.name, input.settings)
}

fn budget_check<'a>(input: &PricingInput<'a>, left: Millis) -> BudgetCheck<'a> {
    let period = LatencyBudget::configured(&input.profile.name, input.settings);
    let recent = input.profile.latencies.lock();
    BudgetCheck::new(&recent, input.request, left, period, input.settings, input.now)
}

fn excess(check: &BudgetCheck<'_>, mode: AdmissionMode, option: &Estimate<'_>) -> Option<Millis> {
    check.excess(mode, &option.forecast, is_idle(option))
}

fn is_idle(option: &Estimate<'_>) -> bool {
    option.snapshot.load.all_requests == 0
}
