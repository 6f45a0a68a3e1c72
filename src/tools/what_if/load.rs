//! From the lines of a recording to its conversations and their shared prefixes.

use std::collections::HashMap;
use std::io::BufRead;

use super::recording::{Ending, Recorded, Recording};
use crate::config::StrategyName;
use crate::trace::{self, BLOCK_TOKENS, BadTrace, HEAD_BLOCK_TOKENS, TraceLine};

/// Between this many and twice as many ids are known. They stand for 250 million tokens, which is
/// beyond any fleet's memory.
const IDS_KEPT: usize = 500_000;
/// No timeout is longer, so a longer time is a mistake in the file.
const LONGEST_REQUEST_MS: f32 = 1e9;
/// Beyond any engine, so a longer reply is its `usage` gone wrong, and would take hours to replay.
const MOST_TOKENS_A_MS: f32 = 20.0;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadRecording {
    #[error(transparent)]
    Trace(#[from] BadTrace),
    #[error(
        "it was not made by `dio record`, so it has no latencies; `dio bench --trace` plays it"
    )]
    Foreign,
    #[error("it holds several recordings, whose ids and times do not match; give it one")]
    Joined,
    #[error("it was recorded under the strategy {0:?}, which this dio does not have")]
    Strategy(String),
}

pub(crate) fn load(input: impl BufRead) -> Result<Recording, BadRecording> {
    let mut loader = Loader::default();
    let cut_short = trace::read(input, |line| loader.add(line))?;
    let Loader { mut recording, disordered, starts, .. } = loader;
    if recording.fleet.strategy.is_empty() {
        return Err(BadRecording::Foreign);
    } else if StrategyName::parse(&recording.fleet.strategy).is_err() {
        return Err(BadRecording::Strategy(recording.fleet.strategy));
    } else if starts > 1 {
        return Err(BadRecording::Joined);
    }
    recording
        .notes
        .extend(cut_short.map(|line| format!("Line {line} is cut short, and left out.")));
    recording.notes.extend((disordered > 0).then(|| {
        format!("Turns that are out of order are replayed as new conversations: {disordered}.")
    }));
    recording.requests.shrink_to_fit();
    Ok(recording)
}

#[derive(Default)]
struct Loader {
    recording: Recording,
    models: HashMap<String, u32>,
    backends: HashMap<String, u32>,
    last_turns: HashMap<u64, u32>,
    /// The request that first had each id, in two generations.
    owners: [HashMap<u64, u32>; 2],
    disordered: usize,
    starts: usize,
}

impl Loader {
    fn add(&mut self, mut line: TraceLine<'_>) {
        let Some(mut details) = line.dio.take() else { return };
        self.recording.missed = self.recording.missed.saturating_add(details.missed);
        self.starts += usize::from(details.version.is_some());
        details.started.take().into_iter().for_each(|time| self.recording.started = time);
        if let Some(fleet) = details.fleet.take() {
            let keyed = fleet
                .replicas
                .iter()
                .map(|it| ((it.model.clone(), it.backend.clone()), it.clone()));
            self.recording.replicas.extend(keyed);
            self.recording.fleet = fleet;
        }
        let ending = match &*details.outcome {
            "ok" => Ending::Served,
            "client_left" => Ending::ClientLeft,
            // No fleet would have served it.
            "client_error" => return,
            _ => Ending::Unserved,
        };
        let (index, prompt) =
            (self.recording.requests.len() as u32, line.input_length.max(1) as u32);
        let session = line.session.and_then(|session| session.as_u64());
        let before = session.and_then(|session| self.last_turns.insert(session, index));
        let is_in_order =
            |&before: &u32| self.recording.requests[before as usize].arrived <= line.timestamp;
        self.disordered += usize::from(before.is_some_and(|before| !is_in_order(&before)));
        let before = before.filter(is_in_order);
        let ids = details
            .head_ids
            .iter()
            .zip((HEAD_BLOCK_TOKENS..BLOCK_TOKENS).step_by(HEAD_BLOCK_TOKENS));
        let ids = ids.chain(line.hash_ids.iter().zip((BLOCK_TOKENS..).step_by(BLOCK_TOKENS)));
        let ids = ids.map(|(&id, end)| (id, end as u32)).take_while(|&(_, end)| end <= prompt);
        let (base, opening) = self.link(index, prompt, before, ids);
        let ms = |ms: f32| ms.clamp(0.0, LONGEST_REQUEST_MS);
        let count = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let longest = (MOST_TOKENS_A_MS * ms(details.total_ms)) as u32;
        let longest = details.max_tokens.map_or(longest, |limit| count(limit).min(longest));
        let Recording { requests, models, backends, .. } = &mut self.recording;
        requests.push(Recorded {
            arrived: line.timestamp,
            prompt,
            output: (line.output_length as u32).min(longest),
            cached: details.cached_tokens.map(|cached| count(cached).min(prompt)),
            max_tokens: details.max_tokens.map(count),
            base,
            lent: 0,
            opening,
            next: None,
            model: number(&mut self.models, models, &details.model),
            backend: (!details.backend.is_empty())
                .then(|| number(&mut self.backends, backends, &details.backend)),
            queued: ms(details.queue_ms),
            // A tool parser holds output back.
            first_token: details.first_token_ms.filter(|_| !details.tools).map(ms),
            total: ms(details.total_ms),
            ending,
            was_retried: details.attempts > 1,
            is_batch: details.batch,
            stream: details.stream,
            tools: details.tools,
            is_embedding: details.embedding,
            continues: details.continues,
        });
    }

    /// Returns what request `index` shares its start with, and its conversation's first turn.
    /// `ids` have the tokens at which their blocks end.
    fn link(
        &mut self,
        index: u32,
        prompt: u32,
        turn_before: Option<u32>,
        ids: impl Iterator<Item = (u64, u32)> + Clone,
    ) -> (Option<(u32, u32)>, u32) {
        let (base, opening) = match turn_before {
            Some(before) => {
                let turn = &mut self.recording.requests[before as usize];
                turn.next = Some(index);
                (Some((before, turn.prompt.min(prompt))), turn.opening)
            }
            None => {
                (ids.clone().map_while(|(id, end)| Some((self.lend(id, end)?, end))).last(), index)
            }
        };
        for (id, _) in ids.filter(|&(_, end)| base.is_none_or(|(_, shared)| end > shared)) {
            self.remember(id, index);
        }
        (base, opening)
    }

    /// The request that first had this id, which thereby shares its start with another conversation.
    fn lend(&mut self, id: u64, end: u32) -> Option<u32> {
        let owner = *self.owners.iter().find_map(|owners| owners.get(&id))?;
        self.remember(id, owner);
        let lent = &mut self.recording.requests[owner as usize].lent;
        *lent = end.max(*lent);
        Some(owner)
    }

    fn remember(&mut self, id: u64, owner: u32) {
        if self.owners[0].len() >= IDS_KEPT {
            self.owners.swap(0, 1);
            self.owners[0].clear();
        }
        self.owners[0].entry(id).or_insert(owner);
    }
}

fn number(known: &mut HashMap<String, u32>, names: &mut Vec<String>, name: &str) -> u32 {
    known.get(name).copied().unwrap_or_else(|| {
        names.push(name.into());
        *known.entry(name.into()).or_insert(names.len() as u32 - 1)
    })
}
