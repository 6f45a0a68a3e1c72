//! A request's way in: who may ask, what it asks for, and whether the gateway answers it itself.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::request::Parts;
use http::{Method, Response};
use parking_lot::Mutex;
use pingora::protocols::http::HttpTask;
use pingora_proxy::Session;

use super::body::{Room, Unread, read_body};
use super::caller::Caller;
use super::encoding::decode;
use super::forwarding::Forwarding;
use super::pingora::{Feed, StandIn, flush};
use super::plain::{self, Plain};
use super::preparation::{Alterations, Preparation, Ready};
use super::redirect::Prefixes;
use super::{clearance, limits, reply_headers, request_headers};
use crate::access::{self, GateDecision};
use crate::api::{Allowance, Envelope, Problem, Route, normalise_path};
use crate::clients::Meter;
use crate::config::{Passthrough, Priority, StrategyName};
use crate::engines::Nature;
use crate::exchange::Incoming;
use crate::gateway::Gateway;
use crate::intake::{Admitted, Asker, Passage};
use crate::model::Outcome;
use crate::telemetry::PLAIN;
use crate::{admin, catalog};

/// Closing on unread bytes resets the connection, and a client that is still sending would never
/// see why it was refused. So they are read first, for this long in all and this long between two
/// reads. These are nginx's `lingering_time` and `lingering_timeout`.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_IN_SILENCE: Duration = Duration::from_secs(5);

pub(super) enum Received {
    Answered(Box<Answered>),
    Forwarded(Arc<Forwarding>),
    Plain(Box<Plain>),
}

/// A request that the gateway has answered itself.
pub(super) struct Answered {
    pub(super) caller: Caller,
    pub(super) outcome: Outcome,
    pub(super) cause: Option<String>,
    /// What its story says in place of `cause`.
    pub(super) detail: Option<String>,
}

enum Reception {
    Answer(Response<Bytes>),
    /// With the normalised path that the backend is asked for.
    Forward(String, Box<Incoming>),
    Plain,
}

/// A reply that is ready whole.
struct OwnReply {
    writes: Mutex<VecDeque<HttpTask>>,
    closes_connection: bool,
}

impl Feed for OwnReply {
    fn next_write(&self) -> Option<HttpTask> {
        self.writes.lock().pop_front()
    }

    fn closes_connection(&self) -> bool {
        self.closes_connection
    }
}

pub(super) async fn receive(gateway: &Arc<Gateway>, session: &mut Session) -> Received {
    let judged_at = gateway.rights_changes.load(SeqCst);
    let mut caller = Caller::new(gateway, session);
    session.set_read_timeout(None);
    let intake = judge(gateway, session, &mut caller).await;
    if let Some(tracing) =
        gateway.telemetry.tracing.as_ref().filter(|_| caller.route.is_some_and(|it| it != PLAIN))
    {
        let is_tls = session.digest().is_some_and(|digest| digest.ssl_digest.is_some());
        let span = tracing.begin(
            &session.req_header().headers,
            is_tls,
            gateway.system_time(caller.arrived),
        );
        caller.span = Some(Box::new(span));
    }
    session.set_read_timeout(Some(caller.settings.client_timeout));
    session.set_write_timeout(Some(caller.settings.client_timeout));
    let allowances = caller
        .pass
        .identity
        .accounts()
        .filter_map(|it| gateway.clients.limits.allowance(it, gateway.now()));
    caller.allowance = allowances.reduce(Allowance::tighter);
    let detail =
        if let Err(Unread::Refused(it)) = &intake { it.detail().map(Into::into) } else { None };
    let is_limited = matches!(&intake, Err(Unread::Refused(problem)) if problem.is_limit());
    let (response, cause) = match intake {
        Ok(Reception::Plain) => return Received::Plain(Box::new(Plain::new(caller))),
        Ok(Reception::Forward(path, incoming)) => {
            let forwarding = Forwarding::new(gateway, caller, path, *incoming, judged_at);
            StandIn::install(session, forwarding.clone());
            return Received::Forwarded(forwarding);
        }
        Ok(Reception::Answer(response)) => (Some(response), None),
        Err(Unread::Refused(problem)) => {
            (Some(problem.response(caller.envelope)), Some(problem.cause()))
        }
        Err(Unread::ClientLeft) => (None, None),
    };
    let outcome = match response.as_ref().map(|response| response.status().as_u16()) {
        Some(status) if is_limited || (status == 429 && caller.pass.identity.client.is_some()) => {
            Outcome::Limited
        }
        Some(status) => Outcome::of_status(status),
        None => Outcome::ClientLeft,
    };
    answer(gateway, session, &caller, response).await;
    Received::Answered(Box::new(Answered { caller, outcome, cause, detail }))
}

/// Writes a whole reply, or with `None` leaves the connection to be closed without one.
pub(super) async fn answer(
    gateway: &Gateway,
    session: &mut Session,
    caller: &Caller,
    response: Option<Response<Bytes>>,
) {
    let mut writes = VecDeque::new();
    if let Some((head, body)) = response.map(Response::into_parts)
        && let Ok(header) = reply_headers::own(head, body.len(), caller)
    {
        let body = Some(body).filter(|_| !caller.is_head_request);
        writes.extend([
            HttpTask::Header(Box::new(header), false),
            HttpTask::Body(body, false),
            HttpTask::Done,
        ]);
    }
    let lingers = !writes.is_empty() && !session.is_body_done();
    if lingers {
        session.set_read_timeout(Some(LINGER_IN_SILENCE.min(caller.settings.client_timeout)));
    }
    let closes_connection = gateway.closing.load(Relaxed);
    StandIn::install(session, Arc::new(OwnReply { writes: Mutex::new(writes), closes_connection }));
    if flush(session).await.is_ok() && lingers {
        let _ = tokio::time::timeout(LINGER, session.drain_request_body()).await;
    }
}

async fn judge(
    gateway: &Arc<Gateway>,
    session: &mut Session,
    caller: &mut Caller,
) -> Result<Reception, Unread> {
    let uri = session.req_header().uri.clone();
    let path = normalise_path(uri.path())
        .ok_or_else(|| Problem::new(400, "invalid_path", "the path cannot be decoded"))?;
    caller.envelope = Envelope::of_path(&path);
    let decision = clearance::decide(gateway, session, caller, &path, admin::owns(&path)).await?;
    let has_pool = caller.pass.pool.take().map(|pool| caller.settings = pool).is_some();
    match decision {
        GateDecision::Serve if caller.pass.nature == Nature::Plain => {
            plain::admit(session, caller, &path).await.map(|()| Reception::Plain)
        }
        GateDecision::Serve => serve(gateway, session, caller, &path).await,
        GateDecision::Challenge(file) => {
            caller.route = Some("rule");
            Ok(Reception::Answer(Box::pin(clearance::challenge(file)).await?))
        }
        GateDecision::Answer(response) => {
            caller.route = Some("rule");
            Ok(Reception::Answer(response))
        }
        GateDecision::Refuse(problem) => Err(problem.into()),
        GateDecision::Close => Err(Unread::ClientLeft),
        GateDecision::OwnRoute => {
            caller.route = None;
            let body = match access::presents_key(
                &session.req_header().headers,
                &caller.settings.admin_key,
            ) {
                true => read_decoded(session, caller, gateway).await?,
                false => Bytes::new(),
            };
            let pool = has_pool.then_some(&*caller.settings);
            let answer =
                admin::answer(gateway, admin::Port::Data, session.req_header(), &path, pool, body);
            Ok(Reception::Answer(Box::pin(answer).await))
        }
    }
}

/// For a request that the access rules have let in. `client_path` is normalised.
async fn serve(
    gateway: &Arc<Gateway>,
    session: &mut Session,
    caller: &mut Caller,
    client_path: &str,
) -> Result<Reception, Unread> {
    let (settings, method) = (caller.settings.clone(), session.req_header().method.clone());
    let passage = Passage::of(caller.asker(gateway), &method, caller.pass.path())?;
    caller.envelope = Envelope::of_path(&passage.path);
    if method == Method::GET
        && passage.path == catalog::USAGE
        && caller.pass.identity.client.is_some()
    {
        caller.route = Some("catalog");
        return Ok(Reception::Answer(
            Box::pin(catalog::usage(gateway, &caller.pass.identity)).await?,
        ));
    }
    // The front page of what may be a web app is its own.
    let may_be_a_page = caller.pass.nature == Nature::Unknown && passage.path == "/";
    if is_for_catalog(session.req_header(), &passage, caller.asker(gateway)) && !may_be_a_page {
        caller.route = Some("catalog");
        let body = read_decoded(session, caller, gateway).await?;
        let answer = catalog::answer(
            gateway,
            caller.asker(gateway),
            session.req_header(),
            &passage.path,
            body,
        );
        return Ok(Reception::Answer(Box::pin(answer).await));
    }
    passage.check(caller.asker(gateway), &method)?;
    caller.route =
        Some(if let Route::Inference(api) = passage.route { api.label() } else { "passthrough" });
    let priority = caller.asker(gateway).sender(&session.req_header().headers)?.priority;
    let permits = limits::admit(gateway, &caller.pass.identity).await?;
    let room = Room::new(&gateway.memory, &settings, priority);
    let body = match caller.body.take() {
        Some(body) => body,
        None => read_body(session, room).await?,
    };
    // Intake must see the query string that the backend gets.
    let own_query = caller.pass.query().map(Cow::into_owned);
    let changed =
        own_query.as_ref().map(|query| with_query(session.req_header(), query)).transpose()?;
    let head = changed.as_deref().unwrap_or(session.req_header());
    let (asker, forbids_translation) = (caller.asker(gateway), caller.pass.forbids_translation);
    let preparation =
        Preparation { gateway, asker, room, head, passage: &passage, forbids_translation };
    let Ready { mut admitted, body, is_decoded } = preparation.take_in(body).await?;
    let (query, key_use) = (admitted.query.take().or(own_query), admitted.key_use);
    let Admitted { pool, inference, path, .. } = &admitted;
    request_headers::check_path(head.uri.path(), path)?;
    let prefixes = Prefixes::between(client_path, path);
    caller.alterations = Alterations { is_decoded, query, key_use, prefixes };
    if let Some(inference) = inference.as_ref().filter(|_| passage.only.is_none())
        && inference.api.is_load_order(inference.scan.has_prompt)
    {
        let model = inference.scan.model.as_deref().unwrap_or(&pool.name);
        let wanted = (pool, admitted.request.priority());
        if let Some(response) =
            Box::pin(catalog::residency(gateway, inference.api, wanted, model, &body)).await
        {
            return Ok(Reception::Answer(response));
        }
    }
    let mut meter = Meter::new(permits, admitted.expectation);
    let price = || settings.highest_price(&pool.name);
    if let Err(problem) = limits::reserve(gateway, &caller.pass.identity, &mut meter, price).await {
        meter.withdraw();
        return Err(problem.into());
    }
    admitted.request.id = caller.request_id.clone();
    admitted.request.hash_key = hash_key(caller, session);
    let (path, body) = (admitted.path.clone(), gateway.memory.keep(body));
    Ok(Reception::Forward(path, Box::new(admitted.into_incoming(settings, method, body, meter))))
}

fn with_query(head: &Parts, query: &str) -> Result<Box<Parts>, Problem> {
    let uri = format!("{}?{query}", head.uri.path()).try_into();
    let mut head = Box::new(head.clone());
    head.uri =
        uri.map_err(|_| Problem::new(400, "invalid_path", "the query string cannot be sent"))?;
    Ok(head)
}

fn is_for_catalog(request: &Parts, passage: &Passage, asker: Asker<'_>) -> bool {
    // A browser gets the engine's own page, such as llama.cpp's chat.
    let wants_page = || {
        let accepted = request.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok());
        asker.passthrough() != Passthrough::Off
            && accepted.is_some_and(|kinds| kinds.contains("text/html"))
    };
    passage.only.is_none()
        && catalog::owns(&request.method, &passage.path)
        && !(passage.path == "/" && wants_page())
}

/// The body of a request that the gateway answers itself.
async fn read_decoded(
    session: &mut Session,
    caller: &Caller,
    gateway: &Gateway,
) -> Result<Bytes, Unread> {
    let room = Room::new(&gateway.memory, &caller.settings, Priority::Interactive);
    let body = match &caller.body {
        Some(body) => body.clone(),
        None => read_body(session, room).await?,
    };
    let decoded = decode(&session.req_header().headers, &body, room).await;
    Ok(decoded.map_err(Problem::from)?.unwrap_or(body))
}

fn hash_key(caller: &Caller, session: &Session) -> Option<Vec<u8>> {
    match caller.settings.strategy {
        StrategyName::Sticky | StrategyName::Hash => caller.rendered_key(&caller.settings, session),
        StrategyName::IpHash => Some(caller.address_key()),
        _ => None,
    }
}
