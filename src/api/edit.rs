//! The few changes made to a request. Every other byte stays the client's.

use std::sync::Arc;

use super::dialects::openai::ASK_FOR_USAGE;
use super::json::Patch;
use super::limit::{Bounds, Lowered};
use super::{Problem, Scan};
use crate::engines::Engine;

#[derive(Default)]
pub(super) struct Edits<'a> {
    /// The model's name on the backend.
    pub(super) model: Option<&'a str>,
    /// Whether to add `model` to a request that has none.
    pub(super) add_model: bool,
    pub(super) bounds: Bounds,
    pub(super) ask_usage: bool,
}

/// Keeps one client's cached prompts from another's.
#[derive(Clone)]
pub(crate) struct CacheSalt {
    pub(crate) value: Arc<str>,
    /// It takes the place of a salt of the client's own.
    pub(crate) was_asked_for: bool,
}

impl CacheSalt {
    /// A server that is not known to take one gets it only from a client that believes that it does.
    pub(super) fn add_to(&self, patch: &mut Patch, engine: Engine) {
        let fields = match engine.quirks().salt_fields {
            [] if self.was_asked_for => &["cache_salt"],
            fields => fields,
        };
        fields.iter().for_each(|field| patch.add(field, format_args!(r#""{}""#, self.value)));
    }
}

impl Scan {
    pub(crate) fn reject_limit_over(&self, cap: u64) -> Result<(), Problem> {
        match self.limits.iter().find(|limit| limit.tokens > Some(cap)) {
            Some(limit) => Err(Problem::invalid(format!(
                "`{}` is over this gateway's cap of {cap}",
                limit.key
            ))),
            None => Ok(()),
        }
    }

    /// What takes the place of an output limit that is too high.
    pub(super) fn lowered(&self, bounds: &Bounds) -> Option<Lowered> {
        self.limits.iter().find_map(|limit| bounds.lower(limit.tokens))
    }

    /// The changes to the body that was scanned.
    pub(super) fn patch(&self, edits: &Edits<'_>) -> Patch {
        let mut patch = Patch::default();
        if let Some(name) = edits.model.or(self.model.as_deref()) {
            let quoted = || serde_json::Value::from(name);
            if !self.has_model_key && edits.add_model {
                patch.add("model", quoted());
            }
            if self.model_spans.len() > 1 || self.model.as_deref() != Some(name) {
                self.model_spans.iter().for_each(|span| patch.replace(span.clone(), quoted()));
            }
        }
        for limit in &self.limits {
            if let Some(lowered) = edits.bounds.lower(limit.tokens) {
                patch.replace(limit.span.clone(), serde_json::Value::from(lowered.tokens()));
            }
        }
        self.odd_streams.iter().for_each(|span| patch.replace(span.clone(), self.stream));
        if edits.ask_usage {
            self.stream_options.iter().for_each(|span| patch.replace(span.clone(), ASK_FOR_USAGE));
            if !self.has_stream_options {
                patch.add("stream_options", ASK_FOR_USAGE);
            }
        }
        patch
    }

    /// The changes to a body that is passed through.
    pub(crate) fn patch_passed(&self, model: Option<&str>, cap: Option<u64>) -> Patch {
        self.patch(&Edits {
            model,
            bounds: Bounds { cap, ..Bounds::default() },
            ..Edits::default()
        })
    }

    /// The most replies that it may be given.
    pub(crate) fn replies(&self) -> u64 {
        u64::from(self.choices.most()).max(self.samples)
    }
}
