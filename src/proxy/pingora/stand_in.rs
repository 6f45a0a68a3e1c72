//! A session that Pingora's proxy takes for the client's, and that owns the real one.
//!
//! It says that the request has no body, so that Pingora calls `request_body_filter` exactly once
//! for each attempt. It drops what Pingora writes, and writes what its [`ReplySource`] has ready instead.
//! And since Pingora watches it for a hang-up whenever the backend is silent, it can keep time.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, Stream};
use http::HeaderMap;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Digest;
use pingora::protocols::http::custom::CustomMessageWrite;
use pingora::protocols::http::custom::server::Session as CustomSession;
use pingora::protocols::http::{HttpTask, ServerSession};
use pingora::protocols::l4::socket::SocketAddr;
use pingora::{Error, ErrorType, Result};
use pingora_proxy::Session;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use super::client_stream::ClientStream;

/// Pingora's write timeout covers one whole write. In pieces of this size it limits a stall, and
/// not the time that a slow but steady client takes.
const LARGEST_WRITE: usize = 64 << 10;
/// A write that takes longer is delayed by the client.
const SLOW_WRITE: Duration = Duration::from_millis(500);
/// Pingora hands over at most this many parts at once, so after as many, more have often arrived.
const FULL_BATCH: usize = 4;
/// How often Pingora may poll a request before it hands over a batch that has arrived: once for
/// each half of its pump, and once more because it polls its sources in random order.
const POLLS_TO_NEXT_BATCH: usize = 3;

type Messages = Box<dyn Stream<Item = Result<Bytes>> + Unpin + Send + Sync>;

/// Where a [`StandIn`] gets the reply from.
pub(crate) trait ReplySource: Send + Sync + 'static {
    /// A header, a part of the body, or `Done` for its end.
    fn next_write(&self) -> Option<HttpTask>;

    /// Pending while the client may not have the next write yet.
    fn poll_ready(&self, _context: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Whether the client is to be told not to use its connection again.
    fn closes_connection(&self) -> bool {
        false
    }

    /// When [`ReplySource::on_time`] must be called next.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// An error ends the attempt. It may be called early.
    fn on_time(&self) -> Result<()> {
        Ok(())
    }

    /// The client has delayed a write for `waited` more.
    fn on_slow_client(&self, _waited: Duration) {}

    fn on_client_left(&self) {}

    /// A write that was taken from the feed never reached the client.
    fn on_write_failed(&self) {}
}

struct SpentStream;

impl ReplySource for SpentStream {
    fn next_write(&self) -> Option<HttpTask> {
        None
    }
}

pub(crate) struct StandIn {
    real: ServerSession,
    feed: Arc<dyn ReplySource>,
    /// It outlives each wait, since most deadlines only move later.
    timer: Option<Pin<Box<Sleep>>>,
    state: WriteState,
    /// The last writes were withheld, to leave with those of the next batch.
    awaits_batch: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum WriteState {
    Open,
    /// A write is under way, or was cut off. In the second case nothing may follow it.
    Writing,
    /// The reply has been written to its end.
    Complete,
}

impl StandIn {
    /// Call once the request's body has been read, or will not be.
    pub(crate) fn install(session: &mut Session, feed: Arc<dyn ReplySource>) {
        let mut real = std::mem::replace(&mut *session.downstream_session, nothing());
        if real.is_body_done()
            && !real.is_upgrade_req()
            && let Some(stream) = client_stream(&real)
        {
            stream.pause_reads(true);
        }
        let stand_in =
            Self { real, feed, timer: None, state: WriteState::Open, awaits_batch: false };
        *session.downstream_session = ServerSession::new_custom(Box::new(stand_in));
    }

    /// For a reply that Pingora has written to its end by itself, so that the connection is kept.
    pub(crate) fn install_after_reply(session: &mut Session) {
        if session.as_http1().is_some() && !session.was_upgraded() {
            let real = std::mem::replace(&mut *session.downstream_session, nothing());
            let (feed, state) = (Arc::new(SpentStream), WriteState::Complete);
            let stand_in = Self { real, feed, timer: None, state, awaits_batch: false };
            *session.downstream_session = ServerSession::new_custom(Box::new(stand_in));
        }
    }

    /// With `more_may_follow`, the writes may be withheld until Pingora has nothing more.
    async fn flush(&mut self, more_may_follow: bool) -> Result<()> {
        let written = self.write_all(more_may_follow).await;
        written
            .inspect_err(|_| self.feed.on_write_failed())
            .map_err(|error| self.client_left(error))
    }

    async fn write_all(&mut self, more_may_follow: bool) -> Result<()> {
        if self.state == WriteState::Writing {
            return Err(Error::new(ErrorType::WriteError));
        }
        poll_fn(|context| self.feed.poll_ready(context)).await;
        let mut next = self.feed.next_write();
        while let Some(task) = next {
            next = self.feed.next_write();
            self.state = WriteState::Writing;
            let is_end = matches!(task, HttpTask::Done);
            if matches!(task, HttpTask::Header(..)) && self.feed.closes_connection() {
                self.real.set_keepalive(None);
            }
            if let Some(stream) = client_stream(&self.real) {
                self.awaits_batch = more_may_follow && !is_end && stream.reads_are_paused();
                stream.withhold_writes(
                    self.awaits_batch || next.as_ref().is_some_and(reaches_socket),
                );
            }
            self.write_patiently(task).await?;
            self.state = if is_end { WriteState::Complete } else { WriteState::Open };
        }
        if self.awaits_batch && !more_may_follow {
            self.stop_awaiting_batch();
            // A read sends what was withheld. If it finds a hang-up, so will the next.
            self.real.read_body_or_idle(true).now_or_never();
        }
        Ok(())
    }

    async fn write_patiently(&mut self, task: HttpTask) -> Result<()> {
        // Pingora's own limit covers only the parts of a body.
        let limit = self.real.get_write_timeout().filter(|_| !matches!(task, HttpTask::Body(..)));
        let (mut writing, mut waited) = (pin!(write(&mut self.real, task)), Duration::ZERO);
        // Nearly every write ends at once, and needs no timer.
        if let Some(written) = writing.as_mut().now_or_never() {
            return written;
        }
        while limit.is_none_or(|limit| waited < limit) {
            match timeout(SLOW_WRITE, &mut writing).await {
                Ok(written) => return written,
                Err(_) => self.feed.on_slow_client(SLOW_WRITE),
            }
            waited += SLOW_WRITE;
        }
        Err(Error::new(ErrorType::WriteTimedout))
    }

    fn stop_awaiting_batch(&mut self) {
        self.awaits_batch = false;
        client_stream(&self.real).inspect(|stream| stream.withhold_writes(false));
    }

    fn client_left(&self, error: Box<Error>) -> Box<Error> {
        self.feed.on_client_left();
        error.into_down()
    }
}

/// Writes what the feed of the session's [`StandIn`] has ready.
pub(crate) async fn flush(session: &mut Session) -> Result<()> {
    session.downstream_session.response_duplex_vec(Vec::new()).await.map(drop)
}

async fn write(real: &mut ServerSession, task: HttpTask) -> Result<()> {
    match task {
        HttpTask::Header(header, _) => real.write_response_header(header).await,
        HttpTask::Body(Some(body), _) if real.was_upgraded() => real
            .response_duplex_vec(vec![HttpTask::UpgradedBody(Some(body), false)])
            .await
            .map(drop),
        HttpTask::Body(Some(mut body), _) => {
            while !body.is_empty() {
                real.write_response_body(body.split_to(body.len().min(LARGEST_WRITE)), false)
                    .await?;
            }
            Ok(())
        }
        _ => real.finish_body().await,
    }
}

/// Whether writing `task` is sure to take along what was withheld before it.
fn reaches_socket(task: &HttpTask) -> bool {
    match task {
        HttpTask::Body(body, _) => body.as_ref().is_some_and(|body| !body.is_empty()),
        _ => true,
    }
}

/// `None` over HTTP/2, where the connection is shared.
fn client_stream(real: &ServerSession) -> Option<&ClientStream> {
    ClientStream::of(real.stream()?)
}

/// Fills a session's place for a moment. It must not be used.
fn nothing() -> ServerSession {
    ServerSession::new_custom(Box::new(()))
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if self.state == WriteState::Complete {
            super::connection::give_back(Box::new(std::mem::replace(&mut self.real, nothing())));
        }
    }
}

#[async_trait]
impl CustomSession for StandIn {
    fn is_body_empty(&mut self) -> bool {
        true
    }

    fn is_body_done(&mut self) -> bool {
        !self.real.was_upgraded() || self.real.is_body_done()
    }

    /// Pingora hands over each batch of what the backend sent, after the hooks have seen it.
    async fn response_duplex_vec(&mut self, tasks: Vec<HttpTask>) -> Result<bool> {
        let is_end = tasks.iter().any(HttpTask::is_end);
        let more_may_follow = tasks.len() >= FULL_BATCH && !is_end;
        let failure = tasks.into_iter().find_map(|task| match task {
            HttpTask::Failed(error) => Some(error),
            _ => None,
        });
        self.flush(more_may_follow && failure.is_none()).await?;
        failure.map_or(Ok(is_end), Err)
    }

    /// Pingora waits on this whenever it has nothing to write.
    async fn read_body_or_idle(&mut self, no_body_expected: bool) -> Result<Option<Bytes>> {
        if self.awaits_batch {
            // Pingora drops this future if it has a batch meanwhile.
            for _ in 0..POLLS_TO_NEXT_BATCH {
                tokio::task::yield_now().await;
            }
            self.stop_awaiting_batch();
        }
        loop {
            let Some(deadline) = self.feed.deadline() else {
                let read = self.real.read_body_or_idle(no_body_expected).await;
                return read.map_err(|error| self.client_left(error));
            };
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
            if timer.is_elapsed() || deadline + Duration::from_millis(1) < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                read = self.real.read_body_or_idle(no_body_expected) => {
                    return read.map_err(|error| self.client_left(error));
                }
                () = timer => self.feed.on_time()?,
            }
            // Boxed, or every silent stream would keep room for a write.
            Box::pin(self.flush(false)).await?;
        }
    }

    // The rest is the real session's, or does nothing.

    fn req_header(&self) -> &RequestHeader {
        self.real.req_header()
    }

    fn req_header_mut(&mut self) -> &mut RequestHeader {
        self.real.req_header_mut()
    }

    async fn drain_request_body(&mut self) -> Result<()> {
        self.real.drain_request_body().await
    }

    fn response_written(&self) -> Option<&ResponseHeader> {
        self.real.response_written()
    }

    fn request_summary(&self) -> String {
        self.real.request_summary()
    }

    fn pseudo_raw_h1_request_header(&self) -> Bytes {
        self.real.to_h1_raw()
    }

    fn is_upgrade_req(&self) -> bool {
        self.real.is_upgrade_req()
    }

    fn was_upgraded(&self) -> bool {
        self.real.was_upgraded()
    }

    fn body_bytes_sent(&self) -> usize {
        self.real.body_bytes_sent()
    }

    fn body_bytes_read(&self) -> usize {
        self.real.body_bytes_read()
    }

    fn digest(&self) -> Option<&Digest> {
        self.real.digest()
    }

    fn digest_mut(&mut self) -> Option<&mut Digest> {
        self.real.digest_mut()
    }

    fn client_addr(&self) -> Option<&SocketAddr> {
        self.real.client_addr()
    }

    fn server_addr(&self) -> Option<&SocketAddr> {
        self.real.server_addr()
    }

    async fn shutdown(&mut self, _code: u32, _context: &str) {
        self.real.shutdown().await;
    }

    async fn read_body_bytes(&mut self) -> Result<Option<Bytes>> {
        Ok(None)
    }

    async fn write_response_header(&mut self, _: Box<ResponseHeader>, _end: bool) -> Result<()> {
        Ok(())
    }

    async fn write_response_header_ref(&mut self, _: &ResponseHeader, _end: bool) -> Result<()> {
        Ok(())
    }

    async fn write_body(&mut self, _: Bytes, _end: bool) -> Result<()> {
        Ok(())
    }

    async fn write_trailers(&mut self, _: HeaderMap) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    async fn finish_custom(&mut self) -> Result<()> {
        Ok(())
    }

    fn set_read_timeout(&mut self, _: Option<Duration>) {}

    fn get_read_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_write_timeout(&mut self, _: Option<Duration>) {}

    fn get_write_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_total_drain_timeout(&mut self, _: Option<Duration>) {}

    fn get_total_drain_timeout(&self) -> Option<Duration> {
        None
    }

    fn enable_retry_buffering(&mut self) {}

    fn retry_buffer_truncated(&self) -> bool {
        false
    }

    fn get_retry_buffer(&self) -> Option<Bytes> {
        None
    }

    fn take_custom_message_reader(&mut self) -> Option<Messages> {
        None
    }

    fn restore_custom_message_reader(&mut self, _: Messages) -> Result<()> {
        Ok(())
    }

    fn take_custom_message_writer(&mut self) -> Option<Box<dyn CustomMessageWrite>> {
        None
    }

    fn restore_custom_message_writer(&mut self, _: Box<dyn CustomMessageWrite>) -> Result<()> {
        Ok(())
    }
}
