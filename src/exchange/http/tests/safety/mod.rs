//! Random configs, clients and routes, under schedules of faults, reloads and crashes. In all of
//! them no client reaches what is outside its rights, the books have what the engines reported, and
//! what was saved loads.

mod asking;
mod books;
mod engines;
mod setup;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use self::asking::{Ask, Owner, random_ask};
use self::books::Books;
use self::engines::{Answer, Engines, Reported, Seen};
use self::setup::{CLIENTS, Config, Grant, Host, MODELS};
use super::*;
use crate::clients::Counts;
use crate::config::from_yaml;
use crate::exchange::Fact;
use crate::routing::Saved;

const SCHEDULES: u64 = 2000;
const STEPS: usize = 28;
const STEP: Millis = Millis(100.0);
/// One schedule in so many also goes through a database on disk, which takes as long as many.
const ON_DISK_EVERY: u64 = 100;

/// What outlives a crash of the gateway.
struct World {
    engines: Engines,
    config: Config,
    books: Books,
    /// Requests that got a whole reply.
    served: u64,
    now: Instant,
    rng: Rng,
}

struct Visit<'a> {
    ask: Ask,
    call: Call<'a>,
    /// As it was when the request arrived.
    config: Config,
    /// The backend of the attempt under way, and what it has yet to send.
    answer: Option<(usize, Answer)>,
    attempts: usize,
    /// What the engines told the gateway.
    reported: Reported,
    booked: Counts,
}

#[test]
fn random_schedules_keep_rights_and_books() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (served, stored) = (AtomicU64::new(0), AtomicU64::new(0));

    let count = super::schedules::for_each_schedule(SCHEDULES, |schedule| {
        let mut rng = Rng::with_seed(schedule);
        let (engines, config) =
            (Engines::new(setup::random_hosts(&mut rng)), Config::random(&mut rng));
        let (books, now) = (Books::default(), Instant::START + WARMED_UP);
        let mut world = World { engines, config, books, served: 0, now, rng };
        let mut saved = None;
        for _ in 0..2 {
            saved = Some(world.run_until_crash(saved));
        }
        served.fetch_add(world.served, Ordering::Relaxed);
        stored.fetch_add(world.books.owners.len() as u64, Ordering::Relaxed);

        if schedule % ON_DISK_EVERY == 0 {
            runtime.block_on(world.books.check_they_outlast_a_crash());
        }
    });
    let (served, stored) = (served.into_inner(), stored.into_inner());
    println!("{count} schedules served {served} requests and stored {stored} things");
    assert!(count < 100 || (served > count && stored > count / 2), "hardly anything gets through");
}

#[test]
fn a_request_that_names_no_model_is_refused_once_a_reload_forbids_one_of_its_engines() {
    let config = |models| {
        let grant =
            Grant { models, allow_paid: false, controls_engines: false, tokens_per_minute: 0 };
        let grants = [Some(grant), None, None, None];
        Config { grants, opens_writes: false, shuts_chat: false, has_fallbacks: false }
    };
    for (models, is_sent) in [(&["m"][..], false), (&["m", "n"], true)] {
        let host = Host { engine: Engine::Vllm, models: &["n", "m"], is_paid: false };
        let fleet = setup::fleet(&[host], &config(None));
        let ask = Ask {
            client: 0,
            person: None,
            method: "POST",
            target: "/v2/embed".into(),
            body: json!({"texts": ["p"]}),
        };
        let mut call =
            fleet.arrive(&ask.head(), ask.text(), &[], Instant::START + WARMED_UP).ok().unwrap();
        fleet.router.reconfigure(Arc::new(config(Some(models)).settings()));
        call.review(&ask.head());
        assert_eq!(call.poll() == Action::Send, is_sent, "{models:?}");
    }
}

impl World {
    /// Returns what the gateway had learned and saved.
    fn run_until_crash(&mut self, saved: Option<Vec<u8>>) -> Vec<u8> {
        let fleet = setup::fleet(&self.engines.hosts, &self.config);
        if let Some(saved) = saved {
            let saved: Saved =
                serde_json::from_slice(&saved).expect("what was saved does not load");
            assert_eq!(saved.restore(&fleet.router, self.now), [""; 0]);
        }
        let mut visits = Vec::new();
        for _ in 0..self.rng.usize(1..STEPS) {
            self.now += STEP;
            fleet.router.tick(self.now, &mut self.rng);
            match self.rng.u8(..40) {
                0 => self.reload(&fleet, &mut visits),
                // The database is damaged, and starts empty.
                1 if self.rng.u8(..4) == 0 => self.books = Books::default(),
                2..30 => visits.extend(self.send(&fleet)),
                _ => {}
            }
            visits.retain_mut(|visit| self.advance(visit));
        }
        serde_json::to_vec(&Saved::of(&fleet.router, self.now)).unwrap()
    }

    fn send<'a>(&mut self, fleet: &'a Fleet) -> Option<Visit<'a>> {
        let ask = random_ask(self.engines.hosts.len(), &mut self.rng);
        let call = fleet.arrive(&ask.head(), ask.text(), &self.books.owners, self.now).ok()?;
        let (config, reported, booked) =
            (self.config.clone(), Reported::default(), Counts::default());
        Some(Visit { ask, call, config, answer: None, attempts: 0, reported, booked })
    }

    fn reload(&mut self, fleet: &Fleet, visits: &mut [Visit<'_>]) {
        // A request in the middle of an attempt is judged again before its next.
        self.config =
            Config { grants: Config::random(&mut self.rng).grants, ..self.config.clone() };
        fleet.router.reconfigure(Arc::new(self.config.settings()));
        visits
            .iter_mut()
            .filter(|it| it.answer.is_none())
            .for_each(|it| it.call.review(&it.ask.head()));
    }

    /// Returns whether the request is still open.
    fn advance(&mut self, visit: &mut Visit<'_>) -> bool {
        visit.call.now = self.now;
        if visit.call.drive(HttpExchange::on_time) == Flow::Abort {
            visit.answer = None;
        }
        match (self.rng.u8(..24), visit.answer.is_some()) {
            (0, _) => visit.call.drive(HttpExchange::on_client_left),
            (1..4, true) => {
                visit.answer = None;
                visit.call.break_connection();
            }
            (_, true) => self.reply(visit),
            _ => {}
        }
        while visit.answer.is_none() && visit.call.http.exchange().end().is_none() {
            visit.call.review(&visit.ask.head());
            if visit.call.poll() != Action::Send {
                break;
            }
            self.attempt(visit);
        }
        self.keep_facts(visit);
        let is_open = visit.call.http.exchange().end().is_none();
        if !is_open {
            self.check_bill(visit);
        }
        is_open
    }

    fn attempt(&mut self, visit: &mut Visit<'_>) {
        let Visit { ask, call, config, .. } = visit;
        let host = call.http.exchange().backend().unwrap().replica.backend.id[1..].parse().unwrap();
        visit.attempts += 1;
        let Payload { path, body } = match call.try_writing_request() {
            Ok(payload) => payload,
            Err(problem) => {
                return call.drive(|http, env| http.on_failure(Failure::Unsendable(problem), env));
            }
        };
        let query = ask.target.find('?').map_or("", |at| &ask.target[at..]);
        let target = format!("{}{query}", path.unwrap_or(&call.path));
        let seen =
            Seen { host, ask, target, body: serde_json::from_slice(&body).unwrap_or_default() };
        self.engines.check_rights(&seen, config);
        if call.http.has_delivered_nothing() {
            self.engines.check_grant(&seen, &self.config);
        }
        let mut answer = self.engines.answer(&seen, &mut self.rng);
        if self.rng.u8(..8) == 0 {
            let (status, chunks) =
                (self.rng.choice([404, 500, 503]).unwrap(), ["{}".into()].into());
            answer = Answer {
                status,
                kind: JSON,
                chunks,
                reported: Reported::default(),
                made: None,
                deferred: None,
            };
        }
        if call.head(answer.status, &[answer.kind]) == Flow::Continue {
            visit.answer = Some((host, answer));
        }
    }

    fn reply(&mut self, visit: &mut Visit<'_>) {
        let Some((host, mut answer)) = visit.answer.take() else { return };
        let chunk = answer.chunks.pop_front().unwrap();
        if !answer.chunks.is_empty() {
            visit.answer = (visit.call.chunk(&chunk) == Flow::Continue).then_some((host, answer));
            return;
        }
        let holder = visit.call.router.backends()[host].holder();
        let was_owed =
            answer.deferred.as_ref().is_some_and(|(id, _)| self.books.is_owed(id, holder));
        visit.call.last_chunk(&chunk);
        self.keep_facts(visit);
        if visit.call.http.outcome() != Outcome::Ok {
            return;
        }
        self.served += 1;
        visit.reported = answer.reported;

        assert!(answer.made.as_ref().is_none_or(|id| self.books.knows(id)), "an id has no owner");
        if let Some((id, tokens)) = answer.deferred {
            assert_eq!(
                self.books.is_owed(&id, holder),
                answer.made.is_some(),
                "a bill is left open, or is not opened"
            );
            visit.reported = if was_owed { tokens } else { Reported::default() };
        }
    }

    fn keep_facts(&mut self, visit: &mut Visit<'_>) {
        for fact in std::mem::take(&mut visit.call.facts) {
            if let Fact::Owed(_, estimate) = fact {
                assert_eq!(estimate.output_tokens, estimate.estimated_output_tokens);
            }
            visit.booked.add(self.books.keep(&fact));
        }
    }

    fn check_bill(&mut self, visit: &mut Visit<'_>) {
        let outcome = visit.call.finish();
        self.keep_facts(visit);
        let (booked, ask) = (visit.booked, &visit.ask);
        assert_eq!(booked.requests, u64::from(visit.attempts > 0), "not booked once: {ask:?}");
        let exact = Reported {
            prompt: booked.prompt_tokens - booked.estimated_prompt_tokens,
            output: booked.output_tokens - booked.estimated_output_tokens,
        };
        let is_estimated = booked.estimated_prompt_tokens + booked.estimated_output_tokens > 0;
        assert_eq!(booked.estimated_requests, u64::from(is_estimated), "{ask:?}");
        let words = visit.call.text().matches('#').count() as u64;
        if visit.call.http.exchange().query().tried.resuming && outcome == Outcome::Ok {
            // The second engine's prompt has the first one's words, which count once, as output.
            assert_eq!(
                (exact.output, booked.output_tokens),
                (visit.reported.output, words),
                "{ask:?}"
            );
        } else {
            assert_eq!(exact, visit.reported, "{ask:?}: {booked:?}");
            assert!(outcome != Outcome::Ok || !is_estimated, "{ask:?}: {booked:?}");
            assert!(booked.output_tokens >= words, "words were given for nothing: {ask:?}");
        }
    }
}
