//! JSON messages, one a line, over a unix socket. Two versions of dio talk this way during an
//! upgrade, so a message may gain optional fields but never lose one.

use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub(in crate::server) struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(in crate::server) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub(in crate::server) fn from_std(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream).map(Self::new)
    }

    pub(in crate::server) async fn connect(path: &Path) -> io::Result<Self> {
        UnixStream::connect(path).await.map(Self::new)
    }

    pub(in crate::server) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.send_part(&line).await
    }

    /// For a message that is too large to put together first.
    pub(in crate::server) async fn send_part(&mut self, part: &[u8]) -> io::Result<()> {
        // Not `BrokenPipe`, which the command line takes for a closed standard output.
        self.0.write_all(part).await.map_err(|_| closed())
    }

    /// For what is too much to send as JSON. Its length goes first.
    pub(in crate::server) async fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_u32(bytes.len().try_into().map_err(io::Error::other)?).await?;
        self.0.write_all(bytes).await
    }

    pub(super) async fn receive_bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    /// Returns when the other side hangs up, if it has nothing more to say.
    pub(in crate::server) async fn hung_up(&mut self) {
        let _ = self.0.read_u8().await;
    }

    pub(in crate::server) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line).await {
            Ok(_) if line.ends_with(b"\n") => Ok(serde_json::from_slice(&line)?),
            _ => Err(closed()),
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the other process closed the connection")
}
