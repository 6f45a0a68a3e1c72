//! An exchange between a scripted backend and a client that keeps all that it is written.

mod blame;
mod calm;
mod cut_short;
mod keep_alive;
mod memory;
mod needs;
mod replies;
mod safety;
mod schedules;
mod switching;
mod world;

use std::sync::Arc;
use std::task::Waker;
use std::time::SystemTime;

use bytes::Bytes;
use fastrand::Rng;
use http::request::Parts;
use serde_json::{Value, json};

use super::{Fact, Flow, Head, HttpExchange, Payload, Write};
use crate::access::{self, Credentials, Gate, GateDecision, SiteVerdict, WalkStart, Way};
use crate::api::{Api, Problem};
use crate::clients::{Limits, Meter, Ownership};
use crate::config::{Address, BackendSpec, Settings, Variables};
use crate::engines::{Engine, EngineFacts, ModelFacts, Probe};
use crate::exchange::{Action, Env, Failure};
use crate::intake::{self, Arrival, ContentReader, Permissions, RequestPath};
use crate::memory::MemoryBudget;
use crate::model::{Instant, Millis, Outcome};
use crate::routing::{Member, Policy, Router};

const SSE: (&str, &str) = ("content-type", "text/event-stream");
const JSON: (&str, &str) = ("content-type", "application/json");
const DONE: &str = "data: [DONE]\n\n";
/// When requests begin, so that no backend counts as having just joined.
const WARMED_UP: Millis = Millis::seconds(60.0);

struct Fleet {
    router: Router,
    memory: Arc<MemoryBudget>,
    limits: Arc<Limits>,
}

struct Call<'a> {
    router: &'a Router,
    http: HttpExchange,
    /// What its backends are asked for, unless it is translated.
    path: String,
    facts: Vec<Fact>,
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
        let fleet = Self { router, memory: Arc::default(), limits: Arc::default() };
        for (index, backend) in fleet.router.backends().iter().enumerate() {
            fleet.describe(index, ModelFacts::default());
            fleet.router.report_probe(backend, Probe::Up, Instant::START);
        }
        fleet
    }

    fn describe(&self, backend: usize, model: ModelFacts) {
        let models = Some(vec![ModelFacts { name: "m".into(), ..model }]);
        let facts = EngineFacts { engine: Engine::Vllm, models, ..EngineFacts::default() };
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
        let head = http::Request::post(api.path()).body(()).unwrap().into_parts().0;
        self.arrive(&head, body.to_string(), &[], now).unwrap()
    }

    /// Takes a request in as the proxy does. `owners` is all that the database has.
    fn arrive(
        &self,
        head: &Parts,
        body: String,
        owners: &[Ownership],
        now: Instant,
    ) -> Result<Call<'_>, Problem> {
        let (router, settings, mut rng) = (&self.router, self.router.settings(), Rng::with_seed(1));
        let pass = pass(&settings, head)?;
        let permissions = Permissions::new(router, &settings, &pass.identity);
        let request_path = &RequestPath::of(permissions, &head.method, pass.path())?;
        request_path.check(permissions, &head.method)?;
        let permits =
            pass.identity.accounts().map(|it| self.limits.admit(it, now).unwrap()).collect();
        let mut charge = self.memory.empty_charge();
        assert!(charge.grow(body.len(), settings.buffered_bytes_cap));
        let content = ContentReader::new(permissions, head, request_path)
            .read(charge.attach(body.into()), self.memory.empty_charge())?;
        let (body, forbids_translation) =
            (self.memory.keep(content.body.clone()), pass.forbids_translation);
        let arrival =
            Arrival { head, request_path, forbids_translation, content, owners, batch_input: None };
        let admitted = intake::take_in(permissions, arrival, now, &mut rng)?;

        let (mut meter, path) = (Meter::new(permits, admitted.expectation), admitted.path.clone());
        meter.reserve(now).map_err(|limited| limited.problem)?;
        let request = admitted.into_request(settings, head.method.clone(), body, meter);
        let http = HttpExchange::new(request, &Env { router, now, rng: &mut rng });
        Ok(Call { router, http, path, rng, now, facts: Vec::new(), client: Client::default() })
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
        self.facts.extend(std::iter::from_fn(|| self.http.next_fact(&env)));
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

    /// Judges it again, as the proxy does after a reload.
    fn review(&mut self, head: &Parts) {
        let (router, settings) = (self.router, self.router.settings());
        if self.http.has_delivered_nothing()
            && !Arc::ptr_eq(&settings, &self.http.exchange().query().settings)
        {
            let identity = pass(&settings, head).map(|pass| pass.identity);
            let permissions = identity.as_ref().map(|it| Permissions::new(router, &settings, it));
            self.drive(|http, env| intake::review(http, permissions.map_err(Clone::clone), env));
        }
    }

    fn write_request(&mut self) -> Payload {
        self.try_writing_request().unwrap()
    }

    fn try_writing_request(&mut self) -> Result<Payload, Problem> {
        let outgoing = self.http.draft().unwrap().write(SystemTime::UNIX_EPOCH)?;
        let payload = self.http.on_sending(outgoing, self.http.charges.charge_for(None));
        self.http.on_body_sent(self.now);
        Ok(payload)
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

/// Every request comes through a trusted proxy.
fn pass(settings: &Arc<Settings>, head: &Parts) -> Result<SiteVerdict, Problem> {
    let gate = Gate {
        settings,
        site: &settings.sites.all()[0],
        request: head,
        variables: &Variables { is_from_trusted_proxy: true, ..access::tests::variables(head) },
        nature_of: &|_| crate::engines::Nature::Engine,
        credentials: &Credentials::default(),
        unix_s: 0.0,
    };
    let way = Way::FromOutside { is_own_route: false };
    match gate.check(WalkStart { path: head.uri.path(), way, earlier: None }, &[]) {
        (GateDecision::Serve, pass) => Ok(pass),
        (GateDecision::Refuse(problem), _) => Err(problem),
        (other, _) => panic!("{other:?}"),
    }
}

fn without_retries() -> Settings {
    Settings { retries: false, ..Settings::default() }
}
