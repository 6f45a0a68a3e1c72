//! Whether to take a request at all.
//!
//! This is a policy apart from ranking: a model good enough to rank backends can be too coarse to
//! hold against a threshold, so the default mode scales it by how wrong it has recently been.

use std::collections::VecDeque;

use super::cost::Bid;
use super::{Budget, Ms, Pool, Request, Work, ms};
use crate::config::{AdmissionMode, Settings, SloTarget};

const DEFAULT_BUDGET: Ms = 5000.0;
const FEWEST_SAMPLES: usize = 8;
/// Samples age out, so that no gate locks shut.
const LATENCY_LASTS: Ms = 4000.0;
const RATIO_LASTS: Ms = 30_000.0;
/// The error that is assumed where whole replies hide their first token, and no stream shows it.
const UNSEEN_ERROR: f64 = 1.6;
/// Short prompts would keep the backlog just too long for any long one. So under overload there
/// are turns in which every prompt is taken to need this share of the budget.
const ROOM_FOR_LONG_PROMPTS: f64 = 0.25;
/// The length of such a turn, and the time from one to the next, in budgets.
const TURN: f64 = 2.0;
const ROUND: f64 = 5.0;

/// One model's recent latencies, and ratios of observed to predicted first token.
#[derive(Default)]
pub(super) struct Window {
    pub(super) latencies: Samples,
    pub(super) ratios: Samples,
    pub(super) shed_at: Option<Ms>,
}

#[derive(Default)]
pub(super) struct Samples {
    recent: VecDeque<(Ms, f64)>,
    /// The percentile, as of the last tick.
    pub(super) tail: Option<f64>,
}

impl Samples {
    pub(super) fn add(&mut self, value: f64, settings: &Settings, now: Ms) {
        self.recent.truncate(settings.recent_latency_window.max(FEWEST_SAMPLES) - 1);
        self.recent.push_front((now, value));
    }

    pub(super) fn len(&self) -> usize {
        self.recent.len()
    }

    pub(super) fn percentile(&self, percent: f64) -> Option<f64> {
        let mut sorted = Vec::from_iter(self.recent.iter().map(|&(_, value)| value));
        sorted.sort_unstable_by(f64::total_cmp);
        let rank = (percent / 100.0).clamp(0.0, 1.0) * sorted.len().checked_sub(1)? as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }

    fn age(&mut self, oldest: Ms, percent: f64) {
        self.recent.retain(|&(at, _)| at >= oldest);
        self.tail = self.percentile(percent).filter(|_| self.len() >= FEWEST_SAMPLES);
    }
}

impl Window {
    pub(super) fn age(&mut self, settings: &Settings, now: Ms) {
        self.latencies.age(now - LATENCY_LASTS, settings.admission_percentile);
        self.ratios.age(now - RATIO_LASTS, settings.admission_percentile);
    }
}

/// The latency budget of one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    /// `None` when the request asked for no budget.
    pub(crate) budget: Option<Ms>,
    pub(crate) enforced: bool,
}

impl Allowance {
    pub(crate) fn of(request: &Request, pool: &Pool, settings: &Settings) -> Self {
        let configured =
            settings.model_slo_ms.get(&*pool.name).copied().or(settings.slo_ms).map(ms);
        let (budget, asked) = match request.budget {
            _ if request.work == Work::Opaque => (None, false),
            Budget::Unlimited => (None, false),
            Budget::Own(budget) => (Some(budget), true),
            Budget::Configured => (
                configured.or(Some(DEFAULT_BUDGET)),
                configured.is_some() || settings.admission_mode.is_some(),
            ),
        };
        Self {
            budget,
            enforced: asked && !settings.admission_off && mode(settings) != AdmissionMode::RankOnly,
        }
    }
}

pub(super) fn mode(settings: &Settings) -> AdmissionMode {
    settings.admission_mode.unwrap_or(AdmissionMode::Empirical)
}

pub(super) fn configured_budget(settings: &Settings) -> Ms {
    settings.slo_ms.map_or(DEFAULT_BUDGET, ms)
}

pub(super) struct Gate<'a> {
    settings: &'a Settings,
    budget: Ms,
    /// How much later than predicted first tokens have been, at the tail.
    error_ratio: f64,
    latency_tail: Option<Ms>,
    /// The least that a prompt is taken to need beyond the wait.
    room: Ms,
}

impl<'a> Gate<'a> {
    pub(super) fn new(
        window: &Window,
        request: &Request,
        budget: Ms,
        settings: &'a Settings,
        now: Ms,
    ) -> Self {
        let unseen = !request.stream && settings.slo_target == SloTarget::FirstToken;
        let overloaded = window.shed_at.is_some_and(|at| now - at < budget);
        let is_turn = overloaded && (now / budget) % ROUND >= ROUND - TURN;
        Self {
            settings,
            budget,
            room: if is_turn { ROOM_FOR_LONG_PROMPTS * budget } else { 0.0 },
            error_ratio: window.ratios.tail.unwrap_or(if unseen { UNSEEN_ERROR } else { 1.0 }),
            latency_tail: window.latencies.tail,
        }
    }

    /// The raw prediction of what the budget covers.
    pub(super) fn predicted(&self, bid: &Bid) -> Ms {
        self.settings.prediction_scale
            * match self.settings.slo_target {
                SloTarget::FirstToken => bid.forecast.first_token,
                SloTarget::Total => bid.forecast.total(),
            }
    }

    /// By how much the request would miss its budget there, if `mode` refuses it.
    pub(super) fn excess(&self, mode: AdmissionMode, bid: &Bid) -> Option<Ms> {
        let expected = match mode {
            AdmissionMode::RankOnly => return None,
            AdmissionMode::Absolute => self.predicted(bid),
            _ if bid.in_flight == 0 => return None,
            AdmissionMode::Strict => self.latency_tail?,
            // A long prompt is late on any backend: only a backlog is a reason to refuse it.
            AdmissionMode::Empirical if bid.forecast.wait <= self.budget / 4.0 => return None,
            AdmissionMode::Empirical => {
                let wait = self.settings.prediction_scale * bid.forecast.wait;
                self.predicted(bid).max(wait + self.room) * self.error_ratio
            }
        };
        (expected > self.budget).then_some(expected - self.budget)
    }
}
