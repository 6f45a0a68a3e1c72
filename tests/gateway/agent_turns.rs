//! Turns with tools and reasoning whose engine dies.

use dio_mock::Turn;

use crate::support::*;

pub const APIS: [&str; 4] = [CHAT, "/v1/messages", "/v1/responses", "/api/chat"];

/// A request for a stream. With no tool it gets plain text.
pub fn turn_request(path: &str, tool: Option<&str>, prompt: &str) -> Value {
    let mut request = match path {
        "/v1/responses" => {
            json!({"model": "mock-model", "input": prompt, "stream": true, "store": false})
        }
        _ => with(chat(prompt), json!({"stream": true})),
    };
    if let Some(tool) = tool {
        let function = json!({"name": tool, "parameters": {"type": "object", "properties": {}}});
        request["tools"] = json!([{"type": "function", "function": function}]);
    }
    request
}

/// What the client made of it. Damage fails the test, and so does any part of a call that is held.
pub fn checked_turn(path: &str, request: &Value, reply: &Reply) -> Turn {
    let turn = Turn::read(path, &reply.body).unwrap_or_else(|broken| panic!("{broken}\n{reply:?}"));
    let expected = Turn::expected(request);
    if turn.error.is_some() {
        assert!(expected.text.starts_with(&turn.text), "{reply:?}");
        return turn;
    }
    let cut =
        turn.reasoning.strip_suffix(&expected.reasoning).map(|cut| cut.trim_end_matches('\n'));
    let is_sound = cut.is_some_and(|cut| {
        cut.split("\n\n").all(|it| expected.reasoning.starts_with(it.trim_start()))
    });
    assert!(
        is_sound && (&turn.text, &turn.calls) == (&expected.text, &expected.calls),
        "{reply:?}"
    );
    turn
}

/// The next request is broken off by the first engine that gets it.
fn break_next(fleet: &[Mock; 2], at: usize, how: Break) {
    fleet[1].heal();
    fleet[0].inject_times(Fault::AtToken(at, how), 1);
}

async fn gateway(fleet: &[Mock; 2], rest: &str) -> Dio {
    let [first, second] = fleet.each_ref().map(Mock::url);
    let backends =
        format!("backends: [{{url: '{first}', max_fails: 0}}, {{url: '{second}', backup: true}}]");
    Dio::with_yaml(&format!("{backends}\n{rest}")).await
}

#[tokio::test]
async fn a_turn_survives_a_death_in_its_reasoning_its_text_or_its_call() {
    let fleet = mocks(Config::instant());
    for path in APIS {
        let dio = gateway(&fleet, "server: {resume_agents: true}").await;
        for (at, how) in [(2, Break::Cut), (5, Break::Error), (9, Break::HalfEvent)] {
            for tool in ["mock_think", "mock_call"] {
                let request = turn_request(path, Some(tool), "Reply in 12 words.");
                break_next(&fleet, at, how);
                let turn = checked_turn(path, &request, &dio.send(path, &request).await);
                assert_eq!(turn.error, None);
                dio.chat(&chat("so that the engine is not taken for failing")).await;
            }
        }
        assert!(dio.metric("dio_resumes_total", "").await >= 3.0, "{path}");
    }
}

#[tokio::test]
async fn it_is_off_by_default_and_on_for_one_client_who_pays_for_one_reply() {
    let fleet = mocks(Config::instant());
    let dio = gateway(
        &fleet,
        "clients: [{name: a, keys: [a], resume_agents: true}, {name: b, keys: [b]}]",
    )
    .await;
    let request = turn_request(CHAT, Some("mock_call"), "Reply in 12 words.");
    for (key, is_saved) in [("a", true), ("b", false)] {
        break_next(&fleet, 9, Break::Cut);
        let turn = checked_turn(CHAT, &request, &dio.send_as(key, CHAT, &request).await);
        assert_eq!(turn.error.is_none(), is_saved);
    }
    let billed =
        async || dio.metric("dio_client_tokens_total", r#"client_name="a",kind="output""#).await;
    until("it is billed", async || billed().await == 12.0).await;
}

#[tokio::test]
async fn a_held_turn_is_kept_alive_and_counted_and_a_silent_engine_is_replaced() {
    let fleet = mocks(Config::instant());
    let server = "server: {resume_agents: true, stream_keep_alive: 100ms, tool_stall_timeout: 3s}";
    let dio = gateway(&fleet, server).await;
    let request = turn_request(CHAT, Some("mock_call"), "Reply in 400 words.");
    fleet[0].inject(Fault::AtToken(300, Break::Stall));
    let (reply, ()) = tokio::join!(
        dio.chat(&request),
        until("it is counted", async || dio.metric("dio_buffered_bytes", "").await > 40e3)
    );
    assert!(
        reply.body.starts_with(": keep-alive")
            && checked_turn(CHAT, &request, &reply).error.is_none()
    );
}

#[tokio::test]
async fn plain_text_on_responses_is_resumed_by_default_unless_it_is_stored() {
    let (fleet, path) = (mocks(Config::instant()), "/v1/responses");
    let dio = gateway(&fleet, "").await;
    let billed = async || dio.admin("/debug/usage").await.json()[0]["output_tokens"].clone();
    for is_stored in [false, true] {
        let request =
            with(turn_request(path, None, "Reply in 30 words."), json!({"store": is_stored}));
        until("the text is billed once", async || !is_stored || billed().await == 30).await;
        break_next(&fleet, 9, Break::Cut);
        let reply = dio.send(path, &request).await;
        assert_eq!(checked_turn(path, &request, &reply).error.is_some(), is_stored);
        assert!(
            is_stored || reply.events().pop().unwrap()["response"]["usage"]["output_tokens"] == 30
        );
    }
}
