//! A request for a pool that is not made of engines. Pingora passes its bytes on as they come.
//!
//! A backend that is out is still tried before a request is refused. Unlike in nginx,
//! `Proxy-Authorization` does not pass, and `TRACE` does. Such a request has no story or span, and
//! is not recorded.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{StatusCode, Version};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType, Result};
use pingora_proxy::Session;

use super::body::{self, BodyError};
use super::client_request::ClientRequest;
use super::forwarding::aborted;
use super::redirect::Prefixes;
use super::request_headers::{self, clients_spelling};
use super::{attempt, pingora as internals};
use crate::access::{self, HeaderEdit, SiteVerdict};
use crate::api::{Problem, encode_path};
use crate::config::{PlainMethod, Settings};
use crate::exchange::Failure;
use crate::gateway::Gateway;
use crate::model::Outcome;
use crate::routing::{Backend, Visit};
use crate::telemetry::PLAIN;

pub(super) struct Plain {
    pub(super) client_request: ClientRequest,
    /// The attempt under way, and its backend's `Host` header.
    visit: Option<(Visit, HeaderValue)>,
    tried: Vec<Arc<Backend>>,
    pub(super) attempts: u32,
    body_bytes: usize,
    /// What the client is told, if it has been told nothing yet.
    pub(super) problem: Option<Problem>,
}

/// Checks what can be before a backend is asked. `client_path` is normalised.
pub(super) async fn admit(
    session: &mut Session,
    client_request: &mut ClientRequest,
    client_path: &str,
) -> Result<(), BodyError> {
    client_request.route = Some(PLAIN);
    if client_request.body.is_some() {
        return Err(Problem::new(
            500,
            "broken_rules",
            "a body that a check has read cannot go to a plain pool",
        )
        .into());
    }
    request_headers::check_path(session.req_header().uri.path(), client_request.pass.path())?;
    client_request.alterations.prefixes =
        Prefixes::between(client_path, client_request.pass.path());
    body::invite(session, size_limit(&client_request.settings)).await.map(drop)
}

fn size_limit(pool: &Settings) -> usize {
    Some(pool.body_size_cap_bytes).filter(|&limit| limit > 0).unwrap_or(usize::MAX)
}

impl Plain {
    pub(super) fn new(client_request: ClientRequest) -> Self {
        Self {
            client_request,
            visit: None,
            tried: Vec::new(),
            attempts: 0,
            body_bytes: 0,
            problem: None,
        }
    }

    /// The last that was asked.
    pub(super) fn backend(&self) -> Option<&Arc<Backend>> {
        self.visit.as_ref().map(|(visit, _)| visit.backend()).or(self.tried.last())
    }

    pub(super) fn begin_attempt(
        &mut self,
        gateway: &Gateway,
        session: &Session,
    ) -> Result<Box<HttpPeer>> {
        let pool = &self.client_request.settings;
        let key = hash_key(pool, &self.client_request, session);
        while let Some(visit) = gateway.router.visit(
            pool,
            &key,
            &self.tried,
            self.client_request.arrived,
            &mut fastrand::Rng::new(),
        ) {
            let Some((mut peer, host)) = gateway.fleet.peer(visit.backend()) else {
                self.tried.push(visit.backend().clone());
                continue;
            };
            attempt::limit_connecting(&mut peer, pool);
            // A WebSocket may be silent in one direction for as long as it likes.
            let silence = Some(pool.first_token_timeout).filter(|_| !session.is_upgrade_req());
            (peer.options.read_timeout, peer.options.write_timeout) =
                (silence, Some(pool.first_token_timeout));
            (self.visit, self.problem) = (Some((visit, host)), None);
            self.attempts += 1;
            return Ok(peer);
        }
        self.problem
            .get_or_insert_with(|| bad_gateway("no backend of its pool can take the request"));
        Err(aborted())
    }

    pub(super) fn address(&self, session: &Session, request: &mut RequestHeader) -> Result<()> {
        let (visit, host) = self.visit.as_ref().ok_or_else(aborted)?;
        // The client has been told to go on already.
        if session.req_header().headers.contains_key(header::EXPECT) {
            request.remove_header(&header::EXPECT);
        }
        address(
            session,
            &self.client_request,
            &self.client_request.pass,
            visit.backend(),
            host,
            request,
        )
    }

    pub(super) fn on_request_body(
        &mut self,
        session: &Session,
        part: Option<&Bytes>,
    ) -> Result<()> {
        let limit = size_limit(&self.client_request.settings);
        self.body_bytes = self.body_bytes.saturating_add(part.map_or(0, Bytes::len));
        if self.body_bytes > limit && !session.was_upgraded() {
            self.problem = Some(body::too_large(limit));
            return Err(aborted());
        }
        Ok(())
    }

    pub(super) fn on_head(
        &self,
        gateway: &Gateway,
        session: &mut Session,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        if response.status == StatusCode::SWITCHING_PROTOCOLS {
            session.set_read_timeout(None);
        } else if response.status.is_informational() {
            return Ok(());
        } else {
            internals::gather_writes(session);
            // HTTP/1.0 has no chunks, so the end of the connection is the end of the body.
            let is_unframed = session.req_header().version == Version::HTTP_10
                && response.remove_header(&header::TRANSFER_ENCODING).is_some();
            if is_unframed || gateway.closing.load(Relaxed) {
                session.set_keepalive(None);
            }
        }
        for name in [header::LOCATION, header::REFRESH] {
            let own =
                response.headers.get(&name).zip(self.backend()).and_then(|(value, backend)| {
                    self.client_request.alterations.prefixes.for_client(
                        &name,
                        value,
                        &backend.member().spec.address,
                    )
                });
            own.map_or(Ok(()), |value| response.insert_header(name, value))?;
        }
        for edit in self.client_request.pass.reply_edits(response.status) {
            match edit.clone() {
                HeaderEdit::Remove(name) => drop(response.remove_header(&name)),
                HeaderEdit::Set(name, value) => response.insert_header(name, value)?,
                HeaderEdit::Add(name, value) => drop(response.append_header(name, value)?),
            }
        }
        Ok(())
    }

    /// Returns whether there may be another attempt.
    pub(super) fn failed_to_connect(&mut self, gateway: &Gateway, error: &Error) -> bool {
        let cause = match attempt::why_unconnected(error) {
            Failure::Unreachable(cause) => {
                self.backend().inspect(|backend| {
                    gateway.router.report_unreachable(backend, &cause, gateway.now())
                });
                cause
            }
            _ => "the gateway is short of connections".into(),
        };
        let problem = bad_gateway(&format!("its backend cannot be reached: {cause}"));
        let status = if *error.etype() == ErrorType::ConnectTimedout { 504 } else { 502 };
        self.problem = Some(Problem { status, ..problem });
        self.try_another(gateway, "unreachable")
    }

    /// The same. As in nginx, what may have had an effect is not sent twice.
    pub(super) fn broke(
        &mut self,
        gateway: &Gateway,
        session: &Session,
        error: &Error,
        reused: bool,
    ) -> bool {
        if *error.esource() != ErrorSource::Upstream {
            return false;
        }
        let is_timeout =
            matches!(error.etype(), ErrorType::ReadTimedout | ErrorType::WriteTimedout);
        self.problem = Some(match is_timeout {
            true => Problem::new(504, "timeout", "its backend did not answer in time"),
            false => bad_gateway("its backend's reply broke off, or is not HTTP"),
        });
        let may_repeat = session.req_header().method.is_idempotent()
            && !has_begun(session)
            && !session.as_ref().retry_buffer_truncated();
        if may_repeat && reused && !is_timeout {
            // The backend closed a pooled connection just as it was taken.
            (self.visit, self.body_bytes) = (None, 0);
            return true;
        }
        may_repeat && self.try_another(gateway, if is_timeout { "timeout" } else { "broken" })
    }

    fn try_another(&mut self, gateway: &Gateway, reason: &'static str) -> bool {
        let Some((visit, _)) = self.visit.take_if(|_| self.client_request.settings.retries) else {
            return false;
        };
        gateway.telemetry.retry(&visit.backend().id, reason);
        self.tried.push(visit.backend().clone());
        self.body_bytes = 0;
        true
    }

    pub(super) fn outcome(&self, status: u16, has_failed: bool) -> Outcome {
        match &self.problem {
            Some(problem) if problem.status == 504 => Outcome::Timeout,
            Some(problem) => Outcome::of_status(problem.status),
            None if has_failed && status != 101 => Outcome::ClientLeft,
            // The backend's own limits are no failure of the gateway's.
            None if status == 429 => Outcome::ClientError,
            None => Outcome::of_status(status),
        }
    }
}

pub(super) fn has_begun(session: &Session) -> bool {
    session.response_written().is_some_and(|it| !it.status.is_informational() || it.status == 101)
}

fn bad_gateway(message: &str) -> Problem {
    Problem::new(502, "bad_gateway", message)
}

/// Empty under a method that hashes nothing.
pub(super) fn hash_key(
    pool: &Settings,
    client_request: &ClientRequest,
    session: &Session,
) -> Vec<u8> {
    match pool.method_if_plain() {
        PlainMethod::Sticky | PlainMethod::Hash => {
            client_request.rendered_key(pool, session).unwrap_or_default()
        }
        PlainMethod::IpHash => client_request.address_key(),
        _ => Vec::new(),
    }
}

/// Turns a copy of the client's header into the backend's. As nginx, it adds only what it is told to.
pub(super) fn address(
    session: &Session,
    client_request: &ClientRequest,
    pass: &SiteVerdict,
    backend: &Backend,
    host: &HeaderValue,
    request: &mut RequestHeader,
) -> Result<()> {
    let (client, member) = (session.req_header(), backend.member());
    let path = clients_spelling(client.uri.path(), pass.path())
        .map_or_else(|| encode_path(pass.path()), Into::into);
    let query = pass.query().or(client.uri.query().map(Into::into));
    request_headers::set_target(request, &member.spec.address.base_path, &path, query.as_deref())?;
    request.insert_header(header::HOST, host)?;
    if client.version == Version::HTTP_2 {
        request_headers::join_cookies(request)?;
    }
    if pass.sets_headers(&client_request.site) || !member.spec.set_headers.is_empty() {
        let variables = client_request.variables(session, host.to_str().unwrap_or_default());
        let edits = pass.request_edits(&client_request.site, &variables).into_iter();
        request_headers::apply(
            request,
            edits.chain(access::backend_edits(&member.spec, &variables)),
        )?;
    }
    Ok(())
}
