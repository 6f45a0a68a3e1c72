//! Finding out what a backend needs, from what it refuses.

use super::*;
use crate::config::Repair;

const NO_ROUTE: &str = r#"{"detail":"Not Found"}"#;
const STRICT: &str = r#"{"error":{"message":"System message must be at the beginning."}}"#;
const CHAT: Option<&str> = Some("/v1/chat/completions");

fn fleet_of(engine: Engine, backends: usize, settings: Settings) -> Fleet {
    Fleet::with(backends, settings, |_, spec| (spec.engine, spec.max_conns) = (Some(engine), 1))
}

fn one(engine: Engine) -> Fleet {
    fleet_of(engine, 1, without_retries())
}

fn paid() -> Fleet {
    Fleet::with(1, Settings { allow_paid: true, ..without_retries() }, |_, spec| {
        (spec.engine, spec.paid) = (Some(Engine::OpenAi), Some(true));
    })
}

/// `b0` has chat alone, and `b1` every route.
fn mixed() -> Fleet {
    Fleet::with(2, Settings::default(), |index, spec| {
        (spec.engine, spec.max_conns) = (Some([Engine::Tgi, Engine::Vllm][index]), 1);
    })
}

fn saying(text: &str) -> Value {
    json!({"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": text}]})
}

/// In any of the three APIs.
fn hello(stream: bool) -> Value {
    let mut body = saying("a");
    (body["input"], body["stream"]) = ("a".into(), stream.into());
    body
}

fn with_late_system() -> Value {
    let mut body = saying("a");
    body["messages"].as_array_mut().unwrap().push(json!({"role": "system", "content": "b"}));
    body
}

fn follow_up() -> Value {
    json!({"model": "m", "input": "a", "previous_response_id": "resp_1"})
}

fn refusal(message: &str) -> String {
    json!({"error": {"message": message}}).to_string()
}

impl Call<'_> {
    /// The changes of the attempt under way.
    fn changes(&self) -> String {
        self.http.changes_made().to_string()
    }

    fn backend_id(&self) -> &str {
        &self.http.exchange().backend().unwrap().replica.backend.id
    }

    fn refused(&mut self, status: u16, body: &str) -> Payload {
        self.reply(status, &[JSON], body);
        self.send()
    }

    fn serve(mut self) {
        let reply = match self.http.inference().unwrap().api {
            _ if self.http.lacks_route() => answer("a"),
            Api::Messages => json!({"type": "message", "stop_reason": "end_turn"}).to_string(),
            Api::Responses => json!({"id": "r", "status": "completed", "output": []}).to_string(),
            _ => answer("a"),
        };
        self.reply(200, &[JSON], &reply);
        assert_eq!(
            (self.client.status, self.finish()),
            (Some(200), Outcome::Ok),
            "{}",
            self.text()
        );
    }

    /// As the proxy does, which tells the exchange of a request that cannot be written.
    fn send_if_it_can_be(&mut self) -> Option<Payload> {
        while self.poll() == Action::Send {
            match self.try_writing_request() {
                Ok(payload) => return Some(payload),
                Err(why) => self.drive(|http, env| http.on_failure(Failure::Unsendable(why), env)),
            }
        }
        None
    }
}

#[test]
fn a_refusal_of_stream_options_is_remembered_only_if_the_request_is_served_without() {
    let (fleet, no) = (one(Engine::Vllm), refusal("Extra inputs are not permitted"));
    let asks = |payload: Payload| String::from_utf8_lossy(&payload.body).contains("stream_options");
    let mut bad = fleet.call(Api::Chat, hello(true));
    assert!(!asks(bad.refused(400, &no)));
    bad.reply(400, &[JSON], &no);
    assert_eq!((bad.client.status, bad.finish()), (Some(400), Outcome::ClientError));

    let mut good = fleet.receive(Api::Chat, hello(true));
    assert!(asks(good.send()));
    good.refused(400, &no);
    good.reply(200, &[SSE], &(token("a") + &finish()));
    assert_eq!(good.finish(), Outcome::Ok);
    assert!(!asks(fleet.receive(Api::Chat, hello(true)).send()));
}

#[test]
fn tokens_are_counted_by_the_gateway_where_the_engine_cannot() {
    let body = saying(&"word ".repeat(800));
    let fleet = one(Engine::Vllm);
    let mut first = fleet.call(Api::CountTokens, body.clone());
    first.reply(404, &[JSON], NO_ROUTE);
    let (ollama, tgi) = (one(Engine::Ollama), one(Engine::Tgi));
    assert_eq!(first.poll(), Action::Done);
    let others = [&fleet, &ollama, &tgi].map(|it| it.receive(Api::CountTokens, body.clone()));
    for mut call in [first].into_iter().chain(others) {
        assert_eq!((call.poll(), call.client.status), (Action::Done, Some(200)));
        let tokens = call.text().parse::<Value>().unwrap()["input_tokens"].as_u64().unwrap();
        assert!((1000..1020).contains(&tokens), "{tokens}");
        assert_eq!((&*call.changes(), call.finish()), ("estimated_count", Outcome::Ok));
    }
    let mut tokenize = fleet.call(Api::Tokenize, body);
    tokenize.reply(404, &[JSON], NO_ROUTE);
    assert_eq!(tokenize.client.status, Some(404));
}

#[test]
fn a_missing_model_or_response_is_no_missing_route() {
    let fleet = one(Engine::Vllm);
    for words in ["The model `m` does not exist.", "Response with id 'resp_1' not found."] {
        let mut call = fleet.call(Api::Responses, follow_up());
        call.reply(404, &[JSON], &refusal(words));
        assert!(call.client.status == Some(404) && call.text().contains(words));
    }
}

#[test]
fn an_overflow_is_told_as_agents_know_it() {
    for name in ["vllm", "llama.cpp"] {
        let error = crate::recordings::body(&format!("{name}/error-context-overflow-stream"));
        for (api, sign) in [
            (Api::Messages, r#""message":"prompt is too long: "#),
            (Api::Responses, r#""code":"context_length_exceeded""#),
        ] {
            let fleet = one(Engine::Vllm);
            let mut call = fleet.call(api, hello(false));
            call.refused(400, str::from_utf8(&error).unwrap());
            call.reply(400, &[JSON], str::from_utf8(&error).unwrap());
            assert!(
                call.client.status == Some(400) && call.text().contains(sign),
                "{}",
                call.text()
            );
        }
    }
}

#[test]
fn a_request_may_need_several_changes_which_cost_nothing_and_are_remembered() {
    let fleet = fleet_of(Engine::LlamaCpp, 1, without_retries());
    let mut call = fleet.call(Api::Messages, with_late_system());
    let mut waiter = fleet.receive(Api::Chat, saying("b"));
    assert_eq!(waiter.poll(), Action::Wait);
    assert_eq!(call.refused(404, NO_ROUTE).path, CHAT);
    assert_eq!(call.changes(), "messages_as_chat");
    call.refused(500, STRICT);
    assert!(!fleet.router.backends()[0].has_failed_lately());
    assert_eq!(waiter.poll(), Action::Wait);
    drop(waiter);
    call.serve();
    let next = fleet.call(Api::Messages, with_late_system());
    assert_eq!(next.changes(), "messages_as_chat, one_system_message");
    next.serve();
    assert_eq!(fleet.call(Api::Responses, json!({"input": "a"})).changes(), "");
}

#[test]
fn a_change_is_tried_after_filler_and_after_an_error_with_status_200() {
    let fleet = one(Engine::OpenAi);
    let mut call = fleet.call(Api::Messages, hello(true));
    call.wait(21.0);
    assert_eq!(call.client.status, Some(200));
    assert_eq!(call.refused(404, NO_ROUTE).path, CHAT);
    call.reply(200, &[SSE], &(token("a") + &finish()));
    assert!(call.text().contains("message_stop") && call.finish() == Outcome::Ok);

    let lm_studio = r#"{"error":"Unexpected endpoint or method. (POST /v1/responses)"}"#;
    for stream in [false, true] {
        assert_eq!(fleet.call(Api::Responses, hello(stream)).refused(200, lm_studio).path, CHAT);
    }
}

#[test]
fn needs_are_forgotten_after_a_restart_an_upgrade_or_a_while() {
    let at = Instant::START + WARMED_UP;
    let restart = |fleet: &Fleet| {
        for probe in [Probe::Down("refused".into()), Probe::Up] {
            fleet.router.report_probe(&fleet.router.backends()[0], probe, at);
        }
    };
    let upgrade = |fleet: &Fleet| {
        let backend = &fleet.router.backends()[0];
        let facts =
            EngineFacts { version: Some("2".into()), ..(*backend.facts().unwrap()).clone() };
        fleet.router.report_facts(backend, facts);
    };
    let cases = [
        (&(|_: &Fleet| {}) as &dyn Fn(&Fleet), 590.0, CHAT),
        (&|_| {}, 610.0, None),
        (&restart, 1.0, None),
        (&upgrade, 1.0, None),
    ];
    for (happen, seconds, path) in cases {
        let fleet = one(Engine::Vllm);
        let mut call = fleet.call(Api::Messages, saying("a"));
        call.refused(404, NO_ROUTE);
        call.serve();
        happen(&fleet);
        let later = at + Millis::seconds(seconds);
        assert_eq!(fleet.receive_at(Api::Messages, saying("a"), later).send().path, path);
    }
}

#[test]
fn a_bad_request_gets_the_engines_error_after_few_tries_and_teaches_nothing() {
    let fleet = one(Engine::LlamaCpp);
    let mut call = fleet.call(Api::Chat, with_late_system());
    call.refused(400, &refusal("bad temperature"));
    call.reply(400, &[JSON], &refusal("bad temperature"));
    assert!(call.client.status == Some(400) && call.text().contains("bad temperature"));
    assert_eq!(fleet.call(Api::Chat, with_late_system()).changes(), "");
}

#[test]
fn weak_evidence_must_come_twice_in_a_row() {
    let refused_then_served = |fleet: &Fleet, status, body: &str| {
        let mut call = fleet.call(Api::Chat, with_late_system());
        assert_eq!(call.changes(), "");
        call.refused(status, body);
        call.serve();
    };
    let is_kept = |fleet: &Fleet| !fleet.call(Api::Chat, with_late_system()).changes().is_empty();
    for (status, body) in [(400, &*refusal("no")), (500, "Internal Server Error")] {
        let fleet = one(Engine::Vllm);
        for _ in 0..2 {
            refused_then_served(&fleet, status, body);
        }
        assert!(is_kept(&fleet));
    }
}

#[test]
fn one_clients_odd_requests_change_nothing_for_those_who_are_served() {
    for (api, status, words, change) in [
        (Api::Chat, 400, STRICT, "one_system_message"),
        (Api::Messages, 404, NO_ROUTE, "messages_as_chat"),
    ] {
        let fleet = one(Engine::LlamaCpp);
        let at = |minutes: f64| {
            let now = Instant::START + WARMED_UP + Millis::seconds(60.0 * minutes);
            let mut call = fleet.receive_at(api, with_late_system(), now);
            call.send();
            call
        };
        for minutes in [0.0, 1.0, 9.0, 18.0, 27.0, 29.0] {
            let mut call = at(minutes);
            assert_eq!(call.changes(), "", "{minutes}");
            if minutes != 0.0 && minutes != 9.0 {
                call.refused(status, words);
            }
            call.serve();
        }
        assert_eq!(at(30.0).changes(), change, "for ten minutes it has served none unchanged");
    }
}

#[test]
fn a_route_that_was_checked_and_is_missing_folds_no_turn() {
    let fleet = one(Engine::Vllm);
    let mut first = fleet.call(Api::Messages, with_late_system());
    first.http.on_checked(true);
    let sent = first.refused(404, NO_ROUTE).body;
    first.serve();
    assert_eq!(fleet.receive(Api::Messages, with_late_system()).send().body, sent);
}

#[test]
fn a_limit_that_the_engine_finds_too_long_is_fitted_for_that_request() {
    let fleet = one(Engine::Tgi);
    fleet.describe(0, ModelFacts { context: Some(1000), ..ModelFacts::default() });
    let mut body = saying(&"word ".repeat(200));
    body["max_tokens"] = 800.into();
    let limit = |payload: Payload| {
        serde_json::from_slice::<Value>(&payload.body).unwrap()["max_tokens"].as_u64()
    };
    let too_long = refusal("`inputs` tokens + `max_new_tokens` must be <= 1000");
    for fits in [true, true, false] {
        let mut call = fleet.receive(Api::Messages, body.clone());
        assert_eq!(limit(call.send()), Some(800));
        assert_eq!(limit(call.refused(422, &too_long)), None);
        if fits {
            call.serve();
        } else {
            call.reply(422, &[JSON], &too_long);
            assert!(call.text().contains("prompt is too long"));
        }
    }
}

#[test]
fn claude_codes_limit_and_effort_give_way_to_a_chat_api_that_refuses_them() {
    let (fleet, mut body) = (paid(), saying("a"));
    (body["max_tokens"], body["output_config"]) = (128_000.into(), json!({"effort": "high"}));
    let mut call = fleet.call(Api::Messages, body);
    call.refused(404, NO_ROUTE);
    call.refused(400, &refusal("Unrecognized request argument supplied: reasoning_effort"));
    let sent = call.refused(400, &refusal("max_tokens is too large: 128000. At most 16384."));
    let sent: Value = serde_json::from_slice(&sent.body).unwrap();
    assert!(sent["max_tokens"].is_null() && sent["reasoning_effort"].is_null(), "{sent}");
    call.serve();
}

#[test]
fn a_field_that_a_server_of_ones_own_refuses_is_left_out_of_that_request_alone() {
    let (fleet, mut body) = (one(Engine::OpenAi), saying("a"));
    body["min_p"] = 0.1.into();
    for _ in 0..3 {
        let mut call = fleet.call(Api::Chat, body.clone());
        assert_eq!(call.changes(), "");
        call.refused(400, &refusal("Unrecognized request argument supplied: min_p"));
        call.serve();
    }
}

#[test]
fn a_translated_reply_in_the_other_form_is_a_failure() {
    for (stream, kind, reply) in [(true, JSON, answer("a")), (false, SSE, token("a") + &finish())] {
        let fleet = one(Engine::Tgi);
        let mut call = fleet.call(Api::Messages, hello(stream));
        call.reply(200, &[kind], &reply);
        assert_eq!(call.client.status, Some(502));
    }
}

#[test]
fn a_refusal_is_answered_with_the_one_change_that_it_names() {
    let user = json!({"role": "user", "content": "a"});
    let calling = json!({"role": "assistant", "tool_calls": [{"id": "t:0"}]});
    let body = json!({"max_completion_tokens": 9, "top_k": 3, "messages": [user, user, calling]});
    for (words, change) in [
        ("Conversation roles must alternate user/assistant", "alternating_roles"),
        ("messages.1.content.0: `tool_use` ids must be unique", "plain_call_ids"),
        ("Tool call id was t:0 but must be a-z, A-Z, 0-9", "plain_call_ids"),
        ("extra_forbidden: max_completion_tokens", "old_limit_name"),
        ("extra_forbidden: top_k", "standard_fields"),
    ] {
        let fleet = paid();
        let mut call = fleet.call(Api::Chat, body.clone());
        call.refused(400, &refusal(words));
        call.serve();
        assert_eq!(fleet.call(Api::Chat, body.clone()).changes(), change);
    }
}

#[test]
fn the_setting_turns_repairs_off_or_forces_them_and_leaves_translation_alone() {
    let fleet = |engine, repair| fleet_of(engine, 1, Settings { repair, ..without_retries() });
    let changes = |fleet: Fleet| fleet.call(Api::Messages, with_late_system()).changes();
    assert_eq!(changes(fleet(Engine::Ollama, Repair::Auto)), "one_system_message");
    assert_eq!(changes(fleet(Engine::Ollama, Repair::Off)), "");
    assert_eq!(changes(fleet(Engine::LlamaCpp, Repair::Auto)), "");
    assert_eq!(changes(fleet(Engine::LlamaCpp, Repair::Always)), "one_system_message");
    let off = fleet(Engine::Vllm, Repair::Off);
    let mut call = off.call(Api::Messages, with_late_system());
    assert!(call.http.wanted_check().is_none());
    assert_eq!(call.refused(404, NO_ROUTE).path, CHAT);
    call.reply(400, &[JSON], STRICT);
    assert_eq!(call.client.status, Some(400));
}

#[test]
fn a_paid_api_gets_the_fields_that_it_asks_for() {
    let fleet = paid();
    let mut call = fleet.receive(Api::Chat, saying("a"));
    let limit = |payload: Payload| {
        let body: Value = serde_json::from_slice(&payload.body).unwrap();
        [body["max_tokens"].as_u64(), body["max_completion_tokens"].as_u64()]
    };
    assert_eq!(limit(call.send()), [Some(99), None]);
    let no = refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.");
    assert_eq!(limit(call.refused(400, &no)), [None, Some(99)]);
    call.serve();
    assert_eq!(limit(fleet.receive(Api::Chat, saying("a")).send()), [None, Some(99)]);
}

#[test]
fn reasoning_is_removed_for_a_backend_that_cannot_read_it() {
    let history =
        |item: Value| json!({"model": "m", "input": [item, {"role": "user", "content": "a"}]});
    let sealed = history(json!({"type": "reasoning", "summary": [], "encrypted_content": "x"}));
    let content = json!([{"type": "reasoning_text", "text": "x"}]);
    let open = history(json!({"type": "reasoning", "summary": [], "content": content}));
    let changes = |fleet: &Fleet, body: &Value| fleet.call(Api::Responses, body.clone()).changes();
    let (engine, api) = (one(Engine::Vllm), paid());
    assert_eq!([changes(&engine, &sealed), changes(&engine, &open)], ["no_sealed_reasoning", ""]);
    assert_eq!([changes(&api, &sealed), changes(&api, &open)], ["", "no_open_reasoning"]);

    let mut wanted_back = api.call(Api::Responses, open.clone());
    wanted_back.refused(400, &refusal("reasoning must be passed back"));
    wanted_back.serve();
    let mut anothers = api.call(Api::Responses, sealed.clone());
    anothers.refused(400, &refusal("The encrypted content could not be verified."));
    anothers.serve();
    assert_eq!([changes(&api, &sealed), changes(&api, &open)], ["", ""]);
}

#[test]
fn the_route_is_preferred_while_it_has_room_and_a_conversation_stays() {
    let fleet = mixed();
    for turn in 0..5 {
        let call = fleet.call(Api::Messages, saying(&turn.to_string()));
        assert_eq!(call.backend_id(), "b1");
        call.serve();
    }
    let running = fleet.call(Api::Messages, saying("a"));
    let mut body = saying(&"word ".repeat(2000));
    let spilled = fleet.call(Api::Messages, body.clone());
    assert_eq!(spilled.backend_id(), "b0");
    spilled.serve();
    running.serve();
    let turns = ["assistant", "user"].map(|role| json!({"role": role, "content": "a"}));
    body["messages"].as_array_mut().unwrap().extend(turns);
    assert_eq!(fleet.call(Api::Messages, body).backend_id(), "b0");
}

#[test]
fn what_cannot_be_translated_waits_for_the_route_or_is_refused_by_name() {
    let fleet = mixed();
    let running = fleet.call(Api::Messages, saying("a"));
    let mut waiting = fleet.receive(Api::Responses, follow_up());
    assert!(waiting.send_if_it_can_be().is_none() && waiting.client.status.is_none());
    running.serve();
    assert!(waiting.send_if_it_can_be().is_some() && waiting.backend_id() == "b1");

    let mut timed_out = fleet.receive(Api::Responses, follow_up());
    timed_out.send_if_it_can_be();
    timed_out.reach_deadline();
    assert_eq!(timed_out.client.status, Some(503));
    waiting.drive(|http, env| http.on_failure(Failure::Unreachable("refused".into()), env));
    waiting.send_if_it_can_be();
    assert_eq!(waiting.client.status, Some(503));

    let unknown = one(Engine::OpenAi);
    let mut call = unknown.call(Api::Responses, follow_up());
    call.reply(404, &[JSON], NO_ROUTE);
    assert!(call.send_if_it_can_be().is_none());
    assert!(call.client.status == Some(400) && call.text().contains("previous_response_id"));
}

#[test]
fn a_translated_stream_goes_on_wherever_a_chat_can() {
    let fleet = fleet_of(Engine::Tgi, 2, Settings::default());
    let mut call = fleet.call(Api::Messages, hello(true));
    call.head(200, &[SSE]);
    call.chunk(&token("One"));
    call.break_connection();
    let rest: Value = serde_json::from_slice(&call.send().body).unwrap();
    assert_eq!(rest["messages"][1], json!({"role": "assistant", "content": "One"}));
    call.reply(200, &[SSE], &(token(" two") + &finish()));
    assert!(call.text().contains(" two") && call.finish() == Outcome::Ok);
}

#[test]
fn an_error_on_a_translated_route_is_in_the_clients_form() {
    let tgi = r#"{"error":"no good","error_type":"generation"}"#;
    for (api, stream) in
        [Api::Messages, Api::Responses].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        for (status, told) in [(422, 422), (429, 429), (424, 500)] {
            let fleet = one(Engine::Tgi);
            let mut call = fleet.call(api, hello(stream));
            call.reply(status, &[JSON], tgi);
            let error: Value = call.text().parse().unwrap();
            assert_eq!(
                (call.client.status, &error["error"]["message"]),
                (Some(told), &json!("no good"))
            );
            assert_eq!(error["type"] == "error", api == Api::Messages);
        }
    }
}

#[test]
fn a_route_that_carries_less_than_chat_is_passed_over_where_that_matters() {
    let mut formatted = saying("a");
    formatted["output_config"] = json!({"format": {"type": "json_schema", "schema": {}}});
    let image = json!({"type": "image", "source": {"type": "url", "url": "https://example.com/a"}});
    let mut pictured = saying("a");
    pictured["tools"] = json!([{"name": "read", "input_schema": {}}]);
    pictured["messages"][0]["content"] =
        json!([{"type": "tool_result", "tool_use_id": "a", "content": [image]}]);
    assert_eq!(one(Engine::LlamaCpp).receive(Api::Messages, pictured).send().path, CHAT);
    let limited = json!({"input": "a", "max_output_tokens": 20});
    assert_eq!(one(Engine::Ollama).receive(Api::Responses, limited).send().path, CHAT);
    for (engine, path) in [(Engine::LlamaCpp, CHAT), (Engine::Ollama, CHAT), (Engine::Vllm, None)] {
        assert_eq!(one(engine).receive(Api::Messages, formatted.clone()).send().path, path);
    }
    let fleet = one(Engine::LlamaCpp);
    for _ in 0..3 {
        let mut call = fleet.call(Api::Messages, saying("a"));
        assert_eq!(call.refused(400, &refusal("Cannot determine type of 'item'")).path, CHAT);
        call.serve();
    }
    assert_eq!(fleet.call(Api::Messages, saying("a")).changes(), "");
}

#[test]
fn a_responses_stream_suits_the_program_that_reads_it() {
    let fleet = one(Engine::LlamaCpp);
    let from = |(name, value): (&str, &str)| {
        let head = http::Request::post("/v1/responses").header(name, value).body(()).unwrap();
        let (head, body) = (head.into_parts().0, json!({"input": "a", "stream": true}));
        fleet.arrive(&head, body.to_string(), &[], Instant::START + WARMED_UP).unwrap()
    };
    assert_eq!(from(("x-stainless-lang", "python")).send().path, CHAT);
    let mut codex = from(("originator", "codex_exec"));
    assert_eq!(codex.send().path, Some("/v1/responses"));
    codex.reply(400, &[JSON], &refusal("the request exceeds the available context size"));
    let text = codex.text();
    let failed = text.split_once("event: response.failed\ndata: ").unwrap().1;
    let code = &failed.parse::<Value>().unwrap()["response"]["error"]["code"];
    assert_eq!((codex.client.status, code), (Some(200), &json!("context_length_exceeded")));
    assert_eq!(codex.finish(), Outcome::ClientError);
}

#[test]
fn an_image_for_a_model_of_text_is_the_requests_fault() {
    let fleet = fleet_of(Engine::LlamaCpp, 1, Settings::default());
    let mut call = fleet.call(Api::Chat, saying("a"));
    call.reply(500, &[JSON], &refusal("image input is not supported - hint: ..."));
    assert_eq!((call.client.status, call.finish()), (Some(400), Outcome::ClientError));
}
