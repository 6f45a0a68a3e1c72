//! Decodes a compressed request body, under the same limits as a plain one.

use std::io::{self, Read};

use bytes::Bytes;
use http::HeaderMap;
use tokio::sync::Semaphore;

use super::body::{BodyRoom, too_large};
use crate::api::{Encoding, Problem, UnknownEncoding};

/// A decoder's window is outside the memory budget: at most 16 MiB for Brotli, and for zstd no more
/// than it has decoded. So only a few run at once.
static DECODERS: Semaphore = Semaphore::const_new(4);

#[derive(Debug, thiserror::Error)]
pub(super) enum Undecoded {
    #[error(transparent)]
    Unknown(#[from] UnknownEncoding),
    #[error("the body does not match its Content-Encoding: {0}")]
    Damaged(#[from] io::Error),
    #[error(transparent)]
    OverLimit(#[from] Problem),
}

impl From<Undecoded> for Problem {
    fn from(error: Undecoded) -> Self {
        match error {
            Undecoded::Unknown(_) => Self::new(415, "unsupported_encoding", error.to_string()),
            Undecoded::Damaged(_) => Self::invalid(error.to_string()),
            Undecoded::OverLimit(problem) => problem,
        }
    }
}

/// `None` if the body is plain. The result counts in the memory budget for as long as it lives.
pub(super) async fn decode(
    headers: &HeaderMap,
    body: &Bytes,
    room: BodyRoom<'_>,
) -> Result<Option<Bytes>, Undecoded> {
    if body.is_empty() {
        return Ok(None);
    }
    let Some(encoding) = Encoding::of(headers)? else { return Ok(None) };
    let limit = room.size_limit().min(room.cap.saturating_sub(body.len()));
    // It is measured first, so that a body that is too large is never buffered.
    let measure =
        move |reader: &mut dyn Read| io::copy(&mut reader.take(limit as u64 + 1), &mut io::sink());
    let size = Box::pin(read(encoding, body.clone(), measure)).await? as usize;
    if size > limit {
        return Err(too_large(limit).into());
    }
    let mut charge = room.memory.empty_charge();
    room.reserve(&mut charge, size).await?;
    let fill = move |reader: &mut dyn Read| {
        let mut decoded = vec![0; size];
        reader.read_exact(&mut decoded)?;
        Ok(charge.attach(decoded.into()))
    };
    Ok(Some(Box::pin(read(encoding, body.clone(), fill)).await?))
}

/// Off the serving threads, since a small body may decode to a large one.
async fn read<T: Send + 'static>(
    encoding: Encoding,
    body: Bytes,
    consume: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let turn = DECODERS.acquire().await.map_err(io::Error::other)?;
    tokio::task::spawn_blocking(move || {
        let _turn = turn;
        consume(&mut encoding.reader(&body)?)
    })
    .await?
}
