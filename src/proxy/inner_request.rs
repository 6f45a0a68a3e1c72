//! A request that the gateway makes on a client's behalf: to an outside check, or for an error page.

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{Method, Response, Version};
use pingora::http::RequestHeader;
use pingora_proxy::Session;

use super::client_request::ClientRequest;
use super::plain;
use crate::access::SiteVerdict;
use crate::fleet::CallError;
use crate::gateway::Gateway;
use crate::routing::Backend;

/// They are about the client's connection or its body.
const NOT_COPIED: [HeaderName; 8] = [
    header::CONNECTION,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::EXPECT,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
    HeaderName::from_static("keep-alive"),
];

/// It has the client's headers, and goes where `pass` says. Without a body it is a GET, as in nginx.
pub(super) async fn send(
    gateway: &Gateway,
    session: &Session,
    client_request: &ClientRequest,
    pass: &SiteVerdict,
    body: Option<Bytes>,
) -> Result<Response<Bytes>, CallError> {
    let pool = pass.pool.as_ref().unwrap_or(&client_request.settings);
    let (key, mut tried) = (plain::hash_key(pool, client_request, session), Vec::new());
    let mut failure = CallError::Unreachable("its pool has no backend".into());
    while let Some(visit) =
        gateway.router.visit(pool, &key, &tried, gateway.now(), &mut fastrand::Rng::new())
    {
        let backend = visit.backend();
        let head = head(session, client_request, pass, backend, body.as_ref());
        let head =
            head.map_err(|_| CallError::Misconfigured("the request cannot be written".into()))?;
        let sent = gateway.fleet.send(
            &backend.id,
            head,
            body.as_deref().unwrap_or_default(),
            pool.first_token_timeout,
        );
        match sent.await {
            Err(error @ CallError::Unreachable(_)) if pool.retries => failure = error,
            answer => return answer,
        }
        tried.push(backend.clone());
    }
    Err(failure)
}

fn head(
    session: &Session,
    client_request: &ClientRequest,
    pass: &SiteVerdict,
    backend: &Backend,
    body: Option<&Bytes>,
) -> pingora::Result<RequestHeader> {
    let mut head = session.req_header().clone();
    head.set_version(Version::HTTP_11);
    NOT_COPIED.iter().for_each(|name| drop(head.remove_header(name)));
    let host = backend.member().spec.address.authority().try_into();
    plain::address(
        session,
        client_request,
        pass,
        backend,
        &host.unwrap_or(header::HeaderValue::from_static("localhost")),
        &mut head,
    )?;
    match body {
        Some(body) => head.insert_header(header::CONTENT_LENGTH, body.len())?,
        None => head.set_method(Method::GET),
    }
    Ok(head)
}

pub(super) fn for_client(mut response: Response<Bytes>) -> Response<Bytes> {
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response
}
