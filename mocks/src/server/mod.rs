//! The engine as an HTTP server, on a thread of its own.

mod agent;
mod dialect;
mod inference;
mod probes;
mod routes;
mod sleep;
mod state;

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};
use tokio::sync::oneshot;

pub(crate) use self::agent::{AgentTurn, Part};
pub use self::dialect::whole_stream;
use crate::{Config, Fault};
use state::Shared;
pub use state::{Seen, Stats};

/// A running mock engine. Usable from sync and async code; dropping it kills it.
pub struct Mock {
    shared: Arc<Shared>,
    address: Address,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    /// Keeps a killed one's port from the OS, which could hand it to a stranger. Nobody listens.
    reserved: Option<TcpSocket>,
}

#[derive(Clone)]
enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Mock {
    /// Starts on a loopback port from the OS.
    pub fn start(config: Config) -> io::Result<Mock> {
        Mock::start_at(config, ([127, 0, 0, 1], 0).into())
    }

    pub fn start_at(config: Config, address: SocketAddr) -> io::Result<Mock> {
        Mock::launch(config, Address::Tcp(address))
    }

    pub fn start_unix(config: Config, path: &Path) -> io::Result<Mock> {
        Mock::launch(config, Address::Unix(path.into()))
    }

    /// `http://HOST:PORT`, or `unix:PATH`.
    pub fn url(&self) -> String {
        match &self.address {
            Address::Tcp(address) => format!("http://{address}"),
            Address::Unix(path) => format!("unix:{}", path.display()),
        }
    }

    /// Unspecified on a unix socket.
    pub fn addr(&self) -> SocketAddr {
        match self.address {
            Address::Tcp(address) => address,
            Address::Unix(_) => ([0, 0, 0, 0], 0).into(),
        }
    }

    /// Closes every socket at once, as a killed process would. What it saw stays readable.
    pub fn kill(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
            if let Address::Tcp(address) = self.address {
                self.reserved = bound_socket(address).ok();
            }
        }
    }

    /// Kills it and starts afresh at the same address: no cache, faults or counts.
    pub fn restart(&mut self) -> io::Result<()> {
        self.kill();
        self.reserved = None;
        *self = Mock::launch(self.shared.config.clone(), self.address.clone())?;
        Ok(())
    }

    pub fn set_slowdown(&self, slowdown: f64) {
        self.shared.state.lock().engine.set_slowdown(slowdown);
    }

    pub fn is_asleep(&self) -> bool {
        *self.shared.asleep.borrow()
    }

    pub fn set_models(&self, models: &[&str]) {
        self.shared.state.lock().models = models.iter().map(|&model| model.into()).collect();
    }

    /// In force until [`Mock::heal`].
    pub fn inject(&self, fault: Fault) {
        self.shared.state.lock().faults.add(fault, None);
    }

    /// For the next `times` requests that it applies to. `Hang` and `Frozen` last until healed.
    pub fn inject_times(&self, fault: Fault, times: u32) {
        self.shared.state.lock().faults.add(fault, Some(times));
    }

    /// Ends every fault and stub.
    pub fn heal(&self) {
        self.shared.heal();
    }

    /// Answers `path` with these bytes from now on.
    pub fn stub(&self, path: &str, status: u16, kind: &'static str, body: impl Into<Bytes>) {
        self.shared.state.lock().stubs.insert(path.into(), (status, kind, body.into()));
    }

    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// The latest requests other than probes, oldest first.
    pub fn requests(&self) -> Vec<Seen> {
        self.shared.state.lock().requests.iter().cloned().collect()
    }

    /// The latest requests for health, metrics, version and models, oldest first.
    pub fn probes(&self) -> Vec<Seen> {
        self.shared.state.lock().probes.iter().cloned().collect()
    }

    fn launch(config: Config, address: Address) -> io::Result<Mock> {
        let shared = Arc::new(Shared::new(config));
        let (stop, stopped) = oneshot::channel::<()>();
        let (report, bound) = std::sync::mpsc::channel();
        let served = shared.clone();
        let thread = std::thread::Builder::new().name("mock".into()).spawn(move || {
            let run = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(async {
                    let (listener, address) = bind(address)?;
                    tokio::spawn(served.clone().run_engine());
                    tokio::spawn(accept(listener, served));
                    let _ = report.send(Ok(address));
                    let _ = stopped.await;
                    io::Result::Ok(())
                })
            };
            if let Err(error) = run() {
                let _ = report.send(Err(error));
            }
        })?;
        let address = bound.recv().map_err(io::Error::other)??;
        Ok(Mock { shared, address, running: Some((stop, thread)), reserved: None })
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.kill();
    }
}

fn bind(address: Address) -> io::Result<(Listener, Address)> {
    match address {
        Address::Tcp(address) => {
            let socket = bound_socket(address)?;
            let address = Address::Tcp(socket.local_addr()?);
            Ok((Listener::Tcp(socket.listen(4096)?), address))
        }
        Address::Unix(path) => {
            let is_socket = path.metadata().is_ok_and(|file| file.file_type().is_socket());
            if is_socket && std::os::unix::net::UnixStream::connect(&path).is_err() {
                std::fs::remove_file(&path)?;
            }
            Ok((Listener::Unix(UnixListener::bind(&path)?), Address::Unix(path)))
        }
    }
}

fn bound_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn accept(listener: Listener, shared: Arc<Shared>) {
    loop {
        let accepted = match &listener {
            Listener::Tcp(tcp) => tcp.accept().await.map(|(stream, _)| {
                let _ = stream.set_nodelay(true);
                tokio::spawn(serve(stream, shared.clone()));
            }),
            Listener::Unix(unix) => unix.accept().await.map(|(stream, _)| {
                tokio::spawn(serve::<UnixStream>(stream, shared.clone()));
            }),
        };
        if accepted.is_err() {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn serve<S: AsyncRead + AsyncWrite + Unpin>(stream: S, shared: Arc<Shared>) {
    shared.state.lock().stats.connections += 1;
    let idle = shared.config.keep_alive_ms.map(Duration::from_millis);
    let service = hyper::service::service_fn(|request| routes::answer(shared.clone(), request));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

#[cfg(test)]
mod tests;
