//! The turns that are held, for the status, the metrics and the dashboard.

use std::sync::Arc;

use crate::config::Priority;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::line::{Served, Wait};
use crate::routing::pool::Pool;
use crate::routing::pricing::holding::HoldReason;

pub(crate) struct HeldView {
    pub(crate) request: Arc<str>,
    pub(crate) model: Arc<str>,
    pub(crate) prompt: Tokens,
    /// The further KV memory that it needs.
    pub(crate) memory: Tokens,
    pub(crate) waited: Millis,
    pub(crate) reason: HoldReason,
}

impl Pool {
    /// In the order in which they would go.
    pub(crate) fn held_turns(&self, now: Instant) -> Vec<HeldView> {
        let (mut held, shares) = (Vec::new(), self.shares.load());
        for priority in [Priority::Interactive, Priority::Batch] {
            let served = |client| shares.served(client, priority);
            self.line(priority).serve(served, |waiter, wait| {
                let (Some(hold), Wait::ForMemory) = (waiter.hold, wait) else {
                    return Served::SkipAlike;
                };
                held.push(HeldView {
                    request: waiter.query.request.id.clone(),
                    model: self.name.clone(),
                    prompt: self.prompt_tokens(&waiter.query.request),
                    memory: hold.memory,
                    waited: now - waiter.since,
                    reason: if held.is_empty() { hold.reason } else { HoldReason::BehindOthers },
                });
                Served::Skipped
            });
        }
        held
    }
}
