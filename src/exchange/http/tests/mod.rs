//! An exchange between a scripted backend and a client that keeps all that it is written.

mod blame;
mod cut_short;
mod keep_alive;
mod memory;
mod replies;
mod schedules;
mod world;

use std::sync::Arc;
use std::task::Waker;
use std::time::SystemTime;

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};

use super::{Flow, Head, HttpExchange, Incoming, Inference, Payload, Write};
use crate::api::{self, Api};
use crate::config::{Address, BackendSpec, Settings};
use crate::engines::{Engine, Facts, ModelFacts, Probe};
use crate::exchange::{Action, Env, Failure};
use crate::memory::MemoryBudget;
use crate::model::{Instant, Millis, Outcome};
use crate::routing::{Inquiry, Member, Policy, Request, Router};

const SSE: (&str, &str) = ("content-type", "text/event-stream");
const JSON: (&str, &str) = ("content-type", "application/json");
const DONE: &str = "data: [DONE]\n\n";
/// When requests begin, so that no backend counts as having just joined.
const WARMED_UP: Millis = Millis::seconds(60.0);

struct Fleet {
    router: Router,
    memory: Arc<MemoryBudget>,
}

struct Call<'a> {
    router: &'a Router,
    http: HttpExchange,
    rng: Rng,
    now: Instant,
    client: Client,
}

#[derive(Default)]
struct Client {
    status: Option<u16>,
    /// Unread, so that they still take memory.
    parts: Vec<Bytes>,
    has_end: bool,
    is_told_not_to_retry: bool,
}

fn chat(stream: bool) -> Value {
    json!({"model": "m", "stream": stream, "max_tokens": 99, "prompt": "a", "input": "a",
        "messages": [{"role": "user", "content": "a"}]})
}

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

fn token(text: &str) -> String {
    event(json!({"id": "a", "choices": [{"index": 0, "delta": {"content": text}}]}))
}

fn finish() -> String {
    event(json!({"id": "a", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}))
        + DONE
}

fn answer(text: &str) -> String {
    let message = json!({"role": "assistant", "content": text});
    json!({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).to_string()
}

impl Fleet {
    /// Of vLLM backends that each take one request at a time.
    fn new(backends: usize, settings: Settings) -> Self {
        Self::with(backends, settings, |_, spec| spec.max_conns = 1)
    }

    /// Of vLLM backends, each of which is `set_up` by its number.
    fn with(backends: usize, settings: Settings, set_up: impl Fn(usize, &mut BackendSpec)) -> Self {
        let router = Router::new(Arc::new(settings), Policy::default(), 0);
        let member = |index| {
            let address = Address::parse(&format!("host{index}:8000")).unwrap();
            let mut spec = BackendSpec::new(format!("b{index}"), address);
            set_up(index, &mut spec);
            Member::new(spec, Vec::new())
        };
        router.set_backends((0..backends).map(member).collect(), Instant::START);
        let fleet = Self { router, memory: Arc::default() };
        for (index, backend) in fleet.router.backends().iter().enumerate() {
            fleet.describe(index, ModelFacts::default());
            fleet.router.report_probe(backend, Probe::Up, Instant::START);
        }
        fleet
    }

    fn describe(&self, backend: usize, model: ModelFacts) {
        let models = Some(vec![ModelFacts { name: "m".into(), ..model }]);
        let facts = Facts { engine: Engine::Vllm, models, ..Facts::default() };
        self.router.report_facts(&self.router.backends()[backend], facts);
    }

    fn of(backends: usize) -> Self {
        Self::new(backends, Settings::default())
    }

    /// A request that has not been routed yet.
    fn receive(&self, api: Api, body: Value) -> Call<'_> {
        self.receive_at(api, body, Instant::START + WARMED_UP)
    }

    fn receive_at(&self, api: Api, body: Value, now: Instant) -> Call<'_> {
        let (router, settings, body) = (&self.router, self.router.settings(), body.to_string());
        let scan = Arc::new(api::scan(api, body.as_bytes(), 0).unwrap());
        let mut charge = self.memory.empty_charge();
        assert!(charge.grow(body.len(), settings.buffered_bytes_cap));
        let (stream, prompt) = (scan.stream, scan.prompt.clone());
        let request = Arc::new(Request { stream, prompt, ..Request::default() });
        let pool = router.resolve(Some("m"), &settings).unwrap();
        let incoming = Incoming {
            fallbacks: Default::default(),
            inquiry: Inquiry::new(request, pool, settings),
            method: http::Method::POST,
            body: self.memory.keep(charge.attach(body.into())),
            envelope: api.envelope(),
            inference: Some(Inference { api, scan }),
        };
        let mut rng = Rng::with_seed(1);
        let http = HttpExchange::new(incoming, &Env { router, now, rng: &mut rng });
        Call { router, http, rng, now, client: Client::default() }
    }

    /// A request that a backend has been sent.
    fn call(&self, api: Api, body: Value) -> Call<'_> {
        let mut call = self.receive(api, body);
        call.send();
        call
    }
}

impl Call<'_> {
    fn drive<T>(&mut self, event: impl FnOnce(&mut HttpExchange, &mut Env<'_>) -> T) -> T {
        let mut env = Env { router: self.router, now: self.now, rng: &mut self.rng };
        let result = event(&mut self.http, &mut env);
        while let Some(write) = self.http.next_write() {
            assert!(!self.client.has_end);
            match write {
                Write::Head(head) => {
                    self.client.is_told_not_to_retry = matches!(
                        head, Head::Own(head, _) if head.headers.contains_key("x-should-retry")
                    );
                    let status = self.http.output.status().unwrap().as_u16();
                    assert_eq!(self.client.status.replace(status), None);
                }
                Write::Body(bytes) => self.client.parts.push(bytes),
                Write::End => self.client.has_end = true,
            }
        }
        result
    }

    fn poll(&mut self) -> Action {
        self.drive(|http, env| http.poll(env, Waker::noop()))
    }

    /// Begins the next attempt, which may come after a pause.
    fn send(&mut self) -> Payload {
        while self.poll() == Action::Wait {
            self.reach_deadline();
        }
        self.write_request()
    }

    fn write_request(&mut self) -> Payload {
        let outgoing = self.http.draft().unwrap().write(SystemTime::UNIX_EPOCH).unwrap();
        let payload = self.http.on_sending(outgoing, self.http.holdings.charge_for(None));
        self.http.on_body_sent(self.now);
        payload
    }

    fn reach_deadline(&mut self) {
        assert!(self.http.deadline() < Instant::NEVER);
        self.now = self.now.max(self.http.deadline()) + Millis(1.0);
        self.drive(HttpExchange::on_time);
    }

    fn wait(&mut self, seconds: f64) {
        let until = self.now + Millis::seconds(seconds);
        while self.http.deadline() < until {
            self.reach_deadline();
        }
        self.now = until;
    }

    fn head(&mut self, status: u16, headers: &[(&str, &str)]) -> Flow {
        let start = http::Response::builder().status(status);
        let head = headers.iter().fold(start, |head, (name, value)| head.header(*name, *value));
        let (head, ()) = head.body(()).unwrap().into_parts();
        self.drive(|http, env| http.on_head(&head, env))
    }

    fn chunk(&mut self, chunk: &str) -> Flow {
        self.drive(|http, env| http.on_chunk(chunk.to_owned().into(), false, env))
    }

    fn last_chunk(&mut self, chunk: &str) {
        self.drive(|http, env| http.on_chunk(chunk.to_owned().into(), true, env));
    }

    fn reply(&mut self, status: u16, headers: &[(&str, &str)], body: &str) {
        self.head(status, headers);
        self.last_chunk(body);
    }

    fn break_connection(&mut self) {
        self.drive(|http, env| http.on_failure(Failure::Broken("it closed".into()), env));
    }

    fn finish(&mut self) -> Outcome {
        self.drive(HttpExchange::finish)
    }

    fn text(&self) -> String {
        String::from_utf8(self.client.parts.concat()).unwrap()
    }
}

fn without_retries() -> Settings {
    Settings { retries: false, ..Settings::default() }
}
