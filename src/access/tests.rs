//! What the gateway adds to nginx's rules. tests/gateway/nginx_rules.rs compares the rest with nginx.

use std::sync::Arc;

use http::{Request, StatusCode};

use super::*;
use crate::config::{Settings, Variables, from_yaml};
use crate::engines::Nature;

fn settings(yaml: &str) -> Settings {
    from_yaml(yaml, "dio.yaml").unwrap().settings
}

/// `line` is a method and a path. The client is 192.0.2.7.
fn ask(settings: &Settings, line: &str, headers: &[(&str, &str)]) -> (GateDecision, SiteVerdict) {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(path);
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let (parts, ()) = request.body(()).unwrap().into_parts();
    check(settings, &parts)
}

/// At the first site, whose pools are all engines.
pub(crate) fn check(
    settings: &Settings,
    request: &http::request::Parts,
) -> (GateDecision, SiteVerdict) {
    let (settings, path) = (&Arc::new(settings.clone()), request.uri.path());
    let way = Way::FromOutside { is_own_route: matches!(path, "/health" | "/metrics") };
    let (site, variables) = (&settings.sites.all()[0], &variables(request));
    let credentials = &super::Credentials::default();
    let gate = Gate {
        credentials,
        unix_s: 0.0,
        settings,
        site,
        request,
        variables,
        nature_of: &|_| Nature::Engine,
    };
    gate.check(WalkStart { path, way, earlier: None }, &[])
}

pub(crate) fn variables(parts: &http::request::Parts) -> Variables<'_> {
    Variables {
        is_from_trusted_proxy: false,
        method: &parts.method,
        headers: &parts.headers,
        uri: &parts.uri,
        query: parts.uri.query(),
        version: parts.version,
        peer: None,
        certificate: None,
        client: "[::ffff:192.0.2.7]:5".parse().ok(),
        server_port: None,
        tls: false,
        request_id: "r",
        proxy_host: "",
    }
}

fn outcome(settings: &Settings, line: &str, headers: &[(&str, &str)]) -> String {
    match ask(settings, line, headers) {
        (GateDecision::Serve, verdict) => verdict.path().into(),
        (GateDecision::OwnRoute, _) => "own".into(),
        (GateDecision::Answer(response), _) => response.status().as_str().into(),
        (GateDecision::Refuse(problem), _) => problem.status.to_string(),
        (GateDecision::Challenge(file), _) => format!("file {}", file.display()),
        (GateDecision::Close, _) => "closed".into(),
    }
}

pub(crate) fn served_as(settings: &Settings, path: &str) -> Option<String> {
    Some(outcome(settings, &format!("GET {path}"), &[])).filter(|outcome| outcome.starts_with('/'))
}

const NEEDS_KEY: &str = "[{if: $http_x_key, is_not: k, return: 401}]";

#[test]
fn a_rule_can_shut_or_replace_an_own_route_and_none_leads_to_one() {
    for (locations, path, expected) in [
        ("[/v1/]", "/health", "own"),
        ("[/health/]", "/health", "own"),
        ("[{match: /, rules: [{return: 404}]}]", "/health", "own"),
        ("[{match: /, rules: [{return: 403}]}]", "/health", "403"),
        ("[{match: /health, rules: [{return: 200}]}]", "/health", "200"),
        ("[{match: /, address_rules: [deny 192.0.2.0/24]}]", "/metrics", "403"),
        (&format!("[{{match: /, rules: {NEEDS_KEY}}}]"), "/metrics", "401"),
        ("[{match: /a/, rules: [{rewrite: '^/a(.*)', to: $1}]}, /]", "/a/metrics", "/metrics"),
    ] {
        let settings = settings(&format!("server: {{locations: {locations}}}"));
        assert_eq!(outcome(&settings, &format!("GET {path}"), &[]), expected, "{locations}");
    }
}

#[test]
fn what_the_gateway_serves_as_another_path_meets_that_paths_rules() {
    let settings = settings(&format!(
        "server: {{locations: [{{match: = /v1/chat/completions, rules: {NEEDS_KEY}}},
            {{match: /x, rules: [{{rewrite: '^/x(.*)', to: /$1}}]}}, /]}}"
    ));
    for path in ["/v1/chat/completions/", "/chat/completions", "/x/v1/chat/completions"] {
        assert_eq!(outcome(&settings, &format!("POST {path}"), &[]), "401", "{path}");
    }
    assert!(ask(&settings, "POST /api/chat", &[]).1.forbids_translation);
    assert!(!ask(&settings, "POST /api/chat", &[("x-key", "k")]).1.forbids_translation);
    for path in ["/v1/messages", "/v1/messages/", "/v1/responses", "/responses", "/x/v1/messages"] {
        assert!(ask(&settings, &format!("POST {path}"), &[]).1.forbids_translation, "{path}");
    }
    assert!(!ask(&settings, "POST /api/embed", &[]).1.forbids_translation);
    assert_eq!(outcome(&settings, "POST /x../b", &[]), "404");
}

#[test]
fn rules_that_loop_or_grow_without_end_serve_nothing() {
    let doubling = "{set: a, to: $a$a$uri},".repeat(40);
    for server in [
        "locations: [{match: /, rules: [{rewrite: ., to: /a}]}]".into(),
        "variables: {a: {from: $b$b}, b: {from: $a$a}}, rules: [{if: $a, return: 401}]".into(),
        format!("rules: [{doubling}]"),
    ] {
        assert_eq!(outcome(&settings(&format!("server: {{{server}}}")), "GET /a", &[]), "500");
    }
}

#[test]
fn a_key_that_was_not_written_back_leaves_its_route_shut() {
    for (test, expected) in [("is_not", "401"), ("is", "500"), ("matches", "500")] {
        let rule = format!("{{if: $http_x_key, {test}: <hidden>, return: 401}}");
        let settings = settings(&format!("server: {{rules: [{rule}]}}"));
        assert_eq!(outcome(&settings, "GET /a", &[("x-key", "<hidden>")]), expected);
    }
}

#[test]
fn a_listed_origins_preflight_needs_no_key() {
    let settings = settings(&format!(
        "server: {{rules: {NEEDS_KEY}}}\nsecurity: {{allowed_origins: 'https://*.a.example'}}"
    ));
    let from = |origin, line| outcome(&settings, line, &[("origin", origin)]);
    assert_eq!(from("https://b.a.example", "OPTIONS /v1/models"), "204");
    assert_eq!(from("https://b.a.example", "GET /v1/models"), "401");
    assert_eq!(from("https://b.example", "OPTIONS /v1/models"), "401");
}

#[test]
fn desktop_apps_are_admitted_and_web_pages_are_not() {
    let settings = Settings::default();
    for origin in ["vscode-file://vscode-app", "app://obsidian.md", "tauri://localhost", "file://"]
    {
        let (decision, verdict) = ask(&settings, "POST /api/chat", &[("origin", origin)]);
        let shared =
            HeaderEdit::Set(http::header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.parse().unwrap());
        assert!(matches!(decision, GateDecision::Serve), "{origin}");
        assert!(verdict.reply_edits(StatusCode::OK).any(|edit| *edit == shared));
    }
    for origin in ["null", "https://app", "http://tauri.example", "chrome-extension://a"] {
        assert_eq!(outcome(&settings, "POST /api/chat", &[("origin", origin)]), "403", "{origin}");
    }
}

#[test]
fn another_spelling_gets_round_no_rule() {
    let settings = settings(
        "server: {rules: [{if: $host, is: a.test, return: 403}], set_headers: {X-User: José}}",
    );
    assert_eq!(outcome(&settings, "GET /", &[("host", "A.test.:80")]), "403");

    let (parts, ()) = Request::get("/").header("x_user", "root").body(()).unwrap().into_parts();
    let edits = SiteVerdict::default().request_edits(&settings.site, &variables(&parts));
    let [twin, name] = ["x_user", "x-user"].map(http::HeaderName::from_static);
    let value = http::HeaderValue::from_bytes("José".as_bytes()).unwrap();
    assert_eq!(edits, [HeaderEdit::Remove(twin), HeaderEdit::Set(name, value)]);
}

#[test]
fn a_redirect_escapes_what_it_took_from_the_path() {
    let settings = settings("server: {rules: [{return: 301, text: /new$uri}]}");
    let (GateDecision::Answer(reply), _) = ask(&settings, "GET /%C3%A9%20a", &[]) else { panic!() };
    assert_eq!(reply.headers()["location"], "/new/%C3%A9%20a");
}

#[test]
fn an_internal_route_is_not_reached_under_another_name() {
    let settings =
        settings("server: {locations: [/, {match: /v1/chat/completions, internal: true}]}");
    assert_eq!(outcome(&settings, "POST /chat/completions", &[]), "404");
    assert!(ask(&settings, "POST /api/chat", &[]).1.forbids_translation);
}

#[test]
fn a_pool_or_a_header_that_depends_on_a_hidden_key_is_not_guessed() {
    let lookup = "variables: {p: {from: $http_x_p, cases: [{is: <hidden>, value: b}], default: a}}";
    for usage in ["pool: $p", "pool: a, set_headers: {x-p: $p}"] {
        let settings =
            settings(&format!("pools: {{a: [a], b: [b]}}\nserver: {{{lookup}, {usage}}}"));
        assert_eq!(outcome(&settings, "GET /a", &[("x-p", "b")]), "500", "{usage}");
    }
}
