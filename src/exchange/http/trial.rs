//! Which change to try when a backend refuses a request, and which of those tried have helped.
//!
//! Engines reword their errors, so the words only put the changes in order. Each is added to those
//! before it, and has helped if the refusal is another after it.

use crate::api::{EngineError, Need, Needs};

/// The changes that might make a refused request acceptable.
pub(super) struct Candidates {
    /// The need of a backend without the route.
    pub(super) route: Option<Need>,
    /// A translation may help although the backend has the route.
    pub(super) is_chat_better: bool,
    pub(super) repairs: Needs,
    /// Those that could bring on a refusal of their own, which would hide the true one.
    pub(super) risky: Needs,
    /// Those that the backend has done without before.
    pub(super) unlikely: Needs,
    /// The prompt seems too long for the backend, which is reason enough for a refusal.
    pub(super) seems_too_long: bool,
}

/// What has been tried on one backend.
#[derive(Clone, Default)]
pub(super) struct Trial {
    pub(super) tried: Needs,
    /// With the last one tried, which has helped if the request is served.
    pub(super) helped: Needs,
    /// Those tried after a refusal that would not have passed by itself.
    pub(super) is_firm: Needs,
    /// The last one tried, and the refusal that it was to end.
    last: Option<(Need, EngineError)>,
}

impl Trial {
    /// The trial with one more change, if any is worth a try.
    pub(super) fn after(&self, refusal: &EngineError, candidates: &Candidates) -> Option<Self> {
        let (need, is_firm) = self.choose(refusal, candidates)?;
        let in_vain = self.last.iter().filter(|(_, before)| before == refusal).map(|(it, _)| *it);
        Some(Self {
            tried: self.tried.with(need),
            helped: self.helped.except(Needs::from_iter(in_vain)).with(need),
            is_firm: if is_firm { self.is_firm.with(need) } else { self.is_firm },
            last: Some((need, refusal.clone())),
        })
    }

    fn choose(&self, refusal: &EngineError, candidates: &Candidates) -> Option<(Need, bool)> {
        /// These would change most requests, so any bad request would be sent twice.
        const ONLY_IF_NAMED: [Need; 3] =
            [Need::NoStreamOptions, Need::StandardFields, Need::NoBillingLine];
        let status = refusal.status?;
        if let Some(route) = candidates.route.filter(|it| it.is_named_in(refusal)) {
            return Some((route, !matches!(status, 400 | 403)));
        }
        let left = candidates.repairs.except(self.tried);
        let left = match status {
            _ if refusal.is_overflow() => return None,
            400 | 422 => left,
            404 => left.among(Need::NoOpenReasoning.into()),
            500 => left.except(Need::NoStreamOptions).except(Need::StandardFields),
            _ => return None,
        };
        if let Some(named) = left.iter().find(|need| need.is_named_in(refusal)) {
            return Some((named, true));
        }
        let guesses = left.except(Needs::from_iter(ONLY_IF_NAMED)).except(candidates.risky);
        let guess = match status {
            _ if candidates.seems_too_long => None,
            400 | 422 => guesses.iter().next(),
            500 => guesses.except(candidates.unlikely).iter().next(),
            _ => None,
        };
        let as_chat = candidates.route.filter(|_| candidates.is_chat_better && status == 400);
        guess.map(|need| (need, status != 500)).or(as_chat.map(|route| (route, false)))
    }
}
