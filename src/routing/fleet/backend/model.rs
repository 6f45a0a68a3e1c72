//! What is known of one model on one backend.

use std::sync::Arc;

use parking_lot::Mutex;

use super::findings::Findings;
use super::predictors::Predictors;
use super::speed::Learner;
use crate::config::Settings;
use crate::model::{Instant, Millis};
use crate::routing::mean::Mean;

/// Until a load was timed. A few gigabytes from a local disk.
const COLD_LOAD_GUESS: Millis = Millis::seconds(5.0);

/// Locked after its backend, if both are needed. Requests in flight keep it alive.
pub(crate) type SharedModel = Arc<Mutex<ModelState>>;

pub(crate) struct ModelState {
    pub(crate) learner: Learner,
    pub(crate) paper: Predictors,
    pub(crate) in_flight: usize,
    pub(crate) loaded: bool,
    pub(crate) findings: Findings,
    /// Milliseconds to load it into memory.
    pub(crate) cold_load: Mean,
    /// On an engine whose slots are per model: one request at a time, until it is seen to run more.
    pub(crate) parallel: usize,
    pub(crate) last_sent_at: Instant,
    /// It was faster than believed when it was last measured, so it is measured again at once.
    pub(crate) measure_again: bool,
    /// Of the predictions, in milliseconds and as a share.
    pub(crate) absolute_error: Mean,
    pub(crate) relative_error: Mean,
}

impl ModelState {
    pub(super) fn shared(settings: &Settings) -> SharedModel {
        Arc::new(Mutex::new(Self {
            learner: Learner::default(),
            paper: Predictors::new(settings),
            in_flight: 0,
            loaded: true,
            findings: Findings::default(),
            cold_load: Mean::guess(COLD_LOAD_GUESS.0),
            parallel: 1,
            last_sent_at: Instant::LONG_AGO,
            measure_again: false,
            absolute_error: Mean::guess(0.0),
            relative_error: Mean::guess(0.0),
        }))
    }
}
