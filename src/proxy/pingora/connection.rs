//! The loop over one client connection.
//!
//! Pingora's own closes the connection after any upstream error. But a stream's header has promised
//! keep-alive by then, and the client's next request would race with that close and be lost. Here
//! a connection is kept whenever its last reply was written to the end.
//!
//! Pingora also has one limit for each read, be the client idle or in mid-header. So a request's
//! header is awaited here, and handed over whole and alone.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use pingora::apps::{HttpServerApp, ServerApp};
use pingora::protocols::http::ServerSession;
use pingora::protocols::{ALPN, Stream};
use pingora::server::ShutdownWatch;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep, timeout, timeout_at};

use super::client_stream::ClientStream;

/// Longer than the idle limits of common clients and cloud balancers, so that they close first.
const KEEPALIVE: Duration = Duration::from_secs(620);
/// A connection that was used more recently is not closed for its descriptor, since its next
/// request may be on the way.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const USUAL_HEADER: usize = 4 << 10;
/// These two are as in Pingora, which refuses a larger header.
const LARGEST_HEADER: usize = 1 << 20;
const MOST_FIELDS: usize = 256;
const H2_PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

tokio::task_local! {
    /// Pingora drops a request's session without a word, so it comes back through here.
    static ANSWERED: Cell<Option<Box<ServerSession>>>;
}

/// Takes a session whose reply is complete. An HTTP/2 one has no loop here, and is dropped.
pub(super) fn give_back(session: Box<ServerSession>) {
    let _ = ANSWERED.try_with(|answered| answered.set(Some(session)));
}

/// What may end a connection between requests.
pub(crate) struct ConnectionLimits {
    /// For the first request to begin, and for any header to arrive once it has begun.
    pub(crate) client_timeout: Duration,
    /// True while new clients wait for a descriptor.
    pub(crate) shortage: watch::Receiver<bool>,
    pub(crate) stop: ShutdownWatch,
}

/// Serves a connection with `app`, whose requests must install a [`super::StandIn`].
pub(crate) async fn serve_connection<A>(app: &Arc<A>, stream: Stream, limits: ConnectionLimits)
where
    A: HttpServerApp + Send + Sync + 'static,
{
    let timer = Box::pin(sleep(IDLE_AFTER));
    let connection = Connection { limits, timer, unread: BytesMut::new() };
    ANSWERED.scope(Cell::new(None), connection.serve(app, stream)).await;
}

struct Connection {
    limits: ConnectionLimits,
    /// Moving a timer later is cheaper than making one for each request.
    timer: Pin<Box<Sleep>>,
    /// The start of the next request.
    unread: BytesMut,
}

/// In each method, `None` means that the connection is to be closed.
impl Connection {
    async fn serve<A>(mut self, app: &Arc<A>, mut stream: Stream) -> Option<()>
    where
        A: HttpServerApp + Send + Sync + 'static,
    {
        let mut arrived = self.await_header(&mut stream, self.limits.client_timeout).await?;
        let is_http2 = match stream.get_ssl_digest() {
            Some(_) => stream.selected_alpn_proto() == Some(ALPN::H2),
            None => {
                app.server_options().is_some_and(|options| options.h2c)
                    && self.unread.starts_with(H2_PREFACE)
            }
        };
        if is_http2 {
            self.unread.starts_with(H2_PREFACE).then_some(())?;
            let stream = ClientStream::wrap(stream, self.unread);
            return app.process_new(stream, &self.limits.stop).await.map(drop);
        }
        let mut stream = ClientStream::wrap(stream, BytesMut::new());
        loop {
            self.answer(app, stream, arrived).await;
            // Boxed, so that the task of every open stream does not keep room for a session.
            let finishing = Box::pin(ServerSession::finish(*ANSWERED.with(Cell::take)?));
            let (reusable, next) = finishing.await.ok()??.into_parts();
            (stream, self.unread) = (reusable, next.unwrap_or_default());
            ClientStream::of(&stream)?.reset();
            arrived = self.await_header(&mut stream, KEEPALIVE).await?;
        }
    }

    fn answer<'a, A>(
        &'a mut self,
        app: &'a Arc<A>,
        stream: Stream,
        arrived: Arrived,
    ) -> impl Future + Send + 'a
    where
        A: HttpServerApp + Send + Sync + 'static,
    {
        let mut header = std::mem::take(&mut self.unread);
        if let (Arrived::Header { size }, Some(client)) = (arrived, ClientStream::of(&stream)) {
            // The session keeps this buffer for as long as the reply lasts, so it gets a small one.
            let copy = BytesMut::from(&header[..size]);
            header.advance(size);
            client.begin_body(std::mem::replace(&mut header, copy));
        }
        let mut session = ServerSession::new_http1(stream);
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(header);
        // If the signal that Pingora gets is set, it tells the client `Connection: close`.
        let ConnectionLimits { shortage, stop, .. } = &self.limits;
        app.process_new_http(session, if *shortage.borrow() { shortage } else { stop })
    }

    async fn await_header(&mut self, stream: &mut Stream, idle_limit: Duration) -> Option<Arrived> {
        self.await_first_byte(stream, idle_limit).await?;
        let (mut deadline, mut seen) = (None, 0);
        loop {
            if let Some(arrived) = what_arrived(&self.unread, seen) {
                return Some(arrived);
            }
            seen = self.unread.len();
            let deadline =
                *deadline.get_or_insert_with(|| Instant::now() + self.limits.client_timeout);
            timeout_at(deadline, read_more(stream, &mut self.unread)).await.ok()??;
        }
    }

    async fn await_first_byte(&mut self, stream: &mut Stream, limit: Duration) -> Option<()> {
        let Self { limits, timer, unread } = self;
        timer.as_mut().reset(Instant::now() + IDLE_AFTER.min(limit));
        let idle = async {
            timer.await;
            let shortage = async { limits.shortage.wait_for(|is_short| *is_short).await.is_ok() };
            let _ = timeout(limit.saturating_sub(IDLE_AFTER), shortage).await;
        };
        let first_byte = async {
            loop {
                // RFC 9112, section 2.2: empty lines may come before a request.
                unread.advance(unread.iter().take_while(|byte| b"\r\n".contains(byte)).count());
                if !unread.is_empty() {
                    return Some(());
                }
                read_more(stream, unread).await?;
            }
        };
        tokio::select! {
            biased;
            arrived = first_byte => arrived,
            () = idle => None,
        }
    }
}

async fn read_more(stream: &mut Stream, unread: &mut BytesMut) -> Option<()> {
    unread.reserve(USUAL_HEADER);
    stream.read_buf(unread).await.ok().filter(|&size| size > 0).map(drop)
}

/// Enough for Pingora to take or refuse without reading on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Arrived {
    Header {
        size: usize,
    },
    /// HTTP/2, or nonsense.
    Other,
}

/// `None` while more is needed. The first `seen` bytes of `start` were not enough.
fn what_arrived(start: &[u8], seen: usize) -> Option<Arrived> {
    if H2_PREFACE.starts_with(start) {
        return (start.len() == H2_PREFACE.len()).then_some(Arrived::Other);
    }
    let is_too_large = start.len() > LARGEST_HEADER;
    let header = match start.first() {
        // Parsing only after a new line, or a header sent byte by byte would take quadratic time.
        Some(first) if first.is_ascii_graphic() => {
            memchr::memchr(b'\n', &start[seen..]).and_then(|_| parse_header(start))
        }
        _ => Some(Arrived::Other),
    };
    header.or(is_too_large.then_some(Arrived::Other))
}

fn parse_header(start: &[u8]) -> Option<Arrived> {
    // Pingora repairs some URIs that httparse refuses, so the request line is left to it.
    let (line, fields) = start.split_at(memchr::memchr(b'\n', start)? + 1);
    if ![b"HTTP/1.1", b"HTTP/1.0"].iter().any(|version| line.trim_ascii_end().ends_with(*version)) {
        return Some(Arrived::Other);
    }
    match httparse::parse_headers(fields, &mut [httparse::EMPTY_HEADER; MOST_FIELDS]) {
        Ok(httparse::Status::Complete((size, _))) => {
            Some(Arrived::Header { size: line.len() + size })
        }
        Ok(httparse::Status::Partial) => None,
        Err(_) => Some(Arrived::Other),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_header_is_judged_at_its_last_byte_however_it_arrives(
            header in "P[A-Z]{2,5} /[a-z <]{0,9} HTTP/1\\.[01]\r?\n([a-z]{1,5}: [a-z]{0,5}\r?\n){0,4}\r?\n",
            step in 1..20_usize,
        ) {
            let mut seen = 0;
            while seen < header.len() {
                let size = header.len().min(seen + step);
                let whole = (size == header.len()).then_some(Arrived::Header { size });
                prop_assert_eq!(what_arrived(&header.as_bytes()[..size], seen), whole);
                seen = size;
            }
        }
    }

    #[test]
    fn what_is_not_http_1_is_judged_at_once() {
        for start in
            [&b"\x16\x03\x01"[..], b"hello\r\n", b"GET /\n", b"GET / HTTP/1.1\na b\n", H2_PREFACE]
        {
            assert_eq!(what_arrived(start, 0), Some(Arrived::Other), "{start:?}");
        }
        assert_eq!(what_arrived(&H2_PREFACE[..20], 0), None);
    }
}
