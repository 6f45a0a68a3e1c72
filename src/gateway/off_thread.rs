//! Work on a large body would hold up the other streams on its thread.

use crate::api::Problem;

/// This much takes about 0.1 ms.
const LARGEST_INLINE: usize = 256 << 10;

/// Does work on a body of this many bytes, on another thread if that takes long.
pub(crate) async fn off_thread_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    if bytes <= LARGEST_INLINE {
        return work();
    }
    let stopped = |_| Problem::new(500, "internal_error", "the request could not be processed");
    tokio::task::spawn_blocking(work).await.map_err(stopped)?
}
