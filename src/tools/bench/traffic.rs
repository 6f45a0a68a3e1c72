//! Requests without their text: what both ways of running a benchmark are given.

use fastrand::Rng;

use crate::tools::bench::Ms;

/// A run of tokens. Equal ids mean equal text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Piece {
    pub(crate) id: u64,
    pub(crate) tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Turn {
    /// After the previous turn's reply; for the first turn, after the start of the run.
    pub(crate) pause: Ms,
    pub(crate) question: Vec<Piece>,
    /// The true reply, which no router is told.
    pub(crate) reply: Piece,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Conversation {
    pub(crate) system: Option<Piece>,
    pub(crate) turns: Vec<Turn>,
    /// Whether a turn repeats the turns before it.
    pub(crate) history: bool,
}

impl Conversation {
    pub(crate) fn single(at: Ms, question: Vec<Piece>, reply: Piece) -> Conversation {
        Conversation {
            system: None,
            turns: vec![Turn { pause: at, question, reply }],
            history: true,
        }
    }

    /// The prompt of a turn, as roles and their text.
    pub(crate) fn messages(&self, turn: usize) -> impl Iterator<Item = (&'static str, &[Piece])> {
        let system = self.system.iter().map(|piece| ("system", std::slice::from_ref(piece)));
        let earlier =
            self.turns.iter().take(if self.history { turn } else { 0 }).flat_map(|turn| {
                [("user", &turn.question[..]), ("assistant", std::slice::from_ref(&turn.reply))]
            });
        system.chain(earlier).chain(self.turns.get(turn).map(|turn| ("user", &turn.question[..])))
    }

    #[cfg(test)]
    pub(crate) fn blocks(&self, turn: usize, block_tokens: usize) -> (usize, Vec<u64>) {
        blocks(self.messages(turn).flat_map(|(_, pieces)| pieces).copied(), block_tokens)
    }
}

/// A prompt's length in tokens, and the chained hashes of its whole blocks.
pub(crate) fn blocks(
    pieces: impl IntoIterator<Item = Piece>,
    block_tokens: usize,
) -> (usize, Vec<u64>) {
    let (mut tokens, mut chain, mut blocks) = (0, 0, Vec::new());
    for piece in pieces {
        chain = mix(chain, piece.id);
        tokens += piece.tokens;
        blocks.extend((blocks.len()..tokens / block_tokens).map(|index| mix(chain, index as u64)));
    }
    (tokens, blocks)
}

/// SplitMix64's finaliser over two words.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let mut x = a.rotate_left(23) ^ b.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The statistics of a kind of traffic. Arrivals are Poisson, and sizes exponential.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    /// New conversations a second.
    pub(crate) rate: f64,
    /// How many system prompts there are to choose from; the first are the most popular.
    pub(crate) system_prompts: usize,
    pub(crate) system_tokens: usize,
    /// Tokens that the first question has on top of `question_tokens`.
    pub(crate) opening_tokens: usize,
    pub(crate) question_tokens: f64,
    pub(crate) reply_tokens: f64,
    /// A conversation has from one turn to this many.
    pub(crate) most_turns: usize,
    pub(crate) pause: Ms,
}

/// Every request's `max_tokens`, unless its scenario says otherwise.
pub(crate) const MAX_TOKENS: usize = 2048;

impl Shape {
    pub(crate) const fn unrelated(rate: f64, question_tokens: f64, reply_tokens: f64) -> Shape {
        Shape {
            rate,
            system_prompts: 0,
            system_tokens: 0,
            opening_tokens: 0,
            question_tokens,
            reply_tokens,
            most_turns: 1,
            pause: 0.0,
        }
    }

    /// The conversations that start within `span`.
    pub(crate) fn draw(&self, span: std::ops::Range<Ms>, rng: &mut Rng) -> Vec<Conversation> {
        let prompts = rng.u64(..);
        let (mut at, mut conversations) = (span.start, Vec::new());
        loop {
            at += exponential(rng, 1000.0 / self.rate);
            if at >= span.end {
                return conversations;
            }
            let popular = (rng.f64().powi(2) * self.system_prompts as f64) as u64;
            let system = Piece { id: mix(prompts, popular), tokens: self.system_tokens };
            let turns = (0..rng.usize(1..=self.most_turns)).map(|turn| {
                let (pause, opening) =
                    if turn == 0 { (at, self.opening_tokens) } else { (self.pause, 0) };
                let asked = opening + 8 + exponential(rng, self.question_tokens) as usize;
                let answered = (1 + exponential(rng, self.reply_tokens) as usize).min(MAX_TOKENS);
                Turn {
                    pause,
                    question: vec![Piece { id: rng.u64(..), tokens: asked }],
                    reply: Piece { id: rng.u64(..), tokens: answered },
                }
            });
            conversations.push(Conversation {
                system: (self.system_prompts > 0).then_some(system),
                turns: turns.collect(),
                history: true,
            });
        }
    }
}

pub(super) fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}
