//! Routes that engines define for themselves. They are routed and clamped, and never translated.

use super::{Dialect, Endpoint, anthropic, openai};
use crate::api::events::{Reading, UNKNOWN_EVENT_BYTES};
use crate::api::{EngineError, Json};
use crate::model::Work;

const DIALECT: Dialect = Dialect { read, marks_its_end: false, ..openai::DIALECT };

pub(super) const GENERATE: Endpoint = Endpoint {
    dialect: &DIALECT,
    label: "native",
    paths: &[
        "",
        "/completion",
        "/completions",
        "/infill",
        "/invocations",
        "/generate",
        "/generate_stream",
        "/inference/v1/generate",
        "/v1/chat/completions/batch",
        "/embedding",
        "/embeddings",
        "/encode",
        "/pooling",
        "/classify",
        "/score",
        "/v1/score",
        "/cohere/v2/chat",
        "/vertex",
        "/vertex_generate",
        "/rollout/generate",
        "/api/v0/chat/completions",
        "/api/v0/completions",
        "/api/v1/chat",
    ],
    takes_put: true,
    needs_model: false,
    served_by: |quirks, _| quirks.has_native_routes,
    ..Endpoint::USUAL
};

pub(super) const RERANK: Endpoint = Endpoint {
    label: "rerank",
    paths: &["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"],
    work: Work::Encode,
    prompt_keys: &["documents", "texts"],
    takes_put: true,
    served_by: |quirks, style| quirks.reranks && (Endpoint::USUAL.served_by)(quirks, style),
    ..Endpoint::USUAL
};

/// The gateway answers for a backend that lacks it.
pub(super) const COUNT_TOKENS: Endpoint = Endpoint {
    paths: &["/v1/messages/count_tokens"],
    served_by: |_, _| true,
    codec: |_| Some(&anthropic::request::CODEC),
    ..TOKENIZE
};

/// These run no model.
pub(super) const TOKENIZE: Endpoint = Endpoint {
    label: "count_tokens",
    paths: &["/tokenize", "/detokenize"],
    work: Work::Opaque,
    needs_model: false,
    takes_x_api_key: true,
    served_by: |quirks, _| quirks.has_native_routes,
    ..Endpoint::USUAL
};

/// Some of these routes answer as OpenAI's do. In the others, any event is taken for a token.
fn read<'a>(payload: &'a [u8], reading: &mut Reading<'a>) -> Option<()> {
    (openai::DIALECT.read)(payload, reading)?;
    reading.output_bytes = reading.output_bytes.max(UNKNOWN_EVENT_BYTES);
    if is_aborted_by_sglang(payload) {
        reading.error = Some(EngineError::broken("the reply ended with `abort`"));
    }
    Some(())
}

fn is_aborted_by_sglang(payload: &[u8]) -> bool {
    let reason = || Some(Json::parse(payload).ok()?.get("meta_info").get("finish_reason"));
    memchr::memmem::find(payload, br#""abort""#).is_some()
        && reason().is_some_and(|reason| reason.get("type").is("abort"))
}
