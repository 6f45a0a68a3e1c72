//! A turn that has lost its context waits in the line while no engine has time or room to rebuild it.

use crate::model::{Instant, Millis, Tokens};
use crate::routing::{Inquiry, LatencyBudget};

/// Of a deadline, the share that holding and the rebuilding after it may use.
const SHARE_OF_DEADLINE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldReason {
    BehindOthers,
    MemoryFull,
    ResidentsBusy,
}

/// What keeps a turn waiting.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub(crate) reason: HoldReason,
    /// The further KV memory that it needs.
    pub(crate) memory: Tokens,
}

impl HoldReason {
    pub(crate) const ALL: [Self; 3] = [Self::BehindOthers, Self::MemoryFull, Self::ResidentsBusy];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BehindOthers => "behind_others",
            Self::MemoryFull => "memory_full",
            Self::ResidentsBusy => "residents_busy",
        }
    }
}

/// When a turn that has just arrived goes through, if it is held. `None` if it may not be.
pub(crate) fn latest_start(inquiry: &Inquiry, now: Instant) -> Option<Instant> {
    let Inquiry { request, pool, settings, rights, tried } = inquiry;
    let turn = tried.turn.filter(|turn| turn.is_returning && !rights.is_pinned())?;
    let timeouts = settings.queue_timeout_of(request.priority()).min(settings.first_token_timeout);
    let budget = LatencyBudget::of(request, &pool.name, settings).enforced_limit();
    let deadline = budget.unwrap_or(Millis::FOREVER).min(timeouts.into());
    let by_deadline = now + (SHARE_OF_DEADLINE * deadline - turn.last?.rebuild);
    Some(by_deadline.min(turn.waiting_since + settings.max_hold.into()))
}
