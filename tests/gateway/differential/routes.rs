//! The corpus, first part: every route that each engine serves, and real engines' replies.
//!
//! A route is written `METHOD|METHOD PATH`, and a path alone is a POST.

use serde_json::json;

use super::case::{Case, JSON, MODEL, head, request};
use super::engine::Kind;

const VLLM: &str = "GET /health, GET /health_generate, GET /ready, GET /readyz, GET|POST /ping, \
    GET /version, GET /load, GET /metrics, GET /docs, GET /openapi.json, \
    GET /tokenizer_info, GET /v1/models, GET /is_paused, GET /is_sleeping, GET /get_world_size, \
    GET /weight_info, GET /kv_event_sources, GET /checkpoint/status, \
    GET /v1/fault_tolerance/status, /is_scaling_elastic_ep, /tokenize, /detokenize, \
    /v1/chat/completions, /v1/chat/completions/batch, /v1/chat/completions/render, \
    /v1/chat/completions/derender, /v1/completions, /v1/completions/render, \
    /v1/completions/derender, /v1/embeddings, /v2/embed, /pooling, /classify, /score, /v1/score, \
    /generative_scoring, /rerank, /v1/rerank, /v2/rerank, /v1/messages, /v1/messages/render, \
    /v1/messages/count_tokens, /v1/responses, /v1/responses/render, GET /v1/responses/resp_1, \
    /v1/responses/resp_1/cancel, /v1/audio/transcriptions, /v1/audio/translations, \
    GET /v1/realtime, /v1/decisions, /v1/systemone, /cohere/v2/chat, /cohere/v2/chat/render, \
    /inference/v1/generate, /invocations";
const VLLM_MANAGEMENT: &str = "/abort_requests, /checkpoint/prepare, /checkpoint/restore, \
    /collective_rpc, /init_weight_transfer_engine, /shutdown_weight_transfer_engine, \
    /start_weight_update, /start_draft_weight_update, /finish_weight_update, /update_weights, \
    /update_weight_version, /weight_checker, /pause, /resume, /sleep, /wake_up, \
    /release_kv_cache_memory, /reset_encoder_cache, /reset_mm_cache, /reset_prefix_cache, \
    /scale_elastic_ep, /start_profile, /stop_profile, /v1/fault_tolerance/apply, \
    /v1/load_lora_adapter, /v1/unload_lora_adapter, GET /server_info";

const SGLANG: &str = "GET /, GET /health, GET /health_generate, GET /ready, GET /ping, \
    GET /metrics, GET /model_info, GET /get_model_info, \
    GET /v1/loads, GET /v1/models, GET /v1/models/smol:latest, GET /checkpoint/status, \
    GET /is_scaling_elastic_ep, GET /get_hicache_l3_cache_layout, GET /get_transfer_engine_info, \
    POST|PUT /generate, POST|PUT /encode, POST|PUT /classify, /tokenize, /detokenize, \
    /v1/tokenize, /v1/detokenize, /parse_function_call, /separate_reasoning, \
    GET|POST /open_session, GET|POST /close_session, /v1/chat/completions, /v1/completions, \
    /v1/embeddings, /v1/classify, /v1/score, POST|PUT /v1/rerank, /v1/messages, \
    /v1/messages/count_tokens, /v1/responses, GET /v1/responses/resp_1, \
    /v1/responses/resp_1/cancel, /v1/audio/transcriptions, GET /v1/realtime, /v1/decisions, \
    /v1/systemone, /invocations, /vertex_generate";
const SGLANG_MANAGEMENT: &str = "GET /server_info, GET /get_server_info, \
    /abort_request, /add_external_corpus, /remove_external_corpus, \
    GET /list_external_corpora, /begin_weight_update, /end_weight_update, /plugin_weight_update, \
    /init_weights_update_group, /destroy_weights_update_group, /update_weight_version, \
    /update_weights_from_disk, /update_weights_from_distributed, /update_weights_from_ipc, \
    /update_weights_from_tensor, /init_weights_send_group_for_remote_instance, \
    /send_weights_to_remote_instance, GET|POST /get_weights_by_name, GET|POST /weights_checker, \
    /checkpoint/prepare, /checkpoint/restore, /pause_generation, /continue_generation, \
    GET|POST /configure_logging, GET|POST /set_trace_level, POST|PUT /set_internal_state, \
    GET|POST /flush_cache, GET|POST /freeze_gc, GET|POST /slow_down, /dumper/configure, \
    GET|POST /start_profile, GET|POST /stop_profile, GET|POST /start_expert_distribution_record, \
    GET|POST /stop_expert_distribution_record, GET|POST /dump_expert_distribution_record, \
    GET|POST /release_memory_occupation, GET|POST /resume_memory_occupation, \
    GET|PUT|DELETE /hicache/storage-backend, /hicache/storage-backend/clear, \
    PUT|DELETE /unified-cache/external-linker, /load_lora_adapter, \
    /load_lora_adapter_from_tensors, /unload_lora_adapter, /pd_role_switch, /scale_elastic_ep, \
    PUT /register_transfer_engine_info, GET /remote_instance_transfer_engine_info, \
    GET /get_remote_instance_transfer_engine_info";

const LLAMA_CPP: &str = "GET /, GET /index.html, GET /bundle.js, GET /bundle.css, GET /health, \
    GET /v1/health, GET /metrics, GET /props, GET /slots, GET /lora-adapters, GET /models, \
    GET /v1/models, /completion, /completions, /v1/completions, /chat/completions, \
    /v1/chat/completions, /responses, /v1/responses, /v1/messages, /v1/messages/count_tokens, \
    /audio/transcriptions, /v1/audio/transcriptions, /infill, /embedding, /embeddings, \
    /v1/embeddings, /rerank, /reranking, /v1/rerank, /v1/reranking, /tokenize, /detokenize, \
    /apply-template, /predict";
const LLAMA_CPP_MANAGEMENT: &str = "/props, /slots/0?action=erase, /lora-adapters, /models/load, \
    /models/unload, GET|POST /tools, GET|POST /cors-proxy";

const OLLAMA: &str = "GET|HEAD /, GET|HEAD /api/version, GET|HEAD /api/tags, GET /api/ps, \
    GET /api/status, GET /api/experimental/model-recommendations, /api/show, /api/generate, \
    /api/chat, /api/embed, /api/embeddings, GET /v1/models, GET /v1/models/smol:latest, \
    /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses, /v1/messages, \
    /v1/images/generations, /v1/images/edits, /v1/audio/transcriptions";
const OLLAMA_MANAGEMENT: &str = "/api/pull, /api/push, /api/create, /api/copy, DELETE /api/delete, \
    POST|HEAD /api/blobs/sha256:00, /api/me, /api/signout, DELETE /api/user/keys/k, \
    /api/experimental/web_search, /api/experimental/web_fetch";

/// The names of files in tests/recordings that start so are replies to this path.
const RECORDED: [(&str, &str); 9] = [
    ("chat-", "/v1/chat/completions"),
    ("tool-call-", "/v1/chat/completions"),
    ("completions-", "/v1/completions"),
    ("embeddings", "/v1/embeddings"),
    ("messages-", "/v1/messages"),
    ("responses-", "/v1/responses"),
    ("api-chat-", "/api/chat"),
    ("api-generate-", "/api/generate"),
    ("api-embed", "/api/embed"),
];

/// It has a prompt for every API.
fn body(stream: bool) -> serde_json::Value {
    json!({
        "model": MODEL, "stream": stream, "messages": [{"role": "user", "content": "hi"}],
        "prompt": "hi", "input": "hi", "text": "hi", "query": "hi", "documents": ["hi"],
    })
}

fn listed(list: &str, manages: bool) -> Vec<Case> {
    let mut cases = Vec::new();
    for route in list.split(", ") {
        let (methods, path) = route.split_once(' ').unwrap_or(("POST", route));
        for method in methods.split('|') {
            let line = format!("{method} {path}");
            let bytes = match method {
                "GET" | "HEAD" => head(&line, "").into(),
                _ => request(&line, JSON, format!("{:#}", body(false))),
            };
            cases.push(Case { manages, ..Case::new("", bytes) });
        }
    }
    cases
}

fn recorded(engine: &str) -> Vec<Case> {
    let folder = format!("{}/tests/recordings/{engine}", env!("CARGO_MANIFEST_DIR"));
    let mut cases = Vec::new();
    for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        let Some((_, path)) = RECORDED.iter().find(|(start, _)| name.starts_with(start)) else {
            continue;
        };
        // The first are no valid replies, and the others answer special requests.
        if ["midstream", "progress", "empty", "unload"].iter().any(|word| name.contains(word)) {
            continue;
        }
        let reply = std::fs::read_to_string(file.path()).unwrap();
        let mut body = body(reply.contains("text/event-stream") || reply.contains("x-ndjson"));
        if reply.contains(r#""choices":[]"#) {
            body["stream_options"] = json!({"include_usage": true});
        }
        let request = request(&format!("POST {path}"), JSON, body.to_string());
        cases.push(Case::new(&name, request).answered(reply));
    }
    assert!(cases.len() > 10, "{engine} has too few recordings");
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

pub fn cases(kind: Kind) -> Vec<Case> {
    let (usual, management, recordings) = match kind {
        Kind::Vllm => (VLLM, VLLM_MANAGEMENT, recorded("vllm")),
        Kind::Sglang => (SGLANG, SGLANG_MANAGEMENT, Vec::new()),
        Kind::LlamaCpp => (LLAMA_CPP, LLAMA_CPP_MANAGEMENT, recorded("llama.cpp")),
        Kind::Ollama => (OLLAMA, OLLAMA_MANAGEMENT, recorded("ollama")),
    };
    [listed(usual, false), listed(management, true), recordings].concat()
}
