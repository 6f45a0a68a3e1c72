//! A rival's best fixed placement, found in hindsight on the very traffic of the run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Figures;
use crate::tools::bench::contender::Kind;
use crate::tools::bench::error::BenchError;
use crate::tools::bench::rivals::{Move, Rival, Swapper};
use crate::tools::bench::scenario::Scenario;
use crate::tools::bench::swapping::Swapping;
use crate::tools::bench::{Ms, sim};

/// Every placement is played with replies of a fixed speed, and so many of the best in full.
const PLAYED_IN_FULL: usize = 3;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Sent(usize),
    Replied(usize),
    Swapped(usize),
}

/// By the mean wait.
pub(super) fn best(scenario: &Scenario, rival: Rival) -> Result<Kind, BenchError> {
    let swapping = scenario.swapping.as_ref().ok_or(BenchError::NotRouted)?;
    let mut all = placements(swapping);
    if all.len() > 1 {
        all.sort_by_cached_key(|it| total_wait(scenario, swapping, Swapper::new(rival, it)) as u64);
    }
    let mut kinds = Vec::from_iter(
        all.into_iter().take(PLAYED_IN_FULL).map(|it| (0.0, Kind::Swapper(rival, it))),
    );
    if kinds.len() > 1 {
        for (mean, kind) in &mut kinds {
            *mean = Figures::of(scenario, &sim::run(scenario, kind)?).mean;
        }
    }
    let best = kinds.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, kind)| kind).ok_or(BenchError::NotRouted)
}

/// Each way to split the models, once, as the devices are alike.
fn placements(swapping: &Swapping) -> Vec<Vec<usize>> {
    (0..swapping.models).fold(vec![Vec::new()], |starts, _| {
        let longer = |start: Vec<usize>| {
            let unused = start.iter().max().map_or(0, |last| last + 1);
            (0..swapping.devices.min(unused + 1))
                .map(move |device| [&start[..], &[device]].concat())
        };
        starts.into_iter().flat_map(longer).collect()
    })
}

fn total_wait(scenario: &Scenario, swapping: &Swapping, mut swapper: Swapper) -> Ms {
    let (talks, token) = (&scenario.conversations, scenario.engines[0].step_ms);
    // The bits of a time sort as it does.
    let at = |time: Ms, event| Reverse((time.to_bits(), event));
    let openings =
        talks.iter().enumerate().map(|(index, talk)| at(talk.turns[0].pause, Event::Sent(index)));
    let mut events = BinaryHeap::from_iter(openings);
    let (mut turns, mut total) = (vec![0; talks.len()], 0.0);
    while let Some(Reverse((now, event))) = events.pop() {
        let now = Ms::from_bits(now);
        let moves = match event {
            Event::Sent(talk) => {
                total -= now;
                swapper.arrived(talk, swapping.model_of[talk])
            }
            Event::Replied(talk) => {
                turns[talk] += 1;
                events.extend(
                    talks[talk]
                        .turns
                        .get(turns[talk])
                        .map(|next| at(now + next.pause, Event::Sent(talk))),
                );
                swapper.ended(swapping.model_of[talk])
            }
            Event::Swapped(device) => swapper.swapped(device),
        };
        events.extend(moves.into_iter().map(|it| match it {
            Move::Admit(talk) => {
                total += now;
                at(
                    now + token * talks[talk].turns[turns[talk]].reply.tokens as f64,
                    Event::Replied(talk),
                )
            }
            Move::Swap { device, .. } => at(now + swapping.switch, Event::Swapped(device)),
        }));
    }
    total
}
