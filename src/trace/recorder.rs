//! Turns ended requests into the lines of a trace, from which no prompt can be confirmed.
//!
//! The gateway's block hashes could be made again from a guess at the text, so each goes through
//! SipHash under a key that lives only here. Ids lie on a grid of tokens, and not at the ends of
//! messages, whose lengths would be a fingerprint.

use std::collections::HashMap;
use std::hash::Hasher;

use hashlink::LinkedHashMap;
use siphasher::sip::SipHasher24;

use super::line::{BLOCK_TOKENS, HEAD_BLOCK_TOKENS, LineDetails, TraceLine, VERSION};
use super::{BatchHead, Ended, TracedFleet};
use crate::journal::words;
use crate::model::{ByteCount, Millis};

/// An id fits a double, as JavaScript and `jq` read numbers.
const ID_BITS: u32 = 52;
const MOST_CONVERSATIONS: usize = 100_000;
const USUAL_BYTES_PER_TOKEN: f64 = 4.0;
/// A shorter prompt is mostly its template, and says little of the tokenizer.
const SHORTEST_TELLING_PROMPT: ByteCount = ByteCount(512);
/// The fleet is written at twice the time of its last writing, and at least this often.
const FLEET_EVERY: Millis = Millis::seconds(300.0);

pub(crate) struct Recorder {
    keyed: SipHasher24,
    /// In milliseconds since 1970.
    started: f64,
    pub(crate) lines: u64,
    pub(crate) missed: u64,
    unwritten_missed: u64,
    fleet: Option<TracedFleet>,
    fleet_due: f64,
    /// By model. It is fixed, so that equal prefixes meet the grid at equal places.
    bytes_per_token: HashMap<String, f64>,
    /// By a block near the end of their last prompt.
    conversations: LinkedHashMap<u64, RecordedTurn>,
}

struct RecordedTurn {
    session: u64,
    bytes: ByteCount,
    ended: f64,
}

impl Recorder {
    pub(crate) fn new(key: &[u8; 16], started: f64) -> Self {
        Self {
            keyed: SipHasher24::new_with_key(key),
            started,
            lines: 0,
            missed: 0,
            unwritten_missed: 0,
            fleet: None,
            fleet_due: 0.0,
            bytes_per_token: HashMap::new(),
            conversations: LinkedHashMap::new(),
        }
    }

    pub(crate) fn note(&mut self, head: BatchHead) {
        self.missed += head.missed;
        self.unwritten_missed += head.missed;
        self.fleet = head.fleet.or(self.fleet.take());
    }

    /// Writes nothing for a request that came before the start.
    pub(crate) fn write(
        &mut self,
        request: &Ended<'_>,
        out: &mut Vec<u8>,
    ) -> serde_json::Result<()> {
        let timestamp = request.arrived - self.started;
        if timestamp < 0.0 {
            return Ok(());
        }
        let (hash_ids, head_ids) = self.ids(request);
        let (is_first, tenths) =
            (self.lines == 0, |ms: Millis| ((ms.0 * 10.0).round() / 10.0) as f32);
        let fleet = self.fleet.take_if(|_| timestamp >= self.fleet_due);
        if fleet.is_some() {
            self.fleet_due = timestamp + timestamp.min(FLEET_EVERY.0);
        }
        let details = LineDetails {
            version: is_first.then_some(VERSION),
            started: is_first.then(|| words::time(self.started as u64)),
            model: request.model.into(),
            client: request.client.unwrap_or_default().into(),
            backend: request.backend.unwrap_or_default().into(),
            outcome: request.outcome.into(),
            attempts: request.attempts,
            batch: request.is_batch,
            stream: request.stream,
            tools: request.tools,
            embedding: !request.has_reply,
            continues: request.mid_conversation,
            estimated: request.is_estimated,
            max_tokens: request.max_tokens,
            cached_tokens: request.cached_tokens,
            queue_ms: tenths(request.queued),
            first_token_ms: request.first_token.map(tenths),
            total_ms: tenths(request.total),
            head_ids,
            missed: std::mem::take(&mut self.unwritten_missed),
            fleet,
        };
        let line = TraceLine {
            timestamp,
            input_length: tokens(request.prompt_tokens),
            output_length: tokens(request.output_tokens),
            hash_ids,
            session: Some(self.session(request).into()),
            dio: Some(details),
        };
        self.lines += 1;
        serde_json::to_writer(&mut *out, &line).inspect(|()| out.push(b'\n'))
    }

    /// One for each block, and the finer ones of the first.
    fn ids(&mut self, request: &Ended<'_>) -> (Vec<u64>, Vec<u64>) {
        let (bytes_per_token, length) =
            (self.bytes_per_token(request), tokens(request.prompt_tokens));
        let covering = |end: usize| {
            let bytes = ByteCount((end as f64 * bytes_per_token) as u64);
            let block = request.blocks.get(request.blocks.partition_point(|it| it.end < bytes));
            block.filter(|_| end <= length).map(|block| self.id(block.hash, end))
        };
        let whole = (1..=length.div_ceil(BLOCK_TOKENS)).map(|count| count * BLOCK_TOKENS);
        let whole = whole.map(|end| covering(end).unwrap_or_else(|| self.id(self.lines, end + 1)));
        let head = (HEAD_BLOCK_TOKENS..BLOCK_TOKENS).step_by(HEAD_BLOCK_TOKENS).map_while(covering);
        (whole.collect(), head.collect())
    }

    fn id(&self, hash: u64, place: usize) -> u64 {
        let mut keyed = self.keyed;
        keyed.write_u64(hash);
        keyed.write_usize(place);
        keyed.finish() >> (u64::BITS - ID_BITS)
    }

    fn bytes_per_token(&mut self, request: &Ended<'_>) -> f64 {
        if let Some(&known) = self.bytes_per_token.get(request.model) {
            return known;
        } else if request.bytes < SHORTEST_TELLING_PROMPT {
            return USUAL_BYTES_PER_TOKEN;
        }
        let ratio = (request.bytes.as_f64() / request.prompt_tokens.max(1) as f64).clamp(1.0, 8.0);
        *self.bytes_per_token.entry(request.model.into()).or_insert(ratio)
    }

    /// That of the turn which it goes on from, or else a new one.
    fn session(&mut self, request: &Ended<'_>) -> u64 {
        let salt = request.session ^ xxhash_rust::xxh3::xxh3_64(request.model.as_bytes());
        let leads_here =
            |last: &RecordedTurn| last.bytes < request.bytes && last.ended <= request.arrived;
        let candidates = request.blocks.iter().rev().map(|block| block.hash ^ salt);
        let mut candidates = candidates.take_while(|_| request.mid_conversation);
        let known = candidates.find(|mark| self.conversations.get(mark).is_some_and(leads_here));
        let last = known.and_then(|mark| self.conversations.remove(&mark));
        let session = last.map_or(self.lines, |last| last.session);
        // Agents edit the end of their last message, so the block before it is the surer mark.
        if let Some(block) = request.blocks.iter().rev().nth(1).or(request.blocks.last()) {
            // The client may have had the reply's end a moment before the gateway noted it.
            let ended = request.arrived + 0.9 * request.total.0;
            self.conversations
                .insert(block.hash ^ salt, RecordedTurn { session, bytes: request.bytes, ended });
            if self.conversations.len() > MOST_CONVERSATIONS {
                self.conversations.pop_front();
            }
        }
        session
    }
}

/// An engine's count is bounded here, as each 512 of it make an id.
fn tokens(count: u64) -> usize {
    count.min(10_000_000) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Block;
    use crate::trace::read;

    /// Each of `texts` stands for 256 tokens.
    fn request(arrived: f64, texts: &[u64]) -> Ended<'static> {
        let blocks = (1..=texts.len()).map(|count| Block {
            hash: texts[..count].iter().fold(0, |hash, text| hash * 100 + text),
            end: ByteCount(1024 * count as u64),
        });
        Ended {
            arrived,
            total: Millis(5.0),
            prompt_tokens: 256 * texts.len() as u64,
            bytes: ByteCount(1024 * texts.len() as u64),
            mid_conversation: texts.len() > 4,
            blocks: blocks.collect(),
            ..Ended::default()
        }
    }

    fn recorded(key: u8, requests: &[Ended<'_>]) -> Vec<(Vec<u64>, u64)> {
        let (mut recorder, mut text, mut lines) = (Recorder::new(&[key; 16], 0.0), vec![], vec![]);
        requests.iter().for_each(|request| recorder.write(request, &mut text).unwrap());
        read(&text[..], |line| {
            lines.push((line.hash_ids, line.session.unwrap().as_u64().unwrap()))
        })
        .unwrap();
        lines
    }

    #[test]
    fn ids_are_equal_for_equal_prefixes_under_one_key_only_and_turns_share_a_session() {
        let requests = [
            request(-1.0, &[9]),
            request(0.0, &[1, 2, 3, 4]),
            request(1.0, &[1, 2, 5, 6]),
            request(10.0, &[1, 2, 3, 4, 7]),
            request(11.0, &[1, 2, 3, 4, 8, 9]),
        ];
        let lines = recorded(1, &requests);
        assert_eq!(Vec::from_iter(lines.iter().map(|(ids, _)| ids.len())), [2, 2, 3, 3]);
        assert_eq!(Vec::from_iter(lines.iter().map(|(_, session)| *session)), [0, 1, 0, 3]);
        assert!(lines[0].0[0] == lines[1].0[0] && lines[0].0[1] != lines[1].0[1]);
        assert!(lines[2].0.starts_with(&lines[0].0));
        assert!(recorded(2, &requests)[0].0.iter().all(|id| !lines[0].0.contains(id)));
    }
}
