//! What requests and replies say. No I/O.

mod allowance;
mod choices;
mod dialects;
mod edit;
mod encoding;
mod engine_controls;
mod engine_error;
mod events;
mod frames;
mod json;
mod limit;
mod named_model;
mod objects;
mod outgoing;
mod problem;
mod relay;
mod route;
mod scan;
pub(crate) mod translate;

pub(crate) use allowance::{Allowance, Quota};
pub(crate) use choices::Choices;
pub(crate) use dialects::{Api, Envelope};
pub(crate) use encoding::{Encoding, UnknownEncoding};
pub(crate) use engine_controls::{ENGINE_CONTROL_HEADERS, without_engine_controls};
pub(crate) use engine_error::EngineError;
pub(crate) use events::read_whole;
pub(crate) use frames::Framing;
pub(crate) use json::{Json, largest_copy};
pub(crate) use named_model::{NamedModel, named_model};
pub(crate) use objects::{created_id, find_attached, mentioned_ids, response_in_path};
pub(crate) use outgoing::{Outgoing, Target, outgoing};
pub(crate) use problem::Problem;
pub(crate) use relay::{Relay, UpstreamStream};
pub(crate) use route::{
    Route, encode_path, has_dot_segments, is_inference_on_no_object, normalise_path,
};
#[cfg(any(test, feature = "tools"))]
pub(crate) use scan::PromptHasher;
pub(crate) use scan::{Scan, scan};

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
