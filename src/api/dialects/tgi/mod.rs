//! TGI's `/generate` and `/generate_stream`, for backends with `api_style: tgi_generate`.
//!
//! A client that calls these paths itself is served by `native`.

mod events;
pub(in crate::api) mod request;

/// The sampling options that `/generate` takes beyond OpenAI's: Ollama's name, and its own.
pub(super) const SAMPLING_OPTIONS: &[(&str, &str)] =
    &[("top_k", "top_k"), ("typical_p", "typical_p"), ("repeat_penalty", "repetition_penalty")];
