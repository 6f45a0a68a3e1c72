//! What the targets in `tests/fuzz` run. Each returns whether its input was accepted.

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::api::{self, Api, AttemptTarget, Choices, Framing, Need, Needs, Relay};
use crate::config::{Address, ApiStyle, BackendSpec, Settings};
use crate::engines::Engine;
use crate::model::{ByteCount, Instant, Millis, Usage};
use crate::routing::{BackendQuery, Member, Policy, Routed, Router, Saved};

const APIS: [Api; 8] = [
    Api::Chat,
    Api::Completions,
    Api::OllamaChat,
    Api::OllamaGenerate,
    Api::Responses,
    Api::Messages,
    Api::Native,
    Api::OllamaEmbed,
];

fn target(choice: usize, resumes: bool) -> AttemptTarget {
    let kinds = [
        (Engine::Vllm, ApiStyle::OpenAi),
        (Engine::Ollama, ApiStyle::OpenAi),
        (Engine::Tgi, ApiStyle::TgiGenerate),
    ];
    let (engine, style) = kinds[choice % kinds.len()];
    AttemptTarget {
        needs: Default::default(),
        engine,
        style,
        served_model: Some("m".into()),
        requested_model: None,
        context: None,
        max_tokens_cap: Some(99),
        cache_salt: None,
        ask_usage: true,
        resume: resumes.then(|| ("so far".into(), 2)),
    }
}

fn outgoing(api: Api, body: &[u8], target: &AttemptTarget) -> Option<api::Outgoing> {
    let scan = api::scan(api, body, 0).ok()?;
    api::outgoing(api, &scan, body.to_vec().into(), target, SystemTime::UNIX_EPOCH).ok()
}

/// The scanner takes all that serde_json takes, and what is sent on is JSON under the cap.
pub fn request(body: &[u8]) -> bool {
    let api = APIS[body.len() % APIS.len()];
    let form = api::Form::of_body("multipart/form-data; boundary=b", body);
    let _ = (
        form.map(|form| {
            (form.models(), form.batch_input(&mut Vec::new()), form.mentions().count())
        }),
        api::objects_in_body(body),
    );
    api::Tally::default().push(body);
    let tree = serde_json::from_slice::<Value>(body);
    if let Err(problem) = api::scan(api, body, 0) {
        assert!(tree.is_err() || !problem.message.contains("not valid JSON"), "{problem}");
        return false;
    }
    let as_chat = Needs::HARMLESS.with(Need::MessagesAsChat).with(Need::ResponsesAsChat);
    let needs = [Needs::default(), Needs::REPAIRS, as_chat];
    for (choice, needs) in (0..6).flat_map(|choice| needs.map(|needs| (choice, needs))) {
        let target = AttemptTarget { needs, ..target(choice, choice >= 3) };
        let Some(sent) = outgoing(api, body, &target) else { continue };
        let is_ollamas = sent.path.is_some_and(|path| path.starts_with("/api/"));
        let sent = api::Json::parse(&sent.body).unwrap();
        assert!(!sent.get("model").is_string() || sent.get("model").is("m"));
        let limit = if is_ollamas {
            sent.get("options").get("num_predict")
        } else {
            sent.get("max_tokens")
        };
        assert!(limit.as_u64().is_none_or(|tokens| tokens <= 99));
    }
    true
}

/// Relays an SSE or NDJSON stream, and again as its own continuation. How it is split must not matter.
pub fn stream(data: &[u8]) -> bool {
    let (api, choice) = (APIS[data.len() % 7], data.len() / 7);
    let body =
        br#"{"model":"m","stream":true,"prompt":"a","messages":[{"role":"user","content":"a"}]}"#;
    let relayed = |size: usize| {
        let (mut relay, mut out) = (Relay::new(api, true, Choices::default()), Vec::new());
        for _ in 0..2 {
            let target = target(choice, false);
            let translator = outgoing(api, body, &target).and_then(|sent| sent.translator);
            let is_translated = translator.is_some();
            let mut upstream = relay.begin(
                target.engine,
                if is_translated { Framing::Sse } else { relay.framing() },
                translator,
                true,
            );
            let mut chunks = data.chunks(size).map(|chunk| (chunk, false)).chain([(&[][..], true)]);
            let outcome = chunks
                .try_for_each(|(chunk, end)| relay.push(&mut upstream, chunk, end, Duration::ZERO));
            out.extend(relay.take());
            if outcome.is_ok() {
                // A translator makes up ids, so only its length can be compared.
                return Some((out.len(), if is_translated { Vec::new() } else { out }));
            }
            relay.prepare_resume(Some(3), |bytes| bytes as u64 / 4);
        }
        None
    };
    let whole = relayed(usize::MAX);
    assert_eq!(whole, relayed(3));
    let _ = api::read_whole(api, data, Choices::default(), Engine::Vllm);
    whole.is_some()
}

/// Reads a metrics page.
pub fn prometheus(page: &[u8]) -> bool {
    let Some(gauges) = crate::engines::gauges(&http::Response::new(page.to_vec().into())) else {
        return false;
    };
    let router = router_of_one();
    router.report_gauges(&router.backends()[0], gauges, Instant::START);
    route_finitely(&router);
    true
}

/// Parses and lowers an nginx file.
pub fn nginx(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text);
    crate::config::lower_text(&text, Some("gpus")) | crate::config::lower_text(&text, None)
}

/// Restores the router's part of a state file, past the checksum, and routes with it.
pub fn state(json: &[u8]) -> bool {
    let Ok(saved) = serde_json::from_slice::<Saved>(json) else { return false };
    let router = router_of_one();
    saved.restore(&router, Instant::START);
    route_finitely(&router);
    serde_json::to_vec(&Saved::of(&router, Instant::START)).is_ok()
}

fn router_of_one() -> Router {
    let router = Router::new(Arc::new(Settings::default()), Policy::default(), 0);
    let spec = BackendSpec {
        models: vec!["m".into()],
        ..BackendSpec::new("b0", Address::parse("127.0.0.1:1").unwrap())
    };
    router.set_backends(
        vec![Member::new(spec, vec![SocketAddr::from((Ipv4Addr::LOCALHOST, 1))])],
        Instant::START,
    );
    router
}

fn route_finitely(router: &Router) {
    let (settings, mut rng) = (router.settings(), fastrand::Rng::with_seed(0));
    let pool = router.resolve(Some("m"), &settings).unwrap();
    let query = BackendQuery::new(Arc::default(), pool, settings);
    for now in [1.0, 100.0].map(|ms| Instant::START + Millis(ms)) {
        if let Routed::Go(assignment) = router.route(&query, now, &mut rng) {
            assert!(assignment.backend.forecast.total().0.is_finite());
            assignment
                .finish(Usage::default(), ByteCount(40), now + Millis(50.0))
                .learn(&router.history);
        }
        router.tick(now + Millis(60.0), &mut rng);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_accepts_its_seed() {
        assert!(request(include_bytes!("../tests/fuzz/seeds/request/chat.json")));
        assert!(stream(include_bytes!("../tests/fuzz/seeds/stream/chat.sse")));
        assert!(prometheus(include_bytes!("../tests/fuzz/seeds/prometheus/vllm.txt")));
        assert!(nginx(include_bytes!("../tests/nginx/confd-least-conn.conf")));
        assert!(state(include_bytes!("../tests/fuzz/seeds/state/router.json")));
    }
}
