//! Files of earlier releases load, and are told today's spelling.

use super::*;

#[test]
fn each_old_spelling_means_the_new_one_and_names_it() {
    let backend = |fields: &str| format!("backends: [{{url: a, {fields}}}]");
    let of_backends = [
        ("name: x", "id: x", "`id`"),
        ("type: vllm", "engine: vllm", "`engine`"),
        ("model: m", "models: [m]", "`models`"),
        ("vram: 8", "total_vram_mb: 8", "`total_vram_mb`"),
        ("vram: 8, total_vram_mb: 9", "total_vram_mb: 9, free_vram_mb: 8", "`total_vram_mb`"),
        ("name: x, id: y", "id: y", "`id`"),
        ("api_style: openai-chat", "api_style: openai", "`openai`"),
        ("api_style: openai_completions", "api_style: openai", "`openai`"),
        ("tier: medium", "tier: small", "`small`"),
        ("engine: lmstudio", "", "discovery"),
        ("model: default", "", "`default`"),
        ("models: [m, default]", "models: [m]", "`default`"),
        ("prior_slope: 3, chat_path: /c", "", "`chat_path` has no use"),
    ];
    let of_backends = of_backends.map(|(old, new, said)| (backend(old), backend(new), said));
    let others = [
        ("backend: [a]", "backends: [a]", "`backends`"),
        ("backends: {base_url: a}", "backends: {url: a}", "`url`"),
        ("backends: [{address: b, base_url: a}]", "backends: [{url: a}]", "`url`"),
        (
            "backends: ['a;model=m,n;vram=8']",
            "backends: ['a;models=m,n;total_vram_mb=8']",
            "`models`",
        ),
        ("server: {request_timeout_s: 3}", "server: {timeout: 3}", "`server.timeout`"),
        ("scheduler: {slo_ms: 300}", "admission: {slo_ms: 300}", "`admission.slo_ms`"),
        (
            "{admission: {slo_ms: 400}, scheduler: {slo_ms: 300}}",
            "admission: {slo_ms: 400}",
            "old spelling",
        ),
        ("admission: {off: yes}", "admission: {disabled: true}", "`admission.disabled`"),
        ("scheduler: {tokenizer: a, use_tokenizer: on, log_decisions: on}", "", "has no use"),
        ("security: {protect_debug: false}", "", "has no use"),
        ("security: {api_key: k, data_plane_auth: no}", "security: {admin_key: k}", "`admin_key`"),
        (
            "security: {api_key: k, data_plane_auth: yes}",
            "security: {client_keys: k}",
            "`client_keys`",
        ),
    ];
    let others = others.map(|(old, new, said)| (old.to_owned(), new.to_owned(), said));
    for (old, new, said) in of_backends.into_iter().chain(others) {
        let [old, new] = [old, new].map(|text| from_yaml(&text, "dio.yaml").unwrap());
        assert_eq!(old.settings, new.settings, "{said}");
        assert_has(&old.notices.join("\n"), &["dio.yaml:1: ", said]);
        assert_eq!(new.notices, [""; 0]);
    }
}

#[test]
fn the_old_switch_for_keys_never_leaves_the_gateway_open() {
    let file = "backends: [a]\nsecurity: {data_plane_auth: true}";
    let keys = |text, variables| load_file(text, &[], variables).unwrap().settings.client_keys;
    assert_eq!(keys(file, &[("DIO_API_KEY", "k")]), [Secret::new("k")]);
    let both = [("DIO_API_KEY", "k"), ("DIO_DATA_PLANE_AUTH", "1")];
    assert_eq!(keys("backends: [a]", &both), [Secret::new("k")]);
    assert_eq!(keys(file, &[]).len(), 1);
}
