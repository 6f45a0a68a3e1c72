//! A closed loop: each agent of a fixed crowd sends its next turn a pause after its last reply, and
//! starts another session when one is over.
//!
//! In a recorded session, a pause is the recorded gap, less 1 s and 20 ms for each token of the
//! recorded reply.

use std::ops::Range;

use dio_mock::Spec;
use fastrand::Rng;

use super::Ms;
use super::traffic::{Conversation, MAX_TOKENS, Piece, Turn, exponential};

/// The share of a run in which contexts still grow from nothing, and turns are not counted.
const WARM_UP: f64 = 1.0 / 3.0;
/// The agents start at random within this share of the run.
const STARTS_WITHIN: f64 = 0.05;

#[derive(Clone, Debug)]
pub(crate) struct Crowd {
    /// Each agent's conversations, which it plays in order.
    pub(crate) agents: Vec<Range<usize>>,
    /// No turn is sent after this.
    pub(crate) until: Ms,
}

impl Crowd {
    /// `session` draws a conversation. Each agent gets more of them than it can play in `duration`.
    pub(super) fn draw(
        seed: u64,
        agents: usize,
        duration: Ms,
        engines: &[Spec],
        mut session: impl FnMut(&mut Rng) -> Conversation,
    ) -> (Crowd, Vec<Conversation>) {
        let fastest_token = engines.iter().map(|spec| spec.step_ms * spec.slowdown);
        let fastest_token = fastest_token.fold(Ms::MAX, Ms::min);
        let shortest = |turn: &Turn| {
            (turn.pause + fastest_token * turn.reply.tokens.min(MAX_TOKENS) as f64).max(100.0)
        };
        let (mut seeds, mut conversations) = (Rng::with_seed(seed), Vec::new());
        let mut agent = |_| {
            let (mut rng, first, mut busy) = (seeds.fork(), conversations.len(), 0.0);
            while busy < duration {
                let mut talk = session(&mut rng);
                if let Some(opening) = talk.turns.first_mut().filter(|_| busy == 0.0) {
                    opening.pause = rng.f64() * STARTS_WITHIN * duration;
                }
                busy += talk.turns.iter().map(shortest).sum::<Ms>();
                conversations.push(talk);
            }
            first..conversations.len()
        };
        let crowd = Crowd { agents: (0..agents).map(&mut agent).collect(), until: duration };
        (crowd, conversations)
    }

    /// Turns that end within this count towards the turns a second.
    pub(crate) fn counted(&self) -> Range<Ms> {
        WARM_UP * self.until..self.until
    }
}

/// A system prompt of 8,000 tokens, then 15 to 45 turns that add about 1,400 and get about 200.
pub(crate) fn made_up_session(seed: u64, rng: &mut Rng) -> Conversation {
    let turns = (0..rng.usize(15..=45)).map(|_| Turn {
        pause: exponential(rng, 1000.0),
        question: vec![Piece { id: rng.u64(..), tokens: 8 + exponential(rng, 1400.0) as usize }],
        reply: Piece {
            id: rng.u64(..),
            tokens: (1 + exponential(rng, 200.0) as usize).min(MAX_TOKENS),
        },
    });
    let system = Some(Piece { id: seed, tokens: 8000 });
    Conversation { system, turns: turns.collect(), history: true }
}
