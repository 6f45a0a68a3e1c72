//! A request on its way through a backend: its exchange, with the clock and the lock that let both
//! the hooks and the stand-in for the client's session drive it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::BoxFuture;
use http::HeaderValue;
use parking_lot::Mutex;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::HttpTask;
use pingora::{Error, ErrorType, Result};
use pingora_proxy::Session;

use super::client_request::ClientRequest;
use super::pingora::ReplySource;
use super::request_headers::{self, Addressing};
use super::{booking, reply_headers, retelling};
use crate::api::Outgoing;
use crate::exchange::{AdmittedRequest, Env, Flow, HttpExchange, Payload, Write};
use crate::gateway::{Gateway, WatchKey, Watchable};
use crate::intake::{self, Permissions};
use crate::journal::{RequestUnderWay, StoryFacts};
use crate::memory::Charge;
use crate::model::Instant;

pub(super) struct Forwarding {
    pub(super) gateway: Arc<Gateway>,
    pub(super) client_request: ClientRequest,
    /// Normalised.
    path: String,
    /// Only the request's own task changes it.
    state: Mutex<ForwardingState>,
    watch_key: WatchKey,
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.gateway.watched.remove(self.watch_key);
    }
}

impl Watchable for Forwarding {
    fn glance(&self) -> Option<RequestUnderWay> {
        let state = self.state.lock();
        let exchange = state.exchange.exchange();
        Some(RequestUnderWay {
            glance: exchange.glance(self.gateway.now())?,
            id: self.client_request.request_id.clone(),
            arrived: self.client_request.arrived_unix_ms as u64,
            model: exchange.query().pool.name.clone(),
            backend: exchange.backend().map(|it| it.replica.backend.id.clone()),
        })
    }

    fn facts(&self) -> StoryFacts {
        retelling::so_far(
            &self.client_request,
            self.state.lock().exchange.exchange(),
            self.gateway.now(),
        )
    }
}

struct ForwardingState {
    exchange: HttpExchange,
    rng: Rng,
    /// What the attempt under way has yet to send.
    payload: Option<Payload>,
    /// The `Host` header of its backend.
    host: Option<HeaderValue>,
    /// The last that a backend sent, until the client is to have it.
    backend_head: Option<ResponseHeader>,
    ready: VecDeque<HttpTask>,
    /// A new id's owner, or tokens of a quota, must be safe before the client has them.
    commits: Vec<BoxFuture<'static, ()>>,
    /// The gateway's count of changes to rights, when the client's were last judged.
    judged_at: u64,
}

impl Forwarding {
    pub(super) fn new(
        gateway: &Arc<Gateway>,
        client_request: ClientRequest,
        path: String,
        admitted: AdmittedRequest,
        judged_at: u64,
    ) -> Arc<Self> {
        let mut rng = Rng::new();
        let env = Env { router: &gateway.router, now: gateway.now(), rng: &mut rng };
        let exchange = HttpExchange::new(admitted, &env);
        let state = ForwardingState {
            exchange,
            rng,
            payload: None,
            host: None,
            backend_head: None,
            ready: VecDeque::new(),
            commits: Vec::new(),
            judged_at,
        };
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (watch_key, state) = (gateway.watched.add(this.clone()), Mutex::new(state));
            Self { gateway: gateway.clone(), client_request, path, state, watch_key }
        })
    }

    /// Hands the exchange an event, and makes ready what it then has for the client.
    pub(super) fn drive<T>(&self, event: impl FnOnce(&mut HttpExchange, &mut Env<'_>) -> T) -> T {
        self.drive_with(&mut self.state.lock(), |state, env| event(state.exchange, env))
    }

    /// Judges the request again if the settings or the keys have changed, unless its reply has begun.
    pub(super) fn review(&self, session: &Session) {
        let (changes, state) = (self.gateway.rights_changes.load(SeqCst), &mut *self.state.lock());
        if changes == state.judged_at || !state.exchange.has_delivered_nothing() {
            return;
        }
        let settings = self.gateway.settings();
        let who = self.client_request.identify_again(&self.gateway, session, &settings);
        let router = &self.gateway.router;
        let own = &self.client_request.settings;
        // Of a pool that is gone, its own settings still say what a model's name means.
        let pool = settings.pool(own.upstream.id).unwrap_or(own);
        let permissions = who.as_ref().map(|it| Permissions::new(router, pool, it));
        self.drive_with(state, |parts, env| {
            intake::review(parts.exchange, permissions.map_err(Clone::clone), env)
        });
        state.judged_at = changes;
    }

    pub(super) fn has_writes(&self) -> bool {
        !self.state.lock().ready.is_empty()
    }

    /// For what needs no time, and gives the client nothing.
    pub(super) fn with_exchange<T>(&self, act: impl FnOnce(&mut HttpExchange) -> T) -> T {
        act(&mut self.state.lock().exchange)
    }

    /// `room` was set aside for writing `outgoing`.
    pub(super) fn on_sending(&self, outgoing: Outgoing, room: Charge, host: HeaderValue) {
        let state = &mut *self.state.lock();
        (state.payload, state.host) = (Some(state.exchange.on_sending(outgoing, room)), Some(host));
    }

    /// Whether the attempt's body was never handed to Pingora.
    pub(super) fn has_unsent_body(&self) -> bool {
        self.state.lock().payload.as_ref().is_some_and(|payload| !payload.body.is_empty())
    }

    pub(super) fn take_body(&self) -> Option<Bytes> {
        let mut state = self.state.lock();
        let body = Some(state.payload.take()?.body).filter(|body| !body.is_empty())?;
        state.exchange.on_body_sent(self.gateway.now());
        Some(body)
    }

    /// Turns the client's header into the backend's.
    pub(super) fn address(&self, session: &Session, request: &mut RequestHeader) -> Result<()> {
        let state = self.state.lock();
        let (Some(backend), Some(payload), Some(host)) =
            (state.exchange.exchange().backend(), &state.payload, &state.host)
        else {
            return Err(aborted());
        };
        let addressing = Addressing {
            client_request: &self.client_request,
            path: &self.path,
            api: state.exchange.inference().map(|inference| inference.api),
            backend,
            host,
            is_fallback: state.exchange.exchange().query().tried.is_fallback,
            payload,
        };
        request_headers::address(&addressing, session, request)?;
        let attempts = &state.exchange.exchange().report().attempts;
        if let Some((span, attempt)) = self.client_request.span.as_ref().zip(attempts.last())
            && !backend.is_paid
        {
            let headers =
                span.headers(attempts.len() - 1, self.gateway.system_time(attempt.sent_at));
            for (name, value) in headers {
                request.remove_header(&name);
                if !value.is_empty() {
                    request.insert_header(name, value)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn on_head(&self, response: &mut ResponseHeader) -> Result<()> {
        let status = response.status;
        if status.is_informational() && status != 101 {
            return Ok(());
        }
        // Pingora looks only at the status of what is left here, and the stand-in drops it.
        let head = std::mem::replace(response, ResponseHeader::build_no_case(status, Some(0))?);
        let flow = self.drive_with(&mut self.state.lock(), |state, env| {
            state.exchange.on_head(state.backend_head.insert(head), env)
        });
        proceed(flow)
    }

    pub(super) fn on_chunk(&self, chunk: Bytes, end: bool) -> Result<()> {
        proceed(self.drive(|exchange, env| exchange.on_chunk(chunk, end, env)))
    }

    fn drive_with<T>(
        &self,
        state: &mut ForwardingState,
        event: impl FnOnce(ForwardingParts<'_>, &mut Env<'_>) -> T,
    ) -> T {
        let ForwardingState { exchange, rng, backend_head, ready, commits, .. } = state;
        let now = self.gateway.now();
        let result = event(
            ForwardingParts { exchange, backend_head },
            &mut Env { router: &self.gateway.router, now, rng },
        );
        let env = Env { router: &self.gateway.router, now, rng };
        booking::keep_facts(&self.gateway, &self.client_request, exchange, &env, commits);
        if let Some(news) = exchange.take_news() {
            log::info!("{news}");
        }
        while let Some(write) = exchange.next_write() {
            ready.push_back(match write {
                Write::Body(bytes) => HttpTask::Body(Some(bytes), false),
                Write::End => HttpTask::Done,
                Write::Head(head) => {
                    match reply_headers::forwarded(
                        head,
                        backend_head.take(),
                        &self.client_request,
                        exchange,
                        now,
                    ) {
                        Ok(header) => HttpTask::Header(Box::new(header), false),
                        Err(error) => HttpTask::Failed(error),
                    }
                }
            });
        }
        result
    }
}

/// What an event may change.
struct ForwardingParts<'a> {
    exchange: &'a mut HttpExchange,
    backend_head: &'a mut Option<ResponseHeader>,
}

impl ReplySource for Forwarding {
    fn next_write(&self) -> Option<HttpTask> {
        self.state.lock().ready.pop_front()
    }

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        let commits = &mut self.state.lock().commits;
        while let Some(commit) = commits.last_mut() {
            ready!(commit.as_mut().poll(context));
            commits.pop();
        }
        Poll::Ready(())
    }

    fn closes_connection(&self) -> bool {
        self.gateway.closing.load(Relaxed)
    }

    fn deadline(&self) -> Option<tokio::time::Instant> {
        let deadline =
            Some(self.state.lock().exchange.deadline()).filter(|&at| at < Instant::NEVER)?;
        Some(self.gateway.clock.real(deadline)?.into())
    }

    fn on_time(&self) -> Result<()> {
        proceed(self.drive(HttpExchange::on_time))
    }

    fn on_slow_client(&self, waited: Duration) {
        self.state.lock().exchange.on_slow_client(waited.into());
    }

    fn on_client_left(&self) {
        self.drive(HttpExchange::on_client_left);
        let mut state = self.state.lock();
        if !std::mem::take(&mut state.ready).is_empty() {
            state.exchange.on_writes_lost();
        }
    }

    fn on_write_failed(&self) {
        self.state.lock().exchange.on_writes_lost();
    }
}

/// Makes Pingora close the backend's connection. The exchange knows why already.
pub(super) fn aborted() -> Box<Error> {
    Error::new(ErrorType::Custom("the attempt was ended by dio"))
}

fn proceed(flow: Flow) -> Result<()> {
    match flow {
        Flow::Continue => Ok(()),
        Flow::Abort => Err(aborted()),
    }
}
