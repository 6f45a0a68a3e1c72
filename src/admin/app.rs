//! The HTTP server behind `admin_listen` and `metrics_listen`.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, EXPECT};
use http::{Method, Response, StatusCode};
use pingora::apps::http_app::ServeHttp;
use pingora::protocols::http::ServerSession;
use tokio::time::timeout;

use super::{Port, Rejection};
use crate::access::{self, WebOrigin};
use crate::gateway::{Gateway, OpenRequest};

/// Room for a dry run of a very long prompt.
const LARGEST_BODY: usize = 64 << 20;

pub(crate) struct App {
    gateway: Arc<Gateway>,
    port: Port,
}

impl App {
    pub(crate) fn new(gateway: Arc<Gateway>, port: Port) -> Self {
        Self { gateway, port }
    }

    async fn answer(&self, session: &mut ServerSession) -> Result<Response<Bytes>, Rejection> {
        let (request, settings) = (session.req_header().as_owned_parts(), self.gateway.settings());
        let path = percent_encoding::percent_decode_str(request.uri.path()).decode_utf8_lossy();
        // Before the body, so that only those with the key can make the gateway buffer one.
        super::authorize(&settings, self.port, &request, &path)?;
        let mut body = Bytes::new();
        if request.method == Method::POST && super::owns(&path) {
            let _open = OpenRequest::new(&self.gateway);
            let late =
                Rejection::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
            body =
                timeout(settings.client_timeout, read_body(session)).await.map_err(|_| late)??;
        }
        let mut response =
            super::route(&self.gateway, self.port, &request, &path, None, body).await?;
        if let WebOrigin::Listed(origin) = access::web_origin(&request, &settings) {
            response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        }
        Ok(response)
    }
}

#[async_trait]
impl ServeHttp for App {
    async fn response(&self, session: &mut ServerSession) -> Response<Vec<u8>> {
        let response = self.answer(session).await.unwrap_or_else(Rejection::into_response);
        if !session.is_body_done() {
            session.set_keepalive(None);
        }
        let is_head = session.req_header().method == Method::HEAD;
        response.map(|body| if is_head { Vec::new() } else { body.into() })
    }
}

async fn read_body(session: &mut ServerSession) -> Result<Bytes, Rejection> {
    let broken = |_| Rejection::bad("the body broke off");
    if session.get_header(EXPECT).is_some() {
        session.write_continue_response().await.map_err(broken)?;
    }
    let mut body = BytesMut::new();
    while let Some(chunk) = session.read_request_body().await.map_err(broken)? {
        if body.len() + chunk.len() > LARGEST_BODY {
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 64 MiB"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}
