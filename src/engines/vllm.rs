//! vLLM, from 0.8 on. Data parallelism gives each rank its own series.

use serde_json::Value;

use super::profile::RankLabel;
use super::prometheus::{MetricsPage, sum};
use super::text::{text, version};
use super::{
    Asking, ChatContinuation, DetailsPage, EngineFacts, EngineReply, Gauges, Post, Profile, Quirks,
    Routes, ServerSleep, Sleep, SystemOrder,
};

pub(super) const PROFILE: Profile = Profile {
    owner: Some("vllm"),
    open_metrics_prefix: Some("vllm:"),
    details: Some(DetailsPage { path: "/version", checks_key: true, read: describe }),
    sleep: Some(SLEEP),
    gauges,
    rank_label: Some(RankLabel { series: "vllm:num_requests_running", label: "engine" }),
    quirks: Quirks {
        checks_model_name: true,
        system_order: SystemOrder::MayBeHoisted,
        drops_billing_line: true,
        continues_incomplete_item: true,
        chat_continuation: ChatContinuation::WhenAsked(&[
            ("continue_final_message", true),
            ("add_generation_prompt", false),
        ]),
        sampling_options: &[
            ("top_k", "top_k"),
            ("min_p", "min_p"),
            ("repeat_penalty", "repetition_penalty"),
        ],
        default_completion_tokens: Some(16),
        takes_n: true,
        reasoning_field: "reasoning",
        takes_template_arguments: true,
        truncates_on_request: true,
        salt_fields: &["cache_salt"],
        ..Quirks::USUAL
    },
    routes: ROUTES,
    ..Profile::USUAL
};

const SLEEP: Sleep = Sleep::Server(ServerSleep {
    ask: Asking::Page("/is_sleeping"),
    // On its defaults it would abort what runs, and drop the cache in host memory.
    sleep: Post::to("/sleep?level=1&mode=wait&reset_connector=false"),
    wake: Post::to("/wake_up"),
    // Without the second step it answers nonsense, and reports no error.
    deep: Some((
        has_dropped_weights,
        &[
            Post::to("/wake_up?tags=weights"),
            Post { path: "/collective_rpc", body: r#"{"method":"reload_weights"}"# },
            Post::to("/wake_up?tags=kv_cache"),
            Post::to("/reset_prefix_cache"),
        ],
    )),
    options: "--enable-sleep-mode, and VLLM_SERVER_DEV_MODE=1 in its environment",
});

fn has_dropped_weights(metrics: &EngineReply) -> bool {
    is_in_state(&MetricsPage::parse(text(metrics)), "discard_all", 1.0)
}

fn is_in_state(page: &MetricsPage<'_>, state: &str, value: f64) -> bool {
    let mut states = page.series("vllm:engine_sleep_state");
    states.any(|it| it.label("sleep_state") == Some(state) && it.value == value)
}

const ROUTES: Routes = Routes {
    management: &[
        "/sleep",
        "/wake_up",
        "/reset_*",
        "/v1/load_lora*",
        "/v1/unload_lora*",
        "/adapters*",
        "/collective_rpc",
        "/scale_elastic_ep",
        "/start_*",
        "/stop_*",
        "/pause*",
        "/resume*",
        "/abort_*",
        "/inference/v1/abort_requests",
        "/release_*",
        "/init_weight*",
        "/update_weight*",
        "/finish_weight_update",
        "/shutdown*",
        "/weight_checker",
    ],
    managed_by_writing: &["/checkpoint/*", "/v1/fault_tolerance/*"],
    settings: &[
        "/kv_event_sources",
        "/tokenizer_info",
        "/get_world_size",
        "/weight_info",
        "/debug/*",
    ],
    inference: &[
        "/v1/audio/*",
        "/v1/realtime*",
        "/v2/embed",
        "/generative_scoring",
        "/v1/decisions",
        "/v1/systemone",
        "/v1/*/render",
        "/v1/*/derender",
        "/cohere/v2/chat/render",
        "/ping",
        "/is_scaling_elastic_ep",
    ],
};

/// vLLM writes these families' prompts with code of its own, which closes the last turn whatever
/// it is asked. A chat template either leaves it open or gives an error.
const CLOSE_EVERY_TURN: [&str; 3] = ["gpt-oss", "deepseek-v3.2", "deepseek-v4"];

pub(super) fn describe(facts: &mut EngineFacts, page: &Value) {
    facts.version = version(&page["version"]);
    for model in facts.models.iter_mut().flatten() {
        let names =
            ["id", "root", "parent"].map(|key| model.listing[key].as_str().unwrap_or_default());
        let names = names.join(" ").to_ascii_lowercase();
        model.cannot_continue = CLOSE_EVERY_TURN.iter().any(|family| names.contains(family));
    }
}

fn gauges(page: &MetricsPage<'_>) -> Gauges {
    // Some releases export the old and the new name together, so the first one found counts.
    let counter = |name: &str| {
        let names = [
            format!("vllm:{name}_total"),
            format!("vllm:gpu_{name}_total"),
            format!("vllm:{name}"),
        ];
        names.iter().find_map(|name| page.sum(name))
    };
    let mean = |names: [&str; 2]| names.iter().find_map(|name| page.mean(name));
    let restored = counter("external_prefix_cache_hits").filter(|tokens| *tokens > 0.0);
    let hosts = page.series("vllm:kv_offload_config_info");
    Gauges {
        running: page.sum("vllm:num_requests_running"),
        waiting: page.sum("vllm:num_requests_waiting"),
        kv_usage: mean(["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]),
        kv_capacity_tokens: capacity(page),
        host_capacity_tokens: sum(hosts.filter_map(|it| it.number("cpu_kv_cache_size_tokens"))),
        restore_seconds_per_token: counter("kv_offload_load_time")
            .zip(restored)
            .map(|(time, tokens)| time / tokens),
        prefix_hits: counter("prefix_cache_hits").map(|hits| hits + restored.unwrap_or(0.0)),
        prefix_queries: counter("prefix_cache_queries"),
        prefix_hit_rate: mean(["vllm:prefix_cache_hit_rate", "vllm:gpu_prefix_cache_hit_rate"]),
        started_at: None,
        asleep: is_in_state(page, "awake", 0.0),
    }
}

fn capacity(page: &MetricsPage<'_>) -> Option<f64> {
    let ranks = || page.series("vllm:cache_config_info");
    let tokens =
        sum(ranks().filter_map(|rank| rank.number("kv_cache_size_tokens"))).or_else(|| {
            // Every rank reports the blocks of all ranks together.
            ranks()
                .find_map(|rank| Some(rank.number("num_gpu_blocks")? * rank.number("block_size")?))
        });
    tokens.filter(|tokens| *tokens > 0.0)
}
