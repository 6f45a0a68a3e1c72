//! What the simulated clients send, and when: a scenario's conversations, or a recording's.

use super::prompt::prompt;
use crate::model::Tokens;
use crate::routing::Request;
use crate::tools::bench::Ms;
use crate::tools::bench::scenario::Scenario;
use crate::tools::bench::traffic::{Piece, mix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) conversation: usize,
    pub(crate) turn: usize,
}

pub(crate) struct Ask {
    /// What the router is told.
    pub(crate) request: Request,
    pub(crate) client: Option<&'static str>,
    /// What only the engine knows.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) output_tokens: usize,
}

pub(crate) trait Script {
    /// The turns that wait for no other, with their times.
    fn openings(&self) -> Vec<(Ms, Place)>;
    /// The turn that the same client sends next, with the pause before it.
    fn after(&self, place: Place, now: Ms) -> Option<(Ms, Place)>;
    fn ask(&self, place: Place) -> Ask;
}

impl Script for Scenario {
    fn openings(&self) -> Vec<(Ms, Place)> {
        self.clients().iter().filter_map(|client| self.due(client.start, 0, 0.0)).collect()
    }

    fn after(&self, place: Place, now: Ms) -> Option<(Ms, Place)> {
        let (conversation, turn) = self.turn_after(place.conversation, place.turn)?;
        self.due(conversation, turn, now)
    }

    fn ask(&self, Place { conversation, turn }: Place) -> Ask {
        let talk = &self.conversations[conversation];
        let first_question = talk.turns[if talk.history { 0 } else { turn }].question.iter();
        let messages = || talk.messages(turn).map(|(_, pieces)| pieces);
        let shows_reply = talk.history && turn > 0;
        let name = self.session_name(conversation);
        Ask {
            request: Request {
                prompt: prompt(messages(), shows_reply),
                max_tokens: Some(Tokens(self.max_tokens as f64)),
                stream: self.stream && !self.unstreamed.contains(&conversation),
                tools: self.tools,
                session: name
                    .unwrap_or_else(|| first_question.fold(0, |hash, piece| mix(hash, piece.id))),
                names_session: name.is_some() && shows_reply,
                ..Request::default()
            },
            client: self.team_of(conversation),
            pieces: messages().flatten().copied().collect(),
            output_tokens: talk.turns[turn].reply.tokens.min(self.max_tokens),
        }
    }
}

impl Scenario {
    fn due(&self, conversation: usize, turn: usize, now: Ms) -> Option<(Ms, Place)> {
        let pause = self.conversations[conversation].turns.get(turn)?.pause;
        self.goes_on_at(now + pause).then_some((pause, Place { conversation, turn }))
    }
}
