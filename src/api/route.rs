//! What a path asks for. Paths are matched as an engine would see them: decoded and normalised.

use std::borrow::Cow;

use http::Method;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Api;
use crate::engines::{Engine, Routes};

const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b'<')
    .add(b'>')
    .add(b'?')
    .add(b'`')
    .add(b'{')
    .add(b'}')
    .add(b'\\')
    .add(b'^');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// Its body is scanned and clamped, and may be translated.
    Inference(Api),
    /// Inference that passes as it is, such as a transcription, or a follow-up on some.
    OtherInference,
    Read,
    /// It shows how one engine is set up.
    Settings,
    /// A write that no known engine has. It may do anything.
    UnknownWrite,
    /// It changes or exposes one engine.
    Management,
}

impl Route {
    /// `path` is normalised.
    pub(crate) fn of(method: &Method, path: &str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        let posts = |api: &Api| {
            method == Method::POST || (method == Method::PUT && api.endpoint().takes_put)
        };
        if let Some(api) = Api::at(path).filter(posts) {
            return Self::Inference(api);
        }
        let reads = matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS);
        // Some servers match paths in any case.
        let lower_case = path.to_ascii_lowercase();
        let among = |list: fn(&Routes) -> &'static [&'static str]| {
            let mut patterns = Engine::ALL.iter().flat_map(|engine| list(&engine.profile().routes));
            patterns.any(|pattern| matches(pattern, &lower_case))
        };
        if among(|routes| routes.management)
            || (!reads && among(|routes| routes.managed_by_writing))
        {
            Self::Management
        } else if among(|routes| routes.inference) {
            Self::OtherInference
        } else if reads && among(|routes| routes.settings) {
            Self::Settings
        } else if reads {
            Self::Read
        } else {
            Self::UnknownWrite
        }
    }
}

/// Whether the path of [`Route::OtherInference`] is known to its end, so that it cannot name
/// something that the backend has stored.
pub(crate) fn is_inference_on_no_object(path: &str) -> bool {
    let path = path.strip_suffix('/').unwrap_or(path);
    let mut patterns = Engine::ALL.iter().flat_map(|engine| engine.profile().routes.inference);
    patterns.any(|pattern| !pattern.ends_with('*') && matches(pattern, path))
}

/// Whether it only counts, renders or parses text, or keeps a session's books.
pub(crate) fn runs_no_model(path: &str) -> bool {
    const ENDINGS: [&str; 10] = [
        "tokenize",
        "render",
        "input_tokens",
        "apply-template",
        "/control",
        "_session",
        "/parse_function_call",
        "/separate_reasoning",
        "/ping",
        "/is_scaling_elastic_ep",
    ];
    is_inference_on_no_object(path)
        && ENDINGS.iter().any(|it| path.trim_end_matches('/').ends_with(it))
}

fn matches(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => path.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == path,
    }
}

/// Decodes escapes, merges slashes and resolves dot segments. `None` if that leaves no sound path.
pub(crate) fn normalise_path(raw: &str) -> Option<Cow<'_, str>> {
    if !raw.starts_with('/') {
        return None;
    }
    if !raw.contains('%') && !raw.contains("//") && !raw.contains("/.") {
        return Some(raw.into());
    }
    // No route has bytes that are not UTF-8, so they need not be told apart.
    let decoded = percent_decode_str(raw).decode_utf8_lossy();
    // Python's routers overlook a final line break, which would hide a route from the gateway.
    if decoded.contains(char::is_control) {
        return None;
    }
    let mut segments = Vec::new();
    for segment in decoded.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()?),
            _ => segments.push(segment),
        }
    }
    let trailing = if decoded.ends_with('/') && !segments.is_empty() { "/" } else { "" };
    Some(format!("/{}{trailing}", segments.join("/")).into())
}

/// Whether a path has `.` or `..` as a segment, which servers resolve in different ways.
pub(crate) fn has_dot_segments(raw: &str) -> bool {
    let decoded = percent_decode_str(raw).decode_utf8_lossy();
    decoded.split(['/', '\\']).any(|segment| matches!(segment, "." | ".."))
}

pub(crate) fn encode_path(path: &str) -> Cow<'_, str> {
    utf8_percent_encode(path, ESCAPED_IN_PATH).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_spelling_hides_a_route() {
        let route = |raw| Route::of(&Method::POST, &normalise_path(raw).unwrap());
        for raw in
            ["//v1/chat/completions", "/v1/x/../chat/%63ompletions/", "/v1%2Fchat/./completions"]
        {
            assert_eq!(route(raw), Route::Inference(Api::Chat), "{raw}");
        }
        for raw in ["/api/%70ull", "/v1/../sleep", "/slots/0", "/Reset_prefix_cache"] {
            assert_eq!(route(raw), Route::Management, "{raw}");
        }
        assert_eq!(Route::of(&Method::GET, "/slots"), Route::Settings);
        assert_eq!(normalise_path("/../etc"), None);
    }

    #[test]
    fn routes_are_told_apart_by_what_they_can_do() {
        let management = "POST /checkpoint/prepare, POST /v1/fault_tolerance/apply, \
            POST /release_kv_cache_memory, POST /finish_weight_update, POST /models, DELETE /models, \
            GET /cors-proxy, POST /api/v1/models/download, POST /api/experimental/web_fetch, \
            POST /kv_cache_events, POST /pd_role_switch, PUT /unified-cache/external-linker, \
            GET /flush_cache, POST /v1/set_lora, POST /inference/v1/abort_requests";
        let other = "POST /v1/audio/transcriptions, POST /v2/embed, POST /v1/responses/compact, \
            DELETE /v1/videos/v1, GET /v1/realtime, POST /v1/chat/completions/render";
        for (requests, route) in [
            (management, Route::Management),
            (other, Route::OtherInference),
            (
                "POST /cohere/v2/chat, PUT /generate, POST /api/v1/chat",
                Route::Inference(Api::Native),
            ),
            (
                "GET /v1/chat/completions, OPTIONS /api/chat, GET /checkpoint/status, GET /api/metrics",
                Route::Read,
            ),
            (
                "DELETE /v1/files/x, POST /v1/fine_tuning/jobs, PATCH /v1/completions",
                Route::UnknownWrite,
            ),
        ] {
            for (method, path) in requests.split(", ").filter_map(|line| line.split_once(' ')) {
                assert_eq!(Route::of(&method.parse().unwrap(), path), route, "{method} {path}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::api::seeded(512))]

        #[test]
        fn the_engine_sees_the_path_that_was_checked(raw in "/(/|\\.|%2e|%2F|%25|%3f|%C3%A9|%e9|%|a| ){0,12}") {
            if let Some(path) = normalise_path(&raw) {
                let sent = encode_path(&path);
                prop_assert!(sent.parse::<http::Uri>().is_ok_and(|uri| uri.query().is_none()));
                prop_assert_eq!(normalise_path(&sent), Some(path.clone()));
            }
        }
    }
}
