//! The life cycle of engines on demand: random schedules of faults, and the rule's promises.

mod world;

use self::world::{Flaw, World};
use super::schedules::for_each_schedule;
use super::*;
use crate::config::Priority::{Batch, Interactive};
use crate::routing::{BackendView, Wish, WishProgress};

const SCHEDULES: u64 = 150;
const SECOND: Millis = Millis::seconds(1.0);
const SLEEPS: &str = "on_demand: {sleep: true, start_timeout: 20s}";
const STOPS: &str = "on_demand: {start: a, stop: b, start_timeout: 20s}";

/// Each backend is its model, its devices, and further fields. Both devices have 80 GiB.
fn config(backends: &[(&str, &str, &str)], rest: &str) -> String {
    let backend = |(at, (model, devices, fields)): (usize, &(&str, &str, &str))| {
        format!(
            "  - {{id: b{at}, url: 'host:{}', models: [{model}], devices: [{devices}], {fields}}}\n",
            at + 1
        )
    };
    let backends: String = backends.iter().enumerate().map(backend).collect();
    format!("devices: {{x: 80GiB, y: 80GiB}}\nbackends:\n{backends}{rest}")
}

/// Models `a` and `b`, which take turns on one device in switches of 2.5 s.
fn pair(how: &str, rest: &str, gateways: usize) -> World {
    World::new(&config(&[("a", "x", how), ("b", "x", how)], rest), gateways, 2.0 * SECOND)
}

#[test]
fn random_schedules_overfill_no_device_and_lose_no_request_to_a_switch() {
    for_each_schedule(SCHEDULES, play);
}

fn play(schedule: u64) {
    let rng = &mut Rng::with_seed(schedule);
    let models = &["a", "b", "c", "d"][..rng.usize(2..=4)];
    let fields = (0..models.len() + rng.usize(..4)).map(|_| {
        let (memory, slots) = (rng.choice([20, 35, 70]).unwrap(), rng.choice([0, 0, 1]).unwrap());
        let how = rng
            .choice([
                SLEEPS,
                STOPS,
                "on_demand: {start: a, stop: b, start_timeout: 20s, idle_timeout: 2s}",
            ])
            .unwrap();
        (
            rng.choice(["x", "x", "y", "x, y"]).unwrap(),
            format!("memory: {memory}GiB, max_conns: {slots}, fail_timeout: 1s, {how}"),
        )
    });
    let fields = Vec::from_iter(fields);
    let backends = fields
        .iter()
        .zip(models.iter().cycle())
        .map(|((devices, fields), model)| (*model, *devices, fields.as_str()));
    let backends = Vec::from_iter(backends.chain([("fixed", "x", "memory: 5GiB")]));
    let gateways = rng.choice([1, 1, 2, 3]).unwrap();
    let mut world =
        World::new(&config(&backends, "admission: {queue_timeout: 120s}"), gateways, SECOND);
    world.machines.iter_mut().for_each(|it| it.takes = Millis(200.0 + 2000.0 * rng.f64()));
    // A gateway that is cut off alone cannot be told of a rest.
    let (engines_fail, gateways_crash, store_fails, one_is_cut_off) =
        (rng.bool(), rng.u8(..3) == 0, rng.bool(), rng.u8(..4) == 0);
    for _ in 0..300 {
        let (engine, gateway, model) =
            (rng.usize(..fields.len()), rng.usize(..gateways), *rng.choice(models).unwrap());
        match rng.u8(..200) {
            0..2 if engines_fail => {
                world.machines[engine].flaw =
                    rng.choice([Flaw::FailsToStart, Flaw::HangsWaking, Flaw::WillNotStop])
            }
            2..4 if engines_fail => world.kill_engine(engine),
            4..8 => world.machines[engine].flaw = None,
            8 if gateways_crash => world.crash_and_restart(gateway),
            9 if store_fails => world.gateways.iter_mut().for_each(|it| it.has_store = false),
            10 if one_is_cut_off => world.gateways[gateway].has_store = false,
            11..14 => world.gateways.iter_mut().for_each(|it| it.has_store = true),
            14 if gateways == 1 || !(store_fails || one_is_cut_off || gateways_crash) => {
                let router = &world.gateways[gateway].router;
                let pool = router.resolve(Some(model), &world.settings).unwrap();
                router.switcher().wish(
                    &pool,
                    rng.choice([Wish::Wake, Wish::Rest]).unwrap(),
                    true,
                    world.now(),
                );
            }
            15..35 => {
                let patience =
                    if rng.u8(..5) == 0 { 3.0 * rng.f64() * SECOND } else { Millis::FOREVER };
                world.send_as(
                    gateway,
                    model,
                    if rng.u8(..6) == 0 { Batch } else { Interactive },
                    (2.0 * rng.f64() * SECOND, patience),
                );
            }
            _ => {}
        }
        world.step();
    }
    world.machines.iter_mut().for_each(|it| it.flaw = None);
    world.gateways.iter_mut().for_each(|it| it.has_store = true);
    world.settle();
    if !gateways_crash && (gateways == 1 || !one_is_cut_off) {
        assert_eq!(world.hit_by_switches, 0);
        let is_well = |it: &&world::Ended| matches!(it.outcome, Outcome::Ok | Outcome::ClientLeft);
        assert!(
            engines_fail || world.ended.iter().all(|it| is_well(&it)),
            "{:?}\n{}",
            world.ended.iter().find(|it| !is_well(it)),
            world.timelines()
        );
    }
    world.run(21.0);
    for model in models {
        let ended = world.ask(model);
        assert!(ended.outcome == Outcome::Ok, "a sound fleet does not serve: {ended:?}");
    }
    for gateway in &world.gateways {
        let in_flight: usize =
            BackendView::all(&gateway.router, world.now()).iter().map(|it| it.in_flight).sum();
        assert_eq!((in_flight, gateway.router.queue_depth()), (0, 0));
    }
}

#[test]
fn nothing_changes_until_a_request_needs_it_and_only_as_much_rests_as_must() {
    let [small, large] = [30, 45].map(|size| format!("memory: {size}GiB, {SLEEPS}"));
    let backends = [("a", "x", &*small), ("b", "x", &small), ("c", "x", &large)];
    let mut world = World::new(&config(&backends, ""), 1, SECOND);
    world.run(60.0);
    assert_eq!(world.awake(), [0; 0]);
    for model in ["a", "b", "b", "b"] {
        world.ask(model);
    }
    world.run(600.0);
    assert_eq!(world.awake(), [0, 1]);
    world.ask("b");
    world.ask("c");
    assert_eq!(world.awake(), [1, 2]);
}

#[test]
fn a_drain_is_taken_back_when_its_cause_has_left() {
    let mut world = pair(SLEEPS, "", 1);
    world.send(0, "a", 30.0 * SECOND);
    world.run(20.0);
    world.send_as(0, "b", Interactive, (SECOND, 2.0 * SECOND));
    world.run(1.0);
    assert_eq!(BackendView::all(&world.gateways[0].router, world.now())[0].state(), "draining");
    world.settle();
    world.run(10.0);
    assert_eq!((world.awake(), world.machines[1].wakes), (vec![0], 0));
}

/// One person, or one batch job, asks for `a` twice a second.
fn keep_busy(world: &mut World, priority: crate::config::Priority, seconds: u32) {
    for _ in 0..2 * seconds {
        world.send_as(0, "a", priority, (SECOND, Millis::FOREVER));
        world.run(0.5);
    }
}

#[test]
fn batch_work_waits_for_people_to_leave_and_people_do_not_wait_for_it() {
    let mut world = pair(SLEEPS, "", 1);
    keep_busy(&mut world, Interactive, 10);
    world.send_as(0, "b", Batch, (SECOND, Millis::FOREVER));
    keep_busy(&mut world, Interactive, 400);
    assert_eq!(world.machines[1].wakes, 0);
    world.settle();
    assert!(world.ended.iter().all(|it| it.outcome == Outcome::Ok) && world.awake() == [1]);

    world.run(600.0);
    keep_busy(&mut world, Batch, 20);
    world.send(0, "b", SECOND);
    keep_busy(&mut world, Batch, 10);
    assert!(world.ended.iter().rfind(|it| it.model == "b").unwrap().waited < 4.5 * SECOND);
}

#[test]
fn a_client_that_gives_up_and_asks_again_is_not_starved_by_a_busy_model() {
    let mut world = pair(SLEEPS, "admission: {queue_timeout: 60s}", 1);
    keep_busy(&mut world, Interactive, 10);
    for _ in 0..8 {
        world.send_as(0, "b", Interactive, (SECOND / 10.0, 4.5 * SECOND));
        keep_busy(&mut world, Interactive, 5);
    }
    assert!(world.ended.iter().any(|it| it.model == "b" && it.outcome == Outcome::Ok));
}

#[test]
fn small_models_cannot_keep_a_large_one_out() {
    let small = format!("memory: 30GiB, {SLEEPS}");
    let backends =
        [("a", "x", &*small), ("b", "x", &small), ("c", "x", &small), ("large", "x", SLEEPS)];
    let mut world = World::new(&config(&backends, "admission: {queue_timeout: 60s}"), 1, SECOND);
    for step in 0..200 {
        world.send(0, if step == 20 { "large" } else { ["a", "b", "c"][step % 3] }, SECOND);
        world.run(0.5);
    }
    world.settle();
    assert!(
        world.ended.iter().all(|it| it.outcome == Outcome::Ok),
        "{:?}",
        world.ended.iter().find(|it| it.outcome != Outcome::Ok)
    );
}

#[test]
fn a_request_that_its_budget_sheds_still_has_its_model_woken() {
    let mut world = pair(SLEEPS, "admission: {slo_ms: 1500}", 1);
    for model in ["a", "b"] {
        assert_eq!(world.ask(model).outcome, Outcome::Shed);
        world.run(10.0);
        assert_eq!(world.ask(model).outcome, Outcome::Ok);
    }
}

#[test]
fn a_crowded_model_gets_a_second_replica_and_gives_it_up_first() {
    let one_at_a_time = format!("max_conns: 1, {SLEEPS}");
    let backends = [
        ("a", "x", &*one_at_a_time),
        ("a", "y", &one_at_a_time),
        ("b", "y", SLEEPS),
        ("b", "x", SLEEPS),
    ];
    let mut world = World::new(&config(&backends, ""), 1, SECOND);
    for _ in 0..5 {
        world.ask("a");
        world.run(5.0);
    }
    assert_eq!(world.awake().len(), 1);
    keep_busy(&mut world, Interactive, 30);
    assert_eq!(world.awake(), [0, 1]);
    world.send(0, "b", SECOND);
    keep_busy(&mut world, Interactive, 5);
    assert!(world.ended.iter().any(|it| it.model == "b" && it.waited < 3.0 * SECOND));
}

#[test]
fn the_waiters_of_a_failed_wake_go_to_another_replica_or_hear_the_cause_and_it_backs_off() {
    let backends = [("a", "x", STOPS), ("a", "y", STOPS)];
    let mut world = World::new(&config(&backends, ""), 1, SECOND);
    world.machines[0].flaw = Some(Flaw::FailsToStart);
    assert_eq!(world.ask("a").outcome, Outcome::Ok);

    let mut world = pair(STOPS, "", 1);
    world.machines[0].flaw = Some(Flaw::FailsToStart);
    for _ in 0..100 {
        assert!(world.ask("a").error.contains("backend `b0` failed: it exited"));
        world.run(1.0);
    }
    assert!((4..=7).contains(&world.machines[0].wakes), "{}", world.machines[0].wakes);
}

#[test]
fn an_engine_that_would_not_stop_fills_its_device_and_goes_on_serving() {
    let mut world = pair(STOPS, "", 1);
    world.ask("a");
    world.machines[0].flaw = Some(Flaw::WillNotStop);
    assert!(world.ask("b").error.contains("`b0` would not rest"));
    assert_eq!(world.ask("a").outcome, Outcome::Ok);
    world.machines[0].flaw = None;
    world.run(11.0);
    assert_eq!(world.ask("b").outcome, Outcome::Ok);
}

#[test]
fn gateways_make_one_decision_and_none_while_the_store_is_away_but_by_hand() {
    let mut world = pair(STOPS, "admission: {queue_timeout: 20s}", 3);
    (0..3).for_each(|gateway| world.send(gateway, "a", SECOND));
    world.settle();
    assert_eq!((world.machines[0].wakes, world.ended.len()), (1, 3));
    world.gateways.iter_mut().for_each(|it| it.has_store = false);
    world.run(2.0);
    assert!(world.ask("b").error.contains("while the store is away"));
    assert_eq!((world.ask("a").outcome, world.machines[1].wakes), (Outcome::Ok, 0));

    let wish = |world: &World, begins| {
        let router = &world.gateways[2].router;
        router.switcher().wish(
            &router.resolve(Some("b"), &world.settings).unwrap(),
            Wish::Wake,
            begins,
            world.now(),
        )
    };
    wish(&world, true);
    world.run(10.0);
    assert_eq!(wish(&world, false), WishProgress::Done("b is awake on b1".into()));
    assert_eq!(world.ask("b").outcome, Outcome::Ok);
}

#[test]
fn a_hung_wake_that_nobody_waits_for_gives_way() {
    let mut world = pair("on_demand: {start: a, stop: b}", "", 1);
    world.machines[0].flaw = Some(Flaw::HangsWaking);
    world.send_as(0, "a", Interactive, (SECOND, SECOND));
    world.run(2.0);
    let ended = world.ask("b");
    assert!(ended.outcome == Outcome::Ok && ended.waited < 110.0 * SECOND, "{ended:?}");
}
