//! A simulated LLM engine: [`Engine`] is the model, with no clock, and [`Mock`] serves it over
//! HTTP in vLLM's shape.
//!
//! A reply is a function of the conversation and the token position ([`expected_text`]). Its
//! length is the request's `mock_tokens` field, or the number in a closing "Reply in N words.",
//! or else a hash of the conversation; `max_tokens` cuts it short. A chat request with
//! `"mock_output": "tool_call"` or `"reasoning"` gets that kind of output in place of text. A
//! stream whose first tool is `mock_call` has text and a call of it, and with `mock_think` it
//! reasons first.

mod cache;
mod client;
mod config;
mod engine;
mod fault;
mod prompt;
mod server;
mod spec;
mod text;

pub use client::Turn;
pub use config::Config;
pub use engine::{Engine, Job, Load, Token};
pub use fault::{Break, Fault};
pub use prompt::{BYTES_PER_TOKEN, expected_text};
pub use server::{Mock, Seen, Stats, whole_stream};
pub use spec::{Profile, Spec, SpecFlags};
