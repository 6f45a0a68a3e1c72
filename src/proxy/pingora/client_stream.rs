//! A client's connection, with control over when it is read and written.
//!
//! Pingora flushes after a header and after each part of a body, and a write to a socket is the
//! dearest step of a request. It also stops watching for a hang-up once a client has sent a byte
//! too many, and copies a request's body twice. None of that has a setting, so it is dealt with below
//! Pingora.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::{Buf, BufMut, BytesMut};
use parking_lot::Mutex;
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::tls::SslDigest;
use pingora::protocols::{
    ALPN, GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl,
    Stream, TimingDigest, UniqueID, UniqueIDType,
};
use pingora_proxy::Session;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

/// More than this is written at once: copying it would cost about as much.
const MOST_WITHHELD: usize = 16 << 10;
/// Room for a header and a short reply.
const USUALLY_WITHHELD: usize = 2 << 10;
/// Room for a stream's usual event.
const MOST_GATHERED: usize = 1 << 10;
/// Past this much of the next requests, a hang-up shows only when a write fails.
const MOST_READ_AHEAD: usize = 16 << 10;

/// A session lends its stream only as a shared reference, hence the lock and the atomics.
#[derive(Debug)]
pub(super) struct ClientStream {
    socket: Mutex<ClientSocket>,
    /// Written here, and not yet to the socket.
    withheld: BytesMut,
    /// Whether anything has been written since the last flush.
    needs_flush: bool,
    withholds_writes: AtomicBool,
    reads_are_paused: AtomicBool,
    gathers_writes: AtomicBool,
}

#[derive(Debug)]
struct ClientSocket {
    inner: Stream,
    /// Read from `inner`, and not yet from here.
    unread: BytesMut,
    /// The session was given a header, and has read nothing after it.
    is_at_body: bool,
}

/// For a reply that Pingora writes itself: its small writes leave together, at the next flush or read.
pub(crate) fn gather_writes(session: &Session) {
    session
        .stream()
        .and_then(ClientStream::of)
        .inspect(|it| it.gathers_writes.store(true, Relaxed));
}

impl ClientStream {
    /// Undoes what the last request has set.
    pub(super) fn reset(&self) {
        self.pause_reads(false);
        self.gathers_writes.store(false, Relaxed);
    }

    pub(super) fn wrap(inner: Stream, unread: BytesMut) -> Stream {
        let (withholds_writes, reads_are_paused, gathers_writes) = Default::default();
        Box::new(Self {
            socket: Mutex::new(ClientSocket { inner, unread, is_at_body: false }),
            withheld: BytesMut::new(),
            needs_flush: false,
            withholds_writes,
            reads_are_paused,
            gathers_writes,
        })
    }

    pub(super) fn of(stream: &Stream) -> Option<&Self> {
        stream.as_any().downcast_ref()
    }

    /// While set, small writes are kept, to leave with the first write or flush after it, or
    /// else with the first paused read.
    pub(super) fn withhold_writes(&self, withholds: bool) {
        self.withholds_writes.store(withholds, Relaxed);
    }

    /// While set, a read ends only on a hang-up, and what arrives is kept for later.
    pub(super) fn pause_reads(&self, is_paused: bool) {
        self.reads_are_paused.store(is_paused, Relaxed);
    }

    pub(super) fn reads_are_paused(&self) -> bool {
        self.reads_are_paused.load(Relaxed)
    }

    /// Takes back what was read beyond a request's header.
    pub(super) fn begin_body(&self, mut start: BytesMut) {
        let socket = &mut *self.socket.lock();
        start.extend_from_slice(&socket.unread);
        socket.unread = if start.is_empty() { BytesMut::new() } else { start };
        socket.is_at_body = true;
    }

    pub(super) fn is_at_body(&self) -> bool {
        self.socket.lock().is_at_body
    }

    /// Reads behind the session's back.
    pub(super) fn poll_read_into(
        &self,
        context: &mut Context<'_>,
        buffer: &mut impl BufMut,
    ) -> Poll<io::Result<usize>> {
        pin!(self.socket.lock().read_buf(buffer)).poll(context)
    }

    fn inner(&mut self) -> Pin<&mut Stream> {
        Pin::new(&mut self.socket.get_mut().inner)
    }

    fn poll_hang_up(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.needs_flush {
            // A client that is slow to read may still hang up.
            let _ = Pin::new(&mut *self).poll_flush(context)?;
        }
        let ClientSocket { inner, unread, .. } = self.socket.get_mut();
        while unread.len() < MOST_READ_AHEAD {
            if ready!(pin!(inner.read_buf(unread)).poll(context))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }

    /// Writes all that is withheld, with as much of `parts` as fits. Returns how much that was.
    fn poll_release(
        &mut self,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut of_parts = 0;
        while !self.withheld.is_empty() {
            let all: SmallVec<[_; 4]> =
                [IoSlice::new(&self.withheld)].into_iter().chain(parts.iter().copied()).collect();
            let inner = Pin::new(&mut self.socket.get_mut().inner);
            let written = ready!(poll_write_parts(inner, context, &all))?;
            drop(all);
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            of_parts = written.saturating_sub(self.withheld.len());
            self.withheld.advance(written - of_parts);
        }
        // A stream may be open for minutes, and needs no buffer meanwhile.
        self.withheld = BytesMut::new();
        Poll::Ready(Ok(of_parts))
    }
}

/// `writev` goes through the kernel's layer for files, and `send` does not. That costs more than
/// gathering a few parts.
fn poll_write_parts(
    stream: Pin<&mut Stream>,
    context: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    if let [part] = parts {
        return stream.poll_write(context, part);
    }
    if parts.iter().map(|part| part.len()).sum::<usize>() > MOST_GATHERED {
        return stream.poll_write_vectored(context, parts);
    }
    let mut gathered = SmallVec::<[u8; MOST_GATHERED]>::new();
    parts.iter().for_each(|part| gathered.extend_from_slice(part));
    stream.poll_write(context, &gathered)
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.reads_are_paused() {
            return self.poll_hang_up(context);
        }
        if !self.withheld.is_empty() {
            let _ = self.as_mut().poll_flush(context)?;
        }
        Pin::new(self.socket.get_mut()).poll_read(context, buffer)
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.is_at_body = false;
        if self.unread.is_empty() {
            return Pin::new(&mut self.inner).poll_read(context, buffer);
        }
        let size = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..size]);
        self.unread.advance(size);
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.needs_flush = true;
        let size: usize = parts.iter().map(|part| part.len()).sum();
        let may_wait = self.withholds_writes.load(Relaxed) || self.gathers_writes.load(Relaxed);
        if may_wait && self.withheld.len() + size <= MOST_WITHHELD {
            if self.withheld.is_empty() {
                self.withheld.reserve(size.max(USUALLY_WITHHELD));
            }
            parts.iter().for_each(|part| self.withheld.extend_from_slice(part));
            return Poll::Ready(Ok(size));
        }
        match ready!(self.poll_release(context, parts))? {
            0 => poll_write_parts(self.inner(), context, parts),
            written => Poll::Ready(Ok(written)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.withholds_writes.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_release(context, &[]))?;
        ready!(self.inner().poll_flush(context))?;
        self.needs_flush = false;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_release(context, &[]))?;
        self.inner().poll_shutdown(context)
    }
}

#[async_trait]
impl Shutdown for ClientStream {
    async fn shutdown(&mut self) {
        // The client may be gone already.
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

#[async_trait]
impl Peek for ClientStream {
    async fn try_peek(&mut self, buffer: &mut [u8]) -> io::Result<bool> {
        let first = self.socket.get_mut().unread.get(..buffer.len());
        Ok(first.map(|first| buffer.copy_from_slice(first)).is_some())
    }
}

impl UniqueID for ClientStream {
    fn id(&self) -> UniqueIDType {
        self.socket.lock().inner.id()
    }
}

impl Ssl for ClientStream {
    fn get_ssl_digest(&self) -> Option<Arc<SslDigest>> {
        self.socket.lock().inner.get_ssl_digest()
    }

    fn selected_alpn_proto(&self) -> Option<ALPN> {
        self.socket.lock().inner.selected_alpn_proto()
    }
}

impl GetSocketDigest for ClientStream {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        self.socket.lock().inner.get_socket_digest()
    }
}

impl GetTimingDigest for ClientStream {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for ClientStream {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}
