//! An accepted connection on its way to another runtime.
//!
//! A socket is watched by the runtime that opened it, and Pingora never lets go of a stream's
//! socket. So its descriptor is copied, and the stream dropped, which only closes the original.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use pingora::protocols::l4::socket::SocketAddr;
use pingora::protocols::{GetSocketDigest, SocketDigest, Stream, l4};
use tokio::net::{TcpStream, UnixStream};

/// A socket that no runtime watches.
pub(crate) struct DetachedSocket {
    fd: OwnedFd,
    client: Option<SocketAddr>,
}

impl DetachedSocket {
    /// `stream` comes from a listener without TLS, and nothing has been read from it. Drop it next.
    pub(crate) fn copy_of(stream: &Stream) -> io::Result<Self> {
        let client = stream.get_socket_digest().and_then(|digest| digest.peer_addr().cloned());
        let socket = stream.as_any().downcast_ref::<l4::stream::Stream>();
        let fd = socket.map(AsRawFd::as_raw_fd).filter(|&fd| fd >= 0);
        let fd = fd.ok_or_else(|| io::Error::other("it is not a plain socket"))?;
        // SAFETY: `stream` owns the descriptor, and outlives the borrow.
        #[allow(unsafe_code)]
        let fd = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?;
        Ok(Self { fd, client })
    }

    /// To the current runtime. The stream has no buffers: its reader and writer have their own.
    pub(crate) fn attach(self) -> io::Result<Box<l4::stream::Stream>> {
        let digest = SocketDigest::from_raw_fd(self.fd.as_raw_fd());
        let mut stream: l4::stream::Stream = match self.client {
            Some(SocketAddr::Inet(_)) => TcpStream::from_std(self.fd.into())?.into(),
            _ => UnixStream::from_std(self.fd.into())?.into(),
        };
        digest.peer_addr.get_or_init(|| self.client);
        stream.set_socket_digest(digest);
        Ok(Box::new(stream))
    }
}
