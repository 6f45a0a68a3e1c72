//! Finds what a backend says about a model, without a search of its whole list for each.

use std::collections::HashMap;
use std::sync::Arc;

use crate::config::untagged;
use crate::engines::{EngineFacts, ModelFacts};
use crate::routing::Replica;

/// Made for one answer, and filled in as backends are asked about.
#[derive(Default)]
pub(super) struct FactsIndex(HashMap<Arc<str>, Listed>);

struct Listed {
    facts: Arc<EngineFacts>,
    positions: HashMap<String, usize>,
}

impl FactsIndex {
    pub(super) fn of(&mut self, replica: &Replica) -> Option<&ModelFacts> {
        let list = || Listed::new(replica.backend.facts().unwrap_or_default());
        let listed = self.0.entry(replica.backend.id.clone()).or_insert_with(list);
        let position = listed.positions.get(untagged(replica.model.as_deref()?))?;
        listed.facts.models.as_ref()?.get(*position)
    }
}

impl Listed {
    fn new(facts: Arc<EngineFacts>) -> Self {
        let mut positions = HashMap::new();
        for (position, model) in facts.models.iter().flatten().enumerate() {
            for name in model.send_as.iter().chain([&model.name]) {
                positions.entry(untagged(name).to_owned()).or_insert(position);
            }
        }
        Self { facts, positions }
    }
}
