mod aliases;
mod bases;
mod doubtful;
mod old_spellings;
mod on_demand;
mod properties;
mod shipped;

use std::fs;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;

use super::backend::BACKEND_FIELDS;
use super::settings::FIELDS;
use super::value::Value;
use super::*;
use crate::access::tests::served_as;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    sources: Sources,
}

pub(super) fn repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub(super) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

pub(super) fn load(
    folder: &Path,
    flags: &[&str],
    variables: &[(&str, &str)],
) -> Result<Loaded, ConfigErrors> {
    let command = Command::try_parse_from(["dio"].iter().chain(flags)).unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    command.sources.load_in(variables.collect(), folder)
}

fn load_file(
    text: &str,
    flags: &[&str],
    variables: &[(&str, &str)],
) -> Result<Loaded, ConfigErrors> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("dio.yaml");
    fs::write(&path, text).unwrap();
    load(folder.path(), &[&["-c", path.to_str().unwrap()], flags].concat(), variables)
}

fn settings(text: &str) -> Settings {
    from_yaml(text, "dio.yaml").unwrap().settings
}

fn errors(text: &str) -> String {
    from_yaml(text, "dio.yaml").unwrap_err().to_string()
}

#[track_caller]
pub(super) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[track_caller]
pub(super) fn assert_loads_again(original: &Settings) {
    for with_defaults in [true, false] {
        let document = original.document(with_defaults);
        assert_eq!(&settings(&serde_yaml::to_string(&document).unwrap()), original);
        assert_eq!(&settings(&format!("{document:#}")), original);
    }
}

#[test]
fn flag_beats_variable_beats_file() {
    let file = "backends: [a:1]\nserver: {port: 1001, threads: 1, watch: true, stall_timeout: 7}";
    let variables = [("DIO_PORT", "1002"), ("DIO_THREADS", "2"), ("DIO_ENGINE_METRICS", "1")];
    let flags = ["-p", "1003", "--no-engine-metrics", "--h2c", "--slo-ms", "250"];
    let got = load_file(file, &flags, &variables).unwrap().settings;
    assert_eq!((got.port, got.threads, got.watch, got.h2c), (1003, 2, true, true));
    assert_eq!(got.stall_timeout, Duration::from_secs(7));
    assert_eq!((got.slo_ms, got.engine_metrics), (Some(Duration::from_millis(250)), false));
}

#[test]
fn a_comment_in_json_is_named_with_its_line() {
    for comment in ["// the pool", "/* the pool */"] {
        let text =
            format!("{{\n  \"backends\": [\"http://a:1\"], {comment}\n  \"server\": {{}}\n}}");
        assert_has(&errors(&text), &["dio.yaml:2", "JSON has no comments"]);
    }
    assert!(
        settings("{\"backends\": [\"a:1\"], \"server\": {\"state_file\": //var/state}}")
            .state_file
            .is_some()
    );
}

#[test]
fn a_port_flag_beats_the_listeners_of_a_file() {
    let file = "backends: [a:1]\nserver: {listen: ['[::]:81', 'unix:/run/a.sock', 82]}";
    let addresses = |flags| -> Vec<String> {
        let listeners = load_file(file, flags, &[]).unwrap().settings.listeners();
        listeners.into_iter().map(|listener| listener.address).collect()
    };
    assert_eq!(addresses(&[]), ["[::]:81", "unix:/run/a.sock", "127.0.0.1:82"]);
    assert_eq!(addresses(&["--port", "9"]), ["127.0.0.1:9"]);
}

#[test]
fn every_setting_is_a_key_a_variable_and_a_flag() {
    for field in FIELDS {
        let flag = format!("--{}", field.flag());
        let by_flag = load(Path::new(""), &["-b", "a:1", &flag, "\u{1}"], &[]).unwrap_err();
        assert_has(&by_flag.to_string(), &[&flag]);
        let by_variable = load(Path::new(""), &["-b", "a:1"], &[(&field.variable(), "\u{1}")]);
        assert_has(&by_variable.unwrap_err().to_string(), &[&field.variable()]);
        assert_has(&errors(&format!("\n{}: [[a]]", field.key)), &["dio.yaml:2", field.key]);
    }
}

#[test]
fn lists_and_maps_come_from_flags_and_variables() {
    let flags = [
        "--model-aliases",
        "a=x,b=y",
        "--model-aliases",
        "c=z",
        "--locations",
        "[{match: /a/, to: /}]",
    ];
    let variables = [("DIO_BACKENDS", "a:1, [::1]:2"), ("DIO_MODEL_SLO_MS", "{m: 2s, n: 300}")];
    let got = load(Path::new(""), &flags, &variables).unwrap().settings;
    assert_eq!(got.model_aliases.show().to_string(), r#"{"a":"x","b":"y","c":"z"}"#);
    assert_eq!(got.model_slo_ms.show().to_string(), r#"{"m":"2s","n":"300ms"}"#);
    assert_eq!(got.backends[1].address.to_string(), "http://[::1]:2");
    assert_eq!(served_as(&got, "/a/b").unwrap(), "/b");
    assert_loads_again(&got);
}

#[test]
fn all_errors_come_at_once_with_line_and_nearest_name() {
    let text = "backends:\n  - url: ftp://a\n    wieght: 2\nserver:\n  prot: 1\n  port: 70000\n\
        scheduler:\n  strategy: round_robbin\n  mu_fast: .nan\n  health_interval_s: 0\nslo_ms: 5\n";
    assert_has(
        &errors(text),
        &[
            "dio.yaml:2: the URL must start with",
            "dio.yaml:3: unknown key `wieght`; did you mean `weight`?",
            "dio.yaml:5: unknown key `server.prot`; did you mean `server.port`?",
            "dio.yaml:6: server.port: `70000` is not a whole number from 0 to 65535",
            "did you mean `round_robin`?",
            "dio.yaml:9: scheduler.mu_fast",
            "dio.yaml:10: scheduler.health_interval_s: must be at least 10ms",
            "dio.yaml:11: unknown key `slo_ms`; did you mean `admission.slo_ms`?",
        ],
    );
}

#[test]
fn what_cannot_work_is_an_error() {
    for (text, cause) in [
        ("server: {timeout: 1e300}", "30 days"),
        ("server: {timeout: -1}", "30 days"),
        ("server: {port: 8.000}", "whole number"),
        ("server: {port: 1, port: 2}", "given twice"),
        ("server: {host: '0.0.0.0:80'}", "the port is set apart"),
        ("server: {listen: ['a:1 tls']}", "needs both"),
        ("server: {listen: [':9', '127.0.0.1:9']}", "cannot listen on both"),
        ("server: {set_headers: {a: $nope}}", "unknown variable `$nope`"),
        ("server: {set_headers: {Content-Length: 1}}", "itself"),
        ("server: {locations: ['~ (?=a)']}", "look-around"),
        ("scheduler: {strategy: hash}", "needs `hash_key`"),
        ("scheduler: {cache_bonus_ms: '1,5'}", "comma"),
        ("backends: [localhost:8085]", "the gateway's own address"),
        ("backends: [{id: ../a, url: a}]", "a backend's id"),
        ("backends: [{id: a}]", "no `url`"),
        ("backends: [a]\n---\nbackends: [b]", "second document"),
        ("backends:\n  - a\n\t- b", "dio.yaml:3: indented with a tab"),
        ("models: {default: “a”}", "curly"),
        ("backends: [a\nserver:", "not valid YAML"),
        ("```yaml\nbackends: [a]\n```", "Markdown fence"),
        ("backends: &a [*a]", "its own anchor"),
        ("upstream a {\n server b; }", "needs --nginx"),
    ] {
        assert_has(&errors(text), &[cause]);
    }
}

#[test]
fn a_huge_or_deep_file_is_refused() {
    let level = |n| format!("x-{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(9));
    let doubling = format!("x-0: &a0 a\n{}", (0..20).map(level).collect::<String>());
    assert_has(&errors(&doubling), &["expand to too much"]);
    assert_has(&errors(&"- ".repeat(10_000)), &["too deeply"]);
}

#[test]
fn a_file_of_dio_0_4_2_loads() {
    let loaded = from_yaml(
        "backend:
  - {name: big, base_url: 'http://gpu:8000/', type: text-generation-inference, model: m, tier: large, vram: 80000}
  - {address: 'http://b:1', engine: lmstudio, models: [default], tier: medium, prior_slope: 3}
scheduler: {strategy: nlms, slo_ms: 1, tokenizer: gpt2, affinity_cache_size: 1}
admission: {slo_ms: 30000, off: yes, mode: rank_only}
server: {timeout: 300}
security: {api_key: k, protect_debug: true, data_plane_auth: false}",
        "dio.yaml",
    )
    .unwrap();
    let got = &loaded.settings;
    let [big, other] = &got.backends[..] else { panic!() };
    assert_eq!(
        (big.id.as_str(), big.engine, big.api_style),
        ("big", Some(crate::engines::Engine::Tgi), ApiStyle::OpenAi)
    );
    assert_eq!((big.tier, big.total_vram_mb, big.free_vram_mb), (Tier::Large, 80_000.0, 80_000.0));
    assert_eq!((other.id.as_str(), other.engine, other.models.len()), ("backend-1", None, 0));
    assert_eq!((got.slo_ms, got.admission_off), (Some(Duration::from_secs(30)), true));
    assert_eq!((got.request_timeout_s.as_secs(), got.affinity_cache_size), (300, 16));
    assert_eq!((&got.admin_key, got.client_keys.len()), (&Some(Secret::new("k")), 0));
    assert_has(
        &loaded.notices.join("\n"),
        &["dio.yaml:4: `scheduler.tokenizer`", "lmstudio", "medium"],
    );

    let guarded = settings("security: {api_key: k, data_plane_auth: true}");
    assert_eq!((guarded.client_keys, guarded.admin_key), (vec![Secret::new("k")], None));
}

#[test]
fn each_way_to_list_backends_means_the_same() {
    let expected =
        settings("backends: [{id: b0, url: 'a:1', tier: large}, {id: b1, url: 'b:2', vram: 8}]");
    for text in [
        "backends: ['a:1;tier=large', 'b1=b:2;vram=8']",
        "backends: {b0: 'a:1;tier=large', b1: {url: 'b:2', total_vram_mb: 8}}",
        "x-a: &a {tier: large, url: c}\nbackends: [{<<: *a, id: b0, url: 'a:1'}, 'b:2;vram=8']",
    ] {
        assert_eq!(settings(text), expected, "{text}");
    }
    let flags = ["-b", "a:1;tier=large", "-b", "b:2;total_vram_mb=8"];
    assert_eq!(load_file("backends: [c]", &flags, &[]).unwrap().settings, expected);
    let listed = load_file("", &["-b", "b0=a:1;models=x,y:7b"], &[]).unwrap().settings;
    assert_eq!(listed, settings("backends: [{id: b0, url: 'a:1', models: [x, 'y:7b']}]"));
}

#[test]
fn a_file_is_found_upwards_unless_backends_are_given() {
    let root = tempfile::tempdir().unwrap();
    let inner = root.path().join("a/b");
    fs::create_dir_all(&inner).unwrap();
    fs::write(root.path().join(".dio.yml"), "backends: [a]\nserver: {port: 7, state_file: s}")
        .unwrap();
    let found = load(&inner, &[], &[]).unwrap();
    assert_eq!((found.settings.port, found.inputs.files), (7, vec![root.path().join(".dio.yml")]));
    assert_eq!(found.settings.state_file, Some(root.path().join("s")));
    assert_eq!(load(&inner, &["-b", "a"], &[]).unwrap().settings.port, 8085);
    assert_eq!(load(&inner, &["-c", "absent.yaml"], &[]).unwrap_err().exit_code(), 1);
    assert_has(&load_file("", &[], &[]).unwrap_err().to_string(), &["no backends"]);
}

#[test]
fn foreign_variables_stop_nothing() {
    let variables = [
        ("DIO_PORT", "tcp://10.0.0.1:8085"),
        ("DIO_PORT_8085_TCP_PORT", "8085"),
        ("DIO_SERVICE_HOST", "10.0.0.1"),
        ("DIO_STRATEGY", ""),
        ("DIO_SLO", "1"),
    ];
    let loaded = load(Path::new(""), &["-b", "a"], &variables).unwrap();
    assert_eq!(loaded.notices, ["DIO_SLO: not a setting, so ignored; did you mean DIO_SLO_MS?"]);
    assert!(load(Path::new(""), &["-b", "a"], &[("DIO_CLIENT_KEYS", "")]).is_err());
}

#[test]
fn files_load_as_editors_save_them() {
    let clean = "# café\nbackends:\n  - id: a\n    url: a:1\nserver:\n  port: 9\n";
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("{mark}{clean}").encode_utf16().flat_map(bytes).collect()
    };
    for bytes in [
        format!("\u{feff}{}\x1a", clean.replace('\n', "\r\n")).into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace("  ", "\t").into_bytes(),
        clean.replace(' ', "\u{a0}").into_bytes(),
        clean.chars().map(|c| c as u8).collect(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
    ] {
        assert_eq!(settings(&text::decode(&bytes).unwrap()), settings(clean), "{bytes:?}");
    }
    let unmarked = text::decode(&utf16("", u16::to_le_bytes)).unwrap_err();
    assert_has(&unmarked.to_string(), &["UTF-16", "save it as UTF-8"]);
}

#[test]
fn a_no_break_space_stays_in_a_value_and_separates_outside_one() {
    let text =
        "models:_{aliases:_{a:_b_c,_d:_'e:_f_#'}}_#_g\nsecurity:\n__address_rules:\n__-_deny_all";
    let got = settings(&text.replace('_', "\u{a0}").replace("s\u{a0}r", "s_r"));
    assert_eq!(got.model_aliases.show()["a"], "b\u{a0}c");
    assert_eq!(got.model_aliases.show()["d"], "e:\u{a0}f\u{a0}#");
    assert_eq!(got.site.address_rules.judge(None), Some(false));
}

#[test]
fn urls_load_as_people_write_them() {
    for (written, meant) in [
        ("GPU-1:8000", "http://gpu-1:8000"),
        (" HTTP://a:8000/v1/ ", "http://a:8000"),
        ("https://a/llm/v1/chat/completions", "https://a/llm"),
        ("[::1]:8000/v1", "http://[::1]:8000"),
        ("unix:///run/a.sock", "unix:/run/a.sock"),
        ("http://unix:/run/a.sock:/api/", "unix:/run/a.sock:/api"),
    ] {
        assert_eq!(Address::parse(written).unwrap().to_string(), meant);
    }
    for bad in
        ["", "8000", "a:", "a:0", "a:99999", "::1", "a b", "http//a", "http:/a", "a/?k", "unix:"]
    {
        assert!(Address::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn keys_come_from_files_and_variables_and_never_show() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("key"), "\u{feff}sk-1\r\n").unwrap();
    let text = "backends: [{url: a, api_key: 'file:key', probe_key: '${K}'}]\n\
        security: {client_keys: [sk-3], admin_key: 'env:K'}\n\
        server: {set_headers: {X-Api-Key: sk-4, X-Token: sk-5$host, Authorization: Bearer $http_a}}";
    fs::write(folder.path().join("dio.yaml"), text).unwrap();
    let first = load(folder.path(), &[], &[("K", "sk-2")]).unwrap().settings;
    assert_eq!(first.backends[0].api_key, Some(Secret::new("sk-1")));
    assert_eq!(first.backends[0].probe_key, Some(Secret::new("sk-2")));
    let output = first.document(true).to_string();
    assert!(!format!("{output}{first:?}").contains("sk-"), "{output}");

    let again = || load_file(&output, &[], &[("K", "sk-2")]).unwrap();
    let (second, third) = (again(), again());
    assert_eq!(second.settings.backends, first.backends);
    assert_ne!(second.settings.client_keys, third.settings.client_keys);
    assert_has(&second.notices.join("\n"), &["security.client_keys: `<hidden>`"]);
}

#[test]
fn no_error_repeats_a_key() {
    for text in [
        "backends: ['http://user:sk-1@a']",
        "backends: ['http://a/?key=sk-1']",
        "backends: ['a;sk-1']",
        "backends: [{url: a, api_key:sk-1}]",
        "security:\n  admin_key:sk-1",
        "security: {admin_key: a, sk-1}",
        "security: {admin_key: sk-1é}",
        "server:\n  port: 80\n    sk-1",
        "server: {set_headers: {x-key: a$sk-1}}",
    ] {
        assert!(!errors(text).contains("sk"), "{}", errors(text));
    }
}

#[test]
fn a_backends_key_is_not_lent_to_the_network_by_accident() {
    let keyed = "backends: [{url: a, api_key: k}]\n";
    assert_has(
        &errors(&format!("{keyed}server: {{host: 0.0.0.0}}")),
        &["dio.yaml:1", "allow_anonymous"],
    );
    assert_has(
        &errors("server: {host: '::', set_headers: {authorization: k}}"),
        &["allow_anonymous"],
    );
    for rest in [
        "server: {listen: ['[::1]:1', 'unix:/a', 'localhost:2']}",
        "server: {host: 0.0.0.0}\nsecurity: {allow_anonymous: true}",
        "server: {host: 0.0.0.0}\nsecurity: {client_keys: c}",
    ] {
        assert!(from_yaml(&format!("{keyed}{rest}"), "dio.yaml").is_ok(), "{rest}");
    }
}

#[test]
fn a_certificate_must_match_its_key() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["a", "b"] {
        let pair = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        fs::write(folder.path().join(format!("{name}.crt")), pair.cert.pem()).unwrap();
        fs::write(folder.path().join(format!("{name}.key")), pair.signing_key.serialize_pem())
            .unwrap();
    }
    let with_key = |key: &str| {
        let text = format!("server: {{tls_cert: a.crt, tls_key: {key}}}");
        from_yaml(&text, folder.path().join("dio.yaml").to_str().unwrap())
    };
    let loaded = with_key("a.key").unwrap();
    assert_eq!(Settings::default().needs_upgrade(&loaded.settings), ["listen"]);
    assert_eq!(loaded.inputs.files.len(), 2);
    assert_has(&with_key("b.key").unwrap_err().to_string(), &["not a usable pair"]);
    assert_has(&with_key("c.key").unwrap_err().to_string(), &["cannot read", "c.key"]);
}

#[test]
fn templates_render_nginx_variables() {
    let request = http::Request::get("/a%0Ab?x=1&user=u")
        .header("host", "LLM.example:8443")
        .header("x-forwarded-for", "192.0.2.1")
        .header("cookie", "a=1; sid=s")
        .header("x-chat-id", "c");
    let (parts, ()) = request.body(()).unwrap().into_parts();
    let variables = Variables {
        is_from_trusted_proxy: false,
        method: &parts.method,
        headers: &parts.headers,
        uri: &parts.uri,
        query: parts.uri.query(),
        version: parts.version,
        peer: None,
        certificate: None,
        client: "192.0.2.2:5".parse().ok(),
        server_port: Some(8443),
        tls: true,
        request_id: "r",
        proxy_host: "gpu:1",
    };
    for (template, rendered) in [
        ("$scheme://$host:$server_port$uri", "https://llm.example:8443/a%0Ab"),
        ("$proxy_add_x_forwarded_for", "192.0.2.1, 192.0.2.2"),
        ("${http_x_chat_id}_$arg_user $cookie_sid$http_absent", "c_u s"),
        ("$http_host $proxy_host $request_id", "LLM.example:8443 gpu:1 r"),
    ] {
        assert_eq!(Template::parse(template).unwrap().render(&variables), rendered);
    }
}

#[test]
fn a_replaced_prefix_cannot_be_climbed_out_of() {
    let settings = settings("server: {locations: [{match: /a, to: /b/}]}");
    assert_eq!(served_as(&settings, "/ax").unwrap(), "/b/x");
    assert_eq!(served_as(&settings, "/a../c"), None);
}
