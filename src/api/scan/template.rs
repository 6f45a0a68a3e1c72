//! The fields of a request that a chat template reads, such as the reasoning effort.
//!
//! Many templates write these into their first lines, so each combination has a cache of its own.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::api::json::Json;

/// A sum of hashes, so that the order of the fields does not matter. Zero if there are none.
#[derive(Clone, Copy, Default)]
pub(super) struct TemplateInputs(u64);

impl TemplateInputs {
    /// For each member of the request.
    pub(super) fn read(&mut self, key: &str, value: Json<'_>) {
        match key {
            "reasoning_effort" | "think" | "enable_thinking" | "chat_template" => {
                self.add(key, value)
            }
            "reasoning" | "output_config" => self.add(key, value.get("effort")),
            // Its budget and its display change only the reply.
            "thinking" => self.add(key, value.get("type")),
            "chat_template_kwargs" => {
                value.members().for_each(|(name, value)| self.add(name.escaped(), value))
            }
            _ => {}
        }
    }

    pub(super) fn mixed_into(self, seed: u64) -> u64 {
        seed.wrapping_add(self.0)
    }

    fn add(&mut self, name: &str, value: Json<'_>) {
        if !value.is_null() {
            let hash = xxh3_64_with_seed(value.raw().as_bytes(), xxh3_64(name.as_bytes()));
            self.0 = self.0.wrapping_add(hash);
        }
    }
}
