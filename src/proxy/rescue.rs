//! Keeps a client's connection after a stream whose backend failed.
//!
//! Pingora closes the connection after any upstream error. But the stream's header has promised
//! keep-alive, and the client's next request would race with that close and be lost.

use std::cell::Cell;

use pingora::protocols::Stream;
use pingora_proxy::Session;

use super::replay::placeholder;

tokio::task_local! {
    static RESCUED: Cell<Option<Stream>>;
}

/// Runs Pingora's loop over one connection, and returns the connection if it can be used again.
pub(crate) async fn with_rescue(serving: impl Future<Output = Option<Stream>>) -> Option<Stream> {
    RESCUED
        .scope(Cell::new(None), async { serving.await.or_else(|| RESCUED.with(Cell::take)) })
        .await
}

/// Takes the connection out of a session whose reply has been written to its end.
pub(super) async fn rescue(session: &mut Session) {
    if session.is_http2() {
        return;
    }
    let Ok(placeholder) = placeholder().await else { return };
    let ended = std::mem::replace(&mut *session.downstream_session, placeholder);
    if let Ok(Some(reusable)) = ended.finish().await
        && let (stream, None) = reusable.into_parts()
    {
        let _ = RESCUED.try_with(|rescued| rescued.set(Some(stream)));
    }
}
