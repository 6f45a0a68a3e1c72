//! The learned rates alone, for a gateway that joins others.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Unclaimed;
use super::format::{SavedModel, SavedSizes};
use crate::config::Settings;
use crate::model::Lenient;
use crate::routing::catalog::membership::Membership;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Learned {
    /// By the backend's key, and then by model.
    backends: BTreeMap<u64, BTreeMap<String, SavedModel>>,
    models: BTreeMap<String, Lenient<SavedSizes>>,
}

impl Learned {
    /// `None` if nothing was.
    pub(in crate::routing) fn taken_from(fleet: &Membership) -> Option<Self> {
        let mut learned = Self::default();
        for backend in fleet.backends().iter() {
            for (name, model) in backend.lock().models() {
                let model = model.lock();
                if model.learner.samples() > 0 {
                    let models = learned.backends.entry(backend.key()).or_default();
                    models.insert(name.to_string(), SavedModel::of(&model));
                }
            }
        }
        for pool in fleet.upstreams().listed().filter(|pool| pool.is_used()) {
            learned
                .models
                .insert(pool.full_name(), SavedSizes::of(*pool.profile.sizes.lock()).into());
        }
        (!learned.backends.is_empty()).then_some(learned)
    }

    /// Fills in what this gateway has not measured itself.
    pub(in crate::routing) fn give_to(
        mut self,
        fleet: &Membership,
        unclaimed: &Unclaimed,
        settings: &Settings,
    ) {
        for backend in fleet.backends().iter() {
            let mut state = backend.lock();
            for (name, saved) in self.backends.remove(&backend.key()).unwrap_or_default() {
                let model = state.model(&name, settings);
                let mut model = model.lock();
                if model.learner.samples() == 0 {
                    saved.restore(&mut model);
                }
            }
        }
        let models = fleet.upstreams();
        for pool in models.listed().filter(|it| it.profile.sizes.lock().reply_tokens.samples > 0) {
            self.models.remove(&pool.full_name());
        }
        unclaimed.0.lock().models.extend(self.models);
        unclaimed.give_to_pools(&models);
        models.pools().for_each(|pool| pool.assume_rates(settings));
    }
}
