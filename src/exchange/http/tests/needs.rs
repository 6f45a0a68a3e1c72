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
    Fleet::with(1, without_retries(), |_, spec| {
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
        self.reply(200, &[JSON], &answer("a"));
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
    let mut bad = fleet.call(Api::Chat, chat(true));
    assert!(!asks(bad.refused(400, &no)));
    bad.reply(400, &[JSON], &no);
    assert_eq!((bad.client.status, bad.finish()), (Some(400), Outcome::ClientError));

    let mut good = fleet.receive(Api::Chat, chat(true));
    assert!(asks(good.send()));
    good.refused(400, &no);
    good.reply(200, &[SSE], &(token("a") + &finish()));
    assert_eq!(good.finish(), Outcome::Ok);
    assert!(!asks(fleet.receive(Api::Chat, chat(true)).send()));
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
            let mut call = fleet.call(api, chat(false));
            call.reply(400, &[JSON], str::from_utf8(&error).unwrap());
            assert!(
                call.client.status == Some(400) && call.text().contains(sign),
                "{}",
                call.text()
            );
        }
    }
}
