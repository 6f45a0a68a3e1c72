//! The least that a proxy on Pingora does: round robin, and a line in an access log. It is the floor
//! that `tests/peers/overhead.py` measures dio against, with dio's allocator and number of threads.
//!
//! `cargo run --release --example bare_pingora -- 127.0.0.1:8085 127.0.0.1:8000 127.0.0.1:8001`

use std::io::{BufWriter, Stderr, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use async_trait::async_trait;
use parking_lot::Mutex;
use pingora::server::Server;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora_proxy::{ProxyHttp, Session};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct RoundRobin {
    backends: Vec<HttpPeer>,
    requests: AtomicUsize,
    log: Mutex<BufWriter<Stderr>>,
}

#[async_trait]
impl ProxyHttp for RoundRobin {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> pingora::Result<Box<HttpPeer>> {
        let turn = self.requests.fetch_add(1, Relaxed) % self.backends.len();
        Ok(Box::new(self.backends[turn].clone()))
    }

    async fn logging(&self, session: &mut Session, _: Option<&pingora::Error>, (): &mut ()) {
        let (time, request) = (humantime::format_rfc3339(SystemTime::now()), session.req_header());
        let client = session.client_addr().map(ToString::to_string).unwrap_or_default();
        let status = session.response_written().map_or(0, |reply| reply.status.as_u16());
        let (method, path, bytes) =
            (&request.method, request.uri.path(), session.body_bytes_sent());
        let _ = writeln!(self.log.lock(), "{time} {client} {method} {path} {status} {bytes}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [listen, backends @ ..] = &arguments[..] else { return Err("give an address".into()) };
    if backends.is_empty() {
        return Err("give at least one backend after the address".into());
    }
    let peer = |address: &String| {
        address.parse::<std::net::SocketAddr>().map(|it| HttpPeer::new(it, false, String::new()))
    };
    let proxy = RoundRobin {
        backends: backends.iter().map(peer).collect::<Result<_, _>>()?,
        requests: AtomicUsize::new(0),
        log: Mutex::new(BufWriter::new(std::io::stderr())),
    };
    let threads = std::thread::available_parallelism()?.get();
    let conf = ServerConf { threads, work_stealing: false, ..ServerConf::default() };
    let mut server = Server::new_with_opt_and_conf(None, conf);
    server.bootstrap();
    let mut service = pingora_proxy::http_proxy_service(&server.configuration, proxy);
    service.add_tcp(listen);
    server.add_service(service);
    server.run_forever()
}
