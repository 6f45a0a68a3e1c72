//! The prefix index, on coding agents' requests.

use crate::admin::{ADMIN_KEY, post_as_admin};
use crate::support::*;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

async fn expected(dio: &Dio, path: &str, body: &Value) -> f64 {
    let reply = post_as_admin(dio, &format!("/debug/explain?path={path}"), body).await;
    reply.json()["candidates"][0]["cached_tokens"].as_f64().unwrap()
}

fn said(role: &str, word: &str) -> Value {
    json!({"role": role, "content": format!("{word} ").repeat(1000)})
}

#[tokio::test]
async fn a_second_session_and_a_loaded_tool_keep_the_prefix_and_another_effort_does_not() {
    let codex = |session: &str, effort: &str| {
        let item = |role| with(said(role, "rule"), json!({"type": "message", "id": session}));
        let input = [item("developer"), item("user")];
        json!({"input": input, "reasoning": {"effort": effort}, "max_output_tokens": 4})
    };
    let claude = |session: &str, effort: &str| {
        let tool = |name: &str| json!({"name": name, "input_schema": {"type": "object"}});
        let deferred = with(tool(session), json!({"defer_loading": true}));
        let system = [format!("x-anthropic-billing-header: {session};"), "rule ".repeat(1000)];
        json!({
            "tools": [tool("first"), deferred, tool("last")],
            "system": system.map(|text| json!({"type": "text", "text": text})),
            "messages": [said("user", "task")],
            "output_config": {"effort": effort},
            "max_tokens": 4,
        })
    };
    let [engine] = mocks(Config::instant());
    let dio = Dio::start(&[&engine], &["--admin-key", ADMIN_KEY]).await;
    for (path, request) in [(RESPONSES, codex as fn(&str, &str) -> Value), (MESSAGES, claude)] {
        assert_eq!(dio.send(path, &request("one", "low")).await.status, 200);
        assert!(expected(&dio, path, &request("other", "low")).await > 1500.0, "{path}");
        assert_eq!(expected(&dio, path, &request("one", "high")).await, 0.0, "{path}");
    }
}

#[tokio::test]
async fn agents_name_their_sessions_with_no_setting_and_the_setting_comes_first() {
    let fleet = mocks::<2>(Config::instant());
    let scheduler = "scheduler: {strategy: sticky, session_header: x-ours}";
    let dio = Dio::with_yaml(&crate::operator::yaml(&fleet, &[0, 1], scheduler)).await;
    // The backends that 24 different prompts reach, with one header fixed and another changing.
    let reached = async |fixed: &str, changing: &str| {
        let mut backends = std::collections::HashSet::new();
        for number in (0..24).map(|number| number.to_string()) {
            let request = dio.post(CHAT).header(fixed, "a").header(changing, &number);
            backends.insert(Reply::of(request.json(&chat(&number))).await.backend().to_owned());
        }
        backends.len()
    };
    for (fixed, changing, backends) in [
        ("x-unknown", "x-other", 2),
        ("x-claude-code-session-id", "x-other", 1),
        ("x-claude-code-session-id", "x-claude-code-agent-id", 2),
        ("session-id", "x-other", 1),
        ("session-id", "thread-id", 2),
        ("session_id", "x-other", 1),
        ("x-session-affinity", "x-other", 1),
        ("x-ours", "thread-id", 1),
    ] {
        assert_eq!(reached(fixed, changing).await, backends, "{fixed}, {changing}");
    }
}

#[tokio::test]
async fn a_program_whose_hits_are_lost_is_named_in_one_event_that_outlasts_a_restart() {
    let [engine] = mocks(Config::instant());
    let folder = tempfile::tempdir().unwrap();
    let config = format!(
        "backends: ['{}']\nserver: {{state_file: {:?}}}\nclients: [{{name: desk, keys: [secret]}}]",
        engine.url(),
        folder.path().join("state")
    );
    let dio = Dio::with_yaml(&config).await;
    let mut answered = 0.0;
    // Each message is 1,250 tokens.
    for (program, word) in [("sound/1.0", "good"), ("claude-cli/9.9.9 (external, cli)", "hush")] {
        for messages in 4..14 {
            let found = if word == "good" { 1250 * (messages - 1) } else { 1300 };
            let usage = json!({"input_tokens": 1250 * messages - found, "cache_read_input_tokens": found, "output_tokens": 1});
            let reply = json!({"type": "message", "content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn", "usage": usage});
            engine.stub(MESSAGES, 200, "application/json", reply.to_string());
            let body = json!({"messages": vec![said("user", word); messages], "max_tokens": 4});
            let request = dio.post(MESSAGES).bearer_auth("secret").header("user-agent", program);
            assert_eq!(Reply::of(request.json(&body)).await.status, 200);
            answered += 1.0;
            // Another test's gateway may probe this port, which its dead engine had.
            let counted = async || dio.metric("dio_requests_total", r#"outcome="ok""#).await;
            until("it is counted", async || counted().await == answered).await;
        }
    }
    let told = |dio: &Dio| {
        let events: Vec<Value> =
            serde_json::from_slice(&dio.command(&["events", "--json"]).stdout).unwrap();
        Vec::from_iter(events.into_iter().filter(|event| event["kind"] == "cache"))
    };
    let events = told(&dio);
    let [event] = &events[..] else { panic!("{events:?}") };
    let text = event["text"].as_str().unwrap();
    for part in ["\"claude-cli/9.9.9\" of client desk", "mock-model", "1300 ", "message 2 of 7"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(!text.contains("hush"));
    // The journal hands its events to the database four times a second. The next reply waits for
    // a commit, which takes them along.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(dio.send_as("secret", RESPONSES, &json!({"input": "x"})).await.status, 200);
    drop(dio);
    assert_eq!(told(&Dio::with_yaml(&config).await), events);
}
