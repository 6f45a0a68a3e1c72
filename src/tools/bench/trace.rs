//! Mooncake-format traces: a JSON object a line, with a hash id for each 512-token block.
//! A further field, `session`, lets a trace be replayed turn by turn.
//!
//! The published rows use kv-cache-tester's sessions (Apache-2.0). They were converted with
//! sub-agents flattened, gaps cut at 60 s, and each session ended before 131,072 tokens.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;

use fastrand::Rng;

use super::traffic::{Conversation, Piece, Turn, mix};
use crate::tools::bench::Ms;
use crate::trace::{self, BLOCK_TOKENS, BadTrace, TraceLine};

/// The gap between two requests includes the first one's reply, which is taken to have needed this
/// long, and this much more for each token. A guess at a hosted model.
const RECORDED_FIRST_TOKEN: Ms = 1000.0;
const RECORDED_TOKEN: Ms = 20.0;

#[derive(Debug)]
pub(crate) struct Trace(Vec<Entry>);

#[derive(Debug)]
struct Entry {
    timestamp: Ms,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u64>,
    session: Option<serde_json::Value>,
}

/// A trace's requests by session, each in order.
pub(crate) struct Sessions<'a> {
    all: Vec<Vec<&'a Entry>>,
    /// The blocks that occur in several sessions, such as a list of tools.
    common: HashSet<u64>,
}

impl Trace {
    pub(crate) fn read(input: impl BufRead) -> Result<Trace, BadTrace> {
        let mut entries = Vec::new();
        let cut_short = trace::read(input, |line| {
            let TraceLine { timestamp, input_length, output_length, hash_ids, session, .. } = line;
            entries.push(Entry { timestamp, input_length, output_length, hash_ids, session });
        })?;
        cut_short.inspect(|line| log::warn!("line {line} of the trace is cut short, and left out"));
        entries.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        spread(&mut entries);
        Ok(Trace(entries))
    }

    /// `count` consecutive requests at `rate` times their own. Each seed takes the next stretch.
    pub(crate) fn stretch(&self, seed: u64, count: usize, rate: f64) -> Vec<Conversation> {
        let stretches = (self.0.len() / count.max(1)).max(1);
        let entries = &self.0[(seed % stretches as u64) as usize * count..];
        let start = entries.first().map_or(0.0, |entry| entry.timestamp);
        let request = |(index, entry): (usize, &Entry)| {
            let question = entry.question(index as u64, |id| id);
            Conversation::single((entry.timestamp - start) / rate, question, entry.reply())
        };
        entries.iter().take(count).enumerate().map(request).collect()
    }

    /// `None` if no request names its session.
    pub(crate) fn sessions(&self) -> Option<Sessions<'_>> {
        let mut sessions = Sessions { all: Vec::new(), common: HashSet::new() };
        let (mut places, mut first_users) = (HashMap::new(), HashMap::new());
        for entry in &self.0 {
            let Some(name) = &entry.session else { continue };
            let place = *places.entry(name.to_string()).or_insert_with(|| {
                sessions.all.push(Vec::new());
                sessions.all.len() - 1
            });
            sessions.all[place].push(entry);
            let is_common = |id: &&u64| *first_users.entry(**id).or_insert(place) != place;
            sessions.common.extend(entry.hash_ids.iter().filter(is_common));
        }
        (!sessions.all.is_empty()).then_some(sessions)
    }
}

impl Sessions<'_> {
    /// A session at random. Two plays of one share only what different sessions would.
    pub(crate) fn draw(&self, seed: u64, rng: &mut Rng) -> Conversation {
        let (session, play) = (&self.all[rng.usize(..self.all.len())], rng.u64(..));
        let renamed = |id| mix(if self.common.contains(&id) { seed } else { play }, id);
        let mut replied_at = None;
        let turns = session.iter().map(|entry| {
            let replying = RECORDED_FIRST_TOKEN + RECORDED_TOKEN * entry.output_length as f64;
            let before = replied_at.replace(entry.timestamp + replying);
            Turn {
                pause: before.map_or(0.0, |at| (entry.timestamp - at).max(0.0)),
                question: entry.question(rng.u64(..), renamed),
                reply: entry.reply(),
            }
        });
        Conversation { system: None, turns: turns.collect(), history: false }
    }
}

impl Entry {
    /// Blocks that have no id get one from `unique`.
    fn question(&self, unique: u64, renamed: impl Fn(u64) -> u64) -> Vec<Piece> {
        let length = self.input_length.max(1);
        let piece = |block: usize| Piece {
            id: self.hash_ids.get(block).map_or(mix(unique, block as u64), |&id| renamed(id)),
            tokens: BLOCK_TOKENS.min(length - block * BLOCK_TOKENS),
        };
        (0..length.div_ceil(BLOCK_TOKENS)).map(piece).collect()
    }

    fn reply(&self) -> Piece {
        Piece { id: 0, tokens: self.output_length.max(1) }
    }
}

/// Timestamps come in batches; each batch is spread over the time until the next.
fn spread(entries: &mut [Entry]) {
    let mut batches = entries.chunk_by_mut(|a, b| a.timestamp == b.timestamp).peekable();
    let mut gap = 0.0;
    while let Some(batch) = batches.next() {
        gap = batches.peek().map_or(gap, |next| next[0].timestamp - batch[0].timestamp);
        let step = gap / batch.len() as f64;
        for (index, entry) in batch.iter_mut().enumerate() {
            entry.timestamp += step * index as f64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: u64, input: u64, output: u64, ids: &[u64]) -> String {
        let entry = serde_json::json!({"timestamp": timestamp, "input_length": input,
            "output_length": output, "hash_ids": ids});
        format!("{entry}\r\n")
    }

    #[test]
    fn batches_are_spread_and_equal_ids_share_a_prefix() {
        let text = line(0, 1000, 5, &[0, 1]) + &line(0, 1024, 5, &[0, 2]) + &line(3000, 9, 0, &[]);
        let requests = Trace::read(text.as_bytes()).unwrap().stretch(1, 10, 2.0);
        let starts: Vec<Ms> = requests.iter().map(|request| request.turns[0].pause).collect();
        assert_eq!(starts, [0.0, 750.0, 1500.0]);
        let [(tokens, first), (_, second)] = [0, 1].map(|n| requests[n].blocks(0, 64));
        assert_eq!(tokens, 1000);
        assert_eq!(first.iter().zip(&second).filter(|(a, b)| a == b).count(), 8);
    }

    #[test]
    fn a_session_is_replayed_with_its_pauses_and_shares_only_common_blocks() {
        let of = |name: &str, line: String| line.replace('}', &format!(r#","session":"{name}"}}"#));
        let text = of("a", line(0, 1024, 50, &[0, 1]))
            + &of("b", line(10, 1024, 50, &[0, 7]))
            + &of("a", line(9000, 1536, 5, &[0, 1, 2]));
        let trace = Trace::read(text.as_bytes()).unwrap();
        let (sessions, mut rng) = (trace.sessions().unwrap(), Rng::with_seed(1));
        let plays = (0..20).map(|_| sessions.draw(1, &mut rng));
        let plays: Vec<_> = plays.filter(|play| play.turns.len() == 2).collect();
        assert_eq!(plays[0].turns[1].pause, 7000.0);
        let blocks = |play: usize, turn| plays[play].blocks(turn, 512).1;
        assert!(blocks(0, 1).starts_with(&blocks(0, 0)));
        assert!(blocks(0, 0)[0] == blocks(1, 0)[0] && blocks(0, 0)[1] != blocks(1, 0)[1]);
        assert!(Trace::read(line(0, 1, 1, &[]).as_bytes()).unwrap().sessions().is_none());
    }

    #[test]
    fn an_error_names_its_line() {
        let error = Trace::read((line(0, 1, 1, &[]) + "{}").as_bytes()).unwrap_err();
        assert!(error.to_string().starts_with("line 2: missing field `timestamp`"), "{error}");
    }

    #[test]
    fn any_trace_that_loads_replays_in_order_at_its_lengths() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let mut number = || rng.u64(..) >> rng.u32(39..64);
            let text: String =
                (0..4).map(|_| line(number(), number(), number(), &[number()])).collect();
            let Ok(trace) = Trace::read(text.as_bytes()) else { continue };
            let requests = trace.stretch(0, 4, 1.0);
            assert!(requests.is_sorted_by_key(|request| request.turns[0].pause));
            for (request, entry) in requests.iter().zip(&trace.0) {
                assert_eq!(request.blocks(0, 1 << 20).0, entry.input_length.max(1));
            }
        }
    }
}
