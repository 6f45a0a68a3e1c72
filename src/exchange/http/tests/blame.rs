//! Whose fault a failure is: the request's, the backend's, the client's or the gateway's.

use std::ops::Range;
use std::time::Duration;

use super::world::{Ask, Habit, Nature, Shape, World};
use super::*;
use crate::routing::Fitness;

const SHAPES: [Shape; 2] = [Shape::Json, Shape::Chat];

fn unlimited(engines: usize) -> Fleet {
    Fleet::with(engines, Settings::default(), |_, _| {})
}

/// Sends ten requests a second, and returns how many were not served.
fn lost(world: &mut World<'_>, ids: Range<u32>, ask: impl Fn(u32) -> Ask) -> usize {
    world.ended.clear();
    for id in ids {
        world.send(ask(id));
        world.step();
    }
    world.settle();
    world.ended.iter().filter(|ended| !ended.is_served()).count()
}

#[test]
fn an_engine_that_fails_everything_is_found_out_and_loses_nothing() {
    for status in [400, 401, 403, 404, 422, 424, 500, 502] {
        for shape in SHAPES {
            let fleet = unlimited(3);
            let mut world = World::new(&fleet, 1);
            world.habits[1] = Habit::Answers(status);
            assert_eq!(lost(&mut world, 0..200, |id| Ask::new(id, shape)), 0, "{status}");
            // Those sent before three are served elsewhere, and a trial after 1, 2, 4 and 8 s.
            assert!(world.attempts[1] <= 15, "{status}: {:?}", world.attempts);
            assert_eq!(world.was_out, [false, true, false], "{status}");
        }
    }
}

#[test]
fn many_engines_that_fail_alike_do_not_hide_a_sound_one() {
    for (status, is_backup) in [(401, false), (404, false), (500, false), (401, true), (500, true)]
    {
        for (broken, seed) in [(3, 1), (3, 2), (6, 1), (6, 2)] {
            let fleet = Fleet::with(broken + 1, Settings::default(), |index, spec| {
                spec.backup = is_backup && index == broken;
            });
            let mut world = World::new(&fleet, seed);
            world.habits[..broken].fill(Habit::Answers(status));
            let case = format!("{broken} answer {status}, backup: {is_backup}, seed {seed}");
            let at_first = lost(&mut world, 0..50, |id| Ask::new(id, Shape::Json));
            assert!(
                at_first <= if is_backup { 2 * broken } else { broken / 3 },
                "{case}: {at_first}"
            );
            assert_eq!(lost(&mut world, 50..150, |id| Ask::new(id, Shape::Json)), 0, "{case}");
            assert!(!world.was_out[broken], "{case}");
        }
    }
}

#[test]
fn a_retry_goes_to_an_engine_that_has_served_before_those_that_never_have() {
    let fleet = unlimited(5);
    let mut world = World::new(&fleet, 1);
    world.habits[1..].fill(Habit::Dead);
    assert_eq!(lost(&mut world, 0..10, |id| Ask::new(id, Shape::Json)), 0);
    world.habits[1..].fill(Habit::Answers(401));
    world.run(2.0);
    assert_eq!(lost(&mut world, 0..100, |_| Ask::new(100, Shape::Json)), 0);
    assert!(world.attempts[1..].iter().sum::<usize>() > 0);
}

#[test]
fn a_request_that_all_refuse_gets_their_answer_and_takes_no_backend_out() {
    for (status, is_varied) in [(400, false), (400, true), (500, false), (500, true)] {
        let fleet = unlimited(4);
        let mut world = World::new(&fleet, 1);
        assert_eq!(lost(&mut world, 100..110, |id| Ask::new(id, Shape::Chat)), 0);
        let nature = Nature::RefusedWith(status);
        lost(&mut world, 0..50, |id| Ask {
            nature,
            ..Ask::new(if is_varied { id } else { 0 }, Shape::Json)
        });
        assert!(world.ended.iter().all(|ended| ended.received.status == Some(status)));
        assert_eq!(world.ended[0].received.is_final, status == 500);
        assert_eq!(world.was_out, [false; 4], "{status}");
    }
}

#[test]
fn a_fleet_that_serves_nobodys_varied_requests_is_at_fault_until_it_serves_one() {
    let fleet = unlimited(2);
    let mut world = World::new(&fleet, 1);
    world.habits.fill(Habit::Answers(500));
    lost(&mut world, 0..30, |_| Ask::new(0, Shape::Json));
    assert!(!world.model_fails(), "one request proves nothing");
    lost(&mut world, 0..30, |id| Ask::new(id, Shape::Json));
    assert!(world.model_fails());
    assert!(!world.ended[29].received.is_final, "the client may try again");
    world.habits.fill(Habit::Sound);
    assert!(world.ask(Ask::new(0, Shape::Json)).is_served());
    assert!(!world.model_fails());
}

#[test]
fn a_client_that_retries_through_an_outage_is_served_after_it() {
    let fleet = unlimited(3);
    let (mut world, ask) = (World::new(&fleet, 1), Ask::new(0, Shape::Json));
    world.send(ask);
    world.habits.fill(Habit::Dead);
    assert_eq!(lost(&mut world, 0..50, |_| ask), 51);
    assert!(world.ended.iter().all(|ended| ended.received.status >= Some(500)));
    world.habits.fill(Habit::Sound);
    world.run(1.0);
    assert!(world.ask(ask).is_served());
}

#[test]
fn a_rolling_restart_convicts_nobody() {
    let fleet = unlimited(3);
    let (mut world, ask) = (World::new(&fleet, 1), |id| Ask::new(id % 50, Shape::Json));
    for engine in [0, 1, 2, 0, 1, 2] {
        (0..50).for_each(|id| world.send(ask(id)));
        world.habits[engine] = Habit::Dead;
        world.run(0.5);
        world.habits[engine] = Habit::Sound;
    }
    world.settle();
    assert!(!world.ended.iter().any(|ended| ended.received.is_refused_as_a_killer()));
    assert_eq!(lost(&mut world, 0..50, ask), 0);
}

#[test]
fn a_body_that_kills_engines_is_stopped_and_its_mark_can_be_seen_and_cleared() {
    let fleet = unlimited(4);
    let mut world = World::new(&fleet, 1);
    let poison = Ask { nature: Nature::Poison, ..Ask::new(0, Shape::Chat) };
    for _ in 0..2 {
        world.habits.fill(Habit::Sound);
        world.run(1.0);
        for _ in 0..3 {
            world.ask(poison);
            world.run(1.0);
        }
        assert!(world.habits.iter().filter(|&&habit| habit == Habit::Dead).count() <= 2);
    }
    world.habits.fill(Habit::Sound);
    world.run(1.0);
    assert!(world.ask(poison).received.is_refused_as_a_killer());
    assert!(world.ask(Ask::new(1, Shape::Chat)).is_served());
    assert_eq!((fleet.router.killers.refused().len(), fleet.router.killers.clear_all()), (1, 1));
    assert!(world.ask(Ask { nature: Nature::Innocent, ..poison }).is_served());
}

#[test]
fn a_backend_that_fails_for_good_loses_no_more_than_if_it_were_off() {
    let lost_beside = |habit| {
        let with_seed = |seed| {
            let fleet = unlimited(2);
            let mut world = World::new(&fleet, seed);
            world.habits = vec![habit, Habit::FailsOneIn(10)];
            // Until it is found out, its failures use up their requests' one re-send.
            lost(&mut world, 1000..1020, |id| Ask::new(id, Shape::Json));
            lost(&mut world, 0..400, |id| Ask::new(id, Shape::Json))
        };
        (0..3).map(with_seed).sum::<usize>()
    };
    let (failing, off) = (lost_beside(Habit::Answers(500)), lost_beside(Habit::Dead));
    assert!(failing <= off + 8, "of 1,200: {failing}, and {off} with it off");
}

#[test]
fn a_re_send_never_goes_to_a_context_that_is_too_small() {
    let fleet = unlimited(2);
    fleet.describe(1, ModelFacts { context: Some(100), ..ModelFacts::default() });
    let mut world = World::new(&fleet, 1);
    world.habits[0] = Habit::Answers(500);
    lost(&mut world, 0..10, |id| Ask { prompt_bytes: 4000, ..Ask::new(id, Shape::Json) });
    assert_eq!(world.attempts[1], 0);
    assert!(world.ended.iter().all(|ended| ended.received.status >= Some(500)));
}

#[test]
fn comparing_never_spends_a_paid_backends_money() {
    let fleet = Fleet::with(2, Settings::default(), |index, spec| {
        if index == 1 {
            (spec.engine, spec.backup) = (Some(Engine::default()), true);
            spec.api_key = Some(crate::config::Secret::new("key"));
        }
    });
    let mut world = World::new(&fleet, 1);
    let nature = Nature::RefusedWith(400);
    lost(&mut world, 0..20, |id| Ask { nature, ..Ask::new(id, Shape::Json) });
    assert_eq!(world.attempts, [20, 0]);
}

#[test]
fn the_gateways_own_shortage_is_waited_out_and_blames_no_engine() {
    let fleet = unlimited(2);
    let mut world = World::new(&fleet, 1);
    world.is_short = true;
    (0..20).for_each(|id| world.send(Ask::new(id, Shape::Chat)));
    world.run(3.0);
    world.is_short = false;
    world.settle();
    assert!(world.ended.iter().all(|ended| ended.is_served()));
    assert_eq!(world.was_out, [false; 2]);
}

#[test]
fn an_engines_time_ends_when_its_reply_is_in() {
    let learned_with_download_of = |seconds| {
        let fleet = Fleet::of(1);
        let mut call = fleet.call(Api::Chat, chat(false));
        call.wait(1.0);
        call.reply(200, &[JSON], &answer("a"));
        let backend = |now| crate::routing::BackendView::all(&fleet.router, now).remove(0);
        assert_eq!(backend(call.now).in_flight, 0);
        call.now += Millis::seconds(seconds);
        call.finish();
        backend(call.now).models[0].average_latency.unwrap()
    };
    assert_eq!(learned_with_download_of(60.0), learned_with_download_of(0.0));
}

#[test]
fn a_hung_engine_swallows_at_most_a_dozen_impatient_clients() {
    for (shape, seed) in SHAPES.into_iter().flat_map(|shape| (0..5).map(move |seed| (shape, seed)))
    {
        let fleet = unlimited(3);
        let mut world = World::new(&fleet, seed);
        lost(&mut world, 1000..1030, |id| Ask::new(id, shape));
        world.habits[0] = Habit::Hung;
        world.ended.clear();
        for id in 0..160 {
            world.send(Ask { patience: Millis::seconds(2.0), ..Ask::new(id, shape) });
            world.run(f64::from(id % 2) / 10.0);
        }
        world.settle();
        let hung = world.ended.iter().filter(|ended| !ended.is_served()).count();
        // A whole reply gives no sign of life until its end, so a hang takes longer to show.
        let most = if shape == Shape::Json { 12 } else { 8 };
        assert!(hung <= most, "{shape:?}, seed {seed}: {hung}");
        assert_eq!(world.was_out[1..], [false, false]);
    }
}

#[test]
fn a_trial_of_a_hung_engine_holds_a_request_for_seconds() {
    for shape in SHAPES {
        let fleet = unlimited(2);
        let mut world = World::new(&fleet, 1);
        lost(&mut world, 1000..1030, |id| Ask::new(id, shape));
        let hung = &fleet.router.backends()[0];
        world.habits[0] = Habit::Hung;
        world.run(2.0);
        hung.blame_silence("silent".into(), world.now());
        let (attempts, patience) = (world.attempts[0], Millis::seconds(10.0));
        assert_eq!(lost(&mut world, 0..300, |id| Ask { patience, ..Ask::new(id, shape) }), 0);
        assert!(world.attempts[0] > attempts && world.condition(0) == Fitness::Hung);
    }
}

#[test]
fn a_backend_with_a_small_weight_is_still_tried() {
    let fleet = Fleet::with(3, Settings::default(), |index, spec| spec.weight = [19, 19, 2][index]);
    let mut world = World::new(&fleet, 1);
    lost(&mut world, 0..100, |id| Ask::new(id, Shape::Chat));
    assert!(world.attempts[2] >= 10, "{:?}", world.attempts);
}

#[test]
fn fail_timeout_is_the_longest_rest_between_trials() {
    let trials_in_two_minutes = |seconds| {
        let rest = Duration::from_secs(seconds);
        let fleet = Fleet::with(2, Settings::default(), |_, spec| spec.fail_timeout = rest);
        let mut world = World::new(&fleet, 1);
        world.habits[0] = Habit::Answers(500);
        lost(&mut world, 0..1200, |id| Ask::new(id, Shape::Json));
        world.attempts[0]
    };
    let trials = [2, 10, 60].map(trials_in_two_minutes);
    assert!(trials[0] > 45 && (20..=25).contains(&trials[1]) && trials[2] < 18, "{trials:?}");
}

#[test]
fn a_request_keeps_the_settings_that_it_arrived_with() {
    let fleet = Fleet::of(2);
    let mut call = fleet.receive(Api::Chat, chat(false));
    fleet.router.reconfigure(Arc::new(without_retries()));
    call.send();
    call.break_connection();
    assert_eq!(call.poll(), Action::Send);
}

/// Sends a request every half second, and returns how many of 120 were not served.
fn lost_at_light_load(habit: Habit, ask: impl Fn(u32) -> Ask) -> usize {
    let fleet = unlimited(3);
    let mut world = World::new(&fleet, 1);
    lost(&mut world, 1000..1020, &ask);
    world.attempts.fill(0);
    (2000..2005).for_each(|id| assert!(world.ask(ask(id)).is_served()));
    world.ended.clear();
    let favourite = (0..3).max_by_key(|&engine| world.attempts[engine]).unwrap();
    world.habits[favourite] = habit;
    for id in 0..120 {
        world.send(ask(id));
        world.run(0.5);
    }
    world.settle();
    world.ended.iter().filter(|ended| !ended.is_served()).count()
}

#[test]
fn an_engine_that_loses_replies_which_cannot_be_retried_does_not_keep_the_traffic() {
    let impatient = |shape| move |id| Ask { patience: Millis::seconds(1.5), ..Ask::new(id, shape) };
    for (habit, shape) in
        [(Habit::BreaksOffOneIn(2), Shape::Anthropic), (Habit::Stalls, Shape::Chat)]
    {
        let lost = lost_at_light_load(habit, impatient(shape));
        // A few until it stands out, and then two or three every ten seconds.
        assert!((1..=20).contains(&lost), "{habit:?}: {lost}");
    }
}

#[test]
fn an_engine_that_answers_with_nothing_loses_no_request() {
    for nothing in ["{}", "null"] {
        assert_eq!(lost_at_light_load(Habit::Says(nothing), |id| Ask::new(id, Shape::Json)), 0);
    }
}

#[test]
fn requests_that_fail_midway_everywhere_take_no_backend_out() {
    for (engines, shape) in [(2, Shape::Anthropic), (3, Shape::Anthropic), (3, Shape::Chat)] {
        let fleet = unlimited(engines);
        let mut world = World::new(&fleet, 1);
        assert_eq!(lost(&mut world, 100..110, |id| Ask::new(id, shape)), 0);
        for id in 0..90 {
            let nature = if id % 15 < 9 { Nature::FailsMidway } else { Nature::Innocent };
            world.ask(Ask { nature, words: 40, ..Ask::new(id, shape) });
        }
        assert!(!world.was_out.contains(&true), "{engines} {shape:?}");
    }
}
