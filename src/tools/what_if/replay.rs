//! One model's recorded traffic, as a script for the simulator. A turn follows the last reply of its
//! conversation by the recorded pause, so a faster fleet gets the next turn sooner.
//!
//! A request that was shed or failed is replayed with a reply of the mean length. Copies of the
//! traffic share only what different conversations did.

use std::ops::Range;

use indicatif::ProgressBar;

use super::recording::{Ending, Recorded, Recording};
use crate::model::{Tokens, Work};
use crate::routing::Request;
use crate::tools::bench::Ms;
use crate::tools::bench::sim::{Ask, Place, Script, prompt};
use crate::tools::bench::traffic::mix;

pub(super) const BATCH_CLIENT: &str = "batch";
/// Conversations that were under way at the start meet empty caches, as the real ones did not. So
/// this part of such a recording is played but not counted.
const WARM_UP: f64 = 0.1;
const LONGEST_WARM_UP: Ms = 600e3;
/// Copies of the traffic are shifted by multiples of this part of its span, which spreads them.
const GOLDEN: f64 = 0.618_033_988_749_895;

/// What the replays of one model have in common.
pub(super) struct Traffic<'a> {
    pub(super) recording: &'a Recording,
    pub(super) model: u32,
    pub(super) count: usize,
    /// Of the arrivals.
    pub(super) span: Range<Ms>,
    /// From the start of `span`.
    pub(super) counted_from: Ms,
    pub(super) mean_prompt: f64,
    pub(super) mean_output: f64,
    /// The time within which conversations begin.
    openings_span: Ms,
}

impl<'a> Traffic<'a> {
    pub(super) fn of(recording: &'a Recording, model: u32) -> Self {
        let all = || recording.requests.iter().zip(0..).filter(|(it, _)| it.model == model);
        let arrivals = || all().map(|(request, _)| request.arrived);
        let span = arrivals().fold(Ms::MAX, Ms::min)..arrivals().fold(0.0, Ms::max);
        let warm_up = (WARM_UP * (span.end - span.start)).min(LONGEST_WARM_UP);
        let openings = || all().filter(|(it, index)| it.opening == *index).map(|(it, _)| it);
        let began_warm = openings().any(|it| it.continues && it.arrived < span.start + warm_up);
        let served = || all().map(|(it, _)| it).filter(|it| it.ending == Ending::Served);
        let mean = |of: fn(&Recorded) -> u32| {
            served().map(|it| f64::from(of(it))).sum::<f64>() / served().count().max(1) as f64
        };
        Self {
            recording,
            model,
            count: all().count(),
            counted_from: if began_warm { warm_up } else { 0.0 },
            mean_prompt: mean(|request| request.prompt),
            mean_output: mean(|request| request.output),
            openings_span: openings().map(|it| it.arrived - span.start).fold(1.0, Ms::max),
            span,
        }
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = (usize, &Recorded)> {
        self.recording.requests.iter().enumerate().filter(|(_, it)| it.model == self.model)
    }
}

/// A [`Place`] has the index of a request as its turn, and the copy as its conversation.
pub(super) struct Replay<'a> {
    pub(super) traffic: &'a Traffic<'a>,
    /// How many times each conversation is played. A fraction is a random part of them.
    pub(super) load: f64,
    pub(super) progress: &'a ProgressBar,
}

impl Script for Replay<'_> {
    fn openings(&self) -> Vec<(Ms, Place)> {
        let Traffic { span, openings_span, .. } = self.traffic;
        let copies = (0..self.load.ceil() as usize).flat_map(|copy| {
            let openings =
                self.traffic.requests().filter(|(index, it)| it.opening as usize == *index);
            openings.filter_map(move |(turn, request)| {
                let luck = mix(copy as u64, turn as u64) as f64 / u64::MAX as f64;
                let (at, shift) =
                    (request.arrived - span.start, copy as f64 * GOLDEN * openings_span);
                let at = if copy == 0 { at } else { (at + shift) % openings_span };
                (copy as f64 + luck <= self.load)
                    .then_some((at, Place { conversation: copy, turn }))
            })
        });
        copies.collect()
    }

    fn after(&self, place: Place, _now: Ms) -> Option<(Ms, Place)> {
        let requests = &self.traffic.recording.requests;
        let turn = requests[place.turn].next? as usize;
        let pause = requests[turn].arrived - requests[place.turn].ended();
        Some((pause.max(0.0), Place { turn, ..place }))
    }

    fn ask(&self, Place { conversation: copy, turn }: Place) -> Ask {
        self.progress.inc(1);
        let recording = self.traffic.recording;
        let (recorded, pieces) = (&recording.requests[turn], recording.pieces(turn, copy as u64));
        let usual = (self.traffic.mean_output as u32).min(recorded.max_tokens.unwrap_or(u32::MAX));
        let output = if recorded.ending == Ending::Unserved { usual } else { recorded.output };
        Ask {
            request: Request {
                work: if recorded.is_embedding { Work::Encode } else { Work::Generate },
                prompt: prompt(pieces.chunks(1), recorded.continues),
                max_tokens: recorded.max_tokens.map(|limit| Tokens(limit.into())),
                stream: recorded.stream,
                tools: recorded.tools,
                session: mix(copy as u64, recorded.opening.into()),
                ..Request::default()
            },
            client: recorded.is_batch.then_some(BATCH_CLIENT),
            output_tokens: output as usize,
            pieces,
        }
    }
}
