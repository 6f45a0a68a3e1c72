//! Calls to one backend, outside the data path.
//!
//! They use Pingora's connector, so a probe meets the same TLS rules as a request, follows no
//! redirect and ignores proxy variables. The pool is their own: load cannot starve a probe.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::BytesMut;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use pingora::connectors::http::v1::Connector;
use pingora::http::RequestHeader;
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::tls::CaType;
use pingora::upstreams::peer::HttpPeer;
use pingora::utils::tls::WrappedX509;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::OnceCell;
use x509_parser::parse_x509_certificate;

use super::addresses::resolve;
use super::call_error::CallError;
use crate::config::{Address, ApiRoot, BackendSpec, Secret, Target};
use crate::engines::{self, EngineReply, MODELS_PATH};

const MOST_REPLY_BYTES: usize = 8 << 20;
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);
/// Engines close an idle connection after 5 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

static CONNECTOR: LazyLock<Connector> = LazyLock::new(|| Connector::new(None));

pub(crate) struct EngineClient {
    spec: BackendSpec,
    /// One for each address of the engine.
    peers: Result<Vec<HttpPeer>, CallError>,
    /// The `Host` header, if its address makes one.
    pub(super) host: Option<HeaderValue>,
    answered_last: AtomicUsize,
    /// Its address, once the backend has shown where its API is.
    checked_address: OnceCell<Address>,
    /// That differs from the one in `spec`, and the router has yet to hear of it.
    has_moved: AtomicBool,
}

pub(crate) struct EngineCall<'a> {
    pub(crate) method: Method,
    pub(crate) path: &'a str,
    /// JSON, or empty.
    pub(crate) body: &'a [u8],
    /// The client on whose behalf it is made. Its credentials stand in for a missing `api_key`.
    pub(crate) client: Option<&'a HeaderMap>,
    pub(crate) timeout: Duration,
}

impl<'a> EngineCall<'a> {
    pub(crate) fn get(path: &'a str) -> Self {
        Self { method: Method::GET, path, body: &[], client: None, timeout: REPLY_TIMEOUT }
    }

    pub(crate) fn post(path: &'a str, body: &'a [u8]) -> Self {
        Self { method: Method::POST, body, ..Self::get(path) }
    }
}

impl EngineClient {
    pub(super) fn new(
        spec: BackendSpec,
        addrs: Result<&[SocketAddr], CallError>,
        connect_timeout: Duration,
    ) -> Self {
        let peers = addrs.and_then(|addrs| {
            let mut peers = peers(&spec, addrs)?;
            for peer in &mut peers {
                peer.options.total_connection_timeout = Some(connect_timeout);
            }
            Ok(peers)
        });
        Self {
            host: spec.address.authority().try_into().ok(),
            spec,
            peers,
            answered_last: AtomicUsize::new(0),
            checked_address: OnceCell::new(),
            has_moved: AtomicBool::new(false),
        }
    }

    /// For a server outside the fleet.
    pub(crate) async fn to(address: Address, key: Option<Secret>) -> Result<Self, CallError> {
        let addrs = resolve(&address, REPLY_TIMEOUT).await?;
        let spec = BackendSpec { api_key: key, ..BackendSpec::new("", address) };
        let client = Self::new(spec, Ok(&addrs), REPLY_TIMEOUT);
        client.check_address().await;
        Ok(client)
    }

    pub(crate) fn spec(&self) -> &BackendSpec {
        &self.spec
    }

    pub(super) fn address(&self) -> &Address {
        self.checked_address.get().unwrap_or(&self.spec.address)
    }

    /// Asks where the API is, if the URL leaves that open, until the backend has answered.
    pub(super) async fn check_address(&self) {
        let guess = &self.spec.address;
        let find = async || {
            let root = find_api_root(self, guess).await?;
            let is_right = root == guess.api_root;
            self.has_moved.store(!is_right, Ordering::Relaxed);
            Ok::<_, CallError>(if is_right { guess.clone() } else { guess.with_api_root(root) })
        };
        if guess.is_root_guessed {
            // The call that follows fails too, and reports it.
            let _ = self.checked_address.get_or_try_init(find).await;
        }
    }

    /// Whether [`Self::address`] has changed since the last call.
    pub(super) fn take_has_moved(&self) -> bool {
        self.has_moved.swap(false, Ordering::Relaxed)
    }

    pub(super) fn has_key(&self) -> bool {
        self.spec.probe_key.is_some() || self.spec.api_key.is_some()
    }

    /// Which of its addresses took the last connection.
    pub(super) fn answered_last(&self) -> usize {
        self.answered_last.load(Ordering::Relaxed)
    }

    pub(super) fn peer(&self) -> Result<&HttpPeer, CallError> {
        let peers = self.peers.as_ref().map_err(Clone::clone)?;
        peers.get(self.answered_last()).ok_or_else(no_address)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<EngineReply, CallError> {
        self.call(&EngineCall::get(path)).await
    }

    pub(crate) async fn call(&self, call: &EngineCall<'_>) -> Result<EngineReply, CallError> {
        self.call_at(self.address(), call).await
    }

    /// `address` may differ from its own only in where the API is.
    async fn call_at(
        &self,
        address: &Address,
        call: &EngineCall<'_>,
    ) -> Result<EngineReply, CallError> {
        let head = self.head(address, call).map_err(|_| {
            CallError::Misconfigured("its key or path cannot be put in an HTTP request".into())
        })?;
        self.send(head, call.body, call.timeout).await
    }

    /// Sends a request as it is.
    pub(super) async fn send(
        &self,
        head: RequestHeader,
        body: &[u8],
        timeout: Duration,
    ) -> Result<EngineReply, CallError> {
        loop {
            let (mut session, reused, peer) = self.connect().await?;
            let exchange = exchange(&mut session, head.clone(), body);
            match tokio::time::timeout(timeout, exchange).await {
                Err(_) => return Err(CallError::TimedOut),
                // The engine closed a pooled connection just as we took it.
                Ok(Err(CallError::Unreachable(_))) if reused => {}
                Ok(Err(error)) => return Err(error),
                Ok(Ok(reply)) => {
                    CONNECTOR.release_http_session(session, peer, Some(IDLE_TIMEOUT)).await;
                    return Ok(reply);
                }
            }
        }
    }

    pub(super) async fn connect(&self) -> Result<(HttpSession, bool, &HttpPeer), CallError> {
        let peers = self.peers.as_ref().map_err(Clone::clone)?;
        let in_turn = peers.iter().enumerate().cycle().skip(self.answered_last());
        let mut first_error = None;
        for (index, peer) in in_turn.take(peers.len()) {
            match CONNECTOR.get_http_session(peer).await {
                Ok((session, reused)) => {
                    self.answered_last.store(index, Ordering::Relaxed);
                    return Ok((session, reused, peer));
                }
                Err(error) => match CallError::from(error) {
                    shortage @ CallError::Shortage(_) => return Err(shortage),
                    error => _ = first_error.get_or_insert(error),
                },
            }
        }
        Err(first_error.unwrap_or_else(no_address))
    }

    fn head(&self, address: &Address, call: &EngineCall<'_>) -> pingora::Result<RequestHeader> {
        let BackendSpec { api_key, probe_key, .. } = &self.spec;
        let path = address.full_path(call.path);
        let mut head = RequestHeader::build(call.method.clone(), path.as_bytes(), None)?;
        head.insert_header(header::HOST, address.authority())?;
        head.insert_header(header::USER_AGENT, concat!("dio/", env!("CARGO_PKG_VERSION")))?;
        let key = probe_key.as_ref().filter(|_| call.client.is_none()).or(api_key.as_ref());
        if let Some(key) = key {
            head.insert_header(header::AUTHORIZATION, format!("Bearer {}", key.expose()))?;
        } else if let Some(own) = call.client.and_then(|client| client.get(header::AUTHORIZATION)) {
            head.insert_header(header::AUTHORIZATION, own)?;
        }
        if !call.body.is_empty() {
            head.insert_header(header::CONTENT_TYPE, "application/json")?;
            head.insert_header(header::CONTENT_LENGTH, call.body.len())?;
        }
        Ok(head)
    }
}

/// A version in a URL may be the API's own, or a part of a prefix, as in `/llm/v2`. The model list,
/// asked for in both places, shows which.
async fn find_api_root(client: &EngineClient, guess: &Address) -> Result<ApiRoot, CallError> {
    let call = EngineCall::get(MODELS_PATH);
    let under_v1 = client.call_at(&guess.with_api_root(ApiRoot::UnderV1), &call).await?;
    let at_base = client.call_at(&guess.with_api_root(ApiRoot::AtBase), &call).await?;
    let models = engines::models(&engines::json(&under_v1));
    // llama.cpp has its list in both places, and other routes only under /v1.
    let is_engine =
        models.is_some() && engines::by_model_list(&under_v1, models.as_deref()).is_some();
    let statuses = [under_v1.status(), at_base.status()];
    match statuses.map(|status| status == StatusCode::NOT_FOUND) {
        _ if is_engine => Ok(ApiRoot::UnderV1),
        // A proxy whose engine is away says nothing about the engine's routes.
        _ if statuses.iter().all(StatusCode::is_server_error) => {
            Err(CallError::Unreachable(format!("{MODELS_PATH} answers {}", under_v1.status())))
        }
        [true, false] => Ok(ApiRoot::AtBase),
        [false, true] => Ok(ApiRoot::UnderV1),
        _ => Ok(guess.api_root),
    }
}

async fn exchange(
    session: &mut HttpSession,
    head: RequestHeader,
    body: &[u8],
) -> Result<EngineReply, CallError> {
    session.write_request_header(Box::new(head)).await?;
    if !body.is_empty() {
        session.write_body(body).await?;
    }
    session.finish_body().await?;
    let mut head = session.read_resp_header_parts().await?;
    while head.status.is_informational() {
        head = session.read_resp_header_parts().await?;
    }
    let mut body = BytesMut::new();
    while let Some(piece) = session.read_body_ref().await? {
        if body.len() + piece.len() > MOST_REPLY_BYTES {
            return Err(CallError::TooLarge);
        }
        body.extend_from_slice(piece);
    }
    Ok(EngineReply::from_parts(head.as_owned_parts(), body.freeze()))
}

fn no_address() -> CallError {
    CallError::Unreachable("it has no address".into())
}

fn peers(spec: &BackendSpec, addrs: &[SocketAddr]) -> Result<Vec<HttpPeer>, CallError> {
    let tls = spec.address.tls;
    let name = |host: &str| spec.tls_name.as_deref().unwrap_or(host).to_owned();
    let mut peers = match &spec.address.target {
        Target::Tcp { host, .. } => {
            addrs.iter().map(|addr| HttpPeer::new(addr, tls, name(host))).collect()
        }
        Target::Unix(path) => {
            let peer = HttpPeer::new_uds(&path.to_string_lossy(), tls, name("localhost"));
            let reason = || format!("{} cannot name a unix socket", path.display());
            vec![peer.map_err(|_| CallError::Misconfigured(reason()))?]
        }
    };
    let ca = spec.tls_ca.as_deref().filter(|_| tls).map(authorities).transpose()?;
    for peer in &mut peers {
        peer.options.verify_cert = spec.tls_verify;
        peer.options.verify_hostname = spec.tls_verify;
        peer.options.ca = ca.clone();
        // Pingora's pool would share a connection between peers that trust different authorities.
        let ca_file = spec.tls_ca.as_deref().map(|path| path.as_os_str().as_encoded_bytes());
        peer.group_key = ca_file.map_or(0, xxhash_rust::xxh3::xxh3_64);
    }
    Ok(peers)
}

fn authorities(path: &Path) -> Result<Arc<CaType>, CallError> {
    let bad = |cause: &dyn std::fmt::Display| {
        CallError::Misconfigured(format!("tls_ca {}: {cause}", path.display()))
    };
    let mut certificates = Vec::new();
    for der in CertificateDer::pem_file_iter(path).map_err(|e| bad(&e))? {
        let der = der.map_err(|e| bad(&e))?.to_vec();
        let parsed =
            WrappedX509::try_new(der, |der| parse_x509_certificate(der).map(|cert| cert.1));
        certificates.push(parsed.map_err(|e| bad(&e))?);
    }
    if certificates.is_empty() {
        return Err(bad(&"it holds no PEM certificate"));
    }
    Ok(certificates.into())
}
