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

use crate::model::Tokens;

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
