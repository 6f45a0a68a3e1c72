//! Moves each accepted connection to a worker, which does its TLS handshake and serves it.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use pingora::apps::ServerApp;
use pingora::protocols::{GetSocketDigest, Stream, l4};
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use pingora_proxy::HttpProxy;
use tokio::sync::watch;
use tokio::time::timeout;

use super::descriptors::when_one_is_free;
use super::tls::Tls;
use super::workers::Workers;
use crate::gateway::Gateway;
use crate::proxy::{ConnectionLimits, DetachedSocket, Proxy, serve_connection};

#[derive(Clone)]
pub(in crate::server) struct Dispatcher {
    gateway: Arc<Gateway>,
    workers: Arc<Workers>,
    /// One for each worker.
    proxies: Vec<Arc<HttpProxy<Proxy>>>,
    shortage: watch::Sender<bool>,
    tls: Option<Arc<Tls>>,
}

impl Dispatcher {
    pub(in crate::server) fn new(
        gateway: &Arc<Gateway>,
        workers: &Arc<Workers>,
        conf: &Arc<ServerConf>,
        shortage: watch::Sender<bool>,
    ) -> Self {
        let proxies = (0..workers.count()).map(|_| Arc::new(Proxy::app(gateway, conf))).collect();
        Self { gateway: gateway.clone(), workers: workers.clone(), proxies, shortage, tls: None }
    }

    pub(in crate::server) fn with_tls(&self, tls: Arc<Tls>) -> Self {
        Self { tls: Some(tls), ..self.clone() }
    }
}

#[async_trait]
impl ServerApp for Dispatcher {
    async fn process_new(self: &Arc<Self>, stream: Stream, stop: &ShutdownWatch) -> Option<Stream> {
        let (worker, client_timeout) =
            (self.workers.least_busy(), self.gateway.settings().client_timeout);
        let copy = when_one_is_free(move || DetachedSocket::copy_of(&stream));
        let socket = (timeout(client_timeout, copy).await)
            .unwrap_or_else(|_| Err(io::Error::other("no file descriptor came free")))
            .inspect_err(|error| log::warn!("a new connection was dropped: {error}"))
            .ok()?;
        let (proxy, tls) = (
            self.proxies[worker.index].clone(),
            self.tls.clone().map(|tls| (tls, self.gateway.clone())),
        );
        let limits = ConnectionLimits {
            client_timeout,
            shortage: self.shortage.subscribe(),
            stop: stop.clone(),
        };
        let connection = async move {
            let stream: Stream = match (socket.attach().ok()?, tls) {
                (stream, None) => stream,
                (stream, Some((tls, gateway))) => {
                    let handshake = Box::pin(shake_hands(&tls, &gateway, *stream));
                    timeout(limits.client_timeout, handshake).await.ok()??
                }
            };
            serve_connection(&proxy, stream, limits).await;
            Some(())
        };
        worker.spawn(connection).await;
        None
    }
}

async fn shake_hands(
    tls: &Tls,
    gateway: &Gateway,
    mut stream: l4::stream::Stream,
) -> Option<Stream> {
    let digest = stream.get_socket_digest()?;
    let entrance = gateway.entrance(digest.local_addr()?);
    let shaken = tls.acceptor(&mut stream, &entrance).await?.tls_handshake(stream).await;
    Some(Box::new(shaken.inspect_err(|error| log::info!("a TLS handshake failed: {error}")).ok()?))
}
