//! The simulator's part as the proxy: it drives each request's exchange.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;

use dio_mock::{BYTES_PER_TOKEN, Job, Token};

use super::node::{Fault, MODEL};
use super::{Ask, Event, Place, World};
use crate::api::EngineError;
use crate::exchange::{Action, Delivered, End, Env, Exchange, Failure, Progress, RouteKind, Stage};
use crate::model::{ByteCount, Generated, Outcome, Tokens, Usage};
use crate::routing::{BackendQuery, EngineSet, Request, Router, Sender};
use crate::tools::bench::Ms;
use crate::tools::bench::measure::{Fate, Sample};
use crate::tools::bench::swapping::Swapping;
use crate::tools::bench::traffic::{Piece, blocks, mix};

/// Deadlines are checked at every tick up to this many open requests, and less often beyond.
const CHECKED_A_TICK: usize = 2000;

/// Every request of the run. Its index is also its job's id, on whichever engine has it.
#[derive(Default)]
pub(super) struct Calls {
    all: Vec<Call>,
    open: BTreeSet<usize>,
    /// Those that wait in a gateway, in the order in which they began to.
    queued: Vec<usize>,
    ticks_unchecked: usize,
}

struct Call {
    /// `None` once it has ended.
    exchange: Option<Box<Exchange>>,
    /// Of its prompt, until it has ended.
    pieces: Vec<Piece>,
    /// The engine that has it now.
    node: Option<usize>,
    /// Tokens that the client has had.
    delivered: usize,
    /// Of the engine that served it.
    overhead: Ms,
    sample: Sample,
}

impl Calls {
    pub(super) fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn into_samples(self) -> Vec<Sample> {
        self.all.into_iter().map(|call| call.sample).collect()
    }

    pub(super) fn deliver(&mut self, token: Token, env: &Env<'_>) {
        let call = &mut self.all[token.job as usize];
        if token.count == 1 && call.delivered == 0 {
            call.sample.first_token = Some(env.now.since_start().0 - call.sample.sent);
            call.sample.cached_tokens = Some(token.cached_tokens);
        }
        if let Some(exchange) = call.exchange.as_mut().filter(|it| it.query().request.stream) {
            call.delivered += 1;
            let progress = Progress {
                output: text_of(token),
                generated: Generated::default(),
                usage: Usage::default(),
                delivered: Delivered::Resumable(EngineSet::default()),
                stage: Stage::Streaming,
            };
            exchange.on_progress(progress, env);
        }
    }
}

impl<'a> World<'a> {
    pub(super) fn arrive(&mut self, place @ Place { conversation, turn }: Place) {
        let Ask { request, client, pieces, output_tokens } = self.script.ask(place);
        let id = self.calls.all.len();
        let router = self.router_of(id);
        let settings = router.settings();
        let client = client.and_then(|name| settings.clients.named(name));
        let sender = Sender::of(client.map(|client| &**client));
        let request = Arc::new(Request { sender, ..request });
        let model = self.scenario.model_of(conversation);
        let name = model.map_or(MODEL.into(), Swapping::model_name);
        let pool =
            router.resolve(Some(&name), &settings).unwrap_or_else(|_| router.everyone(&settings));
        let query = BackendQuery::new(request, pool, settings);
        let exchange = Some(Box::new(Exchange::new(query, RouteKind::Main, self.instant())));
        let sample =
            Sample { conversation, turn, output_tokens, sent: self.now, ..Sample::default() };
        self.calls.all.push(Call {
            exchange,
            pieces,
            node: None,
            delivered: 0,
            overhead: 0.0,
            sample,
        });
        self.calls.open.insert(id);
        self.drive(id, |exchange, env| {
            exchange.identify(|| Some(mix(conversation as u64, turn as u64)), env)
        });
        match self.swapper.as_mut().zip(model).map(|(swapper, model)| swapper.arrived(id, model)) {
            Some(moves) => self.carry_out(moves),
            None => self.advance(id),
        }
        self.collect_released();
    }

    pub(super) fn finish(&mut self, last: Token) {
        let id = last.job as usize;
        let call = &mut self.calls.all[id];
        let Some(habits) = call.node.take().map(|node| self.nodes[node].habits) else { return };
        call.sample.first_token.iter_mut().for_each(|ms| *ms += habits.overhead);
        call.overhead = habits.overhead;
        let usage = Usage {
            prompt_tokens: Some(Tokens(call.sample.prompt_tokens as f64)),
            cached_tokens: habits.reports_cached.then_some(Tokens(last.cached_tokens as f64)),
            output_tokens: Some(Tokens(last.count as f64)),
            load_ms: None,
        };
        self.drive(id, |exchange, env| {
            exchange.on_reply(usage, Generated::whole(text_of(last)), env)
        });
        self.advance(id);
        self.collect_released();
    }

    pub(super) fn break_connections(&mut self, node: usize) {
        let on_it = self.calls.open.iter().filter(|&&id| self.calls.all[id].node == Some(node));
        for id in Vec::from_iter(on_it.copied()) {
            self.drive(id, |exchange, env| {
                exchange.on_failure(Failure::Broken("it died".into()), env)
            });
            self.hang_up(id);
        }
        self.collect_released();
    }

    pub(super) fn check_deadlines(&mut self) {
        self.calls.ticks_unchecked += 1;
        if self.calls.ticks_unchecked * CHECKED_A_TICK < self.calls.open.len() {
            return;
        }
        self.calls.ticks_unchecked = 0;
        let now = self.instant();
        for id in Vec::from_iter(self.calls.open.iter().copied()) {
            let call = &self.calls.all[id];
            if self.now - call.sample.sent > self.scenario.patience {
                self.drive(id, Exchange::on_client_left);
            } else if call.exchange.as_ref().is_some_and(|exchange| now > exchange.deadline()) {
                self.drive(id, Exchange::on_time);
                if self.drive(id, |exchange, _| exchange.backend().is_some()) == Some(true) {
                    continue;
                }
            } else {
                continue;
            }
            self.calls.queued.retain(|&other| other != id);
            self.hang_up(id);
        }
    }

    /// Goes on with the requests that the queue has let go, as their wakers would.
    pub(super) fn collect_released(&mut self) {
        let mut position = 0;
        while self.calls.queued.len() > self.routers.iter().map(waiting_in).sum()
            && let Some(&id) = self.calls.queued.get(position)
        {
            match self.poll(id) {
                Action::Wait => position += 1,
                action => {
                    self.calls.queued.remove(position);
                    self.act(id, action);
                }
            }
        }
    }

    fn router_of(&self, id: usize) -> &'a Router {
        &self.routers[id % self.routers.len()]
    }

    fn drive<T>(
        &mut self,
        id: usize,
        event: impl FnOnce(&mut Exchange, &mut Env<'_>) -> T,
    ) -> Option<T> {
        let (router, now) = (self.router_of(id), self.instant());
        let exchange = self.calls.all[id].exchange.as_mut()?;
        Some(event(exchange, &mut Env { router, now, rng: &mut self.rng }))
    }

    fn poll(&mut self, id: usize) -> Action {
        self.drive(id, |exchange, env| exchange.poll(env, Waker::noop())).unwrap_or(Action::Done)
    }

    /// Closes the connection to the engine, which cancels its work, and goes on.
    fn hang_up(&mut self, id: usize) {
        if let Some(node) = self.calls.all[id].node.take() {
            self.nodes[node].engine.abort(id as u64);
        }
        self.advance(id);
    }

    pub(super) fn advance(&mut self, id: usize) {
        let action = self.poll(id);
        self.act(id, action);
    }

    fn act(&mut self, id: usize, action: Action) {
        match action {
            Action::Wait => self.calls.queued.push(id),
            Action::Done => self.end(id),
            Action::Send => {
                if let Err(failure) = self.send(id) {
                    self.drive(id, |exchange, env| exchange.on_failure(failure, env));
                    self.advance(id);
                }
            }
        }
    }

    fn send(&mut self, id: usize) -> Result<(), Failure> {
        let call = &mut self.calls.all[id];
        let report = call.exchange.as_ref().map(|exchange| exchange.report());
        let chosen = report.and_then(|report| {
            let attempt = report.attempts.last()?;
            let is_it =
                |node: &super::Node| *node.member.spec.id == *attempt.backend.replica.backend.id;
            Some((self.nodes.iter().position(is_it)?, report.queued + attempt.predicted))
        });
        let (index, predicted) =
            chosen.ok_or_else(|| Failure::Unreachable("it is unknown".into()))?;
        let node = &mut self.nodes[index];
        match node.fault {
            Some(Fault::Dead) => return Err(Failure::Unreachable("connection refused".into())),
            Some(Fault::Refusing(status)) => {
                return Err(Failure::in_band(EngineError {
                    message: "refused".into(),
                    status: Some(status),
                }));
            }
            Some(Fault::Hung) | None => {}
        }
        let (prompt_tokens, blocks) =
            blocks(call.pieces.iter().copied(), node.engine.spec().block_tokens);
        // A continuation reads the text so far as a part of its prompt.
        node.engine.submit(Job {
            id: id as u64,
            blocks,
            prompt_tokens: prompt_tokens + call.delivered,
            output_tokens: call.sample.output_tokens.saturating_sub(call.delivered).max(1),
        });
        (call.node, call.sample.engine) = (Some(index), Some(node.member.spec.id.clone()));
        call.sample.predicted = Some(predicted.0);
        call.sample.prompt_tokens = prompt_tokens;
        self.begin_step(index);
        Ok(())
    }

    fn end(&mut self, id: usize) {
        let outcome = self.drive(id, |exchange, env| {
            let outcome = match exchange.end() {
                Some(End::Served) => Outcome::Ok,
                Some(End::Failed(error)) => error.outcome(),
                Some(End::ClientLeft) | None => Outcome::ClientLeft,
            };
            exchange.finish(outcome, env);
            outcome
        });
        let Call { sample, exchange, pieces, overhead, .. } = &mut self.calls.all[id];
        let overhead = *overhead;
        sample.fate = match outcome {
            None => return,
            Some(Outcome::Ok) => Fate::Served,
            Some(Outcome::Shed | Outcome::NoBackend) => Fate::Shed,
            Some(outcome) => Fate::Lost(outcome.name().into()),
        };
        #[cfg(test)]
        {
            sample.held = exchange.as_ref().map_or(0.0, |exchange| exchange.report().held.0);
        }
        (sample.total, *exchange, *pieces) = (self.now - sample.sent + overhead, None, Vec::new());
        let place = Place { conversation: sample.conversation, turn: sample.turn };
        self.calls.open.remove(&id);
        if let Some((swapper, model)) =
            self.swapper.as_mut().zip(self.scenario.model_of(place.conversation))
        {
            let moves = swapper.ended(model);
            self.carry_out(moves);
        }
        if let Some((pause, next)) = self.script.after(place, self.now) {
            self.schedule(overhead + pause, Event::Send(next));
        }
    }
}

fn waiting_in(router: &Router) -> usize {
    router.queue_depth() + router.held()
}

/// The size of the reply up to this token.
fn text_of(token: Token) -> ByteCount {
    ByteCount((token.count * BYTES_PER_TOKEN) as u64)
}
