//! Random schedules of requests and faults, and what must hold in all of them.
//!
//! A schedule is made from its number alone. `DIO_SCHEDULES` says how many are run, and
//! `DIO_FIRST_SCHEDULE` from which number.

use std::time::Duration;

use super::world::{Ask, Ended, Habit, Nature, Shape, World};
use super::*;
use crate::config::StrategyName;

const SCHEDULES: u64 = 2000;
/// In steps of the world.
const LENGTH: usize = 40;
const FAULTS: [Habit; 15] = [
    Habit::Dead,
    Habit::Dead,
    Habit::Dead,
    Habit::Hung,
    Habit::Answers(400),
    Habit::Answers(401),
    Habit::Answers(404),
    Habit::Answers(500),
    Habit::Answers(503),
    Habit::FailsOneIn(3),
    Habit::BreaksOff,
    Habit::Stalls,
    Habit::EndsEarly,
    Habit::Aborts,
    Habit::StartsAgain,
];
/// The requests, one at a time, within which every healed backend must be back.
const REQUESTS_TO_RECOVER: u32 = 60;
/// Nobody can tell a request from a killer once so many engines have died as they read it.
const DEATHS_THAT_CONVICT: usize = 3;

#[test]
fn random_schedules_keep_every_promise() {
    for_each_schedule(SCHEDULES, play);
}

/// Returns how many were played.
pub(super) fn for_each_schedule(usual_count: u64, play: impl Fn(u64)) -> u64 {
    let number = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let (first, count) = (number("DIO_FIRST_SCHEDULE", 0), number("DIO_SCHEDULES", usual_count));
    for schedule in first..first + count {
        let played = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| play(schedule)));
        assert!(played.is_ok(), "replay it with DIO_FIRST_SCHEDULE={schedule} DIO_SCHEDULES=1");
    }
    count
}

fn play(schedule: u64) {
    let rng = &mut Rng::with_seed(schedule);
    let (engines, max_conns) = (rng.usize(1..=4), rng.choice([0, 0, 1, 2]).unwrap());
    let settings = random_settings(rng);
    // Without comparisons, a run of bad requests looks like a bad backend until its next trial.
    let compares = settings.retries;
    let fleet = Fleet::with(engines, settings, |_, spec| spec.max_conns = max_conns);
    let mut world = World::new(&fleet, schedule);
    let engines_fail = rng.u8(..5) > 0;

    let asks = suffer(&mut world, engines_fail, rng);
    world.ended.iter().for_each(check_reply);
    check_counts(&fleet, &world);
    if compares && !engines_fail {
        assert!(!world.was_out.contains(&true), "clients' faults took a sound backend out");
    }

    let already_checked = world.ended.len();
    recover(&mut world, &asks);
    world.ended[already_checked..].iter().for_each(check_reply);
    check_counts(&fleet, &world);
}

/// Timeouts are short, so that schedules reach them.
fn random_settings(rng: &mut Rng) -> Settings {
    use StrategyName::{LeastLoaded, Nlms, Phased, RoundRobin};
    Settings {
        strategy: rng.choice([Phased, Phased, Phased, Nlms, RoundRobin, LeastLoaded]).unwrap(),
        retries: rng.u8(..10) > 0,
        resume: rng.u8(..10) > 0,
        queue_size: rng.choice([2, 100]).unwrap(),
        stream_keep_alive: Duration::from_secs(rng.choice([1, 20]).unwrap()),
        keep_alive_in_queue: rng.bool(),
        queue_timeout: Duration::from_secs(4),
        first_token_timeout: Duration::from_secs(4),
        request_timeout_s: Duration::from_secs(6),
        stall_timeout: Duration::from_secs(8),
        ..Settings::default()
    }
}

fn random_ask(id: u32, may_kill: bool, rng: &mut Rng) -> Ask {
    let mut ask = Ask::new(id, rng.choice(Shape::ALL).unwrap());
    ask.words = rng.usize(1..6);
    ask.nature = match rng.u8(..30) {
        0..3 => Nature::RefusedWith(400),
        3..5 => Nature::RefusedWith(500),
        5 if may_kill => Nature::Poison,
        _ => Nature::Innocent,
    };
    if rng.u8(..5) == 0 {
        ask.patience = Millis(rng.f64() * 2000.0);
    }
    ask
}

/// Plays the requests and the faults, and returns the different requests.
fn suffer(world: &mut World<'_>, engines_fail: bool, rng: &mut Rng) -> Vec<Ask> {
    let (mut asks, busy) = (Vec::new(), 0.1 + 0.4 * rng.f64());
    for _ in 0..LENGTH {
        let engine = rng.usize(..world.habits.len());
        match rng.u8(..60) {
            0..6 if engines_fail => world.habits[engine] = rng.choice(FAULTS).unwrap(),
            6 if engines_fail => world.habits.fill(rng.choice(FAULTS).unwrap()),
            7..16 => world.habits[engine] = Habit::Sound,
            16 => world.is_short = true,
            17..30 => world.is_short = false,
            _ => {}
        }
        if rng.f64() < busy {
            // Clients repeat their requests.
            if asks.is_empty() || rng.u8(..3) > 0 {
                asks.push(random_ask(asks.len() as u32, engines_fail, rng));
            }
            world.send(asks[asks.len() - 1]);
        }
        world.step();
    }
    world.is_short = false;
    world.settle();
    asks
}

/// Heals the engines. No backend and no innocent request may stay blamed.
fn recover(world: &mut World<'_>, asks: &[Ask]) {
    world.habits.fill(Habit::Sound);
    world.run(1.0);
    let mut others = (1000..1000 + REQUESTS_TO_RECOVER).map(|id| Ask::new(id, Shape::Chat));
    while world.backends().iter().any(|backend| !backend.can_serve) {
        let Some(ask) = others.next() else {
            let out = world.backends().into_iter().map(|backend| (backend.id, backend.reason));
            panic!("a sound backend is left out: {:?}", Vec::from_iter(out));
        };
        world.ask(ask);
    }
    for ask in asks.iter().filter(|ask| ask.nature == Nature::Innocent) {
        if world.deaths_seen.get(&ask.id).is_none_or(|&deaths| deaths < DEATHS_THAT_CONVICT) {
            let ended = world.ask(Ask { patience: Millis::seconds(60.0), ..*ask });
            assert!(ended.is_served(), "a sound fleet fails an innocent request: {ended:?}");
        }
    }
}

fn check_reply(ended: &Ended) {
    let Ended { ask, received, outcome, has_left } = ended;
    assert!(received.is_start_of(ask), "something is sent twice, or out of order: {ended:?}");
    if received.looks_whole() || *outcome == Outcome::Ok {
        assert!(received.is_all_of(ask), "a cut reply is taken for whole: {ended:?}");
    }
    if !has_left {
        assert!(received.status.is_some(), "a client is told nothing: {ended:?}");
        assert_eq!(received.looks_whole(), *outcome == Outcome::Ok, "miscounted: {ended:?}");
    }
}

fn check_counts(fleet: &Fleet, world: &World<'_>) {
    let (router, in_flight) = (&fleet.router, world.backends().iter().map(|b| b.in_flight).sum());
    let counts = [in_flight, router.queue_depth(), router.held(), fleet.memory.used()];
    assert_eq!(counts, [0; 4], "in flight, queued, held, bytes");
}
