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
    /// Those that a refusal named.
    pub(super) is_firm: Needs,
    /// The last one tried, and the refusal that it was to end.
    last: Option<(Need, EngineError)>,
}

/// What it shows of the backend if a change helps.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    Firm,
    /// The refusal may have been this request's own fault, or have passed by itself.
    Weak,
    None,
}

impl Trial {
    /// The trial with one more change, if any is worth a try.
    pub(super) fn after(&self, refusal: &EngineError, candidates: &Candidates) -> Option<Self> {
        let (need, proof) = self.choose(refusal, candidates)?;
        let in_vain = self.last.iter().filter(|(_, before)| before == refusal).map(|(it, _)| *it);
        let helped = self.helped.except(Needs::from_iter(in_vain));
        Some(Self {
            tried: self.tried.with(need),
            helped: if proof == Proof::None { helped } else { helped.with(need) },
            is_firm: if proof == Proof::Firm { self.is_firm.with(need) } else { self.is_firm },
            last: Some((need, refusal.clone())),
        })
    }

    fn choose(&self, refusal: &EngineError, candidates: &Candidates) -> Option<(Need, Proof)> {
        /// The others would change most requests, so any bad request would be sent twice.
        const WORTH_A_GUESS: [Need; 4] = [
            Need::OneSystemMessage,
            Need::PlainFunctions,
            Need::NoSealedReasoning,
            Need::NoOpenReasoning,
        ];
        let status = refusal.status?;
        if let Some(route) = candidates.route.filter(|it| it.is_named_in(refusal)) {
            return Some((
                route,
                if matches!(status, 400 | 403) { Proof::Weak } else { Proof::Firm },
            ));
        }
        let left = candidates.repairs.except(self.tried);
        let left = match status {
            _ if Need::FittedLimit.is_named_in(refusal) => {
                let may_help = left.has(Need::FittedLimit) && !candidates.seems_too_long;
                return may_help.then_some((Need::FittedLimit, Proof::None));
            }
            400 | 422 => left,
            404 => left.among(Need::NoOpenReasoning.into()),
            500 => left.except(Need::NoStreamOptions).except(Needs::OF_FIELDS),
            _ => return None,
        };
        if let Some(named) = left.iter().find(|need| need.is_named_in(refusal)) {
            return Some((named, Proof::Firm));
        }
        let guesses = left.among(Needs::from_iter(WORTH_A_GUESS)).except(candidates.risky);
        let guess = match status {
            _ if candidates.seems_too_long => None,
            400 | 422 => guesses.iter().next(),
            500 => guesses.except(candidates.unlikely).iter().next(),
            _ => None,
        };
        let as_chat = candidates.route.filter(|_| candidates.is_chat_better && status == 400);
        guess.map(|need| (need, Proof::Weak)).or(as_chat.map(|route| (route, Proof::None)))
    }
}
