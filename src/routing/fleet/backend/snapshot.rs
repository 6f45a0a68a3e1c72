//! One backend and model at one moment, copied out so that pricing holds no lock.

use super::capacity::Slots;
use super::context::ContextCost;
use super::health::Fitness;
use super::losses::Losses;
use super::model::ModelState;
use super::predictors::{Coefficients, fast_share};
use super::record::Reliability;
use super::speed::Rates;
use super::state::BackendState;
use crate::api::Needs;
use crate::config::{ApiStyle, PoolRole, Settings, Tier};
use crate::engines::Engine;
use crate::model::{Instant, Millis, Pace, Tokens};

#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    pub(crate) setup: Setup,
    pub(crate) needs: Needs,
    pub(crate) condition: Fitness,
    /// It is out, idle, and has rested long enough for one request to test it.
    pub(crate) due_a_trial: bool,
    /// It has just joined or returned, and has as many requests as it is trusted with.
    pub(crate) at_warm_up_limit: bool,
    /// It leaves requests unanswered that are due.
    pub(crate) is_silent: bool,
    pub(crate) losses: Losses,
    pub(crate) reliability: Reliability,
    pub(crate) speed: LearnedSpeed,
    pub(crate) load: LoadNow,
    pub(crate) batch: BatchNow,
    /// From a fresh scrape; all zero or `None` without one.
    pub(crate) reported: Reported,
    pub(crate) kv_capacity: Option<Tokens>,
    pub(crate) free_vram_mb: f64,
}

/// What the operator, or discovery, says that it is.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) engine: Engine,
    pub(crate) api_style: ApiStyle,
    pub(crate) drained: bool,
    pub(crate) down: bool,
    pub(crate) backup: bool,
    /// As [`BackendState::is_paid`], and whether the operator has said so.
    pub(crate) paid: bool,
    pub(crate) marked_paid: bool,
    pub(crate) weight: u32,
    pub(crate) tier: Tier,
    pub(crate) total_vram_mb: f64,
}

/// What was learned about the model there.
#[derive(Clone, Copy)]
pub(crate) struct LearnedSpeed {
    pub(crate) rates: Rates,
    pub(crate) context_cost: ContextCost,
    /// False while `rates` are only assumed.
    pub(crate) measured: bool,
    pub(crate) measure_again: bool,
    /// Since it last got a request of this model; zero while it has one.
    pub(crate) unused_for: Millis,
    pub(crate) loaded: bool,
    /// What a request must wait for the model to load.
    pub(crate) cold_load: Millis,
    pub(crate) paper: Coefficients,
}

#[derive(Clone, Copy)]
pub(crate) struct LoadNow {
    /// Those of this process and of the other gateways.
    pub(crate) requests: usize,
    /// With those of the process that it replaces.
    pub(crate) all_requests: usize,
    pub(crate) factor: f64,
    pub(crate) memory: Tokens,
    pub(crate) at_max_conns: bool,
    pub(crate) at_rate_limit: bool,
    pub(crate) slots: Option<Slots>,
    pub(crate) mean_time_left: Option<Millis>,
    /// Prefill work that it has yet to do, and how fast it gets through it.
    pub(crate) backlog: Tokens,
    pub(crate) backlog_pace: Pace,
    /// The prompt tokens in each token of that work.
    pub(crate) tokens_per_work: f64,
    /// The recent share of its time that went on prefill.
    pub(crate) prefill_duty: f64,
    pub(crate) overdue: Millis,
    pub(crate) longest_unstarted: Millis,
}

/// What decides whether it has room for batch work.
#[derive(Clone, Copy)]
pub(crate) struct BatchNow {
    pub(crate) requests: usize,
    /// It has interactive work, or has had some lately.
    pub(crate) is_shared: bool,
    pub(crate) is_owed: bool,
    /// The prefill work of streams that have no first token yet.
    pub(crate) unstarted: Tokens,
    /// The time left of batch prompts that show no first token.
    pub(crate) hidden_backlog: Millis,
    /// What is left of the prefill work sent since a scrape last showed that nothing waits there.
    pub(crate) since_no_queue: Tokens,
    pub(crate) since_last_end: Millis,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Reported {
    /// Requests there that are not this gateway's.
    pub(crate) others: f64,
    pub(crate) waiting: f64,
    pub(crate) kv_usage: Option<f64>,
    pub(crate) hit_rate: f64,
}

impl LearnedSpeed {
    /// For `new` prompt tokens on top of `cached` ones.
    pub(crate) fn prefill_time(&self, new: Tokens, cached: Tokens) -> Millis {
        self.rates.prefill * self.context_cost.prefill_work(new.max(Tokens::ZERO), cached)
    }
}

impl Snapshot {
    pub(crate) fn of(
        backend: &BackendState,
        model: &ModelState,
        role: PoolRole,
        settings: &Settings,
        now: Instant,
    ) -> Self {
        let (spec, load) = (backend.spec(), &backend.load);
        let rates = model.learner.rates(fast_share(settings));
        let context_cost = model.learner.context_cost();
        let must_load = !model.loaded && model.in_flight == 0;
        let reported = backend.fresh_scrape(settings, now).map(|scrape| Reported {
            others: scrape.others,
            waiting: scrape.gauges.waiting.unwrap_or(0.0),
            kv_usage: scrape.gauges.kv_usage,
            hit_rate: scrape.hit_rate,
        });
        Self {
            setup: Setup {
                engine: backend.engine(),
                api_style: spec.api_style,
                drained: backend.drained,
                down: spec.down || role.down,
                backup: role.backup || spec.is_marked_paid(),
                paid: backend.is_paid(),
                marked_paid: spec.is_marked_paid(),
                weight: role.weight.max(1),
                tier: spec.tier,
                total_vram_mb: spec.total_vram_mb,
            },
            needs: backend.needs(&model.findings, settings, now),
            condition: backend.health.condition(now),
            due_a_trial: backend.health.is_due_a_trial(now) && load.requests() == 0,
            at_warm_up_limit: backend.health.is_at_warm_up_limit(load.requests(), now),
            is_silent: load.silence.since(now).is_some(),
            losses: backend.health.losses,
            reliability: backend.health.reliability(),
            speed: LearnedSpeed {
                rates,
                context_cost,
                measured: model.learner.samples() > 0,
                measure_again: model.measure_again,
                unused_for: match model.in_flight {
                    0 => now - model.last_sent_at,
                    _ => Millis::ZERO,
                },
                loaded: model.loaded,
                cold_load: if must_load { Millis(model.cold_load.value) } else { Millis::ZERO },
                paper: model.paper.coefficients,
            },
            load: LoadNow {
                requests: load.all_requests(),
                all_requests: load.all_requests(),
                factor: load.factor(context_cost),
                memory: load.memory(),
                at_max_conns: backend.is_at_max_conns(),
                at_rate_limit: backend.is_at_rate_limit(now),
                slots: backend.slots(model, now),
                mean_time_left: load.mean_time_left(now),
                backlog: load.prefill.backlog(rates.prefill, now),
                backlog_pace: load.prefill.pace(rates.prefill, now),
                tokens_per_work: load.prefill.tokens_per_work(),
                prefill_duty: load.prefill.duty(rates.prefill, now),
                overdue: load.overdue(),
                longest_unstarted: load.longest_unstarted(),
            },
            batch: BatchNow {
                requests: load.batch.requests(),
                is_shared: load.batch.is_shared(now),
                is_owed: load.batch.is_owed(),
                unstarted: load.unstarted(),
                since_no_queue: load.prefill.left_since_no_queue(rates.prefill, now),
                since_last_end: now - load.last_end_at(),
                hidden_backlog: load.batch.hidden_backlog(now),
            },
            reported: reported.unwrap_or_default(),
            kv_capacity: backend.kv_capacity(),
            free_vram_mb: backend.free_vram_mb,
        }
    }
}
