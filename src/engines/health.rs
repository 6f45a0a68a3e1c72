//! What the answer to a health probe means.

use super::text::{json, text};
use super::{Engine, EngineReply, Probe};

pub(crate) const KEY_REJECTED: &str = "it rejects the configured key";

/// `None` when the backend has no such route.
pub(crate) fn health(
    reply: &EngineReply,
    path: &str,
    engine: Engine,
    has_key: bool,
) -> Option<Probe> {
    if let Some(probe) = (engine.profile().read_health)(path, reply) {
        return Some(probe);
    }
    let status = reply.status().as_u16();
    let meaning =
        json(reply)["error"].as_str().and_then(|error| engine.meaning_of_error(None, error));
    Some(match meaning.unwrap_or(status) {
        401 if has_key => Probe::Misconfigured(KEY_REJECTED.into()),
        // With no key of ours, it is waiting for the client's own.
        200..=299 | 401 | 403 | 429 => Probe::Up,
        503 if text(reply).to_ascii_lowercase().contains("loading") => Probe::Loading,
        501 | ..=499 => return None,
        status => Probe::Down(format!("{path} answers {status}")),
    })
}
