//! A turn that has lost its context waits in the line while no engine has time or room to rebuild it.
//!
//! These are never held:
//!
//! - a turn whose whole context some engine has, or that lacks little of it there;
//! - a first turn, a short prompt, or a turn after a very long pause;
//! - an interactive turn, where an engine has several batch residents, or no others;
//! - a batch turn, where an engine has no batch resident and many others have passed it.
//!
//! A turn that fits without displacing a resident who is expected back waits only behind other
//! held ones. Any other waits while every engine of its model thrashes. Admission does not shed a
//! turn after its hold, but the hold counts towards `queue_timeout`. Up to `queue_size` turns of
//! each priority are held beside those that wait for room, and further ones pass.

use crate::model::{Instant, Millis, Tokens};
use crate::routing::{BackendQuery, LatencyBudget};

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
pub(crate) fn latest_start(query: &BackendQuery, now: Instant) -> Option<Instant> {
    let BackendQuery { request, pool, settings, rights, tried } = query;
    let turn = tried.turn.filter(|turn| turn.is_returning && !rights.is_pinned())?;
    let timeouts = settings.queue_timeout_of(request.priority()).min(settings.first_token_timeout);
    let budget = LatencyBudget::of(request, &pool.name, settings).enforced_limit();
    let deadline = budget.unwrap_or(Millis::FOREVER).min(timeouts.into());
    let by_deadline = now + (SHARE_OF_DEADLINE * deadline - turn.last?.rebuild);
    Some(by_deadline.min(turn.waiting_since + settings.max_hold.into()))
}
