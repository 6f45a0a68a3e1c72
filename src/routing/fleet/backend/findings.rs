//! What one model on one backend was found to need.
//!
//! A refusal alone proves nothing, since a client can bring one about. A need is kept only when the
//! changed request was served, and where the evidence is weak, only when that happens twice in a row.
//! While the replica serves such requests as they are, the odd ones change nothing for the others.

use crate::api::{Api, Need, Needs};
use crate::model::{Instant, Millis};

/// An engine behind a proxy can be upgraded unseen, and finding a need again costs one refusal.
const RECHECK_AFTER: Millis = Millis::seconds(600.0);

#[derive(Clone, Copy, Default)]
pub(crate) struct Findings {
    needed: Needs,
    found_at: Option<Instant>,
    /// Those that have helped since it last did without them.
    suspected: Needs,
    /// When the latest of them first helped.
    suspected_at: Option<Instant>,
    /// It has served a request that each of these would have changed.
    pub(crate) done_without: Needs,
    /// Whether it moves later system messages to the front, once that was checked.
    hoists_on_messages: Option<bool>,
    hoists_on_responses: Option<bool>,
}

/// What a served request shows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shown {
    /// It was refused without these.
    pub(crate) helped: Needs,
    /// Those that their refusal named.
    pub(crate) is_firm: Needs,
    pub(crate) done_without: Needs,
}

impl Findings {
    /// Most requests show nothing new, and need take no lock.
    pub(crate) fn are_changed_by(&self, evidence: Shown) -> bool {
        let settled = self.done_without.except(self.suspected);
        !evidence.helped.and(evidence.done_without.except(settled)).is_empty()
    }

    /// Returns the needs that are news.
    pub(crate) fn learn(&mut self, evidence: Shown, now: Instant) -> Needs {
        let Shown { helped, is_firm, done_without } = evidence;
        if !helped.except(self.suspected).is_empty() {
            self.suspected_at = Some(now);
        }
        let has_lasted = self.suspected_at.is_some_and(|at| now - at >= RECHECK_AFTER);
        let disproved = if has_lasted { Needs::default() } else { self.done_without };
        let found = helped.among(is_firm.and(self.suspected)).except(disproved);
        let news = found.except(self.needed);
        self.suspected = self.suspected.and(helped).except(done_without);
        self.done_without = self.done_without.except(found).and(done_without);
        self.needed = self.needed.except(done_without);
        if !found.is_empty() {
            (self.needed, self.found_at) = (self.current(now).and(found), Some(now));
        }
        news
    }

    pub(crate) fn hoists(&self, api: Api) -> Option<bool> {
        if api == Api::Responses { self.hoists_on_responses } else { self.hoists_on_messages }
    }

    pub(crate) fn set_hoists(&mut self, api: Api, hoists: bool) {
        match api {
            Api::Responses => self.hoists_on_responses = Some(hoists),
            _ => self.hoists_on_messages = Some(hoists),
        }
    }

    /// What refusals and checks have shown, on any route.
    pub(crate) fn found(&self, now: Instant) -> Needs {
        let current = self.current(now);
        let hoists = [Api::Messages, Api::Responses].into_iter().any(|api| {
            self.hoists(api) == Some(true)
                && !Need::without_route(api).is_some_and(|it| current.has(it))
        });
        current.and(Needs::from_iter(hoists.then_some(Need::OneSystemMessage)))
    }

    pub(super) fn current(&self, now: Instant) -> Needs {
        let is_current = self.found_at.is_some_and(|at| now - at < RECHECK_AFTER);
        if is_current { self.needed } else { Needs::default() }
    }
}
