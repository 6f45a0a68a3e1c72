//! Who sent a request, and what its header settled.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Version};
use pingora_proxy::Session;

use super::body_intake::Alterations;
use crate::access::{self, Gate, GateDecision, Identity, OpenPlace, SiteVerdict, WalkStart, Way};
use crate::api::{Allowance, Envelope, Problem, normalise_path};
use crate::config::{ClientCertificate, Settings, Site, Variables, host_name};
use crate::engines::Nature;
use crate::gateway::Gateway;
use crate::intake::Permissions;
use crate::model::Instant;
use crate::telemetry::RequestSpan;

/// Pingora takes a name that it is to write as it is if it is text, and copies a `HeaderName`.
pub(super) const REQUEST_ID_NAME: &str = "x-request-id";
pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static(REQUEST_ID_NAME);
const LONGEST_ID: usize = 128;

pub(super) struct ClientRequest {
    pub(super) request_id: Arc<str>,
    /// As they were on arrival, whatever is reloaded meanwhile. Once it has a pool, that one's.
    pub(super) settings: Arc<Settings>,
    pub(super) site: Arc<Site>,
    pub(super) certificate: Option<Arc<ClientCertificate>>,
    /// Its part of each `limit_conn`.
    pub(super) places: Vec<OpenPlace>,
    /// If an outside check has had it read, until the request goes on.
    pub(super) body: Option<Bytes>,
    pub(super) arrived: Instant,
    pub(super) arrived_unix_ms: f64,
    /// What the access rules left to do to the request and its reply.
    pub(super) pass: SiteVerdict,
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

impl ClientRequest {
    pub(super) fn new(gateway: &Gateway, session: &Session) -> Self {
        let (request, settings) = (session.req_header(), gateway.settings());
        let site = site_of(gateway, session, &settings).cloned().unwrap_or_else(Site::closed);
        Self {
            request_id: request_id(&request.headers),
            address: access::origin(peer_address(session), &request.headers, &site),
            settings,
            site,
            certificate: None,
            places: Vec::new(),
            body: None,
            span: None,
            allowance: None,
            arrived: gateway.now(),
            arrived_unix_ms: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
                * 1e3,
            pass: SiteVerdict::default(),
            alterations: Alterations::default(),
            envelope: Envelope::default(),
            route: Some("rejected"),
            is_head_request: request.method == Method::HEAD,
            takes_chunks: request.version == Version::HTTP_11,
        }
    }

    pub(super) fn permissions<'a>(&'a self, gateway: &'a Gateway) -> Permissions<'a> {
        Permissions::new(&gateway.router, &self.settings, &self.pass.identity)
    }

    /// Call it while `settings` are those of all pools.
    pub(super) fn check(
        &self,
        gateway: &Gateway,
        session: &Session,
        entry: WalkStart<'_>,
        granted: &[(String, String)],
    ) -> (GateDecision, SiteVerdict) {
        let (request, variables) = (session.req_header(), &self.variables(session, ""));
        let nature_of = &|pool: &Settings| gateway.router.nature_of(pool);
        let (credentials, unix_s) = (&gateway.credentials, self.arrived_unix_ms / 1e3);
        Gate {
            settings: &self.settings,
            site: &self.site,
            request,
            variables,
            nature_of,
            credentials,
            unix_s,
        }
        .check(entry, granted)
    }

    /// The client that a request for engines is from under other settings. It has no further
    /// hurdles, and stays in its pool even if its site or its location is gone.
    pub(super) fn identify_again(
        &self,
        gateway: &Gateway,
        session: &Session,
        settings: &Arc<Settings>,
    ) -> Result<Identity, Problem> {
        let is_same = |it: &&Arc<Site>| {
            !self.settings.sites.are_listed || it.names.first() == self.site.names.first()
        };
        let site = site_of(gateway, session, settings).filter(is_same).unwrap_or(&self.site);
        let (request, peer) = (session.req_header(), peer_address(session));
        let variables = &Variables {
            client: access::origin(peer, &request.headers, site),
            is_from_trusted_proxy: access::is_trusted_proxy(peer.map(|peer| peer.ip()), site),
            ..self.variables(session, "")
        };
        let path = &normalise_path(request.uri.path()).unwrap_or_default();
        let entry =
            WalkStart { path, way: Way::FromOutside { is_own_route: false }, earlier: None };
        let (credentials, unix_s) = (&gateway.credentials, self.arrived_unix_ms / 1e3);
        let gate = Gate {
            settings,
            site,
            request,
            variables,
            nature_of: &|_| Nature::Engine,
            credentials,
            unix_s,
        };
        let (decision, pass) = gate.check(entry, &[]);
        let has_page =
            pass.page_for(&decision, site, variables).is_some_and(|it| it.way() == Way::Onwards);
        match decision {
            GateDecision::Serve => Ok(pass.identity),
            GateDecision::Refuse(it) if has_page || matches!(it.code, "not_found" | "no_pool") => {
                credentials.identify(settings, variables, unix_s)
            }
            GateDecision::Refuse(problem) => Err(problem),
            _ => Err(Problem::new(403, "refused_by_rule", "a rule now refuses this request")),
        }
    }

    /// What `sticky` and `hash` hash, as nginx would have it.
    pub(super) fn rendered_key(&self, pool: &Settings, session: &Session) -> Option<Vec<u8>> {
        Some(pool.hash_key.as_ref()?.render(&self.variables(session, "")).into_bytes())
    }

    /// The same for `ip_hash`.
    pub(super) fn address_key(&self) -> Vec<u8> {
        match self.address.map(|client| client.ip().to_canonical()) {
            Some(IpAddr::V4(ip)) => ip.octets()[..3].to_vec(),
            Some(IpAddr::V6(ip)) => ip.octets().to_vec(),
            None => vec![0; 3],
        }
    }

    pub(super) fn variables<'a>(
        &'a self,
        session: &'a Session,
        proxy_host: &'a str,
    ) -> Variables<'a> {
        let (request, peer) = (session.req_header(), peer_address(session));
        Variables {
            method: &request.method,
            headers: &request.headers,
            uri: &request.uri,
            query: request.uri.query(),
            version: request.version,
            peer,
            client: self.address,
            is_from_trusted_proxy: access::is_trusted_proxy(peer.map(|peer| peer.ip()), &self.site),
            certificate: self.certificate.as_deref(),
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

fn site_of<'a>(
    gateway: &Gateway,
    session: &Session,
    settings: &'a Settings,
) -> Option<&'a Arc<Site>> {
    let sites = &settings.sites;
    sites.only().or_else(|| {
        let entrance = gateway.entrance(session.server_addr()?);
        let host = host_name(access::authority(session.req_header()).unwrap_or_default());
        sites.all().get(sites.find(&entrance, Some(&host))?)
    })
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
