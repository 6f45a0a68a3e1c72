//! Counts the tokens of a reply that flows past unread, and finds the ids in it.
//!
//! The reply may be of any size, in any pieces: one JSON value, or one for each event or line. It is
//! never kept. Only fields in the places where engines put them count, so that nothing which a
//! client has had echoed can change its bill.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::model::{ByteCount, Generated, Tokens, Usage};

/// Of a key or an id, as it is written.
const LONGEST_WORD: usize = 1024;
/// What lies deeper is passed over.
const MOST_DEPTH: usize = 16;
const MOST_IDS: usize = 64;
/// Replies of one stream that are counted apart. Further ones count as one.
const MOST_REPLIES: u64 = 4096;
/// Fields in which a reply gives the id of what it is about, most usual first.
const ID_KEYS: [&[u8]; 6] = [b"id", b"job_id", b"task_id", b"session_id", b"batch_id", b"file_id"];
/// What an engine calls work that goes on after its reply.
const UNFINISHED: [&[u8]; 7] = [
    b"queued",
    b"in_progress",
    b"validating",
    b"finalizing",
    b"pending",
    b"running",
    b"processing",
];

#[derive(Default)]
pub(crate) struct Tally {
    /// A line break ends whatever was open, since a comment may hold a bracket.
    is_by_line: bool,
    /// Each value is a reply of its own, and not a later state of one.
    adds_up: bool,
    /// The open objects and lists, up to [`MOST_DEPTH`].
    open: Vec<OpenValue>,
    too_deep: usize,
    token: Token,
    word: Vec<u8>,
    key: Vec<u8>,
    bytes_seen: usize,
    current: TalliedReply,
    /// The highest counts so far, by the reply's `index`.
    replies: BTreeMap<u64, TalliedCounts>,
    added: TalliedCounts,
    generated: Generated,
    pub(crate) things: ThingsNamed,
}

/// What a reply says of stored things.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct ThingsNamed {
    /// That of the thing that it is about.
    pub(crate) id: Option<String>,
    id_rank: usize,
    /// What that thing has produced, as a batch does its output file.
    pub(crate) products: Vec<String>,
    pub(crate) output_file: Option<String>,
    pub(crate) is_unfinished: bool,
}

#[derive(Clone, Copy)]
struct OpenValue {
    place: JsonPlace,
    is_object: bool,
    expects_key: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum JsonPlace {
    /// A list of replies, to a list of prompts.
    Replies,
    Reply,
    /// The reply inside an event, or inside a line of a batch's output.
    Wrapped,
    Counts,
    /// Where a generated text may be.
    Content,
    /// The parts of a response, which a later one can refer to.
    Items,
    /// A file that an upload or a job has made, or an item that was added to a conversation.
    Products,
    Other,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Token {
    #[default]
    None,
    Number,
    Text {
        length: u64,
        is_escaped: bool,
    },
}

/// One reply, or one event.
#[derive(Default)]
struct TalliedReply {
    counts: TalliedCounts,
    text_bytes: u64,
    index: u64,
    stands_alone: bool,
}

#[derive(Clone, Copy, Default)]
struct TalliedCounts {
    prompt: u64,
    /// Anthropic and llama.cpp's timings count the cached part beside the prompt, not in it.
    prompt_parts: PromptParts,
    cached: u64,
    output: u64,
    total: u64,
}

#[derive(Clone, Copy, Default)]
struct PromptParts {
    uncached: u64,
    cache_read: u64,
    cache_written: u64,
}

impl Tally {
    pub(crate) fn of_events() -> Self {
        Self { is_by_line: true, ..Self::default() }
    }

    pub(crate) fn of_messages() -> Self {
        Self { adds_up: true, ..Self::default() }
    }

    /// Reads what is new of a reply that is kept whole.
    pub(crate) fn catch_up(&mut self, reply: &[u8]) {
        self.push(reply.get(self.bytes_seen..).unwrap_or_default());
    }

    pub(crate) fn push(&mut self, mut bytes: &[u8]) {
        self.bytes_seen += bytes.len();
        while let Some(&byte) = bytes.first() {
            let taken = match self.token {
                Token::Text { length, is_escaped } => self.text(bytes, length, is_escaped),
                Token::Number if byte.is_ascii_digit() => {
                    self.keep(&[byte]);
                    1
                }
                Token::Number => {
                    self.end_number();
                    0
                }
                Token::None => self.structure(bytes),
            };
            bytes = &bytes[taken..];
        }
    }

    /// For a reply that is plain text.
    pub(crate) fn push_text(&mut self, text: &[u8]) {
        self.generated.add(ByteCount(text.len() as u64));
    }

    pub(crate) fn usage(&self) -> Usage {
        let all = self.replies.values().fold(self.added, |all, one| all.plus(*one));
        let prompt = all.prompt.max(all.total.saturating_sub(all.output));
        let reported = |count: u64| (count > 0).then(|| Tokens::from(count));
        Usage {
            prompt_tokens: reported(prompt),
            cached_tokens: reported(all.cached),
            // An engine that gives a total has said that there is no more.
            output_tokens: (all.output > 0 || all.total > 0).then(|| all.output.into()),
            load_ms: None,
        }
    }

    /// The generated text, for want of counts.
    pub(crate) fn generated(&self) -> Generated {
        self.generated
    }

    /// Returns how many bytes it has taken.
    fn text(&mut self, bytes: &[u8], length: u64, is_escaped: bool) -> usize {
        let stop = if is_escaped { None } else { memchr::memchr3(b'"', b'\\', b'\n', bytes) };
        let taken = if is_escaped { 1 } else { stop.unwrap_or(bytes.len()) };
        self.keep(&bytes[..taken]);
        let length = length + taken as u64;
        match stop.map(|at| bytes[at]) {
            None => self.token = Token::Text { length, is_escaped: false },
            Some(b'\\') => {
                self.keep(b"\\");
                self.token = Token::Text { length, is_escaped: true };
            }
            Some(b'"') => self.end_text(length),
            // No JSON string has a line break, so this was none.
            Some(_) => {
                self.token = Token::None;
                return taken;
            }
        }
        taken + usize::from(stop.is_some())
    }

    fn structure(&mut self, bytes: &[u8]) -> usize {
        let place = self.open.last().map(|open| open.place).filter(|_| self.too_deep == 0);
        match bytes[0] {
            b'"' => {
                (self.token, _) = (Token::Text { length: 0, is_escaped: false }, self.word.clear())
            }
            b'{' | b'[' => self.begin(bytes[0] == b'{'),
            b'}' | b']' => self.end(),
            b',' | b':' if self.too_deep == 0 => {
                self.open.last_mut().into_iter().for_each(|it| it.expects_key = bytes[0] == b',');
            }
            b'\n' if self.is_by_line => (self.too_deep, _) = (0, self.open.clear()),
            b'0'..=b'9'
                if matches!(
                    place,
                    Some(JsonPlace::Reply | JsonPlace::Wrapped | JsonPlace::Counts)
                ) =>
            {
                self.word.clear();
                self.token = Token::Number;
                return 0;
            }
            // The digits after a point or a sign are no count, nor is a list of embeddings.
            _ => {
                let is_number =
                    |byte: &&u8| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'-' | b'+');
                return bytes.iter().take_while(is_number).count().max(1);
            }
        }
        1
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = (LONGEST_WORD + 1).saturating_sub(self.word.len());
        self.word.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn begin(&mut self, is_object: bool) {
        if self.open.len() == MOST_DEPTH {
            self.too_deep += 1;
            return;
        }
        let place = match self.open.last() {
            None if !is_object => JsonPlace::Replies,
            None => JsonPlace::Reply,
            Some(OpenValue { place: JsonPlace::Replies, .. }) if is_object => JsonPlace::Reply,
            Some(OpenValue { place, is_object: false, .. }) => match place {
                JsonPlace::Content | JsonPlace::Items | JsonPlace::Products => *place,
                _ => JsonPlace::Other,
            },
            Some(OpenValue { place, .. }) => place.of_member(&self.key),
        };
        if place == JsonPlace::Reply {
            self.current =
                TalliedReply { stands_alone: !self.open.is_empty(), ..TalliedReply::default() };
        }
        self.open.push(OpenValue { place, is_object, expects_key: true });
    }

    fn end(&mut self) {
        if self.too_deep > 0 {
            self.too_deep -= 1;
        } else if self.open.pop().is_some_and(|open| open.place == JsonPlace::Reply) {
            let TalliedReply { counts, text_bytes, index, stands_alone } = self.current;
            if stands_alone || self.adds_up {
                self.added = self.added.plus(counts.whole());
            } else {
                let known = self.replies.entry(index.min(MOST_REPLIES)).or_default();
                *known = known.at_least(counts.whole());
            }
            self.generated.add(ByteCount(text_bytes));
        }
    }

    fn end_number(&mut self) {
        self.token = Token::None;
        let number = str::from_utf8(&self.word).ok().and_then(|digits| digits.parse().ok());
        let (Some(number), Some(open)) = (number, self.open.last()) else { return };
        match (open.place, &*self.key) {
            (JsonPlace::Reply, b"index") => self.current.index = number,
            (JsonPlace::Reply, key) if ID_KEYS.contains(&key) => self.note_id(number.to_string()),
            (place, key) => self.current.counts.note(place, key, number),
        }
    }

    fn end_text(&mut self, length: u64) {
        self.token = Token::None;
        let Some(&OpenValue { place, is_object, expects_key }) = self.open.last() else {
            // SGLang's `/open_session` answers with the bare id.
            self.things.id = self.things.id.take().or(self.word().filter(|_| !self.is_by_line));
            return;
        };
        if self.too_deep > 0 {
            return;
        }
        if is_object && expects_key {
            return std::mem::swap(&mut self.key, &mut self.word);
        }
        let is_reply = matches!(place, JsonPlace::Reply | JsonPlace::Wrapped);
        match &*self.key {
            b"custom_id" if is_reply => self.current.stands_alone = true,
            b"status" if is_reply => self.things.is_unfinished = UNFINISHED.contains(&&*self.word),
            b"output_file_id" if is_reply => {
                self.things.output_file = self.word();
                self.note_product();
            }
            b"error_file_id" if is_reply => self.note_product(),
            b"id" | b"result_files" if matches!(place, JsonPlace::Products | JsonPlace::Items) => {
                self.note_product()
            }
            key if is_reply && ID_KEYS.contains(&key) && self.open.len() <= 2 => {
                self.word().into_iter().for_each(|id| self.note_id(id));
            }
            key if (is_reply || matches!(place, JsonPlace::Content | JsonPlace::Items))
                && is_text_key(key) =>
            {
                self.current.text_bytes += length;
            }
            _ => {}
        }
    }

    fn word(&self) -> Option<String> {
        let quoted = [b"\"", &self.word[..], b"\""].concat();
        let text = serde_json::from_slice::<String>(&quoted).ok();
        text.filter(|text| !text.is_empty() && self.word.len() <= LONGEST_WORD)
    }

    fn note_id(&mut self, id: String) {
        let rank = ID_KEYS.iter().position(|key| *key == self.key).unwrap_or_default();
        let is_listed = self.open.first().is_some_and(|open| open.place == JsonPlace::Replies);
        if !is_listed && (self.things.id.is_none() || rank < self.things.id_rank) {
            (self.things.id, self.things.id_rank) = (Some(id), rank);
        }
    }

    fn note_product(&mut self) {
        let id = self.word().filter(|id| !self.things.products.contains(id));
        let has_room = self.things.products.len() < MOST_IDS;
        self.things.products.extend(id.filter(|_| has_room));
    }
}

impl JsonPlace {
    fn of_member(self, key: &[u8]) -> Self {
        match (self, key) {
            (Self::Reply | Self::Wrapped, key) => match key {
                b"usage" | b"usageMetadata" | b"meta_info" | b"meta" | b"timings" | b"details"
                | b"stats" => Self::Counts,
                b"response" | b"body" | b"result" | b"message" => Self::Wrapped,
                b"file" | b"result_files" | b"data" => Self::Products,
                b"output" => Self::Items,
                b"choices" | b"candidates" | b"content" | b"delta" | b"token" | b"text" => {
                    Self::Content
                }
                _ => Self::Other,
            },
            (Self::Counts, b"tokens" | b"prompt_tokens_details" | b"input_tokens_details") => self,
            (Self::Content, b"logprobs" | b"top_logprobs") => Self::Other,
            (Self::Content | Self::Items, _) => Self::Content,
            _ => Self::Other,
        }
    }
}

fn is_text_key(key: &[u8]) -> bool {
    matches!(
        key,
        b"content"
            | b"text"
            | b"delta"
            | b"generated_text"
            | b"text_output"
            | b"response"
            | b"reasoning"
            | b"reasoning_content"
            | b"thinking"
            | b"arguments"
            | b"partial_json"
    )
}

impl TalliedCounts {
    fn note(&mut self, place: JsonPlace, key: &[u8], number: u64) {
        let count = match (place, key) {
            (_, b"tokens_evaluated" | b"prompt_eval_count") => &mut self.prompt,
            (_, b"tokens_predicted" | b"eval_count") => &mut self.output,
            (JsonPlace::Counts, key) => match key {
                b"prompt_tokens" | b"promptTokenCount" | b"input_length" => &mut self.prompt,
                b"input_tokens" | b"prompt_n" => &mut self.prompt_parts.uncached,
                b"cache_read_input_tokens" | b"cache_n" => &mut self.prompt_parts.cache_read,
                b"cache_creation_input_tokens" => &mut self.prompt_parts.cache_written,
                b"cached_tokens" => &mut self.cached,
                b"completion_tokens"
                | b"output_tokens"
                | b"total_output_tokens"
                | b"predicted_n"
                | b"generated_tokens"
                | b"candidatesTokenCount" => &mut self.output,
                b"total_tokens" | b"totalTokenCount" => &mut self.total,
                _ => return,
            },
            _ => return,
        };
        *count = number.max(*count);
    }

    fn whole(self) -> Self {
        let PromptParts { uncached, cache_read, cache_written } = self.prompt_parts;
        let prompt =
            self.prompt.max(uncached.saturating_add(cache_read).saturating_add(cache_written));
        Self { prompt, cached: self.cached.max(cache_read), ..self }
    }

    fn plus(self, other: Self) -> Self {
        self.merged(other, u64::saturating_add)
    }

    fn at_least(self, other: Self) -> Self {
        self.merged(other, u64::max)
    }

    fn merged(self, other: Self, merge: fn(u64, u64) -> u64) -> Self {
        Self {
            prompt: merge(self.prompt, other.prompt),
            prompt_parts: PromptParts::default(),
            cached: merge(self.cached, other.cached),
            output: merge(self.output, other.output),
            total: merge(self.total, other.total),
        }
    }
}
