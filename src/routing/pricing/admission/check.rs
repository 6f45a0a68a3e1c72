//! Whether a request would keep its latency budget on a backend.
//!
//! `empirical` multiplies the prediction by k, the `percentile` of observed over predicted time.
//! With too few samples k is 1. Under `empirical` and `strict` an idle backend always admits, so
//! that the gate cannot lock shut. A waiter is refused once the rest of its budget cannot be met.
//!
//! The constants were tuned in virtual time, on the overload workloads of `dio bench admission`.

use crate::config::{AdmissionMode, Settings, SloTarget};
use crate::model::{Instant, Millis};
use crate::routing::pricing::estimate::Forecast;
use crate::routing::pricing::latencies::RecentLatencies;
use crate::routing::request::Request;

/// The error that is assumed where whole replies hide their first token, and no stream shows it.
const UNSEEN_ERROR: f64 = 1.6;
/// A long prompt is late on any backend, so only a wait of more than this share of the budget is
/// a reason to refuse.
const HARMLESS_WAIT: f64 = 0.25;
/// Short prompts would keep the backlog just too long for any long one. So under overload there
/// are turns in which every prompt is taken to need this share of the budget.
const ROOM_FOR_LONG_PROMPTS: f64 = 0.25;
/// The length of such a turn, and the time from one to the next, in budgets.
const TURN: f64 = 2.4;
const ROUND: f64 = 5.0;

pub(crate) struct BudgetCheck<'a> {
    settings: &'a Settings,
    /// What is left of the budget.
    budget: Millis,
    /// How much later than predicted first tokens have been, at the tail.
    error_ratio: f64,
    latency_tail: Option<Millis>,
    /// The least that a prompt is taken to need beyond the wait.
    least_need: Millis,
}

impl<'a> BudgetCheck<'a> {
    /// Turns are measured in `period`, which must be the same for all of a model's requests.
    pub(crate) fn new(
        recent: &RecentLatencies,
        request: &Request,
        budget: Millis,
        period: Millis,
        settings: &'a Settings,
        now: Instant,
    ) -> Self {
        let unseen = !request.stream && settings.slo_target == SloTarget::FirstToken;
        let overloaded = recent.last_shed_at.is_some_and(|at| now - at < period);
        let is_turn = overloaded && (now.since_start() / period) % ROUND >= ROUND - TURN;
        Self {
            settings,
            budget,
            least_need: if is_turn { ROOM_FOR_LONG_PROMPTS * budget } else { Millis::ZERO },
            error_ratio: recent.ratios.tail.unwrap_or(if unseen { UNSEEN_ERROR } else { 1.0 }),
            latency_tail: recent.observed.tail.map(Millis),
        }
    }

    /// The raw prediction of what the budget covers.
    pub(crate) fn predicted(&self, forecast: &Forecast) -> Millis {
        let covered = match self.settings.slo_target {
            SloTarget::FirstToken => forecast.first_token,
            SloTarget::Total => forecast.total(),
        };
        self.settings.prediction_scale * covered
    }

    /// Whether `mode` takes the request there, whatever the recent latencies are.
    pub(crate) fn is_needless(
        mode: AdmissionMode,
        forecast: &Forecast,
        is_idle: bool,
        budget: Millis,
    ) -> bool {
        match mode {
            AdmissionMode::RankOnly => true,
            AdmissionMode::Absolute => false,
            AdmissionMode::Strict => is_idle,
            AdmissionMode::Empirical => is_idle || forecast.wait <= HARMLESS_WAIT * budget,
        }
    }

    /// By how much the request would miss its budget there, if `mode` refuses it.
    pub(crate) fn excess(
        &self,
        mode: AdmissionMode,
        forecast: &Forecast,
        is_idle: bool,
    ) -> Option<Millis> {
        let expected = match mode {
            _ if Self::is_needless(mode, forecast, is_idle, self.budget) => return None,
            AdmissionMode::RankOnly | AdmissionMode::Absolute => self.predicted(forecast),
            AdmissionMode::Strict => self.latency_tail?,
            AdmissionMode::Empirical => {
                let wait = self.settings.prediction_scale * forecast.wait;
                self.predicted(forecast).max(wait + self.least_need) * self.error_ratio
            }
        };
        (expected > self.budget).then_some(expected - self.budget)
    }
}
