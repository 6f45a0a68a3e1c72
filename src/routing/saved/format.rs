//! What a router has learned, as it is saved and handed over: version 1. Later releases must keep
//! reading it. An entry with a bad number is skipped.
//!
//! These structs are the format. They are apart from the live ones, so that renaming a field there
//! cannot change what is stored. A new field needs a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::DrainMark;
use crate::engines::{Engine, EngineFacts, ModelFacts, Nature};
use crate::model::{Lenient, Millis, Pace, Tokens};
use crate::routing::fleet::backend::{
    Coefficients, ContextCost, Learner, ModelState, Predictors, Rates,
};
use crate::routing::mean::Mean;
use crate::routing::sizes::Sizes;

/// A file may hold anything, so what is read is brought within these.
const LONGEST_COLD_LOAD_MS: f64 = 1e7;
const MOST_PARALLEL: usize = 1 << 16;
const PLAUSIBLE_SIZES: std::ops::Range<f64> = 0.1..1e9;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Saved {
    pub(super) index_scheme: u32,
    pub(super) seed: u64,
    pub(super) backends: Vec<SavedBackend>,
    pub(super) models: BTreeMap<String, Lenient<SavedSizes>>,
    /// They are facts, and come from the database.
    #[serde(skip)]
    pub(super) marks: Vec<DrainMark>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SavedBackend {
    pub(super) id: String,
    pub(super) address: String,
    /// Only in what an upgrade hands over.
    pub(super) drained: bool,
    pub(super) condition: String,
    pub(super) reason: String,
    pub(super) facts: Option<SavedFacts>,
    pub(super) models: BTreeMap<String, Lenient<SavedModel>>,
    pub(super) cache_tokens: u64,
    /// Base64 of its blocks' records.
    pub(super) blocks: String,
    pub(super) openings: Vec<u64>,
    /// Of an engine on demand, in milliseconds: a wake from sleep, a start, and a rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) switch_ms: Option<[Option<f64>; 3]>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SavedFacts {
    engine: String,
    version: Option<String>,
    models: Option<Vec<SavedModelFacts>>,
    slots: Option<usize>,
    nature: Nature,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedModelFacts {
    name: String,
    send_as: Option<String>,
    aliases: Vec<String>,
    capabilities: Vec<String>,
    context: Option<u64>,
    loaded: Option<bool>,
    digest: Option<String>,
    cannot_continue: bool,
    size_bytes: Option<u64>,
    listing: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedModel {
    learner: SavedLearner,
    paper: Lenient<SavedPredictors>,
    cold_load: SavedMean,
    parallel: usize,
}

#[derive(Serialize, Deserialize)]
struct SavedLearner {
    fast: SavedRates,
    slow: SavedRates,
    samples: u64,
    /// The contexts at which prefill and decode take twice as long.
    #[serde(default)]
    doublings: Option<[f64; 2]>,
}

#[derive(Serialize, Deserialize)]
struct SavedRates {
    fixed: f64,
    prefill: f64,
    decode: f64,
}

#[derive(Serialize, Deserialize)]
struct SavedPredictors {
    fast_slope: f64,
    slow_slope: f64,
    intercept: f64,
    average: Option<f64>,
    ewma: Option<f64>,
    updates: u64,
    clipped_updates: u64,
    contended_updates: u64,
    recent: Vec<f64>,
    rls: [f64; 2],
    covariance: [[f64; 2]; 2],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SavedMean {
    value: f64,
    samples: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSizes {
    prompt_bytes_per_token: SavedMean,
    output_bytes_per_token: SavedMean,
    output_tokens: SavedMean,
}

impl SavedFacts {
    pub(super) fn of(facts: &EngineFacts) -> Self {
        let model = |model: &ModelFacts| SavedModelFacts {
            name: model.name.clone(),
            send_as: model.send_as.clone(),
            aliases: model.aliases.clone(),
            capabilities: model.capabilities.clone(),
            context: model.context,
            loaded: model.loaded,
            digest: model.digest.clone(),
            cannot_continue: model.cannot_continue,
            size_bytes: model.size_bytes,
            listing: model.listing.clone(),
        };
        Self {
            engine: facts.engine.name().into(),
            version: facts.version.clone(),
            models: facts.models.as_ref().map(|models| models.iter().map(model).collect()),
            slots: facts.slots,
            nature: facts.nature,
        }
    }

    pub(super) fn restore(self) -> EngineFacts {
        let model = |saved: SavedModelFacts| ModelFacts {
            name: saved.name,
            send_as: saved.send_as,
            aliases: saved.aliases,
            capabilities: saved.capabilities,
            context: saved.context,
            loaded: saved.loaded,
            digest: saved.digest,
            cannot_continue: saved.cannot_continue,
            size_bytes: saved.size_bytes,
            listing: saved.listing,
        };
        EngineFacts {
            wants_key: false,
            engine: Engine::named(&self.engine).unwrap_or_default(),
            version: self.version,
            models: self.models.map(|models| models.into_iter().map(model).collect()),
            slots: self.slots,
            nature: self.nature,
        }
    }
}

impl SavedModel {
    pub(super) fn of(model: &ModelState) -> Self {
        let rates =
            |r: Rates| SavedRates { fixed: r.fixed.0, prefill: r.prefill.0, decode: r.decode.0 };
        let [fast, slow] = model.learner.copies().map(rates);
        let (paper, coefficients) = (&model.paper, model.paper.coefficients);
        let cost = model.learner.context_cost();
        let doublings = Some([cost.prefill.0, cost.decode.0]);
        Self {
            learner: SavedLearner { fast, slow, samples: model.learner.samples(), doublings },
            paper: SavedPredictors {
                fast_slope: coefficients.fast_slope,
                slow_slope: coefficients.slow_slope,
                intercept: coefficients.intercept,
                average: coefficients.average.map(|mean| mean.0),
                ewma: coefficients.ewma.map(|mean| mean.0),
                updates: paper.updates,
                clipped_updates: paper.clipped_updates,
                contended_updates: paper.contended_updates,
                recent: paper.recent.iter().copied().collect(),
                rls: coefficients.rls,
                covariance: paper.covariance,
            }
            .into(),
            cold_load: model.cold_load.into(),
            parallel: model.parallel,
        }
    }

    pub(super) fn restore(self, model: &mut ModelState) {
        let Self { learner, paper, cold_load, parallel } = self;
        let rates = |r: SavedRates| Rates {
            fixed: Millis(r.fixed),
            prefill: Pace(r.prefill),
            decode: Pace(r.decode),
        };
        let cost = |[prefill, decode]: [f64; 2]| ContextCost {
            prefill: Tokens(prefill),
            decode: Tokens(decode),
        };
        model.learner =
            Learner::restored(rates(learner.fast), rates(learner.slow), learner.samples)
                .with_context_cost(learner.doublings.map_or(ContextCost::GUESS, cost));
        let paper = paper.0.map(|paper| Predictors {
            coefficients: Coefficients {
                fast_slope: paper.fast_slope,
                slow_slope: paper.slow_slope,
                intercept: paper.intercept,
                rls: paper.rls,
                average: paper.average.map(Millis),
                ewma: paper.ewma.map(Millis),
            },
            updates: paper.updates,
            clipped_updates: paper.clipped_updates,
            contended_updates: paper.contended_updates,
            recent: paper.recent.into(),
            covariance: paper.covariance,
        });
        if let Some(paper) = paper.filter(Predictors::is_sound) {
            model.paper = paper;
        }
        if cold_load.value.is_finite() {
            let value = cold_load.value.clamp(0.0, LONGEST_COLD_LOAD_MS);
            model.cold_load = Mean { value, samples: cold_load.samples };
        }
        model.parallel = parallel.clamp(1, MOST_PARALLEL);
    }
}

impl SavedSizes {
    pub(super) fn of(sizes: Sizes) -> Self {
        Self {
            prompt_bytes_per_token: sizes.prompt_bytes_per_token.into(),
            output_bytes_per_token: sizes.output_bytes_per_token.into(),
            output_tokens: sizes.reply_tokens.into(),
        }
    }

    /// `None` if one is absurd.
    pub(super) fn restore(self) -> Option<Sizes> {
        let plausible = |SavedMean { value, samples }| {
            PLAUSIBLE_SIZES.contains(&value).then_some(Mean { value, samples })
        };
        Some(Sizes {
            prompt_bytes_per_token: plausible(self.prompt_bytes_per_token)?,
            output_bytes_per_token: plausible(self.output_bytes_per_token)?,
            reply_tokens: plausible(self.output_tokens)?,
        })
    }
}

impl From<Mean> for SavedMean {
    fn from(Mean { value, samples }: Mean) -> Self {
        Self { value, samples }
    }
}
