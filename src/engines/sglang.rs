//! SGLang. It exports metrics only with `--enable-metrics`.

use std::collections::BTreeMap;

use super::profile::RankLabel;
use super::prometheus::{MetricsPage, Sample, sum};
use super::text::name;
use super::{
    Asking, ChatContinuation, Gauges, ModelFacts, Post, Probe, Profile, Quirks, Routes,
    ServerSleep, Sleep, SystemOrder,
};

pub(super) const PROFILE: Profile = Profile {
    owner: Some("sglang"),
    open_metrics_prefix: Some("sglang:"),
    // Its `/health` generates a token, except in releases that have no `/ready`.
    health_paths: &["/ready", "/health"],
    read_health: |path, reply| {
        (path == "/ready" && reply.status() == 503).then_some(Probe::Loading)
    },
    // One failed `/health` keeps `/ready` at 503 until another succeeds.
    recovery_path: Some("/health"),
    add_names,
    sleep: Some(Sleep::Server(ServerSleep {
        ask: Asking::Trial("/health_generate"),
        sleep: Post::to("/release_memory_occupation"),
        wake: Post::to("/resume_memory_occupation"),
        deep: None,
        options: "--enable-memory-saver and --enable-weights-cpu-backup",
    })),
    gauges,
    rank_label: Some(RankLabel { series: "sglang:max_total_num_tokens", label: "dp_rank" }),
    quirks: Quirks {
        system_order: SystemOrder::MayBeHoisted,
        chat_continuation: ChatContinuation::WhenAsked(&[("continue_final_message", true)]),
        sampling_options: &[
            ("top_k", "top_k"),
            ("min_p", "min_p"),
            ("repeat_penalty", "repetition_penalty"),
        ],
        default_completion_tokens: Some(16),
        takes_n: true,
        takes_template_arguments: true,
        // Older versions read only the second on their own routes.
        salt_fields: &["cache_salt", "extra_key"],
        ..Quirks::USUAL
    },
    routes: ROUTES,
    ..Profile::USUAL
};

const ROUTES: Routes = Routes {
    management: &[
        // These print its arguments, and in some versions its keys.
        "/server_info",
        "/get_server_info",
        "/get_server_args",
        "/flush_cache",
        "/begin_weight_update",
        "/end_weight_update",
        "/plugin_weight_update",
        "/destroy_weight*",
        "/send_weights*",
        "/get_weights*",
        "/weights_checker",
        "/load_lora*",
        "/unload_lora*",
        "/v1/set_lora",
        "/v1/merge_lora_weights",
        "/v1/unmerge_lora_weights",
        "/continue_generation",
        "/configure_logging",
        "/set_*",
        "/slow_down",
        "/freeze_gc",
        "/clear_hicache*",
        "/hicache*",
        "/dump_*",
        "/dumper/*",
        "/pd_role_switch",
        "/add_external_corpus",
        "/remove_external_corpus",
        "/list_external_corpora",
        "/unified-cache/*",
        "/internal/*",
        "/register_transfer_engine_info",
        "/get_remote_instance_transfer_engine_info",
        "/remote_instance_transfer_engine_info",
    ],
    managed_by_writing: &[],
    settings: &[
        "/model_info",
        "/get_model_info",
        "/get_internal_state",
        "/get_weight_version",
        "/weight_version",
        "/get_load",
        "/v1/loads",
    ],
    inference: &[
        "/v1/classify",
        "/v1/tokenize",
        "/v1/detokenize",
        "/parse_function_call",
        "/separate_reasoning",
        "/open_session",
        "/close_session",
        "/v1/images/*",
        "/v1/videos*",
        "/v1/meshes*",
        "/v1/actions/*",
        "/v1/realtime_video/*",
        "/openpi/policy",
    ],
};

/// It lists an adapter by its bare name, but under that name the base model answers.
fn add_names(models: &mut [ModelFacts]) {
    for model in models {
        model.send_as =
            name(&model.listing["parent"]).map(|parent| format!("{parent}:{}", model.name));
        model.aliases.extend(model.send_as.clone());
    }
}

fn gauges(page: &MetricsPage<'_>) -> Gauges {
    let values = |name| one_per_replica(page.series(name));
    let total = |name| sum(values(name));
    let mean = |name| Some(total(name)? / values(name).count() as f64);
    let prefix_queries = page.sum("sglang:prompt_tokens_total");
    Gauges {
        running: total("sglang:num_running_reqs"),
        waiting: total("sglang:num_queue_reqs"),
        kv_usage: mean("sglang:token_usage"),
        kv_capacity_tokens: total("sglang:max_total_num_tokens").filter(|tokens| *tokens > 0.0),
        host_capacity_tokens: total("sglang:hicache_host_total_tokens"),
        restore_seconds_per_token: (page.sum("sglang:load_back_duration_seconds_sum"))
            .zip(page.sum("sglang:load_back_tokens_total").filter(|tokens| *tokens > 0.0))
            .map(|(time, tokens)| time / tokens),
        // The counter of hits appears with the first hit.
        prefix_hits: page.sum("sglang:cached_tokens_total").or(prefix_queries.map(|_| 0.0)),
        prefix_queries,
        prefix_hit_rate: mean("sglang:cache_hit_rate").filter(|_| prefix_queries.is_none()),
        ..Gauges::default()
    }
}

/// A priority's series is a part of the total, and the ranks of one replica repeat each other.
fn one_per_replica<'a>(series: impl Iterator<Item = &'a Sample<'a>>) -> impl Iterator<Item = f64> {
    let mut replicas = BTreeMap::new();
    for sample in series.filter(|sample| sample.label("priority").is_none_or(str::is_empty)) {
        // With data-parallel attention, a replica's first rank is not 0.
        let rank = ["pp_rank", "tp_rank"].map(|rank| sample.number(rank).unwrap_or(0.0));
        let replica = (sample.label("model_name"), sample.label("dp_rank"));
        let first = replicas.entry(replica).or_insert((rank, sample.value));
        if rank < first.0 {
            *first = (rank, sample.value);
        }
    }
    replicas.into_values().map(|(_, value)| value)
}
