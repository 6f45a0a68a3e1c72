use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::recordings::response;

fn recorded(name: &str) -> Value {
    json(&response(name))
}

fn scraped(text: &str) -> Gauges {
    gauges(&EngineReply::new(text.to_owned().into())).unwrap()
}

#[test]
fn real_model_lists_give_engine_name_and_context() {
    for (name, engine, model, context) in [
        ("vllm/v1-models", Some(Engine::Vllm), "smol", Some(2048)),
        ("llama.cpp/v1-models", Some(Engine::LlamaCpp), "smol", Some(2048)),
        (
            "llama.cpp/v1-models-without-alias",
            Some(Engine::LlamaCpp),
            "smol135-f16.gguf",
            Some(256),
        ),
        ("ollama/v1-models", None, "smol:latest", None),
    ] {
        let models = openai::models(&recorded(name)).unwrap();
        assert_eq!(by_model_list(&response(name), Some(&models)), engine, "{name}");
        assert_eq!((models[0].name.as_str(), models[0].context), (model, context));
    }
    assert_eq!(openai::models(&recorded("vllm/error-no-api-key")), None);
    assert_eq!(
        by_model_list(&response("llama.cpp/error-no-api-key"), None),
        Some(Engine::LlamaCpp)
    );
}

#[test]
fn an_adapter_has_its_parents_context_and_odd_names_are_left_out() {
    let list = json!({"data": [{"id": "sql", "parent": "base", "max_model_len": null},
        {"id": "base", "max_model_len": 4096}, {"id": "\u{1b}[2J"}, {"id": ""}, {"id": 1}, 7]});
    let models = openai::models(&list).unwrap();
    assert_eq!(models.iter().map(|model| model.context).collect::<Vec<_>>(), [Some(4096); 2]);
}

#[test]
fn props_and_info_fill_in_the_rest() {
    let mut facts = EngineFacts::default();
    llama_cpp::describe(&mut facts, &recorded("llama.cpp/props"));
    assert_eq!((facts.slots, facts.version.as_deref()), (Some(2), Some("b1-3c585b3")));

    tgi::describe(&mut facts, &json!({"model_id": "org/m", "max_total_tokens": 4096}));
    let models = facts.models.unwrap();
    assert_eq!((models[0].name.as_str(), models[0].context), ("org/m", Some(4096)));
}

#[test]
fn ollama_tells_what_is_loaded() {
    let mut models = ollama::models(&recorded("ollama/api-tags")).unwrap();
    let mut loaded = |name| {
        ollama::mark_loaded(&mut models, &recorded(name));
        models.iter().map(|model| model.loaded).collect::<Vec<_>>()
    };
    assert_eq!(loaded("ollama/api-ps-loaded"), [Some(true), Some(false)]);
    assert_eq!(loaded("ollama/api-ps-nothing-loaded"), [Some(false); 2]);
    assert_eq!((models[0].size_bytes, models[0].context), (Some(271_082_925), None));
    assert!(models[0].digest.as_ref().unwrap().starts_with("a8b389f0"));
}

#[test]
fn only_a_template_that_leaves_the_last_turn_open_can_continue() {
    let open = |template: &str| ollama::build(&json!({"template": template})).continues;
    assert!(!ollama::build(&recorded("ollama/api-show")).continues);
    assert!(open("{{ range .Messages }}{{ .Content }}{{ if not $last }}<end>{{ end }}{{ end }}"));
    assert!(open("[INST] {{ .Prompt }} [/INST] {{ .Response }}"));
    assert!(!open("{% for m in messages %}{{ m.Prompt }}{% endfor %}"));
    let rendered = json!({"template": "{{ .Prompt }}", "modelfile": "FROM x\nRENDERER y\n"});
    assert!(!open("") && !ollama::build(&rendered).continues);
}

#[test]
fn a_build_is_known_by_its_contents_and_not_its_folder() {
    let shown = recorded("ollama/api-show").to_string();
    let digest =
        |from, to| ollama::build(&shown.replace(from, to).parse().unwrap()).digest.unwrap();
    assert_eq!(digest("/srv/example", "/home/a"), digest("/srv/example", "/home/b"));
    assert_ne!(digest("sha256-94", "sha256-00"), digest("/srv/example", "/home/a"));
}

#[test]
fn real_health_replies_are_told_apart() {
    let read = |name, has_key| health(&response(name), "/health", Engine::OpenAi, has_key);
    assert_eq!(read("vllm/health", false), Some(Probe::Up));
    assert_eq!(read("llama.cpp/health-while-loading", false), Some(Probe::Loading));
    assert_eq!(
        read("vllm/health-after-engine-death", false),
        Some(Probe::Down("/health answers 503".into()))
    );
    assert_eq!(read("ollama/health", false), None);
    assert_eq!(read("vllm/error-no-api-key", false), Some(Probe::Up));
    assert!(matches!(read("vllm/error-wrong-api-key", true), Some(Probe::Misconfigured(_))));
}

#[test]
fn real_metrics_are_summed_over_ranks() {
    let two_ranks = gauges(&response("vllm/metrics-data-parallel-2-under-load")).unwrap();
    assert_eq!((two_ranks.running, two_ranks.waiting), (Some(3.0), Some(0.0)));
    assert_eq!((two_ranks.prefix_hits, two_ranks.prefix_queries), (Some(0.0), Some(173.0)));
    assert_eq!(two_ranks.kv_capacity_tokens, Some(46_592.0));
    assert!((two_ranks.kv_usage.unwrap() - 0.008_287).abs() < 1e-6);

    for name in ["vllm/metrics-under-load", "llama.cpp/metrics-under-load"] {
        let busy = gauges(&response(name)).unwrap();
        assert_eq!((busy.running, busy.waiting), (Some(2.0), Some(2.0)), "{name}");
        assert!(busy.started_at.is_some(), "{name}");
    }
    for name in
        ["llama.cpp/metrics-without-flag", "llama.cpp/metrics-while-loading", "ollama/metrics-404"]
    {
        assert_eq!(gauges(&response(name)), None);
    }
}

#[test]
fn host_memory_is_read_with_its_hits_and_the_cost_of_a_token() {
    let vllm = "vllm:num_requests_running 0\nvllm:prefix_cache_hits_total 300\n\
        vllm:external_prefix_cache_hits_total 1000\nvllm:kv_offload_load_time_total 0.5\n\
        vllm:kv_offload_config_info{cpu_kv_cache_size_tokens=\"9000\",engine=\"0\"} 1\n\
        vllm:kv_offload_config_info{cpu_kv_cache_size_tokens=\"None\",engine=\"1\"} 1\n";
    let sglang = "sglang:num_running_reqs 0\nsglang:cached_tokens_total 1300\n\
        sglang:hicache_host_total_tokens 9000\nsglang:load_back_tokens_total 1000\n\
        sglang:load_back_duration_seconds_sum 0.5\n";
    for gauges in [vllm, sglang].map(scraped) {
        let read =
            [gauges.host_capacity_tokens, gauges.prefix_hits, gauges.restore_seconds_per_token];
        assert_eq!(read, [9000.0, 1300.0, 0.0005].map(Some));
    }
    let plain = gauges(&response("vllm/metrics-under-load")).unwrap();
    assert_eq!((plain.host_capacity_tokens, plain.restore_seconds_per_token), (None, None));
}

#[test]
fn old_vllm_names_count_once() {
    let old = "vllm:gpu_cache_usage_perc 0.5\nvllm:gpu_prefix_cache_hits_total 3\n\
        vllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"10\"} 1\n";
    let both = format!("{old}vllm:kv_cache_usage_perc 0.5\nvllm:prefix_cache_hits_total 3\n");
    for gauges in [scraped(old), scraped(&both)] {
        let read = (gauges.kv_usage, gauges.prefix_hits, gauges.kv_capacity_tokens);
        assert_eq!(read, (Some(0.5), Some(3.0), Some(160.0)));
    }
}

#[test]
fn sglang_totals_leave_out_their_parts() {
    let gauges = scraped(
        r#"sglang:num_queue_reqs{tp_rank="0",priority=""} 5
        sglang:num_queue_reqs{tp_rank="0",priority="1"} 5
        sglang:num_queue_reqs{tp_rank="1",priority=""} 5
        sglang:token_usage{tp_rank="0",dp_rank="0"} 0.25
        sglang:token_usage{tp_rank="1",dp_rank="1"} 0.75
        sglang:prompt_tokens_total{is_streaming="true"} 30
        sglang:prompt_tokens_total{is_streaming="false"} 10
        sglang:cached_tokens_total{cache_source="device"} 8"#,
    );
    assert_eq!((gauges.waiting, gauges.kv_usage), (Some(5.0), Some(0.5)));
    assert_eq!((gauges.prefix_hits, gauges.prefix_queries), (Some(8.0), Some(40.0)));
}

#[test]
fn tgi_reports_its_batch() {
    let gauges = scraped(
        "tgi_queue_size 4\ntgi_batch_current_size 2\n\
        tgi_batch_current_max_tokens 500\ntgi_batch_max_total_tokens 2000",
    );
    assert_eq!(
        (gauges.running, gauges.waiting, gauges.kv_usage),
        (Some(2.0), Some(4.0), Some(0.25))
    );
}

#[test]
fn sglang_ranks_count_once_for_each_replica() {
    let ranks = [(0, 0), (0, 1), (1, 3), (1, 2)].map(|(dp, tp)| {
        let labels = format!(r#"{{dp_rank="{dp}",tp_rank="{tp}"}}"#);
        format!("sglang:max_total_num_tokens{labels} 100\nsglang:num_running_reqs{labels} {tp}\n")
    });
    let gauges = scraped(&ranks.concat());
    assert_eq!((gauges.kv_capacity_tokens, gauges.running), (Some(200.0), Some(2.0)));
}

#[test]
fn a_sleeping_vllm_shows_in_its_metrics() {
    let page = String::from_utf8(crate::recordings::body("vllm/metrics-under-load")).unwrap();
    assert!(!scraped(&page).asleep);
    assert!(scraped(&page.replace(r#""awake"} 1.0"#, r#""awake"} 0.0"#)).asleep);
}

#[test]
fn lm_studios_answer_to_an_unknown_route_is_no_health_report() {
    let reply =
        EngineReply::new(r#"{"error":"Unexpected endpoint or method. (GET /health)"}"#.into());
    assert_eq!(health(&reply, "/health", Engine::OpenAi, false), None);
}

#[test]
fn a_model_has_the_names_that_its_engine_takes() {
    let list = json!({"data": [{"id": "base", "aliases": ["base", "b", 1]}, {"id": "sql", "parent": "base"}]});
    let named = |engine: Engine| {
        let mut models = openai::models(&list).unwrap();
        (engine.profile().add_names)(&mut models);
        models
    };
    let adapter = &named(Engine::Sglang)[1];
    assert!(adapter.send_as.as_deref() == Some("base:sql") && adapter.aliases == ["base:sql"]);
    assert!(named(Engine::Vllm).iter().all(|model| model.send_as.is_none()));
    assert_eq!(named(Engine::LlamaCpp)[0].aliases, ["b"]);

    let mut facts = EngineFacts::default();
    tgi::describe(&mut facts, &json!({"model_id": "org/m"}));
    assert_eq!(facts.models.unwrap()[0].aliases, ["tgi"]);
}

#[test]
fn llama_cpp_tells_its_models_capabilities() {
    let mut props = recorded("llama.cpp/props");
    props["modalities"]["vision"] = true.into();
    let mut facts =
        EngineFacts { models: models(&recorded("llama.cpp/v1-models")), ..EngineFacts::default() };
    llama_cpp::describe(&mut facts, &props);
    assert_eq!(facts.models.unwrap()[0].capabilities, ["vision"]);
}

#[test]
fn a_list_that_differs_only_in_noise_is_no_news() {
    let list = recorded("vllm/v1-models").to_string();
    let with = |from, to| {
        assert!(list.contains(from));
        EngineFacts {
            models: models(&list.replace(from, to).parse().unwrap()),
            ..EngineFacts::default()
        }
    };
    let before = with("smol", "smol");
    assert!(!with("1798176920", "1").is_news_after(&before));
    assert!(!with("modelperm-a4", "modelperm-00").is_news_after(&before));
    assert!(
        with("2048", "4096").is_news_after(&before) && with("smol135", "x").is_news_after(&before)
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn a_listed_name_is_kept_exactly_or_not_at_all(names in prop::collection::vec(r"(?s).{0,6}", 0..6)) {
        let entries: Vec<_> = names.iter().map(|name| json!({"id": name, "name": name})).collect();
        let list = json!({"data": entries, "models": entries});
        let fit = || names.iter().filter(|name| !name.is_empty() && !name.contains(char::is_control));
        for models in [openai::models(&list), ollama::models(&list)] {
            prop_assert!(models.unwrap().iter().map(|model| &model.name).eq(fit()));
        }
    }
}

#[test]
fn models_that_would_begin_a_new_turn_are_known() {
    let list = json!({"data": [{"id": "chat", "root": "deepseek-ai/DeepSeek-V3.2"}, {"id": "openai/gpt-oss-20b"},
        {"id": "lora", "parent": "openai/gpt-oss-20b"}, {"id": "Qwen/Qwen3-8B"}]});
    let mut facts = EngineFacts { models: models(&list), ..EngineFacts::default() };
    vllm::describe(&mut facts, &Value::Null);
    let closing = facts.models.unwrap().into_iter().map(|model| model.cannot_continue);
    assert!(closing.eq([true, true, true, false]));

    let routed = json!({"data": [{"id": "a", "status": {"args": ["--no-prefill-assistant"]}}]});
    assert!(models(&routed).unwrap()[0].cannot_continue);
    let template =
        "{{ range .Messages }}{{ .Content }}{{ if not $last }}, {{ end }}{{ end }}Answer:";
    assert!(!ollama::build(&json!({"template": template})).continues);
}
