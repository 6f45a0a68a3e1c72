//! Spells of shedding and of failures: one event at the start of each, and one at its end.

use serde::{Deserialize, Serialize};

use super::words::between;
use super::{Event, EventKind, Level, UnixMs};
use crate::model::Outcome;

pub(super) const SPELL_ENDS_AFTER: UnixMs = 10_000;

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Spells(Vec<Spell>);

#[derive(Clone, Deserialize, Serialize)]
struct Spell {
    kind: EventKind,
    since: UnixMs,
    last_at: UnixMs,
    requests: u64,
}

/// The kind of spell that a request is a part of, if any.
pub(super) fn kind_of(outcome: Outcome) -> Option<EventKind> {
    match outcome {
        Outcome::Shed => Some(EventKind::Shedding),
        Outcome::Failed | Outcome::Timeout | Outcome::NoBackend => Some(EventKind::Failures),
        Outcome::Ok | Outcome::ClientError | Outcome::ClientLeft | Outcome::Limited => None,
    }
}

impl Spells {
    pub(super) fn count(&mut self, kind: EventKind, cause: &str, now: UnixMs) -> Option<Event> {
        if let Some(spell) = self.0.iter_mut().find(|spell| spell.kind == kind) {
            (spell.last_at, spell.requests) = (now, spell.requests + 1);
            return None;
        }
        self.0.push(Spell { kind, since: now, last_at: now, requests: 1 });
        Some(Event::new(now, kind, Level::Warn, &format!("{} has begun: {cause}", name(kind))))
    }

    pub(super) fn end(&mut self, now: UnixMs) -> Vec<Event> {
        let over = self.0.extract_if(.., |it| now.saturating_sub(it.last_at) >= SPELL_ENDS_AFTER);
        let event = |Spell { kind, since, last_at, requests }| {
            let text = format!(
                "{} has ended, after {requests} in {}",
                name(kind),
                between(since, last_at)
            );
            Event::new(last_at, kind, Level::Info, &text)
        };
        over.map(event).collect()
    }
}

fn name(kind: EventKind) -> &'static str {
    if kind == EventKind::Shedding { "shedding" } else { "a spell of failed requests" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spell_has_one_start_and_one_end() {
        let mut spells = Spells::default();
        let shed = [1000, 2000, 8000].map(|at| spells.count(EventKind::Shedding, "it is full", at));
        let ends = [17_000, 18_000, 60_000].map(|at| spells.end(at));
        let events = shed.into_iter().flatten().chain(ends.into_iter().flatten());
        assert_eq!(
            Vec::from_iter(events.map(|event| event.text)),
            ["shedding has begun: it is full", "shedding has ended, after 3 in 7.00 s"]
        );
    }
}
