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

use super::body::{BodyError, BodyRoom, read_body};
use super::body_intake::{AdmittedBody, Alterations, BodyIntake};
use super::client_request::ClientRequest;
use super::encoding::decode;
use super::forwarding::Forwarding;
use super::pingora::{ReplySource, StandIn, flush};
use super::plain::{self, Plain};
use super::redirect::Prefixes;
use super::{clearance, limits, reply_headers, request_headers};
use crate::access::{self, GateDecision};
use crate::api::{Allowance, Envelope, Problem, Route, normalise_path};
use crate::clients::Meter;
use crate::config::{Passthrough, Priority, StrategyName};
use crate::engines::Nature;
use crate::exchange::AdmittedRequest;
use crate::gateway::Gateway;
use crate::intake::{Admitted, Permissions, RequestPath};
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
    pub(super) client_request: ClientRequest,
    pub(super) outcome: Outcome,
    pub(super) cause: Option<String>,
    /// What its story says in place of `cause`.
    pub(super) detail: Option<String>,
}

enum Reception {
    Answer(Response<Bytes>),
    /// With the normalised path that the backend is asked for.
    Forward(String, Box<AdmittedRequest>),
    Plain,
}

/// A reply that is ready whole.
struct OwnReply {
    writes: Mutex<VecDeque<HttpTask>>,
    closes_connection: bool,
}

impl ReplySource for OwnReply {
    fn next_write(&self) -> Option<HttpTask> {
        self.writes.lock().pop_front()
    }

    fn closes_connection(&self) -> bool {
        self.closes_connection
    }
}

pub(super) async fn receive(gateway: &Arc<Gateway>, session: &mut Session) -> Received {
    let judged_at = gateway.rights_changes.load(SeqCst);
    let mut client_request = ClientRequest::new(gateway, session);
    session.set_read_timeout(None);
    let intake = judge(gateway, session, &mut client_request).await;
    if let Some(tracing) = gateway
        .telemetry
        .tracing
        .as_ref()
        .filter(|_| client_request.route.is_some_and(|it| it != PLAIN))
    {
        let is_tls = session.digest().is_some_and(|digest| digest.ssl_digest.is_some());
        let span = tracing.begin(
            &session.req_header().headers,
            is_tls,
            gateway.system_time(client_request.arrived),
        );
        client_request.span = Some(Box::new(span));
    }
    session.set_read_timeout(Some(client_request.settings.client_timeout));
    session.set_write_timeout(Some(client_request.settings.client_timeout));
    let allowances = client_request
        .pass
        .identity
        .accounts()
        .filter_map(|it| gateway.clients.limits.allowance(it, gateway.now()));
    client_request.allowance = allowances.reduce(Allowance::tighter);
    let detail =
        if let Err(BodyError::Refused(it)) = &intake { it.detail().map(Into::into) } else { None };
    let is_limited = matches!(&intake, Err(BodyError::Refused(problem)) if problem.is_limit());
    let (response, cause) = match intake {
        Ok(Reception::Plain) => return Received::Plain(Box::new(Plain::new(client_request))),
        Ok(Reception::Forward(path, admitted)) => {
            let forwarding = Forwarding::new(gateway, client_request, path, *admitted, judged_at);
            StandIn::install(session, forwarding.clone());
            return Received::Forwarded(forwarding);
        }
        Ok(Reception::Answer(response)) => (Some(response), None),
        Err(BodyError::Refused(problem)) => {
            (Some(problem.response(client_request.envelope)), Some(problem.cause()))
        }
        Err(BodyError::ClientLeft) => (None, None),
    };
    let outcome = match response.as_ref().map(|response| response.status().as_u16()) {
        Some(status)
            if is_limited || (status == 429 && client_request.pass.identity.client.is_some()) =>
        {
            Outcome::Limited
        }
        Some(status) => Outcome::of_status(status),
        None => Outcome::ClientLeft,
    };
    answer(gateway, session, &client_request, response).await;
    Received::Answered(Box::new(Answered { client_request, outcome, cause, detail }))
}

/// Writes a whole reply, or with `None` leaves the connection to be closed without one.
pub(super) async fn answer(
    gateway: &Gateway,
    session: &mut Session,
    client_request: &ClientRequest,
    response: Option<Response<Bytes>>,
) {
    let mut writes = VecDeque::new();
    if let Some((head, body)) = response.map(Response::into_parts)
        && let Ok(header) = reply_headers::own(head, body.len(), client_request)
    {
        let body = Some(body).filter(|_| !client_request.is_head_request);
        writes.extend([
            HttpTask::Header(Box::new(header), false),
            HttpTask::Body(body, false),
            HttpTask::Done,
        ]);
    }
    let lingers = !writes.is_empty() && !session.is_body_done();
    if lingers {
        session
            .set_read_timeout(Some(LINGER_IN_SILENCE.min(client_request.settings.client_timeout)));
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
    client_request: &mut ClientRequest,
) -> Result<Reception, BodyError> {
    let uri = session.req_header().uri.clone();
    let path = normalise_path(uri.path())
        .ok_or_else(|| Problem::new(400, "invalid_path", "the path cannot be decoded"))?;
    client_request.envelope = Envelope::of_path(&path);
    let decision =
        clearance::decide(gateway, session, client_request, &path, admin::owns(&path)).await?;
    let has_pool =
        client_request.pass.pool.take().map(|pool| client_request.settings = pool).is_some();
    match decision {
        GateDecision::Serve if client_request.pass.nature == Nature::Plain => {
            plain::admit(session, client_request, &path).await.map(|()| Reception::Plain)
        }
        GateDecision::Serve => serve(gateway, session, client_request, &path).await,
        GateDecision::Challenge(file) => {
            client_request.route = Some("rule");
            Ok(Reception::Answer(Box::pin(clearance::challenge(file)).await?))
        }
        GateDecision::Answer(response) => {
            client_request.route = Some("rule");
            Ok(Reception::Answer(response))
        }
        GateDecision::Refuse(problem) => Err(problem.into()),
        GateDecision::Close => Err(BodyError::ClientLeft),
        GateDecision::OwnRoute => {
            client_request.route = None;
            let body = match access::presents_key(
                &session.req_header().headers,
                &client_request.settings.admin_key,
            ) {
                true => read_decoded(session, client_request, gateway).await?,
                false => Bytes::new(),
            };
            let pool = has_pool.then_some(&*client_request.settings);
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
    client_request: &mut ClientRequest,
    client_path: &str,
) -> Result<Reception, BodyError> {
    let (settings, method) = (client_request.settings.clone(), session.req_header().method.clone());
    let request_path =
        RequestPath::of(client_request.permissions(gateway), &method, client_request.pass.path())?;
    client_request.envelope = Envelope::of_path(&request_path.path);
    if method == Method::GET
        && request_path.path == catalog::USAGE
        && client_request.pass.identity.client.is_some()
    {
        client_request.route = Some("catalog");
        return Ok(Reception::Answer(
            Box::pin(catalog::usage(gateway, &client_request.pass.identity)).await?,
        ));
    }
    // The front page of what may be a web app is its own.
    let may_be_a_page = client_request.pass.nature == Nature::Unknown && request_path.path == "/";
    if is_for_catalog(session.req_header(), &request_path, client_request.permissions(gateway))
        && !may_be_a_page
    {
        client_request.route = Some("catalog");
        let body = read_decoded(session, client_request, gateway).await?;
        let answer = catalog::answer(
            gateway,
            client_request.permissions(gateway),
            session.req_header(),
            &request_path.path,
            body,
        );
        return Ok(Reception::Answer(Box::pin(answer).await));
    }
    request_path.check(client_request.permissions(gateway), &method)?;
    client_request.route = Some(if let Route::Inference(api) = request_path.route {
        api.label()
    } else {
        "passthrough"
    });
    let priority =
        client_request.permissions(gateway).sender(&session.req_header().headers)?.priority;
    let permits = limits::admit(gateway, &client_request.pass.identity).await?;
    let room = BodyRoom::new(&gateway.memory, &settings, priority);
    let body = match client_request.body.take() {
        Some(body) => body,
        None => read_body(session, room).await?,
    };
    // Intake must see the query string that the backend gets.
    let own_query = client_request.pass.query().map(Cow::into_owned);
    let changed =
        own_query.as_ref().map(|query| with_query(session.req_header(), query)).transpose()?;
    let head = changed.as_deref().unwrap_or(session.req_header());
    let (permissions, forbids_translation) =
        (client_request.permissions(gateway), client_request.pass.forbids_translation);
    let preparation = BodyIntake {
        gateway,
        permissions,
        room,
        head,
        request_path: &request_path,
        forbids_translation,
    };
    let AdmittedBody { mut admitted, body, is_decoded } = preparation.take_in(body).await?;
    let (query, key_use) = (admitted.query.take().or(own_query), admitted.key_use);
    let Admitted { pool, inference, path, .. } = &admitted;
    request_headers::check_path(head.uri.path(), path)?;
    let prefixes = Prefixes::between(client_path, path);
    client_request.alterations = Alterations { is_decoded, query, key_use, prefixes };
    if let Some(inference) = inference.as_ref().filter(|_| request_path.only.is_none())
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
    if let Err(problem) =
        limits::reserve(gateway, &client_request.pass.identity, &mut meter, price).await
    {
        meter.withdraw();
        return Err(problem.into());
    }
    admitted.request.id = client_request.request_id.clone();
    admitted.request.hash_key = hash_key(client_request, session);
    let (path, body) = (admitted.path.clone(), gateway.memory.keep(body));
    Ok(Reception::Forward(path, Box::new(admitted.into_request(settings, method, body, meter))))
}

fn with_query(head: &Parts, query: &str) -> Result<Box<Parts>, Problem> {
    let uri = format!("{}?{query}", head.uri.path()).try_into();
    let mut head = Box::new(head.clone());
    head.uri =
        uri.map_err(|_| Problem::new(400, "invalid_path", "the query string cannot be sent"))?;
    Ok(head)
}

fn is_for_catalog(
    request: &Parts,
    request_path: &RequestPath,
    permissions: Permissions<'_>,
) -> bool {
    // A browser gets the engine's own page, such as llama.cpp's chat.
    let wants_page = || {
        let accepted = request.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok());
        permissions.passthrough() != Passthrough::Off
            && accepted.is_some_and(|kinds| kinds.contains("text/html"))
    };
    request_path.only.is_none()
        && catalog::owns(&request.method, &request_path.path)
        && !(request_path.path == "/" && wants_page())
}

/// The body of a request that the gateway answers itself.
async fn read_decoded(
    session: &mut Session,
    client_request: &ClientRequest,
    gateway: &Gateway,
) -> Result<Bytes, BodyError> {
    let room = BodyRoom::new(&gateway.memory, &client_request.settings, Priority::Interactive);
    let body = match &client_request.body {
        Some(body) => body.clone(),
        None => read_body(session, room).await?,
    };
    let decoded = decode(&session.req_header().headers, &body, room).await;
    Ok(decoded.map_err(Problem::from)?.unwrap_or(body))
}

fn hash_key(client_request: &ClientRequest, session: &Session) -> Option<Vec<u8>> {
    match client_request.settings.strategy {
        StrategyName::Sticky | StrategyName::Hash => {
            client_request.rendered_key(&client_request.settings, session)
        }
        StrategyName::IpHash => Some(client_request.address_key()),
        _ => None,
    }
}
