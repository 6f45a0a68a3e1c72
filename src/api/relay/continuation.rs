//! Makes a second engine's continuation read as the rest of the first one's stream.

use serde_json::Value;

use super::joint::Joint;

/// Between the reasoning that was cut and the new.
const BLANK_LINE: &str = "\n\n";
const TEXT_PLACES: [&str; 4] =
    ["/choices/0/delta/content", "/choices/0/text", "/message/content", "/response"];
const REASONING_PLACES: [&str; 4] = [
    "/choices/0/delta/reasoning",
    "/choices/0/delta/reasoning_content",
    "/message/thinking",
    "/thinking",
];

pub(super) struct Continuation {
    /// The `id` and `created` that the client knows.
    identity: Vec<(&'static str, Value)>,
    pub(super) seam: Seam,
    /// For an API with blocks.
    pub(super) joint: Option<Joint>,
}

/// How the new output follows the old.
pub(super) enum Seam {
    /// The second engine goes on with the text.
    InText {
        /// Whitespace that the client has and the new engine was not given, so it may come again.
        overlap: String,
        earlier_tokens: u64,
        /// The output limit was spent: the continuation serves only to end the reply properly.
        muted: bool,
    },
    /// It answers the request anew.
    AfterReasoning { has_new_reasoning: bool },
}

impl Continuation {
    pub(super) fn new(first_event: &[u8], seam: Seam, joint: Option<Joint>) -> Self {
        let first: Value = serde_json::from_slice(first_event).unwrap_or_default();
        let identity = ["id", "created", "model"]
            .into_iter()
            .filter_map(|key| Some((key, first.get(key)?.clone())));
        Self { identity: identity.collect(), seam, joint }
    }

    /// The events that the client gets for this one. `None` if the payload is no JSON object.
    pub(super) fn rewrite(&mut self, payload: &[u8]) -> Option<Vec<Value>> {
        let mut event: Value = serde_json::from_slice(payload).ok().filter(Value::is_object)?;
        self.seam.recount(&mut event);
        if let Some(joint) = &mut self.joint {
            return Some(joint.rewrite(event, |text| self.seam.mend(text)));
        }
        for (key, value) in &self.identity {
            event[key] = value.clone();
        }
        if let Some(Value::Object(delta)) = event.pointer_mut("/choices/0/delta") {
            delta.shift_remove("role");
        }
        let is_in_text = matches!(self.seam, Seam::InText { .. });
        let places = if is_in_text { TEXT_PLACES } else { REASONING_PLACES };
        // An engine may give the same reasoning under two names.
        let found = places
            .iter()
            .filter_map(|it| event.pointer(it)?.as_str())
            .find(|text| !text.is_empty());
        if let Some(mut text) = found.map(String::from) {
            self.seam.mend(&mut text);
            for place in places {
                event
                    .pointer_mut(place)
                    .filter(|it| it.is_string())
                    .into_iter()
                    .for_each(|it| *it = text.as_str().into());
            }
        }
        if let (Value::Object(event), true) = (&mut event, is_in_text) {
            // These describe the continuation alone.
            event.shift_remove("timings");
            event.shift_remove("context");
        }
        Some(vec![event])
    }
}

impl Seam {
    fn mend(&mut self, text: &mut String) {
        match self {
            Self::InText { muted: true, .. } => text.clear(),
            Self::InText { overlap, .. } => {
                let same = overlap.chars().zip(text.chars()).take_while(|(a, b)| a == b);
                let repeated: usize = same.map(|(c, _)| c.len_utf8()).sum();
                text.drain(..repeated);
                if repeated < overlap.len() {
                    // The words are apart already, if by other whitespace than this engine's.
                    text.drain(..text.len() - text.trim_start_matches(' ').len());
                }
                overlap.drain(..if text.is_empty() { repeated } else { overlap.len() });
            }
            Self::AfterReasoning { has_new_reasoning } => {
                if !text.is_empty() && !std::mem::replace(has_new_reasoning, true) {
                    text.insert_str(0, BLANK_LINE);
                }
            }
        }
    }

    /// The new engine counted the earlier text as prompt.
    fn recount(&self, event: &mut Value) {
        let Self::InText { earlier_tokens, muted, .. } = *self else { return };
        for (place, prompt_key, output_key) in [
            ("/usage", "prompt_tokens", "completion_tokens"),
            ("/usage", "input_tokens", "output_tokens"),
            ("/response/usage", "input_tokens", "output_tokens"),
            ("", "prompt_eval_count", "eval_count"),
        ] {
            let Some(counts) = event.pointer_mut(place) else { continue };
            let (prompt, output) = (counts[prompt_key].as_u64(), counts[output_key].as_u64());
            let Some(output) = output.filter(|&output| output > 0 || prompt > Some(0)) else {
                continue;
            };
            let output = earlier_tokens.saturating_add(if muted { 0 } else { output });
            counts[output_key] = output.into();
            let Some(prompt) = prompt.map(|prompt| prompt.saturating_sub(earlier_tokens).max(1))
            else {
                continue;
            };
            counts[prompt_key] = prompt.into();
            if let Some(total) = counts.get_mut("total_tokens") {
                *total = prompt.saturating_add(output).into();
            }
            if let Some(cached) =
                counts.pointer_mut(&format!("/{prompt_key}_details/cached_tokens"))
            {
                *cached = cached.as_u64().unwrap_or(0).min(prompt).into();
            }
        }
    }
}
