use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::config::Period;

const MOST: u64 = 200_000;
const STEP_MS: u64 = 10;

struct Request {
    draw: Option<Draw>,
    /// What it has taken, and what it will in all.
    so_far: u64,
    whole: u64,
    debt: Option<Debt>,
    delivered: u64,
}

#[derive(Default)]
struct Process {
    quotas: Quotas,
    requests: Vec<Request>,
    /// Saved, while the others' have yet to be read.
    offers: Vec<(Arc<Purse>, Stake)>,
}

fn tokens(output: u64) -> Bill {
    Bill { output, ..Bill::default() }
}

/// 200 clients ask without end. Returns the tokens that they got, and the number of crashes.
fn flood(gateways: usize, crashes_every: u32, rng: &mut Rng) -> (u64, u64) {
    let quota = Some(Quota { most: MOST, unit: Unit::Tokens, per: Period::Day });
    let client = ClientSpec { quota, ..ClientSpec::new("a") };
    let mut processes = Vec::from_iter((0..gateways).map(|_| Process::default()));
    let (mut store, mut delivered, mut crashes) = (BTreeMap::new(), 0, 0);
    for step in 1..4000 {
        let (now, unix_ms) = (Instant::START + Millis((step * STEP_MS) as f64), step * STEP_MS);
        for process in &mut processes {
            if step < 300 && crashes < 3 && rng.u32(..crashes_every) == 0 {
                (*process, crashes) = (Process::default(), crashes + 1);
            }
            let Process { quotas, requests, offers } = process;
            let purse = quotas.purse(Payer::Client(&client), Day::FIRST, rng.u64(..)).unwrap();
            if purse.used().is_none_or(|used| used < MOST) {
                requests.resize_with(200 / gateways, || Request {
                    draw: None,
                    so_far: 0,
                    whole: rng.u64(1..=1000),
                    debt: None,
                    delivered: 0,
                });
            }
            requests.retain_mut(|it| {
                let Some(draw) = &mut it.draw else {
                    let drawn = quotas.draw(&purse, tokens(1000), TokenPrice::default(), now);
                    let goes_on = !drawn.as_ref().is_err_and(|it| it.problem.is_hopeless);
                    it.draw = drawn.ok();
                    return goes_on;
                };
                if it.debt.is_none() {
                    it.so_far = it.whole.min(it.so_far + 20);
                    it.debt = draw.spend(tokens(it.so_far), TokenPrice::default());
                }
                it.debt.take_if(|debt| debt.is_saved());
                if it.debt.is_none() {
                    delivered += it.so_far - std::mem::replace(&mut it.delivered, it.so_far);
                }
                it.delivered < it.whole
            });
            if offers.is_empty() {
                *offers = quotas.offers(false, now, unix_ms);
                store.extend(offers.iter().map(|(_, stake)| (stake.holder, *stake)));
            } else if rng.bool() {
                let all = Vec::from_iter(store.values().copied());
                offers
                    .drain(..)
                    .for_each(|(purse, _)| _ = purse.hear(Some(&all), None, now, unix_ms));
            }
        }
        assert!(
            store.values().map(|it| it.owed).sum::<u64>() >= delivered,
            "a crash now would refund"
        );
    }
    (delivered, crashes)
}

#[test]
fn a_flood_gets_its_quota_and_no_more_on_any_number_of_gateways_through_crashes() {
    for seed in 0..24 {
        let (gateways, crashes_every) = ([1, 3][seed % 2], [u32::MAX, 60, 20][seed % 3]);
        let (delivered, crashes) = flood(gateways, crashes_every, &mut Rng::with_seed(seed as u64));
        // A crash also takes along what was counted and not yet delivered.
        let lost = (2 * crashes + gateways as u64 - 1) * MOST / 100 + crashes * 200 * 20;
        let most = MOST + 1000 * gateways as u64;
        assert!(
            (MOST - lost..=most).contains(&delivered),
            "{seed}: {delivered} after {crashes} crashes"
        );
    }
}

#[test]
fn a_gateway_without_its_store_takes_only_its_part_of_the_rest() {
    let (mut books, now) = (QuotaBooks::new(1000, 1), Instant::START);
    let others = [Stake { holder: 2, owed: 400, claimed: 400, at_ms: 1 }];
    for _ in 0..200 {
        if books.take(10, now) == QuotaVerdict::Granted {
            (books.spent, books.set_aside) = (books.spent + 10, 0);
        }
        books.offer(false, now, 1);
        books.hear(Some(&others), Some(3), now, 1);
    }
    assert_eq!(books.spent, 200);
}

#[test]
fn an_idle_purse_gives_its_block_back_and_marks_are_told_once() {
    let quota = Some(Quota { most: 1000, unit: Unit::Tokens, per: Period::Month });
    let (client, quotas) = (ClientSpec { quota, ..ClientSpec::new("a") }, Quotas::default());
    let purse = quotas.purse(Payer::Client(&client), Day::FIRST, 1).unwrap();
    let (mut marks, mut last) = (Vec::new(), Stake::default());
    for second in 0..200 {
        let now = Instant::START + Millis::seconds(second as f64);
        if let Some(Ok(mut draw)) =
            (second < 90).then(|| quotas.draw(&purse, tokens(10), TokenPrice::default(), now))
        {
            draw.spend(tokens(10), TokenPrice::default());
        }
        for (purse, stake) in quotas.offers(false, now, second * 1000) {
            marks.extend(purse.hear(Some(&[]), None, now, second * 1000));
            last = stake;
        }
    }
    assert_eq!(
        (marks, Some(last.owed), Some(last.claimed)),
        (vec![80], purse.used(), purse.used())
    );
    assert!(!purse.is_busy.load(Relaxed));
}
