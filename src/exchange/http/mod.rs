//! An [`Exchange`] over HTTP: a backend's header, chunks and end go in, and writes to the client
//! come out. A reply's header is withheld until its first token, and a JSON reply is buffered until
//! it is whole, so that up to then an attempt can be dropped unseen.

mod buffered;
mod changes;
mod charges;
mod closing;
mod keep_alive;
mod output;
mod program;
mod reply;
mod request;
#[cfg(test)]
mod tests;
mod things;
mod trial;
mod unread;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use self::changes::Changes;
use self::charges::MemoryCharges;
use self::keep_alive::KeepAlive;
use self::output::Output;
pub(crate) use self::output::{Head, Write};
pub(crate) use self::program::ClientProgram;
use self::reply::ReplyState;
pub(crate) use self::request::Payload;
use self::request::Sent;
use self::things::Things;
pub(crate) use self::things::{Fact, StoredThing, Subject};
use self::unread::UnreadReply;
use super::{Action, Env, Exchange, Failure, Fallbacks, RouteKind};
use crate::api::{Api, CacheSalt, Envelope, Patch, Problem, Relay, Scan};
use crate::clients::Meter;
use crate::config::Alias;
use crate::memory::KeptBody;
use crate::model::{Instant, Millis, Outcome};
use crate::routing::{Backend, BackendQuery, EngineSet, Pool};

/// A request that has been read, and is to go to a backend.
pub(crate) struct AdmittedRequest {
    pub(crate) query: BackendQuery,
    pub(crate) fallbacks: Fallbacks,
    pub(crate) method: http::Method,
    pub(crate) body: KeptBody,
    pub(crate) envelope: Envelope,
    /// `None` for a request that is passed through.
    pub(crate) inference: Option<Inference>,
    /// To the body of a request that is passed through.
    pub(crate) edits: Patch,
    pub(crate) subject: Subject,
    pub(crate) meter: Meter,
}

#[derive(Clone)]
pub(crate) struct Inference {
    pub(crate) api: Api,
    pub(crate) scan: Arc<Scan>,
    pub(crate) cache_salt: Option<CacheSalt>,
    /// The most that one reply may ask for.
    pub(crate) output_cap: Option<u64>,
    pub(crate) program: ClientProgram,
}

impl Inference {
    /// Rules out the engines for which a translation would lose an option. If the model has no
    /// other, they stay in, and the translation refuses that option by name.
    fn keep_to_carriers(&self, query: &mut BackendQuery, now: Instant) {
        let (carriers, pool) = (&self.scan.carriers, &query.pool);
        let carries = |it: &Backend| carriers.include(it.engine(), it.member().spec.api_style);
        let has_carrier = || {
            pool.has_healthy(carries, now) || pool.replicas().iter().any(|it| carries(&it.backend))
        };
        if !carriers.are_all() && has_carrier() {
            let engines = EngineSet::matching(|engine, style| carriers.include(engine, style));
            query.rights.narrow_to_engines(engines);
        }
    }
}

/// What to do with the connection to the backend after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Read on, or if the reply has ended, keep it for the next request.
    Continue,
    /// Close it, and call [`HttpExchange::poll`].
    Abort,
}

pub(crate) struct HttpExchange {
    exchange: Exchange,
    charges: MemoryCharges,
    is_head_request: bool,
    envelope: Envelope,
    inference: Option<Inference>,
    /// The one that an inference request goes by.
    alias: Option<Arc<Alias>>,
    /// The one stream that the client sees, over all attempts. Inference only.
    relay: Option<Relay>,
    /// The kinds of backend that can go on from a partial reply, once one has begun.
    continued_by: Option<EngineSet>,
    /// `None` unless the client asked for a stream.
    keep_alive: Option<KeepAlive>,
    changes: Changes,
    sent: Sent,
    reply: ReplyState,
    edits: Patch,
    /// Of the attempt under way, if its reply needs it.
    unread: Option<Box<UnreadReply>>,
    things: Things,
    facts: VecDeque<Fact>,
    output: Output,
}

impl HttpExchange {
    pub(crate) fn new(admitted: AdmittedRequest, env: &Env<'_>) -> Self {
        let AdmittedRequest {
            mut query,
            fallbacks,
            method,
            body,
            envelope,
            inference,
            edits,
            subject,
            meter,
        } = admitted;
        if let Some(inference) = &inference {
            inference.keep_to_carriers(&mut query, env.now);
        }
        // Among named clients, the items of a response need owners too.
        let makes_things = match &inference {
            Some(it) => !query.settings.clients.is_empty() && it.scan.asks_to_store(it.api),
            None => !method.is_safe(),
        };
        let route = match &inference {
            Some(inference) if inference.api.is_universal() => RouteKind::Main,
            Some(_) => RouteKind::Side,
            None if method.is_idempotent() => RouteKind::Repeatable,
            None => RouteKind::Once,
        };
        let relay = inference.as_ref().map(|Inference { api, scan, .. }| {
            let resumable = scan.resumable && query.settings.resume && api.may_resume();
            Relay::new(*api, resumable, scan.choices)
                .withholding(scan.withholding)
                .asking_to_store(scan.asks_to_store(*api))
        });
        let alias = (inference.as_ref())
            .and_then(|it| env.router.alias(it.scan.model.as_deref(), &query.settings).cloned());
        let keep_alive = KeepAlive::new(query.settings.stream_keep_alive, env.now)
            .filter(|_| query.request.stream);
        let charges = MemoryCharges::new(body, query.settings.buffered_bytes_cap);
        let mut this = Self {
            exchange: Exchange::new(query, route, env.now)
                .with_fallbacks(fallbacks)
                .with_meter(meter),
            charges,
            is_head_request: method == http::Method::HEAD,
            edits,
            unread: None,
            things: Things::new(subject, makes_things),
            facts: VecDeque::new(),
            envelope,
            inference,
            alias,
            relay,
            continued_by: None,
            keep_alive,
            changes: Changes::default(),
            sent: Sent::default(),
            reply: ReplyState::Awaited,
            output: Output::default(),
        };
        if env.router.killers.has_suspects() {
            this.identify(env);
        }
        this
    }

    pub(crate) fn exchange(&self) -> &Exchange {
        &self.exchange
    }

    pub(crate) fn inference(&self) -> Option<&Inference> {
        self.inference.as_ref()
    }

    /// As [`Exchange::poll`]. After [`Action::Send`], call [`HttpExchange::draft`].
    pub(crate) fn poll(&mut self, env: &mut Env<'_>, waker: &Waker) -> Action {
        let is_repeat = self.exchange.is_repeating();
        let mut action = self.exchange.poll(env, waker);
        if action == Action::Send {
            (self.reply, self.sent) = (ReplyState::Awaited, Sent::default());
            self.unread = None;
            if !is_repeat {
                self.plan_changes();
            }
            if self.answer_with_estimate(env) {
                action = Action::Done;
            }
        }
        self.write_ending();
        action
    }

    /// The next thing to write to the client. If the writes stop without [`Write::End`] once the
    /// exchange is over, the reply is to be left unterminated, which the client can see.
    pub(crate) fn next_write(&mut self) -> Option<Write> {
        self.output.next()
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.exchange.deadline().min(self.filler_due()).min(self.charges.deadline())
    }

    /// Acts on a deadline, if one has passed. [`Flow::Abort`] also ends a wait in the queue.
    pub(crate) fn on_time(&mut self, env: &mut Env<'_>) -> Flow {
        self.charges.on_time(env.now);
        if env.now <= self.exchange.deadline() {
            self.write_filler_if_due(env.now);
            return Flow::Continue;
        }
        match self.exchange.timeout(env.now) {
            Some(failure) => self.on_failure(failure, env),
            None => self.exchange.on_time(env),
        }
        self.write_ending();
        if self.exchange.backend().is_some() { Flow::Continue } else { Flow::Abort }
    }

    /// The attempt could not be sent, or its connection broke. Call [`HttpExchange::poll`] next.
    pub(crate) fn on_failure(&mut self, failure: Failure, env: &mut Env<'_>) {
        self.before_failure(env);
        let failure = match failure {
            Failure::Unsendable(problem) if self.lacks_route() && problem.status < 500 => {
                Failure::Untranslatable(problem)
            }
            other => other,
        };
        if !self.repeat_with_a_change(&failure, env) {
            self.exchange.on_failure(failure, env);
        }
        self.write_ending();
    }

    pub(crate) fn on_slow_client(&mut self, waited: Millis) {
        self.exchange.on_slow_client(waited);
        if let Some(keep_alive) = &mut self.keep_alive {
            keep_alive.on_slow_client(waited);
        }
    }

    pub(crate) fn on_client_left(&mut self, env: &mut Env<'_>) {
        self.exchange.on_client_left(env);
        self.output.abandon();
    }

    /// Its client has lost the right to it.
    pub(crate) fn on_refused(&mut self, problem: Problem, env: &mut Env<'_>) {
        self.exchange.on_refused(problem, env);
        self.write_ending();
    }

    /// As [`Exchange::narrow`].
    pub(crate) fn narrow(
        &mut self,
        may_use_paid: bool,
        may_use: impl Fn(&Arc<Pool>) -> bool,
        env: &Env<'_>,
    ) {
        self.exchange.narrow(may_use_paid, may_use, env);
    }

    /// Whether a further attempt would be a new start, and not the rest of a reply.
    pub(crate) fn has_delivered_nothing(&self) -> bool {
        self.exchange.delivered == super::Delivered::Nothing
    }

    /// The client has left, and some of the writes were never made.
    pub(crate) fn on_writes_lost(&mut self) {
        self.output.mark_unread();
    }

    /// Learns from the reply, once the client has had all that it will get.
    pub(crate) fn finish(&mut self, env: &mut Env<'_>) -> Outcome {
        self.exchange.on_client_left(env);
        let outcome = self.outcome();
        self.exchange.finish(outcome, env);
        outcome
    }

    /// Tells the exchange all that bears on what may follow a failure.
    fn before_failure(&mut self, env: &mut Env<'_>) {
        self.end_translation(env);
        self.identify(env);
        if self.charges.body().is_none() {
            self.exchange.on_body_dropped();
        }
    }

    /// Hashing a body takes time, so it is done only when the hash may be needed.
    fn identify(&mut self, env: &Env<'_>) {
        let body = self.charges.body().filter(|_| self.inference.is_some());
        self.exchange.identify(|| Some(xxhash_rust::xxh3::xxh3_64(&body?)), env);
    }
}
