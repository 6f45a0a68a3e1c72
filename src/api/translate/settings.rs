//! The fields of a Messages or Responses request other than its conversation, as a chat's.

use super::{Destination, Untranslatable};
use crate::api::Json;
use crate::api::neutral::{NeutralRequest, RequestFields, carried_option};
use crate::config::ApiStyle;

/// In the order in which the scan prefers them.
const LIMITS: [&str; 3] = ["max_completion_tokens", "max_tokens", "max_output_tokens"];

/// The top-level fields of one API.
pub(crate) struct KnownFields {
    /// Those that its decoder reads, or that leave the reply as it is.
    pub(crate) settled: &'static [&'static str],
    /// Those that change the reply, and that a chat cannot say.
    pub(crate) refused: &'static [&'static str],
}

impl<'a> NeutralRequest<'a> {
    /// An unknown field is only named in a warning, since clients add one every month.
    pub(crate) fn read_settings(
        &mut self,
        fields: &RequestFields<'a>,
        known: &KnownFields,
        to: &Destination<'_>,
    ) -> Result<(), Untranslatable> {
        for field in fields.0.iter().filter(|field| !field.value.is_null()) {
            let name = &*field.name;
            if known.refused.contains(&name) {
                if field.value.is_set() {
                    return Err(Untranslatable::NotInChat(name.into()));
                }
            } else if let Some(name) = carried_option(name) {
                self.sampling.set(name, field.value);
            } else if ![known.settled, &LIMITS, &["model", "stream"]]
                .iter()
                .any(|it| it.contains(&name))
            {
                self.warnings.ignored(name);
            }
        }
        let is_odd = |name: &&str| {
            !fields.get(name).is_null() && fields.get(name).lenient_number().is_none()
        };
        if let Some(field) = LIMITS.into_iter().find(is_odd) {
            return Err(Untranslatable::WrongType { field, expected: "a number" });
        }
        let limit = LIMITS.into_iter().find(|name| fields.get(name).lenient_number().is_some());
        self.sampling.max_tokens = limit.and_then(|name| to.output_limit(fields.get(name)));
        self.stream = fields.get("stream").is_on();
        Ok(())
    }

    /// `field` is the client's name for how the model is to think.
    pub(crate) fn think(
        &mut self,
        field: &str,
        is_on: Option<bool>,
        effort: Json<'a>,
        to: &Destination<'_>,
    ) {
        let quirks = to.quirks();
        let takes_effort = quirks.takes_reasoning_effort && to.style == ApiStyle::OpenAi;
        self.sampling.thinking = if effort.is("none") { Some(false) } else { is_on };
        // Engines refuse a level that they do not know, and all know these three.
        let level = match effort.name().as_deref() {
            _ if self.sampling.thinking == Some(false) => match quirks.takes_template_arguments {
                true => return,
                false => (quirks.speaks_ollama || effort.is("none")).then_some(r#""none""#),
            },
            _ if effort.is_null() => return,
            // It refuses any level for a model that cannot think.
            _ if quirks.speaks_ollama => None,
            Some("minimal" | "low") => Some(r#""low""#),
            Some("medium") => Some(r#""medium""#),
            Some("high" | "xhigh" | "max") => Some(r#""high""#),
            _ => None,
        };
        match level.filter(|_| takes_effort) {
            Some(level) => self.sampling.set("reasoning_effort", Json::checked(level)),
            None => self.warnings.ignored(field),
        }
    }
}
