//! What this folder adds to Pingora, mostly on a proxy that does nothing else.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use pingora::apps::HttpServerOptions;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::{HttpTask, v1};
use pingora::protocols::{GetSocketDigest, Stream, l4};
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorType, Result};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};

use super::{
    BodyReader, ConnectionLimits, DetachedSocket, ReplySource, StandIn, flush, serve_connection,
};

/// Long enough for a busy machine; no test passes by reaching it.
const PATIENCE: Duration = Duration::from_secs(60);
/// The proxy numbers its requests with this header, and the backend its replies.
const ATTEMPT: &str = "x-attempt";

/// What the backend does with one attempt.
#[derive(Clone, Copy)]
enum Step {
    Answers(&'static [&'static str]),
    /// It writes the header and these chunks at once, and closes.
    DiesAfter(&'static [&'static str]),
    HangsAfter(&'static str),
    HangsAtOnce,
    /// It writes this many chunks at once, and never ends.
    Pauses(usize),
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn stream(socket: TcpStream) -> Stream {
    Box::new(l4::stream::Stream::from(socket))
}

/// Notes the request's body in `bodies`.
async fn play(socket: TcpStream, script: &[Step], bodies: &Mutex<Vec<Vec<u8>>>) -> Option<()> {
    let mut session = v1::server::HttpSession::new(stream(socket));
    session.read_request().await.ok()??;
    let attempt: usize = session.get_header(ATTEMPT)?.to_str().ok()?.parse().ok()?;
    let mut body = Vec::new();
    while let Some(part) = session.read_body_bytes().await.ok()? {
        body.extend(part);
    }
    bodies.lock().push(body);

    let reply = |chunks: &[&str]| {
        let head = format!(
            "HTTP/1.1 200 OK\r\n{ATTEMPT}: {attempt}\r\nconnection: close\r\n\
             transfer-encoding: chunked\r\n\r\n"
        );
        chunks.iter().fold(head, |text, chunk| format!("{text}{:x}\r\n{chunk}\r\n", chunk.len()))
    };
    let (text, hangs) = match script[attempt - 1] {
        Step::Answers(chunks) => (reply(chunks) + "0\r\n\r\n", false),
        Step::DiesAfter(chunks) => (reply(chunks), false),
        Step::HangsAfter(chunk) => (reply(&[chunk]), true),
        Step::Pauses(chunks) => (reply(&vec!["~"; chunks]), true),
        Step::HangsAtOnce => (String::new(), true),
    };
    let mut socket = session.into_inner();
    socket.write_all(text.as_bytes()).await.ok()?;
    socket.flush().await.ok()?;
    if hangs {
        std::future::pending::<()>().await;
    }
    Some(())
}

/// One request. The header is withheld until the first byte of a body.
#[derive(Default)]
struct Progress {
    body: Bytes,
    attempt: usize,
    withheld: Option<ResponseHeader>,
    has_begun: bool,
    writes: VecDeque<HttpTask>,
    deadline: Option<Instant>,
}

impl ReplySource for Mutex<Progress> {
    fn next_write(&self) -> Option<HttpTask> {
        self.lock().writes.pop_front()
    }

    fn deadline(&self) -> Option<Instant> {
        self.lock().deadline
    }

    fn on_time(&self) -> Result<()> {
        match self.lock().deadline.take_if(|deadline| *deadline <= Instant::now()) {
            Some(_) => Err(Error::new(ErrorType::ReadTimedout)),
            None => Ok(()),
        }
    }
}

impl Progress {
    fn write(&mut self, chunk: Bytes) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.writes.push_back(HttpTask::Header(Box::new(self.withheld.take().unwrap()), false));
        }
        self.writes.push_back(HttpTask::Body(Some(chunk), false));
    }

    /// Called only where the backend is about to hang, so that a slow machine changes nothing.
    fn set_deadline(&mut self) {
        self.deadline = Some(Instant::now() + Duration::from_millis(30));
    }
}

/// Makes one attempt for each step of the script, and joins their bodies.
struct BareProxy {
    backend: SocketAddr,
    script: &'static [Step],
}

#[async_trait]
impl ProxyHttp for BareProxy {
    type CTX = Arc<Mutex<Progress>>;

    fn new_ctx(&self) -> Self::CTX {
        Arc::default()
    }

    async fn request_filter(&self, session: &mut Session, it: &mut Self::CTX) -> Result<bool> {
        let length =
            session.get_header("content-length").and_then(|it| it.to_str().ok()?.parse().ok());
        let (mut reader, mut body) = (BodyReader::new(session, length), Vec::new());
        while reader.read_into(&mut body).await? {}
        drop(reader);
        if length.is_some() && !session.is_http2() {
            assert_eq!(session.body_bytes_read(), 0, "Pingora has read the body");
        }
        it.lock().body = body.into();
        StandIn::install(session, it.clone());
        Ok(false)
    }

    async fn upstream_peer(&self, _: &mut Session, it: &mut Self::CTX) -> Result<Box<HttpPeer>> {
        let mut it = it.lock();
        if matches!(self.script[it.attempt], Step::HangsAtOnce) {
            it.set_deadline();
        }
        it.attempt += 1;
        Ok(Box::new(HttpPeer::new(self.backend, false, String::new())))
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        it: &mut Self::CTX,
    ) -> Result<()> {
        let it = it.lock();
        request.remove_header("transfer-encoding");
        request.insert_header("content-length", it.body.len())?;
        request.insert_header(ATTEMPT, it.attempt)
    }

    async fn request_body_filter(
        &self,
        _: &mut Session,
        body: &mut Option<Bytes>,
        end: bool,
        it: &mut Self::CTX,
    ) -> Result<()> {
        assert!(end && body.is_none(), "Pingora has a body of its own");
        *body = Some(it.lock().body.clone());
        Ok(())
    }

    async fn response_filter(
        &self,
        _: &mut Session,
        response: &mut ResponseHeader,
        it: &mut Self::CTX,
    ) -> Result<()> {
        let mut header = response.clone();
        header.remove_header("connection");
        it.lock().withheld = Some(header);
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        body: &mut Option<Bytes>,
        end: bool,
        it: &mut Self::CTX,
    ) -> Result<Option<Duration>> {
        let mut it = it.lock();
        if let Some(chunk) = body.take().filter(|chunk| !chunk.is_empty()) {
            it.write(chunk);
            if matches!(self.script[it.attempt - 1], Step::HangsAfter(_)) {
                it.set_deadline();
            }
        }
        it.writes.extend(end.then_some(HttpTask::Done));
        Ok(None)
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<Error>,
        it: &mut Self::CTX,
        _reused: bool,
    ) -> Box<Error> {
        error.set_retry(it.lock().attempt < self.script.len());
        error
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        _: &Error,
        it: &mut Self::CTX,
    ) -> FailToProxy {
        it.lock().write("gave up".into());
        it.lock().writes.push_back(HttpTask::Done);
        flush(session).await.unwrap();
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }
}

/// Serves `proxy` as the gateway serves its own.
async fn serve(proxy: BareProxy, listener: TcpListener) {
    let mut proxy = pingora_proxy::http_proxy(&Arc::new(ServerConf::default()), proxy);
    let mut options = HttpServerOptions::default();
    options.h2c = true;
    proxy.server_options = Some(options);
    let proxy = Arc::new(proxy);
    let (_running, stop) = tokio::sync::watch::channel(false);
    while let Ok((socket, _)) = listener.accept().await {
        let (proxy, stop) = (proxy.clone(), stop.clone());
        let limits = ConnectionLimits { client_timeout: PATIENCE, shortage: stop.clone(), stop };
        tokio::spawn(async move { serve_connection(&proxy, stream(socket), limits).await });
    }
}

#[derive(Clone, Copy, Debug)]
enum Sent {
    WithLength,
    Chunked,
    OverHttp2,
}

const EVERY_WAY: [Sent; 3] = [Sent::WithLength, Sent::Chunked, Sent::OverHttp2];

/// The attempt whose header the client got, and the body.
type Reply = (usize, String);

fn reply(headers: &http::HeaderMap, body: Vec<u8>) -> Reply {
    (headers[ATTEMPT].to_str().unwrap().parse().unwrap(), String::from_utf8(body).unwrap())
}

async fn ask_http1(socket: TcpStream, sent: Sent, bodies: &[&[u8]]) -> Vec<Reply> {
    let (mut connection, mut replies) = (stream(socket), Vec::new());
    for body in bodies {
        let mut request = RequestHeader::build("POST", b"/", None).unwrap();
        request.insert_header("host", "localhost").unwrap();
        match sent {
            Sent::Chunked => request.insert_header("transfer-encoding", "chunked").unwrap(),
            _ => request.insert_header("content-length", body.len()).unwrap(),
        }
        let mut session = v1::client::HttpSession::new(connection);
        session.write_request_header(Box::new(request)).await.unwrap();
        for part in body.chunks(10_000) {
            session.write_body(part).await.unwrap();
        }
        session.finish_body().await.unwrap();
        session.read_response().await.unwrap();
        let mut text = Vec::new();
        while let Some(part) = session.read_body_bytes().await.unwrap() {
            text.extend(part);
        }
        replies.push(reply(&session.resp_header().unwrap().headers, text));
        session.respect_keepalive();
        connection = session.reuse().await.expect("the reply promises keep-alive");
    }
    replies
}

async fn ask_http2(socket: TcpStream, bodies: &[&[u8]]) -> Vec<Reply> {
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let mut replies = Vec::new();
    for body in bodies {
        client = client.ready().await.unwrap();
        let request = http::Request::post("http://localhost/").body(()).unwrap();
        let (response, mut upload) = client.send_request(request, false).unwrap();
        upload.send_data(Bytes::copy_from_slice(body), true).unwrap();
        let (head, mut download) = response.await.unwrap().into_parts();
        let mut text = Vec::new();
        while let Some(part) = download.data().await {
            text.extend(part.unwrap());
        }
        replies.push(reply(&head.headers, text));
    }
    replies
}

/// Returns a connection to the proxy, and the bodies that the backend gets.
async fn start(script: &'static [Step]) -> (TcpStream, Arc<Mutex<Vec<Vec<u8>>>>) {
    let ((front, proxy), (back, backend)) = (listen().await, listen().await);
    let received = Arc::new(Mutex::new(Vec::new()));
    let noted = received.clone();
    tokio::spawn(serve(BareProxy { backend, script }, front));
    tokio::spawn(async move {
        while let Ok((socket, _)) = back.accept().await {
            let noted = noted.clone();
            tokio::spawn(async move { play(socket, script, &noted).await });
        }
    });
    (TcpStream::connect(proxy).await.unwrap(), received)
}

/// Sends `bodies` in turn on one connection. Returns the replies, and the bodies that the backend got.
async fn run(script: &'static [Step], sent: Sent, bodies: &[&[u8]]) -> (Vec<Reply>, Vec<Vec<u8>>) {
    let (socket, received) = start(script).await;
    let replies = match sent {
        Sent::OverHttp2 => timeout(PATIENCE, ask_http2(socket, bodies)).await,
        _ => timeout(PATIENCE, ask_http1(socket, sent, bodies)).await,
    };
    (replies.expect("the reply never ended"), received.lock().clone())
}

#[tokio::test]
async fn a_body_that_was_already_read_is_sent_on_every_attempt() {
    // Pingora's own buffer for retries ends at 64 KiB.
    for size in [0, 10, (64 << 10) + 1, 1 << 20] {
        let body: Vec<u8> = (0..=250).cycle().take(size).collect();
        for sent in EVERY_WAY {
            let script = &[Step::DiesAfter(&[]), Step::Answers(&["ok"])];
            let (replies, received) = run(script, sent, &[&body]).await;
            assert_eq!(replies, [(2, "ok".into())], "{size} bytes, {sent:?}");
            assert!(received == [&body[..], &body], "{size} bytes, {sent:?}");
        }
    }
}

#[tokio::test]
async fn a_body_is_read_past_the_session_and_the_next_request_begins_after_it() {
    let bodies =
        ["a".repeat(10), "GET / HTTP/1.1\r\n\r\n".repeat(20_000), String::new(), "d".into()];
    let with_length = |body: &String| {
        format!("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    };
    let chunked =
        "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n1\r\nc\r\n0\r\n\r\n";
    let requests: String =
        bodies.iter().map(|body| with_length(body).repeat(2) + chunked).collect();
    let expected: Vec<_> =
        bodies.iter().flat_map(|body| [body.as_bytes(), body.as_bytes(), b"c"]).collect();

    let (mut socket, received) = start(&[Step::Answers(&["~"])]).await;
    socket.write_all(requests.as_bytes()).await.unwrap();
    let mut text = Vec::new();
    while text.iter().filter(|&&byte| byte == b'~').count() < expected.len() {
        assert!(timeout(PATIENCE, socket.read_buf(&mut text)).await.unwrap().unwrap() > 0);
    }
    assert!(*received.lock() == expected);
}

#[tokio::test]
async fn the_header_is_withheld_and_no_byte_is_lost_when_an_attempt_fails() {
    let script = &[Step::DiesAfter(&[]), Step::DiesAfter(&["a", "b", "c"]), Step::Answers(&["d"])];
    for sent in EVERY_WAY {
        assert_eq!(run(script, sent, &[b"hi"]).await.0, [(2, "abcd".into())], "{sent:?}");
    }
}

#[tokio::test]
async fn no_part_of_a_burst_is_withheld_through_the_silence_after_it() {
    for chunks in 1..=12 {
        let (mut socket, _) = start(vec![Step::Pauses(chunks)].leak()).await;
        socket.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
        let mut text = Vec::new();
        while text.iter().filter(|&&byte| byte == b'~').count() < chunks {
            assert!(timeout(PATIENCE, socket.read_buf(&mut text)).await.unwrap().unwrap() > 0);
        }
    }
}

#[tokio::test]
async fn a_deadline_ends_an_attempt_during_silence() {
    let script = &[Step::HangsAtOnce, Step::HangsAfter("a"), Step::Answers(&["b"])];
    for sent in EVERY_WAY {
        assert_eq!(run(script, sent, &[b"hi"]).await.0, [(2, "ab".into())], "{sent:?}");
    }
}

#[tokio::test]
async fn the_clients_connection_is_kept_after_an_attempt_has_failed() {
    let saved: &[Step] = &[Step::DiesAfter(&["a "]), Step::Answers(&["b"])];
    for (script, text) in [(saved, "a b"), (&[Step::DiesAfter(&["a "])], "a gave up")] {
        for sent in EVERY_WAY {
            let (replies, _) = run(script, sent, &[b"one", b"two", b"three"]).await;
            assert_eq!(replies, vec![(1, text.into()); 3], "{sent:?}");
        }
    }
}

#[test]
fn a_detached_connection_outlives_the_runtime_that_accepted_it() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (mut client, detached) = runtime().block_on(async {
        let (listener, address) = listen().await;
        let client = std::net::TcpStream::connect(address).unwrap();
        let accepted = l4::listener::Listener::from(listener).accept().await.unwrap();
        (client, DetachedSocket::copy_of(&(Box::new(accepted) as _)).unwrap())
    });
    std::io::Write::write_all(&mut client, b"?").unwrap();
    runtime().block_on(async {
        let mut attached = detached.attach().unwrap();
        let digest = attached.get_socket_digest().unwrap();
        assert_eq!(digest.peer_addr(), Some(&client.local_addr().unwrap().into()));
        assert_eq!(attached.read_u8().await.unwrap(), b'?');
        attached.write_u8(b'!').await.unwrap();
    });
    // The end shows that no copy of the descriptor is left open.
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(std::io::read_to_string(client).unwrap(), "!");
}
