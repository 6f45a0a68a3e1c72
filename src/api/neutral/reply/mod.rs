//! A reply so far. A decoder's events go in, and the steps that an encoder writes come out.

mod encoder;
mod event;
mod parts;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) use self::encoder::{Encoder, Stream, Wording, writer};
pub(crate) use self::event::{
    FieldParent, Fragment, ReplyCounts, ReplyEvent, ReplyIdentity, Stop, Timings, Voice,
};
use self::parts::ReplyParts;
pub(crate) use self::parts::{PartChange, PartKind, ReplyPart};
use crate::api::json::JsonWriter;
use crate::api::neutral::BadReply;
use crate::model::Tokens;

/// In this order, with any number of changes and remarks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplyStep {
    Begin,
    Part(PartChange),
    /// There are asides or log probabilities, and no words came to take them.
    Remark,
    Finish,
    End,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ReplyStage {
    Unbegun,
    Open,
    Finished,
    Ended,
}

pub(crate) struct NeutralReply {
    /// What the client knows the reply by. The engine's own, if it speaks the client's dialect.
    pub(crate) given: Option<GivenIdentity>,
    /// As JSON.
    pub(crate) model: String,
    pub(crate) sent_at: SystemTime,
    /// Makes the ids that no engine gave.
    pub(crate) seed: u64,
    prompt_bytes: u64,
    pub(crate) parts: ReplyParts,
    /// The items of a JSON list, for the next words.
    pub(crate) logprobs: String,
    pub(crate) counts: ReplyCounts,
    pub(crate) timings: Timings,
    pub(crate) stop: Option<Stop>,
    /// One after which more output came.
    pub(crate) early_stop: Option<Stop>,
    /// Since the request was sent.
    pub(crate) elapsed: Duration,
    pub(crate) first_output: Option<Duration>,
    /// Each is a member of a JSON object, for the next words.
    asides: Vec<(FieldParent, String)>,
    is_over: bool,
    stage: ReplyStage,
}

/// Each is JSON, and may be null.
pub(crate) struct GivenIdentity {
    pub(crate) id: String,
    pub(crate) created: String,
    pub(crate) object: String,
}

impl NeutralReply {
    pub(crate) fn new(model: &str, sent_at: SystemTime, seed: u64, prompt_bytes: u64) -> Self {
        Self {
            given: None,
            model: serde_json::Value::from(model).to_string(),
            sent_at,
            seed,
            prompt_bytes,
            parts: ReplyParts::default(),
            logprobs: String::new(),
            counts: ReplyCounts::default(),
            timings: Timings::default(),
            stop: None,
            early_stop: None,
            elapsed: Duration::ZERO,
            first_output: None,
            asides: Vec::new(),
            is_over: false,
            stage: ReplyStage::Unbegun,
        }
    }

    pub(crate) fn add(&mut self, event: ReplyEvent<'_>) -> Result<(), BadReply> {
        // Some servers give a finish reason after each call.
        let says_more = match &event {
            ReplyEvent::Words(_, words) => !words.trim().is_empty(),
            ReplyEvent::Call(fragment) => !fragment.is_repeat && !fragment.name.is_empty(),
            _ => false,
        };
        if says_more && self.stage == ReplyStage::Finished && !self.is_over {
            (self.stage, self.early_stop) = (ReplyStage::Open, self.stop.take());
            self.parts.announce("");
        }
        if matches!(event, ReplyEvent::End)
            && let Some(stop) = self.early_stop.take()
        {
            self.add(ReplyEvent::Finish(stop))?;
        }
        match event {
            ReplyEvent::Start(_) if self.stage > ReplyStage::Unbegun => {}
            ReplyEvent::Start(identity) => {
                if identity.model.is_string() {
                    self.model = identity.model.raw().into();
                }
                let [id, created, object] =
                    [identity.id, identity.created, identity.object].map(|it| it.raw().into());
                self.given = Some(GivenIdentity { id, created, object });
            }
            ReplyEvent::Counts(counts) => self.counts = self.counts.updated(counts),
            ReplyEvent::Timings(timings) => self.timings = timings,
            ReplyEvent::End => self.is_over = self.stop.is_some(),
            _ if self.stop.is_some() => {}
            ReplyEvent::NewPart { id } => self.parts.announce(&id.text().unwrap_or_default()),
            ReplyEvent::Words(voice, words) => self.parts.add_words(voice, &words),
            ReplyEvent::Seal(seal) => self.parts.seal(&seal),
            ReplyEvent::Call(fragment) => self.parts.add_call(&fragment)?,
            ReplyEvent::Foreign { index, part } => self.parts.add_foreign(index, part.raw()),
            ReplyEvent::Logprobs(list) => {
                for item in list.items() {
                    self.logprobs.extend((!self.logprobs.is_empty()).then_some(","));
                    self.logprobs.push_str(item.raw());
                }
            }
            ReplyEvent::Aside { place, key, value } => {
                self.asides.push((place, format!("{key}:{value}")))
            }
            ReplyEvent::Finish(stop) => {
                self.parts.finish(stop == Stop::Length)?;
                self.stop = Some(stop);
            }
        }
        if !self.parts.all.is_empty() {
            self.first_output.get_or_insert(self.elapsed);
        }
        Ok(())
    }

    pub(crate) fn next_step(&mut self) -> Option<ReplyStep> {
        let (stage, step) = match self.stage {
            ReplyStage::Unbegun => (ReplyStage::Open, ReplyStep::Begin),
            ReplyStage::Open => match self.parts.next_change(self.stop.is_some(), self.seed) {
                Some(change) => (ReplyStage::Open, ReplyStep::Part(change)),
                None => self.stop.as_ref().map(|_| (ReplyStage::Finished, ReplyStep::Finish))?,
            },
            ReplyStage::Finished if self.is_over => (ReplyStage::Ended, ReplyStep::End),
            ReplyStage::Finished | ReplyStage::Ended => return None,
        };
        self.stage = stage;
        Some(step)
    }

    /// Whether [`ReplyStep::Remark`] is due, once all events of an engine's event are in.
    pub(crate) fn has_remarks(&self) -> bool {
        let is_of_choice = |(place, _): &(FieldParent, String)| *place != FieldParent::Event;
        self.stage == ReplyStage::Open
            && (!self.logprobs.is_empty() || self.asides.iter().any(is_of_choice))
    }

    pub(crate) fn forget_remarks(&mut self) {
        self.logprobs.clear();
        self.asides.clear();
    }

    /// Frees the words of a part, which the client has.
    pub(crate) fn forget_words(&mut self, part: usize) {
        self.parts.forget_words(part);
    }

    pub(crate) fn part(&self, number: usize) -> Result<&ReplyPart, BadReply> {
        self.parts.all.get(number).ok_or(BadReply::Lacks("such part"))
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &ReplyPart> {
        self.parts.all.iter().filter(|part| part.kind == PartKind::Call)
    }

    /// All words in some voices, for a dialect that has one text of each.
    pub(crate) fn words(&self, is_wanted: impl Fn(Voice) -> bool) -> String {
        let has_them =
            |part: &&ReplyPart| matches!(part.kind, PartKind::Words(voice) if is_wanted(voice));
        self.parts.all.iter().filter(has_them).map(|part| part.text.as_str()).collect()
    }

    /// For a dialect in which a call's arguments are an object. Half a call is no call, if the
    /// stop reason says why.
    pub(crate) fn can_give_as_object(&self, call: &ReplyPart) -> Result<bool, BadReply> {
        match call.has_whole_arguments() {
            false if self.stop != Some(Stop::Length) => Err(BadReply::ToolArguments),
            is_whole => Ok(is_whole),
        }
    }

    /// About as large as all that it has, written out.
    pub(crate) fn size(&self) -> usize {
        let given = self.given.as_ref().map_or(0, |given| given.object.len());
        given + self.parts.bytes() + self.remarks_size()
    }

    pub(crate) fn remarks_size(&self) -> usize {
        self.logprobs.len() + self.asides.iter().map(|(_, member)| member.len()).sum::<usize>()
    }

    /// As JSON. One that is made up begins with `prefix`.
    pub(crate) fn id(&self, prefix: &str) -> String {
        match self.given.as_ref().filter(|given| given.id != "null") {
            Some(given) => given.id.clone(),
            None => format!("\"{prefix}{:016x}\"", self.seed),
        }
    }

    /// In seconds, as JSON.
    pub(crate) fn created(&self) -> String {
        match self.given.as_ref().filter(|given| given.created != "null") {
            Some(given) => given.created.clone(),
            None => {
                self.sent_at.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs()).to_string()
            }
        }
    }

    /// The tokens of the prompt and of the output. Clients need numbers, so an unknown one is 0.
    pub(crate) fn tokens(&self) -> (u64, u64) {
        let usage = self.counts.usage;
        (usage.prompt_tokens.map_or(0, Tokens::whole), usage.output_tokens.map_or(0, Tokens::whole))
    }

    /// The same, but estimated if the engine has finished without counting. By these numbers an agent
    /// knows when to shorten its conversation.
    pub(crate) fn tokens_or_estimate(&self) -> (u64, u64) {
        const BYTES_PER_TOKEN: u64 = 4;
        let usage = self.counts.usage;
        match (usage.prompt_tokens, usage.output_tokens, &self.stop) {
            (None, None, Some(_)) => [self.prompt_bytes, self.parts.bytes_said() as u64]
                .map(|it| it.div_ceil(BYTES_PER_TOKEN))
                .into(),
            _ => self.tokens(),
        }
    }

    /// Never more than the prompt's tokens.
    pub(crate) fn cached_tokens(&self) -> Option<u64> {
        self.counts.usage.cached_tokens.map(|cached| cached.whole().min(self.tokens().0))
    }

    pub(crate) fn write_asides<'w>(
        &self,
        place: FieldParent,
        out: &'w mut JsonWriter,
    ) -> &'w mut JsonWriter {
        let here = self.asides.iter().filter(|(at, _)| *at == place);
        here.fold(out, |out, (_, member)| out.item().on_one_line(member))
    }
}
