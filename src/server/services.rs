//! Puts a gateway's services on a Pingora server.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use pingora::apps::ServerApp;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::protocols::Stream;
use pingora::server::configuration::ServerConf;
use pingora::server::{ListenFds, Server, ShutdownWatch};
use pingora::services::background::background_service;
use pingora::services::{Service, listening};
use tokio::sync::watch;

use super::listen::descriptors::DescriptorGate;
use super::listen::dispatch::Dispatcher;
use super::listen::sockets::{self, Socket, SocketSource};
use super::listen::tls::Tls;
use super::listen::workers::Workers;
use crate::admin::{self, Port};
use crate::config::Settings;
use crate::fleet::Watcher;
use crate::gateway::{BoundListener, Chronicle, Clerk, Gateway, StoreService, Ticker};

/// The gateway's own retry rules end a request long before this.
const MAX_ATTEMPTS: usize = 100_000;
/// Idle backend connections for each thread, which all backends share.
const POOL_SIZE: usize = 1024;

/// Adds the proxy, the admin listeners and the background work to someone else's server, whose
/// signals and shutdown then apply.
pub(crate) fn mount(server: &mut Server, gateway: &Arc<Gateway>) -> io::Result<()> {
    let settings = gateway.settings();
    let tls = Tls::new(&settings)?;
    let is_upgrade = server.options.as_ref().is_some_and(|options| options.upgrade);
    let source = if is_upgrade { SocketSource::Server } else { SocketSource::Bind(Vec::new()) };
    let sockets = sockets::open(&settings, source)?;
    let workers = Workers::new(server.configuration.threads);
    let listening = Listening { sockets, tls, stop: None, workers };
    assemble(server, gateway, &listening)
}

pub(super) struct Listening {
    pub(super) sockets: Vec<Socket>,
    pub(super) tls: Arc<Tls>,
    /// Ends accepting in place of the server's shutdown, so that probes and the queue go on while
    /// requests drain.
    pub(super) stop: Option<ShutdownWatch>,
    pub(super) workers: Arc<Workers>,
}

pub(super) fn server_conf(settings: &Settings) -> ServerConf {
    let threads = match settings.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        threads => threads,
    };
    ServerConf {
        threads,
        work_stealing: false,
        max_retries: MAX_ATTEMPTS,
        upstream_keepalive_pool_size: POOL_SIZE,
        ..ServerConf::default()
    }
}

pub(super) fn assemble(
    server: &mut Server,
    gateway: &Arc<Gateway>,
    on: &Listening,
) -> io::Result<()> {
    // `ServerConf` is not `Clone`, and the other services of a shared server keep their own limit.
    let conf = ServerConf::from_yaml(&server.configuration.to_yaml()).map_err(io::Error::other)?;
    let conf = Arc::new(ServerConf { max_retries: MAX_ATTEMPTS, threads: 1, ..conf });
    on.workers.services().for_each(|worker| drop(server.add_service(worker)));
    let listener = |it: &Socket| BoundListener {
        bound: it.name.bound.clone(),
        inet: it.inet(),
        written: (it.port == Port::Data && it.name.bound != it.name.wanted)
            .then(|| it.name.wanted.clone()),
    };
    gateway.listeners.get_or_init(|| on.sockets.iter().map(listener).collect());
    let shortage = watch::Sender::new(false);
    let plain = Dispatcher::new(gateway, &on.workers, &conf, shortage.clone());
    let secure = plain.with_tls(on.tls.clone());
    let gate = Arc::new(DescriptorGate::new(gateway.clone(), on.workers.clone(), shortage));
    for (name, tls, app) in [("dio accept", false, plain), ("dio accept tls", true, secure)] {
        let is_ours = |socket: &Socket| socket.port == Port::Data && socket.tls == tls;
        if on.sockets.iter().any(is_ours) {
            let mut service = listening::Service::new(name.into(), app);
            service.set_connection_filter(gate.clone());
            server.add_service(Prebound { gate: Some(gate.clone()), ..on.bind(service, is_ours) });
        }
    }

    for (name, port) in [("dio admin", Port::Admin), ("dio metrics", Port::Metrics)] {
        if on.sockets.iter().any(|socket| socket.port == port) {
            let app = KeepIdle(Arc::new(admin::App::new(gateway.clone(), port)));
            let service = listening::Service::new(name.into(), app);
            server.add_service(on.bind(service, |socket| socket.port == port));
        }
    }
    server.add_service(background_service("dio fleet", Watcher::new(gateway.fleet.clone())));
    let data = on.sockets.iter().find(|socket| socket.port == Port::Data);
    let port = data.and_then(|socket| socket.name.bound.rsplit(':').next()?.parse().ok());
    gateway.store.port.store(port.unwrap_or(0), Relaxed);
    server.add_service(background_service("dio store", StoreService(gateway.clone())));
    server.add_service(background_service("dio clerk", Clerk(gateway.clone())));
    server.add_service(background_service("dio ticker", Ticker(gateway.clone())));
    server.add_service(background_service("dio journal", Chronicle(gateway.clone())));
    Ok(())
}

impl Listening {
    fn bind<A>(
        &self,
        mut inner: listening::Service<A>,
        is_ours: impl Fn(&Socket) -> bool,
    ) -> Prebound<A> {
        inner.threads = Some(1);
        let mut fds = Vec::new();
        for socket in self.sockets.iter().filter(|socket| is_ours(socket)) {
            let address = socket.unix_path().unwrap_or(&socket.name.bound);
            let mut listener = match socket.unix_path() {
                Some(path) => {
                    let mode = if socket.port == Port::Admin { 0o660 } else { 0o666 };
                    ListenerConfig::uds(path).permissions(Permissions::from_mode(mode))
                }
                None => ListenerConfig::tcp(address),
            };
            if socket.port == Port::Data {
                listener = listener.l4_buffer(L4BufferSettings::unbuffered());
            }
            inner.add_listener(listener);
            fds.extend(socket.fd.map(|fd| (address.to_owned(), fd)));
        }
        Prebound { inner, fds, stop: self.stop.clone(), gate: None }
    }
}

/// A listening service whose sockets exist already.
struct Prebound<A> {
    inner: listening::Service<A>,
    fds: Vec<(String, std::os::fd::RawFd)>,
    stop: Option<ShutdownWatch>,
    gate: Option<Arc<DescriptorGate>>,
}

#[async_trait]
impl<A: ServerApp + Send + Sync + 'static> Service for Prebound<A> {
    async fn start_service(
        &mut self,
        table: Option<ListenFds>,
        shutdown: ShutdownWatch,
        tasks: usize,
    ) {
        if let Some(table) = &table {
            self.fds.drain(..).for_each(|(address, fd)| table.lock().add(address, fd));
        }
        let mut stop = self.stop.take().unwrap_or(shutdown);
        if let Some(gate) = self.gate.take() {
            stop = gate.when_empty(stop);
        }
        self.inner.start_service(table, stop, tasks).await;
    }

    fn name(&self) -> &str {
        self.inner.name()
    }

    fn threads(&self) -> Option<usize> {
        self.inner.threads
    }

    fn listen_addresses(&self) -> Option<Vec<String>> {
        self.inner.listen_addresses()
    }
}

/// Leaves out Pingora's clean-up, which closes idle connections under clients that are about to
/// reuse them. Each is told `Connection: close` in its next reply instead.
struct KeepIdle<A>(Arc<A>);

#[async_trait]
impl<A: ServerApp + Send + Sync + 'static> ServerApp for KeepIdle<A> {
    async fn process_new(self: &Arc<Self>, stream: Stream, stop: &ShutdownWatch) -> Option<Stream> {
        self.0.process_new(stream, stop).await
    }
}
