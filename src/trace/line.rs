//! One line of a trace. Each is a request in Mooncake's format, so that other tools read the file.
//! What dio adds is under `dio`, and new fields with defaults keep the version.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Number;

pub(super) const VERSION: u64 = 1;
pub(crate) const BLOCK_TOKENS: usize = 512;
/// The first block has finer ids too, since many system prompts are shorter than it.
pub(crate) const HEAD_BLOCK_TOKENS: usize = 64;

#[derive(Debug, Deserialize, Serialize)]
#[serde(expecting = "an object with timestamp, input_length, output_length and hash_ids")]
pub(crate) struct TraceLine<'a> {
    /// Its arrival, in milliseconds.
    #[serde(deserialize_with = "number", serialize_with = "rounded")]
    pub(crate) timestamp: f64,
    #[serde(deserialize_with = "length")]
    pub(crate) input_length: usize,
    #[serde(deserialize_with = "length")]
    pub(crate) output_length: usize,
    #[serde(deserialize_with = "ids")]
    pub(crate) hash_ids: Vec<u64>,
    /// The same for the turns of one conversation.
    pub(crate) session: Option<serde_json::Value>,
    #[serde(borrow)]
    pub(crate) dio: Option<LineDetails<'a>>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct LineDetails<'a> {
    /// On the first line, with `started`, the time from which timestamps count.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) version: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) started: Option<String>,
    #[serde(borrow)]
    pub(crate) model: Cow<'a, str>,
    #[serde(borrow, skip_serializing_if = "is_default")]
    pub(crate) client: Cow<'a, str>,
    #[serde(borrow, skip_serializing_if = "is_default")]
    pub(crate) backend: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) outcome: Cow<'a, str>,
    pub(crate) attempts: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) batch: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) stream: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) tools: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) embedding: bool,
    /// The prompt holds an earlier reply.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) continues: bool,
    /// A length is not the engine's own count.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) estimated: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cached_tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) queue_ms: f32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) first_token_ms: Option<f32>,
    pub(crate) total_ms: f32,
    pub(crate) head_ids: Vec<u64>,
    /// Requests that were left out just before this one.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) missed: u64,
    /// On the first line, and now and then.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) fleet: Option<TracedFleet>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct TracedFleet {
    pub(crate) strategy: String,
    /// That share a store, with this one. Their traffic is not in the file.
    pub(crate) gateways: usize,
    /// Of the models that shed for a first token's budget.
    pub(crate) budgets_ms: BTreeMap<String, f64>,
    pub(crate) replicas: Vec<TracedReplica>,
}

/// One model on one backend, with its learned rates.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct TracedReplica {
    pub(crate) backend: String,
    pub(crate) model: String,
    pub(crate) engine: String,
    pub(crate) weight: u32,
    pub(crate) max_conns: usize,
    pub(crate) slots: Option<usize>,
    pub(crate) has_metrics: bool,
    pub(crate) kv_tokens: Option<u64>,
    pub(crate) fixed_ms: f64,
    pub(crate) prefill_ms: f64,
    pub(crate) decode_ms: f64,
    /// The contexts, in tokens, at which a token takes twice as long.
    pub(crate) prefill_doubling: f64,
    pub(crate) decode_doubling: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) host_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) restore_ms: Option<f64>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn rounded<S: Serializer>(ms: &f64, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_u64(ms.round() as u64)
}

fn number<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    Ok(Number::deserialize(input)?.as_f64().unwrap_or(f64::NAN))
}

/// A data frame writes `6758.0`.
fn length<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match number(input)? {
        length @ 0.0.. => Ok(length.round() as usize),
        _ => Err(serde::de::Error::custom("a length is negative")),
    }
}

fn ids<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u64>, D::Error> {
    let id = |id: Number| {
        let signed = || id.as_i64().or(id.as_f64().map(|id| id as i64));
        id.as_u64().or_else(|| signed().map(i64::cast_unsigned)).unwrap_or(0)
    };
    Ok(Vec::<Number>::deserialize(input)?.into_iter().map(id).collect())
}
