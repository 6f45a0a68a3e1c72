//! An inference request as one backend is sent it.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::edit::Edits;
use super::limit::{Bounds, Lowered};
use super::neutral::Wording;
use super::translate::{
    Decoder, Destination, ReplyTranslator, Resume, SourceRequest, Translation, Warnings,
};
use super::{Api, CacheSalt, Need, Needs, Patch, Problem, Scan, repair};
use crate::config::ApiStyle;
use crate::engines::Engine;

/// The backend of one attempt, and what the settings ask of a request to it.
#[derive(Clone)]
pub(crate) struct AttemptTarget {
    pub(crate) engine: Engine,
    pub(crate) style: ApiStyle,
    /// The model's name on this backend. `None` if the backend lists no models.
    pub(crate) served_model: Option<Arc<str>>,
    /// The name for a backend that lists none: the client's, after defaults and aliases.
    pub(crate) requested_model: Option<String>,
    /// The model's context in tokens, if output limits are to be fitted to it.
    pub(crate) context: Option<u64>,
    pub(crate) max_tokens_cap: Option<u64>,
    pub(crate) cache_salt: Option<CacheSalt>,
    /// False once the backend has refused `stream_options`.
    pub(crate) ask_usage: bool,
    pub(crate) needs: Needs,
    /// The text so far, and the tokens in it.
    pub(crate) resume: Option<(String, u64)>,
}

#[derive(Default)]
pub(crate) struct Outgoing {
    /// `None` keeps the client's.
    pub(crate) path: Option<&'static str>,
    pub(crate) body: Bytes,
    /// The output limit that replaced a larger one.
    pub(crate) clamped_to: Option<u64>,
    /// Whether it was repaired, translated or resumed, and not merely edited.
    pub(crate) is_rewritten: bool,
    /// Whether `stream_options` was added, so that a refusal deserves a try without it.
    pub(crate) asked_usage: bool,
    /// Options that were left out, for `X-DIO-Warning`.
    pub(crate) warnings: Vec<String>,
    /// `None` when the reply is already in the client's API.
    pub(crate) translator: Option<Box<dyn ReplyTranslator>>,
}

/// `body` must be the one that was scanned. `now` dates a translated reply.
pub(crate) fn outgoing(
    api: Api,
    scan: &Scan,
    body: Bytes,
    target: &AttemptTarget,
    now: SystemTime,
) -> Result<Outgoing, Problem> {
    let endpoint = api.endpoint();
    let quirks = target.engine.quirks();
    let as_it_is = target.style == ApiStyle::OpenAi && target.resume.is_none();
    let lacks_usage = scan.stream && endpoint.usage_on_request && !scan.includes_usage;
    let edits = Edits {
        model: target.model_to_send(scan),
        add_model: endpoint.needs_model,
        bounds: target.bounds(api, scan),
        ask_usage: target.ask_usage && as_it_is && lacks_usage && !quirks.counts_in_timings,
    };
    let mut patch = scan.patch(&edits);
    let lowered = scan.lowered(&edits.bounds);
    let clamped_to = lowered.map(Lowered::ceiling);
    let limit = match scan.max_tokens {
        Some(asked) => edits.bounds.lower(Some(asked)).map_or(Some(asked), Lowered::tokens),
        None => lowered.and_then(Lowered::tokens),
    };
    let destination = Destination {
        engine: target.engine,
        style: target.style,
        model: edits.model.or(scan.model.as_deref()),
        bounds: edits.bounds,
        client_model: scan.model.as_deref().or(edits.model).unwrap_or_default(),
        ask_usage: target.ask_usage,
        needs: target.needs,
        resume: target.resume.as_ref().map(|(text, tokens)| Resume {
            // Some templates drop the last whitespace. Without it, all make it again alike.
            text: if api.continues_by_template() { text.trim_end() } else { text },
            tokens: *tokens,
            tokens_left: limit.map(|limit| limit.saturating_sub(*tokens).max(1)),
        }),
    };
    let source = SourceRequest { body: &body, members: &scan.members, edits: &patch, now };
    let repairs = scan.changed_by.among(target.needs);
    let repaired = match (endpoint.codec)(&destination).filter(|_| !repairs.is_empty()) {
        Some(codec) => repair::in_own_api(api, codec, &source, repairs, &destination)?,
        None => None,
    };
    let no_edits = Patch::default();
    let edited = repaired.as_ref().map(|it| SourceRequest {
        body: &it.body,
        members: &[],
        edits: &no_edits,
        now,
    });
    let translated = (endpoint.translate)(api, edited.as_ref().unwrap_or(&source), &destination)?;

    let mut sent = Outgoing {
        path: endpoint.upstream_path,
        clamped_to,
        asked_usage: edits.ask_usage,
        ..Outgoing::default()
    };
    let (mut written, mut warnings) = (None, Warnings::default());
    if let Some(repaired) = repaired {
        (written, warnings) = (Some(repaired.body), repaired.warnings);
        if !repaired.lowered.is_empty() {
            let wording = Wording { tools: repaired.lowered, ..Wording::of(&source, &destination) };
            let reply = Translation::new(api, Decoder::Of(api), wording, target.engine);
            sent.translator = Some(Box::new(reply));
        }
    }
    if let Some(translated) = translated {
        (written, sent.path) = (Some(translated.body), Some(translated.path));
        (sent.asked_usage, sent.translator) =
            (translated.asked_usage, translated.reply.or(sent.translator));
        warnings.0.extend(translated.warnings.0);
    }
    sent.is_rewritten = written.is_some();
    if written.is_some() {
        patch = Patch::default();
    }
    match &target.cache_salt {
        Some(salt) if !target.needs.has(Need::StandardFields) => {
            salt.add_to(&mut patch, target.engine)
        }
        Some(salt) if salt.was_asked_for => warnings.ignored("cache_salt"),
        _ => {}
    }
    sent.warnings = warnings.0;
    sent.body = match written {
        Some(mut written) => {
            patch.apply_in_place(&mut written);
            written.into()
        }
        None if patch.is_empty() => body,
        None => patch.applied_to(&body).into(),
    };
    Ok(sent)
}

impl AttemptTarget {
    fn bounds(&self, api: Api, scan: &Scan) -> Bounds {
        let is_sent_as_chat = api == Api::Messages && self.needs.has(Need::MessagesAsChat);
        Bounds {
            cap: self.max_tokens_cap,
            context: self.context,
            prompt_bytes: scan.prompt_bytes,
            least_prompt_tokens: if api.is_for_agents() { scan.size.least } else { 0 },
            is_refused: self.needs.has(Need::FittedLimit),
            engine_stops_at_context: self.engine.quirks().stops_at_context,
            // The other two become completions, which have a short default.
            unlimited_by_default: (api.endpoint().unlimited_by_default || is_sent_as_chat)
                && !scan.raw_prompt
                && self.style == ApiStyle::OpenAi,
        }
    }

    fn model_to_send(&self, scan: &Scan) -> Option<&str> {
        // The reply then echoes the name as the client wrote it.
        let engine_completes_it = |served: &&str| {
            self.engine.quirks().adds_latest_tag
                && scan.model.is_some()
                && served.strip_suffix(":latest") == scan.model.as_deref()
        };
        let served = self.served_model.as_deref().filter(|served| !engine_completes_it(served));
        served.or(self.requested_model.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::scan;

    fn target(engine: Engine) -> AttemptTarget {
        AttemptTarget {
            engine,
            style: ApiStyle::OpenAi,
            served_model: Some("served".into()),
            requested_model: None,
            context: None,
            max_tokens_cap: Some(100),
            cache_salt: None,
            ask_usage: true,
            needs: Needs::default(),
            resume: None,
        }
    }

    fn resuming(engine: Engine, text: &str) -> AttemptTarget {
        AttemptTarget { resume: Some((text.into(), 5)), ..target(engine) }
    }

    fn attempt(api: Api, body: String, target: &AttemptTarget) -> Result<Outgoing, Problem> {
        outgoing(api, &scan(api, body.as_bytes(), 0)?, body.into(), target, SystemTime::UNIX_EPOCH)
    }

    fn sent(api: Api, body: Value, target: &AttemptTarget) -> Value {
        serde_json::from_slice(&attempt(api, body.to_string(), target).unwrap().body).unwrap()
    }

    #[test]
    fn a_translated_or_resumed_request_is_renamed_and_clamped_too() {
        let body =
            json!({"model": "m", "prompt": "a", "messages": [{"role": "user", "content": "a"}]});
        let tgi = AttemptTarget { style: ApiStyle::TgiGenerate, ..resuming(Engine::Tgi, "b") };
        for (api, target, place, limit) in [
            (Api::Chat, resuming(Engine::Vllm, "b"), "/max_tokens", 95),
            (Api::OllamaChat, target(Engine::Vllm), "/max_tokens", 100),
            (Api::OllamaChat, resuming(Engine::Ollama, "b"), "/options/num_predict", 95),
            (Api::OllamaGenerate, resuming(Engine::Ollama, "b"), "/options/num_predict", 95),
            (Api::OllamaGenerate, resuming(Engine::Sglang, "b"), "/max_tokens", 95),
            (Api::Completions, tgi, "/parameters/max_new_tokens", 95),
        ] {
            let mut body = body.clone();
            match api {
                Api::Chat | Api::Completions => body["max_tokens"] = 999.into(),
                _ => body["options"] = json!({"num_predict": -1}),
            }
            let sent = sent(api, body, &target);
            assert_eq!(sent.pointer(place), Some(&limit.into()), "{sent}");
            assert!(sent["model"] == "served" || target.style == ApiStyle::TgiGenerate, "{sent}");
        }
    }

    #[test]
    fn a_resumed_completion_counts_the_tokens_so_far_without_a_limit_too() {
        let vllm = resuming(Engine::Vllm, "b");
        let unset = sent(Api::Completions, json!({"prompt": "a", "min_tokens": 8}), &vllm);
        assert_eq!((&unset["max_tokens"], &unset["min_tokens"]), (&json!(11), &json!(3)));
        let unlimited = sent(Api::Completions, json!({"prompt": "a", "max_tokens": null}), &vllm);
        let llama_cpp =
            sent(Api::Completions, json!({"prompt": "a"}), &resuming(Engine::LlamaCpp, "b"));
        assert!(unlimited["max_tokens"].is_null() && llama_cpp["max_tokens"].is_null());
    }

    #[test]
    fn no_template_is_sent_the_whitespace_that_ends_a_partial_message() {
        let body = json!({"prompt": "a", "input": "a", "messages": [{"role": "user"}]});
        for (api, engine, place, text) in [
            (Api::Chat, Engine::Vllm, "/messages/1/content", "b"),
            (Api::Messages, Engine::LlamaCpp, "/messages/1/content", "b"),
            (Api::OllamaChat, Engine::Ollama, "/messages/1/content", "b"),
            (Api::OllamaGenerate, Engine::Sglang, "/messages/1/content", "b"),
            (Api::Responses, Engine::Vllm, "/input/1/content/0/text", "b"),
            (Api::Completions, Engine::Vllm, "/prompt", "ab \n"),
        ] {
            let sent_after = |text| sent(api, body.clone(), &resuming(engine, text));
            assert_eq!(sent_after("b \n").pointer(place), Some(&text.into()), "{api:?}");
            assert!(api == Api::Completions || sent_after("\n").pointer(place).is_none());
        }
    }

    #[test]
    fn a_raw_prompt_with_no_limit_may_fill_the_context() {
        let (raw, roomy) = (json!({"prompt": "a", "raw": true}), Some(32_768));
        let vllm = |context, max_tokens_cap| AttemptTarget {
            context,
            max_tokens_cap,
            ..target(Engine::Vllm)
        };
        let resumed = AttemptTarget { resume: Some(("b".into(), 5)), ..vllm(None, None) };
        for (target, limit) in [
            (vllm(roomy, None), 32_703),
            (vllm(roomy, Some(99)), 99),
            (vllm(None, None), 4096),
            (resumed, 4091),
        ] {
            assert_eq!(sent(Api::OllamaGenerate, raw.clone(), &target)["max_tokens"], limit);
        }
    }

    #[test]
    fn a_translation_that_would_swell_is_refused() {
        let body = format!(r#"{{"prompt":"a","images":[{}""]}}"#, r#""","#.repeat(100_000));
        let refusal = attempt(Api::OllamaGenerate, body, &target(Engine::Vllm)).err().unwrap();
        assert_eq!(refusal.status, 413);
    }
}
