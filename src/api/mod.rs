//! What requests and replies say. No I/O.

mod allowance;
mod batch_input;
mod choices;
mod dialects;
mod edit;
mod encoding;
mod engine_controls;
mod engine_error;
mod envelope;
mod events;
mod form;
mod frames;
mod json;
mod kinds;
mod limit;
mod named_model;
mod needs;
mod neutral;
mod objects;
mod outgoing;
mod problem;
mod relay;
mod repair;
mod route;
mod scan;
mod tally;
pub(crate) mod translate;
mod websocket;

pub(crate) use allowance::{Allowance, Headroom};
pub(crate) use batch_input::BatchInput;
pub(crate) use choices::Choices;
pub(crate) use edit::CacheSalt;
pub(crate) use encoding::{Encoding, UnknownEncoding};
pub(crate) use engine_controls::{Removal, is_engine_control_header};
pub(crate) use engine_error::EngineError;
pub(crate) use envelope::Envelope;
pub(crate) use events::read_whole;
pub(crate) use form::Form;
pub(crate) use frames::Framing;
pub(crate) use json::{Json, Patch, largest_copy};
pub(crate) use kinds::Api;
pub(crate) use named_model::{NamedModel, model_in_path, models_in_json};
pub(crate) use needs::{Need, Needs, OrderCheck};
pub(crate) use objects::{
    Mention, PathObjects, check_count, objects_in_body, objects_in_path, objects_in_prompt,
};
pub(crate) use outgoing::{AttemptTarget, Outgoing, outgoing};
pub(crate) use problem::{Problem, SPENT};
pub(crate) use relay::{Relay, UpstreamStream};
pub(crate) use route::{
    Route, encode_path, has_dot_segments, is_inference_on_no_object, normalise_path, runs_no_model,
};
#[cfg(any(test, feature = "tools"))]
pub(crate) use scan::PromptHasher;
pub(crate) use scan::{Scan, may_be_object, scan, scan_salted};
pub(crate) use tally::Tally;
pub(crate) use websocket::ServerFrames;

#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
