//! Puts a reply's output into parts that follow one another.
//!
//! Engines interleave calls, repeat their ids or leave them out, and close blocks late. Clients need
//! each part opened, written and closed before the next, so what comes too early waits here.

use serde::de::IgnoredAny;

use super::{Fragment, Voice};
use crate::api::neutral::BadReply;

/// A fragment belongs to one of this many latest parts, which keeps the search linear.
const LOOK_BACK: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PartKind {
    Words(Voice),
    Call,
    Foreign,
}

pub(crate) struct ReplyPart {
    pub(crate) kind: PartKind,
    /// The engine's, if the client speaks its dialect. Otherwise empty.
    pub(crate) id: String,
    /// Its words, or a call's arguments.
    pub(crate) text: String,
    pub(crate) seal: String,
    /// The JSON of a foreign part.
    pub(crate) foreign: String,
    pub(crate) call: CallHead,
    index: Option<u64>,
}

/// All of a call but its arguments.
#[derive(Default)]
pub(crate) struct CallHead {
    /// Unique in the reply, once the part is open.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) is_custom: bool,
    /// How many calls came before it.
    pub(crate) number: usize,
    given_id: String,
}

/// What has become of the part with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PartChange {
    Opened(usize),
    /// Its text from this offset on is new.
    Grown(usize, usize),
    Closed(usize),
}

#[derive(Default)]
pub(crate) struct ReplyParts {
    pub(crate) all: Vec<ReplyPart>,
    /// The id of a part that was announced, and has no output yet.
    announced: Option<String>,
    /// Those before it are closed.
    current: usize,
    /// How much of its text is told. `None` until it is open.
    told: Option<usize>,
    /// It is a call that was not whole when the next part began, so it stays open to the end.
    is_interleaved: bool,
    calls: usize,
    bytes: usize,
    /// Of words that were forgotten.
    bytes_forgotten: usize,
}

impl ReplyPart {
    /// Whether a call's arguments are one whole JSON object.
    pub(crate) fn has_whole_arguments(&self) -> bool {
        let text = self.text.trim();
        text.starts_with('{')
            && text.ends_with('}')
            && serde_json::from_str::<IgnoredAny>(text).is_ok()
    }

    /// Whether this fragment, though at the same index, begins the next call.
    fn is_followed_by(&self, fragment: &Fragment<'_>) -> bool {
        let CallHead { given_id, name, .. } = &self.call;
        let has_other_id = !fragment.id.is_empty() && fragment.id != *given_id;
        let has_more = || !fragment.arguments.trim().is_empty() && self.has_whole_arguments();
        !fragment.name.is_empty() && !name.is_empty() && (has_other_id || has_more())
    }
}

impl ReplyParts {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Of all words and arguments.
    pub(super) fn bytes_said(&self) -> usize {
        self.bytes_forgotten + self.all.iter().map(|part| part.text.len()).sum::<usize>()
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.calls > 0
    }

    pub(super) fn announce(&mut self, id: &str) {
        self.announced = Some(id.into());
    }

    pub(super) fn add_words(&mut self, voice: Voice, words: &str) {
        let last = self.all.last().map(|part| part.kind).filter(|_| self.announced.is_none());
        // Tool parsers let the line breaks between calls through.
        if words.is_empty() || (last == Some(PartKind::Call) && words.trim().is_empty()) {
            return;
        }
        if last != Some(PartKind::Words(voice)) {
            self.begin(PartKind::Words(voice), None);
        }
        self.bytes += words.len();
        self.all.last_mut().into_iter().for_each(|part| part.text.push_str(words));
    }

    /// A seal that comes after the next part has begun is too late.
    pub(super) fn seal(&mut self, seal: &str) {
        if self.announced.is_some() {
            self.begin(PartKind::Words(Voice::Reasoning), None);
        }
        let is_reasoning = |part: &&mut ReplyPart| matches!(part.kind, PartKind::Words(voice) if voice.is_reasoning());
        if let Some(part) = self.all.last_mut().filter(is_reasoning) {
            self.bytes += seal.len();
            part.seal.push_str(seal);
        }
    }

    pub(super) fn add_foreign(&mut self, index: Option<u64>, json: &str) {
        self.begin(PartKind::Foreign, index);
        self.bytes += json.len();
        self.all.last_mut().into_iter().for_each(|part| part.foreign = json.into());
    }

    pub(super) fn add_call(&mut self, fragment: &Fragment<'_>) -> Result<(), BadReply> {
        let at =
            self.call_of(fragment).unwrap_or_else(|| self.begin(PartKind::Call, fragment.index));
        let Some(ReplyPart { text, call, .. }) = self.all.get_mut(at) else { return Ok(()) };
        if fragment.is_repeat && !text.is_empty() {
            return Ok(());
        }
        if at < self.current {
            let says_nothing = fragment.arguments.trim().is_empty();
            return if says_nothing { Ok(()) } else { Err(BadReply::ToolArguments) };
        }
        // The client has been told the name, so a further piece of it cannot be added.
        if !call.name.is_empty() && !fragment.name.is_empty() && call.name != fragment.name {
            return Err(BadReply::ToolName);
        }
        for (kept, new) in [
            (&mut call.given_id, &fragment.id),
            (&mut call.name, &fragment.name),
            (&mut call.namespace, &fragment.namespace),
        ] {
            if kept.is_empty() {
                kept.push_str(new);
                self.bytes += new.len();
            }
        }
        call.is_custom |= fragment.is_custom;
        text.push_str(&fragment.arguments);
        self.bytes += fragment.arguments.len();
        Ok(())
    }

    /// No more output comes. `is_cut` says that the reply reached its limit.
    pub(super) fn finish(&mut self, is_cut: bool) -> Result<(), BadReply> {
        let is_nameless =
            |part: &ReplyPart| part.kind == PartKind::Call && part.call.name.is_empty();
        let dropped = self.all.pop_if(|part| is_cut && is_nameless(part));
        self.calls -= usize::from(dropped.is_some());
        if self.all.iter().any(is_nameless) {
            return Err(BadReply::Lacks("name for a tool call"));
        }
        let last = self.all.len().saturating_sub(1);
        for (at, part) in self.all.iter_mut().enumerate().skip(self.current) {
            let takes_nothing = part.kind == PartKind::Call && part.text.trim().is_empty();
            if takes_nothing && !part.call.is_custom && !(is_cut && at == last) {
                part.text.push_str("{}");
            }
        }
        Ok(())
    }

    /// The next thing to tell the client. `seed` makes the ids that are missing.
    pub(super) fn next_change(&mut self, is_finished: bool, seed: u64) -> Option<PartChange> {
        let (at, is_last) = (self.current, self.current + 1 == self.all.len());
        let part = self.all.get(at)?;
        let Some(told) = self.told else {
            if part.kind == PartKind::Call {
                self.name_call(at, seed)?;
            }
            self.told = Some(0);
            return Some(PartChange::Opened(at));
        };
        if told < part.text.len() {
            self.told = Some(part.text.len());
            return Some(PartChange::Grown(at, told));
        }
        if !is_finished && !is_last && !self.is_interleaved {
            self.is_interleaved =
                part.kind == PartKind::Call && !part.call.is_custom && !part.has_whole_arguments();
        }
        if !is_finished && (is_last || self.is_interleaved) {
            return None;
        }
        (self.current, self.told, self.is_interleaved) = (at + 1, None, false);
        Some(PartChange::Closed(at))
    }

    /// Frees the words that the client has, where no later event repeats them.
    pub(super) fn forget_words(&mut self, at: usize) {
        if let Some(part) = self.all.get_mut(at).filter(|it| matches!(it.kind, PartKind::Words(_)))
        {
            self.bytes -= part.text.len();
            self.bytes_forgotten += part.text.len();
            part.text.clear();
            self.told = Some(0);
        }
    }

    /// Returns the new part's number.
    fn begin(&mut self, kind: PartKind, index: Option<u64>) -> usize {
        let id = self.announced.take().unwrap_or_default();
        self.bytes += size_of::<ReplyPart>() + id.len();
        let call = CallHead { number: self.calls, ..CallHead::default() };
        self.calls += usize::from(kind == PartKind::Call);
        let (text, seal, foreign) = Default::default();
        self.all.push(ReplyPart { kind, id, text, seal, foreign, call, index });
        self.all.len() - 1
    }

    fn call_of(&self, fragment: &Fragment<'_>) -> Option<usize> {
        let latest = self.all.iter().enumerate().rev().take(LOOK_BACK);
        let mut calls = latest.filter(|(_, part)| !matches!(part.kind, PartKind::Words(_)));
        let (at, part) = match fragment.is_repeat {
            true => calls.find(|(_, part)| part.call.given_id == fragment.id),
            false => calls.find(|(_, it)| fragment.index.is_none() || it.index == fragment.index),
        }?;
        (fragment.is_repeat || !part.is_followed_by(fragment)).then_some(at)
    }

    /// Gives the call an id of its own. `None` while it has no name, and so cannot be opened.
    fn name_call(&mut self, at: usize, seed: u64) -> Option<()> {
        let (earlier, rest) = self.all.split_at_mut_checked(at)?;
        let call = &mut rest.first_mut().filter(|part| !part.call.name.is_empty())?.call;
        let mut latest = earlier.iter().rev().take(LOOK_BACK);
        call.id = match call.given_id.is_empty() || latest.any(|it| it.call.id == call.given_id) {
            true => format!("call_{seed:016x}{at:x}"),
            false => call.given_id.clone(),
        };
        Some(())
    }
}
