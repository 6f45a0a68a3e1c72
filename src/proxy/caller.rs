//! Who sent a request, and what its header settled.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{HeaderMap, Method, Version};
use pingora_proxy::Session;

use super::preparation::Alterations;
use super::request_headers::REQUEST_ID;
use crate::access::{self, GateDecision, Pass};
use crate::api::{Allowance, Envelope, Problem, normalise_path};

use crate::config::{ClientSpec, Settings, Variables};
use crate::gateway::Gateway;
use crate::intake::Asker;
use crate::model::Instant;
use crate::telemetry::RequestSpan;

const LONGEST_ID: usize = 128;

pub(super) struct Caller {
    pub(super) request_id: Arc<str>,
    /// As they were on arrival, whatever is reloaded meanwhile.
    pub(super) settings: Arc<Settings>,
    pub(super) arrived: Instant,
    /// What the access rules left to do to the request and its reply.
    pub(super) pass: Pass,
    /// As trusted proxies tell it.
    pub(super) address: Option<SocketAddr>,
    /// What was left of a named client's limits once they had judged the request.
    pub(super) allowance: Option<Allowance>,
    pub(super) span: Option<Box<RequestSpan>>,
    pub(super) alterations: Alterations,
    pub(super) envelope: Envelope,
    /// A metric label. `None` for the gateway's own routes, which are not logged.
    pub(super) route: Option<&'static str>,
    pub(super) is_head_request: bool,
    pub(super) takes_chunks: bool,
}

impl Caller {
    pub(super) fn new(gateway: &Gateway, session: &Session) -> Self {
        let (request, settings) = (session.req_header(), gateway.settings());
        Self {
            request_id: request_id(&request.headers),
            address: access::origin(peer_address(session), &request.headers, &settings),
            settings,

            span: None,
            allowance: None,
            arrived: gateway.now(),
            pass: Pass::default(),
            alterations: Alterations::default(),
            envelope: Envelope::default(),
            route: Some("rejected"),
            is_head_request: request.method == Method::HEAD,
            takes_chunks: request.version == Version::HTTP_11,
        }
    }

    pub(super) fn asker<'a>(&'a self, gateway: &'a Gateway) -> Asker<'a> {
        Asker {
            router: &gateway.router,
            settings: &self.settings,
            client: self.pass.client.as_deref(),
        }
    }

    /// The client that the request is from under other settings.
    pub(super) fn identify_again(
        &self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Option<Arc<ClientSpec>>, Problem> {
        let (request, peer) = (session.req_header(), peer_address(session));
        let variables = Variables {
            client: access::origin(peer, &request.headers, settings),
            is_from_trusted_proxy: access::is_trusted_proxy(peer.map(|peer| peer.ip()), settings),
            ..self.variables(session, "")
        };
        let path = normalise_path(request.uri.path()).unwrap_or_default();
        match access::check(settings, request, &variables, &path, false) {
            (GateDecision::Serve, pass) => Ok(pass.client),
            (GateDecision::Refuse(problem), _) => Err(problem),
            _ => Err(Problem::new(403, "refused_by_rule", "a rule now refuses this request")),
        }
    }

    pub(super) fn variables<'a>(
        &'a self,
        session: &'a Session,
        proxy_host: &'a str,
    ) -> Variables<'a> {
        let request = session.req_header();
        Variables {
            method: &request.method,
            headers: &request.headers,
            uri: &request.uri,
            client: self.address,
            is_from_trusted_proxy: access::is_trusted_proxy(
                peer_address(session).map(|peer| peer.ip()),
                &self.settings,
            ),
            server_port: session
                .server_addr()
                .and_then(|address| address.as_inet())
                .map(SocketAddr::port),
            tls: session.digest().is_some_and(|digest| digest.ssl_digest.is_some()),
            request_id: &self.request_id,
            proxy_host,
        }
    }
}

pub(super) fn peer_address(session: &Session) -> Option<SocketAddr> {
    session.client_addr()?.as_inet().copied()
}

fn request_id(headers: &HeaderMap) -> Arc<str> {
    let is_plain = |id: &&str| {
        (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_graphic())
    };
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    given.map_or_else(random_id, Into::into)
}

fn random_id() -> Arc<str> {
    let mut digits = [b'0'; 32];
    let _ = hex::encode_to_slice(fastrand::u128(..).to_le_bytes(), &mut digits);
    str::from_utf8(&digits).unwrap_or_default().into()
}
