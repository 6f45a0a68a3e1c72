//! The paths that a router polls.

use std::fmt::Write;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures_util::stream;
use serde_json::json;

use super::routes::{Response, chunked, json_reply, reply};
use super::state::Shared;
use crate::Fault;

pub(super) const PATHS: [&str; 5] = ["/health", "/ping", "/version", "/v1/models", "/metrics"];

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn answer(shared: &Shared, path: &str) -> Response {
    match path {
        "/version" => json_reply(200, &json!({"version": "0.32.0"})),
        "/v1/models" => {
            let listing = |model| {
                json!({"id": model, "object": "model", "created": 0, "owned_by": "vllm",
                    "root": model, "parent": null, "max_model_len": shared.config.context})
            };
            let data: Vec<_> = shared.state.lock().models.iter().map(listing).collect();
            json_reply(200, &json!({"object": "list", "data": data}))
        }
        "/metrics" => metrics(shared),
        _ => reply(200, "text/plain", Bytes::new()),
    }
}

fn metrics(shared: &Shared) -> Response {
    let mut state = shared.state.lock();
    let (load, spec) = (state.engine.load(), *state.engine.spec());
    let model = format!("engine=\"0\",model_name={}", json!(state.models.first()));
    let cache = format!(
        "block_size=\"{}\",enable_prefix_caching=\"True\",engine=\"0\",\
         kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{}\"",
        spec.block_tokens,
        spec.kv_tokens,
        spec.kv_tokens / spec.block_tokens
    );
    let started = shared.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let mut page =
        format!("# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {started}\n");
    let offload = format!("cpu_kv_cache_size_tokens=\"{}\",{model}", spec.host_tokens);
    let restored = load.restored_tokens as f64;
    let of_host = [
        ("kv_offload_config_info", "gauge", &offload, 1.0),
        (
            "kv_offload_load_time_total",
            "counter",
            &model,
            restored * spec.restore_ms * spec.slowdown / 1e3,
        ),
        ("external_prefix_cache_hits_total", "counter", &model, restored),
    ];
    let usual = [
        ("num_requests_running", "gauge", &model, load.running as f64),
        ("num_requests_waiting", "gauge", &model, load.waiting as f64),
        ("kv_cache_usage_perc", "gauge", &model, load.kv_usage),
        ("prefix_cache_queries_total", "counter", &model, load.prompt_tokens as f64),
        ("prefix_cache_hits_total", "counter", &model, load.cached_tokens as f64 - restored),
        ("cache_config_info", "gauge", &cache, 1.0),
    ];
    for (name, kind, labels, value) in
        usual.into_iter().chain(of_host.into_iter().filter(|_| spec.host_tokens > 0))
    {
        let _ = writeln!(page, "# TYPE vllm:{name} {kind}\nvllm:{name}{{{labels}}} {value:?}");
    }
    if state.faults.take_one(Fault::EndlessMetrics) {
        let pages = Bytes::from(page.repeat(64));
        return chunked(PROMETHEUS, stream::repeat_with(move || Ok(pages.clone())));
    }
    reply(200, PROMETHEUS, page.into())
}
