//! The Pingora hooks. Each one translates an event for the request's exchange, and applies what
//! comes back. What the client gets is written by a stand-in for its session; see [`pingora`].
//! A request for a [`plain`] pool has neither.

mod arrival;
mod attempt;
mod body;
mod body_intake;
mod booking;
mod clearance;
mod client_request;
mod encoding;
mod forwarding;
mod handshake;
mod inner_request;
mod limits;
mod pingora;
mod plain;
mod record;
mod redirect;
mod reply_headers;
mod request_headers;
mod retelling;
mod spelling;

use std::sync::Arc;
use std::time::Duration;

use ::pingora::apps::HttpServerOptions;
use ::pingora::http::{RequestHeader, ResponseHeader};
use ::pingora::modules::http::HttpModules;
use ::pingora::server::configuration::ServerConf;
use ::pingora::upstreams::peer::HttpPeer;
use ::pingora::{Error, ErrorType, Result};
use async_trait::async_trait;
use bytes::Bytes;
use pingora_proxy::{FailToProxy, HttpProxy, ProxyHttp, ProxyWarnLogContext, Session};

use self::arrival::Received;
use self::forwarding::Forwarding;
pub(crate) use self::handshake::HandshakeKeeper;
pub(crate) use self::pingora::{ConnectionLimits, DetachedSocket, serve_connection};
use self::plain::Plain;
use crate::exchange::HttpExchange;
use crate::gateway::{Gateway, OpenRequest};

const H2_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Proxy {
    gateway: Arc<Gateway>,
}

/// One request, between hooks.
pub(crate) struct Context {
    /// `None` until `request_filter` has run, and after `logging`.
    received: Option<Received>,
    _open: OpenRequest,
}

/// A request that is cut off by the end of the process is booked all the same.
impl Drop for Context {
    fn drop(&mut self) {
        if let Some(Received::Forwarded(forwarding)) = &self.received {
            forwarding.drive(HttpExchange::on_client_left);
        }
    }
}

impl Proxy {
    /// Each has a pool of backend connections of its own.
    pub(crate) fn app(gateway: &Arc<Gateway>, conf: &Arc<ServerConf>) -> HttpProxy<Self> {
        let mut app = pingora_proxy::http_proxy(conf, Self { gateway: gateway.clone() });
        let mut options = HttpServerOptions::default();
        options.h2c = gateway.settings().h2c;
        options.h2_idle_timeout = Some(H2_IDLE_TIMEOUT);
        app.server_options = Some(options);
        app
    }
}

impl Context {
    fn plain(&mut self) -> Option<&mut Plain> {
        if let Some(Received::Plain(plain)) = &mut self.received { Some(plain) } else { None }
    }

    /// Pingora goes on past `request_filter` only with a request that is to be forwarded.
    fn forwarding(&self) -> Result<&Forwarding> {
        match &self.received {
            Some(Received::Forwarded(forwarding)) => Ok(forwarding),
            _ => Err(Error::explain(ErrorType::InternalError, "the request is not forwarded")),
        }
    }
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Context;

    fn new_ctx(&self) -> Context {
        Context { received: None, _open: OpenRequest::new(&self.gateway) }
    }

    /// Leaves out Pingora's compression module.
    fn init_downstream_modules(&self, _modules: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, context: &mut Context) -> Result<bool> {
        let received = context.received.insert(arrival::receive(&self.gateway, session).await);
        Ok(matches!(received, Received::Answered(_)))
    }

    async fn upstream_peer(
        &self,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Box<HttpPeer>> {
        match context.plain() {
            Some(plain) => plain.begin_attempt(&self.gateway, session),
            None => attempt::begin_attempt(context.forwarding()?, session).await,
        }
    }

    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestHeader,
        context: &mut Context,
    ) -> Result<()> {
        match context.plain() {
            Some(plain) => plain.address(session, request),
            None => context.forwarding()?.address(session, request),
        }
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        body: &mut Option<Bytes>,
        _end: bool,
        context: &mut Context,
    ) -> Result<()> {
        if let Some(plain) = context.plain() {
            return plain.on_request_body(session, body.as_ref());
        }
        if !session.was_upgraded() {
            *body = context.forwarding()?.take_body();
        }
        Ok(())
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        context: &mut Context,
    ) -> Result<()> {
        match context.plain() {
            Some(plain) => plain.on_head(&self.gateway, session, response),
            None => context.forwarding()?.on_head(response),
        }
    }

    fn response_body_filter(
        &self,
        _session: &mut Session,
        body: &mut Option<Bytes>,
        end: bool,
        context: &mut Context,
    ) -> Result<Option<Duration>> {
        if context.plain().is_some() {
            return Ok(None);
        }
        context.forwarding()?.on_chunk(body.take().unwrap_or_default(), end).map(|()| None)
    }

    fn fail_to_connect(
        &self,
        _session: &mut Session,
        _peer: &HttpPeer,
        context: &mut Context,
        mut error: Box<Error>,
    ) -> Box<Error> {
        let again = match context.plain() {
            Some(plain) => plain.failed_to_connect(&self.gateway, &error),
            None => context.forwarding().is_ok_and(|it| attempt::failed_to_connect(it, &error)),
        };
        error.set_retry(again);
        error
    }

    fn error_while_proxy(
        &self,
        _peer: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        context: &mut Context,
        reused: bool,
    ) -> Box<Error> {
        let again = match context.plain() {
            Some(plain) => plain.broke(&self.gateway, session, &error, reused),
            None => context.forwarding().is_ok_and(|it| attempt::broke(it, &error, reused)),
        };
        error.set_retry(again);
        error
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        _: &Error,
        context: &mut Context,
    ) -> FailToProxy {
        // Nobody is left to tell if these fail.
        let _ = match &context.received {
            Some(Received::Plain(it)) => {
                if let Some(problem) = it.problem.as_ref().filter(|_| !plain::has_begun(session)) {
                    let response = Some(problem.response(it.client_request.envelope));
                    Box::pin(arrival::answer(&self.gateway, session, &it.client_request, response))
                        .await;
                }
                Ok(())
            }
            Some(_) => pingora::flush(session).await,
            // Pingora found the request malformed before any hook had seen it.
            None => session.respond_error(400).await,
        };
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }

    async fn logging(&self, session: &mut Session, error: Option<&Error>, context: &mut Context) {
        if let Some(received) = context.received.take() {
            record::conclude(&self.gateway, session, &received, error.is_some());
            if matches!(received, Received::Plain(_)) && error.is_none() {
                pingora::StandIn::install_after_reply(session);
            }
        }
    }

    /// The access log tells the same, without the query string.
    fn suppress_error_log(&self, _: &Session, _: &Context, _: &Error) -> bool {
        true
    }

    fn suppress_proxy_warn_log(
        &self,
        _: &Session,
        _: &Context,
        _: &Error,
        _: ProxyWarnLogContext,
    ) -> bool {
        true
    }
}
