//! The event for a client whose prompts an engine keeps failing to find in its cache.
//!
//! A restart loses every conversation at once, and counts as one lost hit. In an hour there is at
//! most one event for a client's program and model.

use std::collections::VecDeque;
use std::sync::Arc;

use hashlink::LruCache;

use super::{Event, EventKind, Level, UnixMs};
use crate::model::{ByteCount, Instant, Layout};
use crate::routing::{CacheCheck, LostHit};

/// A lost hit counts one and a hit takes this much off, so over a third must be lost.
const EVIDENCE_NEEDED: f64 = 3.0;
const HIT_WEIGHT: f64 = 0.5;
/// Evidence lasts this long, and one program's event comes at most this often.
const PERIOD: UnixMs = 3_600_000;
/// Events in a period, since a client can call itself anything.
const MOST_OF_A_CLIENT: usize = 10;
const MOST_IN_ALL: usize = 100;
const MOST_SUSPECTS: usize = 1024;
const LONGEST_PROGRAM: usize = 64;
/// Of a name, so that all of the event fits its line.
const LONGEST_NAME: usize = 60;

/// An answered request.
pub(crate) struct Checked<'a> {
    pub(crate) client: Option<&'a Arc<str>>,
    pub(crate) user_agent: &'a [u8],
    pub(crate) model: &'a Arc<str>,
    pub(crate) backend: &'a Arc<str>,
    pub(crate) layout: &'a Layout,
    pub(crate) check: CacheCheck,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct HitSource {
    client: Option<Arc<str>>,
    program: String,
    model: Arc<str>,
}

struct Evidence {
    weight: f64,
    last_at: UnixMs,
    /// When the last reply that counted ended.
    last_end: Instant,
}

pub(super) struct LostHits {
    /// By source and backend.
    suspects: LruCache<(HitSource, Arc<str>), Evidence>,
    /// The events of the last period, the oldest first.
    told: VecDeque<(UnixMs, HitSource)>,
}

impl Default for LostHits {
    fn default() -> Self {
        Self { suspects: LruCache::new(MOST_SUSPECTS), told: VecDeque::new() }
    }
}

impl LostHits {
    pub(super) fn count(&mut self, request: &Checked<'_>, now: UnixMs) -> Option<Event> {
        match request.check {
            CacheCheck::Lost(lost) => self.count_lost(request, lost, now),
            CacheCheck::Hit if !self.suspects.is_empty() => {
                let key = (request.source(), request.backend.clone());
                let evidence = self.suspects.peek_mut(&key)?;
                evidence.weight -= HIT_WEIGHT;
                if evidence.weight <= 0.0 {
                    self.suspects.remove(&key);
                }
                None
            }
            _ => None,
        }
    }

    fn count_lost(&mut self, request: &Checked<'_>, lost: LostHit, now: UnixMs) -> Option<Event> {
        let key = (request.source(), request.backend.clone());
        let before = self.suspects.peek(&key).filter(|it| now.saturating_sub(it.last_at) < PERIOD);
        // A restart that nobody saw loses every conversation once. That is one loss.
        if before.is_some_and(|before| lost.cached_at < before.last_end) {
            return None;
        }
        let weight = before.map_or(0.0, |before| before.weight) + 1.0;
        if weight < EVIDENCE_NEEDED {
            self.suspects.insert(key, Evidence { weight, last_at: now, last_end: lost.at });
            return None;
        }
        self.suspects.remove(&key);
        let (source, _) = key;
        self.told.retain(|(at, _)| now.saturating_sub(*at) < PERIOD);
        let of_client = || self.told.iter().filter(|(_, told)| told.client == source.client);
        if of_client().any(|(_, told)| *told == source)
            || of_client().count() >= MOST_OF_A_CLIENT
            || self.told.len() >= MOST_IN_ALL
        {
            return None;
        }
        let text = describe(&source, request.layout, lost);
        self.told.push_back((now, source));
        Some(Event::of_backend(request.backend, now, EventKind::Cache, Level::Warn, &text))
    }
}

impl Checked<'_> {
    fn source(&self) -> HitSource {
        // The program and its version come first, and its platform follows in brackets.
        let head = self.user_agent.iter().take(LONGEST_PROGRAM).take_while(|&&byte| byte != b'(');
        let plain = |&byte: &u8| match byte.is_ascii_alphanumeric() || b" /._+-".contains(&byte) {
            true => char::from(byte),
            false => '?',
        };
        let program = String::from_iter(head.map(plain)).trim().into();
        HitSource { client: self.client.cloned(), program, model: self.model.clone() }
    }
}

fn describe(source: &HitSource, layout: &Layout, lost: LostHit) -> String {
    let short = |name: &str| name[..name.floor_char_boundary(LONGEST_NAME)].to_owned();
    let program = match source.program.as_str() {
        "" => "a program with no User-Agent".into(),
        program => format!("\"{program}\""),
    };
    let client = source.client.as_ref().map(|name| format!(" of client {}", short(name)));
    format!(
        "keeps missing its cache for {program}{}, on {}: it found {} tokens where {} were \
         expected, so the prompt stops matching {}",
        client.unwrap_or_default(),
        short(&source.model),
        lost.found.whole(),
        lost.expected.whole(),
        place(layout, lost.offset),
    )
}

fn place(Layout { tools_end, system_end, message_ends }: &Layout, offset: ByteCount) -> String {
    if offset < *system_end {
        let part = |is_tools| if is_tools { "the tools" } else { "the system prompt" };
        let if_tools_lead = part(offset < *tools_end);
        let otherwise = part(offset.0 >= system_end.0.saturating_sub(tools_end.0));
        return match if_tools_lead == otherwise {
            true => format!("in {otherwise}"),
            false => {
                format!("in {if_tools_lead} (in {otherwise}, if the template has the tools second)")
            }
        };
    }
    match message_ends.len() {
        0 => "in its text".into(),
        count => {
            let before = message_ends.partition_point(|end| *end <= offset);
            format!("at about message {} of {count}", count.min(before + 1))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Millis, Tokens};

    fn layout(tools_end: u64, system_end: u64) -> Layout {
        let message_ends = [3000, 4000, 5000].map(ByteCount).into();
        Layout { tools_end: ByteCount(tools_end), system_end: ByteCount(system_end), message_ends }
    }

    /// In seconds.
    fn lost(cached_at: u64, at: u64) -> CacheCheck {
        let [cached_at, at] = [cached_at, at].map(|it| Instant::START + Millis::seconds(it as f64));
        let (expected, found) = (Tokens(1200.0), Tokens(800.0));
        CacheCheck::Lost(LostHit { expected, found, offset: ByteCount(3200), cached_at, at })
    }

    impl LostHits {
        fn see(&mut self, client: &str, agent: &str, check: CacheCheck, at: u64) -> Option<String> {
            let request = Checked {
                client: Some(&client.into()),
                user_agent: agent.as_bytes(),
                model: &"m".into(),
                backend: &"b0".into(),
                layout: &layout(1000, 2000),
                check,
            };
            self.count(&request, at * 1000).map(|event| event.text)
        }
    }

    /// The seconds with an event, of one request a second.
    fn events_at(seconds: u64, check: impl Fn(u64) -> CacheCheck) -> Vec<u64> {
        let mut hits = LostHits::default();
        (1..=seconds).filter(|&at| hits.see("a", "x/1", check(at), at).is_some()).collect()
    }

    #[test]
    fn repeated_losses_are_told_once_an_hour_and_a_few_or_one_restart_never() {
        assert_eq!(events_at(7000, |at| lost(at - 1, at)), [3, 3603]);
        let every = |n| move |at| if at % n == 0 { lost(at - 1, at) } else { CacheCheck::Hit };
        assert_eq!(events_at(1000, every(2)), [10]);
        assert!(events_at(1000, every(3)).is_empty());
        assert!(events_at(1000, |at| lost(0, at)).is_empty());
        let rarely = |at| if at % 4000 == 0 { lost(at - 1, at) } else { CacheCheck::Ordinary };
        assert!(events_at(20_000, rarely).is_empty());
    }

    #[test]
    fn no_user_agent_grows_the_state_floods_the_events_or_is_more_than_text() {
        let mut hits = LostHits::default();
        let mut told = |client: &str, agent: &str| {
            (1..=3).filter_map(|at| hits.see(client, agent, lost(at - 1, at), at)).next()
        };
        let flood = (0..3000).filter_map(|number| told("a", &format!("x/{number}")));
        assert_eq!(flood.count(), MOST_OF_A_CLIENT);
        assert_eq!(
            told("b", "claude-cli/2.1.358 (external, cli)").unwrap(),
            "backend b0 keeps missing its cache for \"claude-cli/2.1.358\" of client b, on m: it \
             found 800 tokens where 1200 were expected, so the prompt stops matching at about \
             message 2 of 3"
        );
        let odd = told("b", &format!("<b>\"\u{1b}é{}", "x".repeat(9000))).unwrap();
        assert!(odd.contains("\"?b?????xx") && odd.ends_with("message 2 of 3"), "{odd}");
        (0..3000).for_each(|number| _ = hits.see("a", &number.to_string(), lost(0, 1), 1));
        assert_eq!(hits.suspects.len(), MOST_SUSPECTS);
    }

    #[test]
    fn the_place_allows_for_either_order_of_tools_and_system_prompt() {
        let at = |tools_end, offset| place(&layout(tools_end, 2000), ByteCount(offset));
        assert_eq!([at(0, 5), at(1500, 900)], ["in the system prompt", "in the tools"]);
        assert!(at(1500, 5).starts_with("in the tools (in the system prompt, if"));
        assert_eq!(
            [at(0, 2000), at(0, 9000)],
            [1, 3].map(|n| format!("at about message {n} of 3"))
        );
    }
}
