//! The data port. So far it answers the gateway's own routes and forwards nothing.

use std::sync::Arc;

use pingora::prelude::*;

use crate::admin;
use crate::gateway::Gateway;

pub(crate) struct Proxy(Arc<Gateway>);

impl Proxy {
    pub(crate) fn new(gateway: Arc<Gateway>) -> Self {
        Self(gateway)
    }
}

#[async_trait::async_trait]
impl ProxyHttp for Proxy {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn request_filter(&self, session: &mut Session, _: &mut ()) -> Result<bool> {
        let request = session.req_header().as_owned_parts();
        let path = request.uri.path();
        if !admin::owns(path) {
            return Ok(false);
        }
        let answer = admin::answer(&self.0, admin::Port::Data, &request, path, Default::default());
        let (head, body) = answer.await.into_parts();
        session.write_response_header(Box::new(head.into()), false).await?;
        session.write_response_body(Some(body), true).await.map(|()| true)
    }

    async fn upstream_peer(&self, _: &mut Session, _: &mut ()) -> Result<Box<HttpPeer>> {
        Err(Error::new(HTTPStatus(503)))
    }
}
