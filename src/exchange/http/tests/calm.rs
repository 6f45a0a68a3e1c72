//! A healthy fleet gives the operator nothing to read.

use super::world::{Ask, Habit, Shape, World};
use super::*;
use crate::journal::TroubleKind;

#[test]
fn an_hour_with_a_night_job_is_no_trouble_and_a_hang_after_it_is() {
    let fleet = Fleet::with(2, Settings::default(), |_, spec| spec.max_conns = 4);
    let (mut world, mut rng, mut ids) = (World::new(&fleet, 1), Rng::with_seed(1), 0..);
    let mut longest_queue = 0;
    for second in 0..3600 {
        for _ in 0..if second % 300 == 0 { 100 } else { 0 } {
            let ask = Ask::new(ids.next().unwrap(), Shape::Chat);
            world.send(Ask { is_batch: true, words: 40, ..ask });
        }
        if rng.bool() {
            world.send(Ask::new(
                ids.next().unwrap(),
                rng.choice([Shape::Json, Shape::Chat]).unwrap(),
            ));
        }
        world.run(1.0);
        longest_queue = longest_queue.max(fleet.router.queue_depth());
        assert_eq!(world.troubles(), [], "after {second} s");
    }
    world.settle();
    println!("{} requests, and up to {longest_queue} waiting", world.ended.len());
    assert!(longest_queue > 50 && world.ended.iter().all(|it| it.is_served()));

    world.habits.fill(Habit::Hung);
    world.send(Ask::new(ids.next().unwrap(), Shape::Chat));
    world.run(15.0);
    assert_eq!(world.troubles()[0].kind, TroubleKind::Stuck);
}
