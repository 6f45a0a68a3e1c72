//! Forecasts against the simulator's own truth, of which what-if sees only a recording.

use dio_mock::{Profile, Spec, SpecFlags};
use indicatif::ProgressBar;

use super::study::{Row, Study};
use super::*;
use crate::model::Millis;
use crate::tools::bench::contender::Contender;
use crate::tools::bench::measure::{Sample, Spread};
use crate::tools::bench::scenario::{Becomes, Change, Scenario, Variant, Workload};
use crate::tools::bench::sim::{self, Place, Script};
use crate::trace::{BatchHead, Ended, Recorder, TracedFleet, TracedReplica};

fn agents(workload: Workload, profile: Profile, load: f64) -> Scenario {
    let engine = SpecFlags { profile: Some(profile), ..SpecFlags::default() };
    workload.scenario(Variant { engine, load, ..Variant::default() }, None)
}

fn run(scenario: &Scenario, strategy: &str) -> Vec<Sample> {
    sim::run(scenario, &Contender::parse(strategy).unwrap().kind).unwrap()
}

/// Its learned rates are a guess, far from every profile's.
fn record(scenario: &Scenario, model: &str) -> Vec<u8> {
    let replica = |(index, spec): (usize, &Spec)| TracedReplica {
        backend: format!("e{index}"),
        model: model.into(),
        engine: "vllm".into(),
        has_metrics: true,
        kv_tokens: Some(spec.kv_tokens as u64),
        prefill_ms: 0.1,
        decode_ms: 20.0,
        prefill_doubling: 40e3,
        decode_doubling: 160e3,
        ..TracedReplica::default()
    };
    let replicas = scenario.engines.iter().enumerate().map(replica).collect();
    let fleet =
        Some(TracedFleet { strategy: "least_loaded".into(), replicas, ..TracedFleet::default() });
    let (mut recorder, mut text) = (Recorder::new(&[7; 16], 0.0), Vec::new());
    recorder.note(BatchHead { fleet, ..BatchHead::default() });
    let mut samples = run(scenario, "least_loaded");
    samples.sort_by(|a, b| (a.sent + a.total).total_cmp(&(b.sent + b.total)));
    for sample in &samples {
        let request =
            scenario.ask(Place { conversation: sample.conversation, turn: sample.turn }).request;
        let ended = Ended {
            arrived: sample.sent,
            model,
            backend: sample.engine.as_deref(),
            outcome: "ok",
            stream: request.stream,
            has_reply: true,
            mid_conversation: request.prompt.mid_conversation,
            session: request.session,
            prompt_tokens: sample.prompt_tokens as u64,
            cached_tokens: sample.cached_tokens.filter(|_| request.stream).map(|it| it as u64),
            output_tokens: sample.output_tokens as u64,
            first_token: sample.first_token.filter(|_| request.stream).map(Millis),
            total: Millis(sample.total),
            bytes: request.prompt.bytes,
            blocks: request.prompt.blocks.into(),
            ..Ended::default()
        };
        recorder.write(&ended, &mut text).unwrap();
    }
    text
}

fn studied(text: &[u8], questions: Questions) -> Study {
    study(&load(text).unwrap(), &questions, &ProgressBar::hidden()).unwrap()
}

fn holds(row: &Row, budget: f64) -> bool {
    row.figures.first_token_p95_ms.is_some_and(|p95| p95 <= budget)
}

#[test]
fn the_default_one_engine_fewer_and_more_traffic_are_forecast() {
    // The second has JSON replies, so neither first tokens nor cached ones are recorded.
    for (workload, profile, load) in [
        (Workload::Agents, Profile::TwoH100With32B, 0.4),
        (Workload::AgentsMixedJson, Profile::H100With8B, 0.8),
    ] {
        let scenario = agents(workload, profile, load);
        let questions =
            Questions { engines: vec![3, 4], load: vec![1.0, 1.5], ..Questions::default() };
        let study = studied(&record(&scenario, "m"), questions);
        let fewer = Scenario { engines: scenario.engines[..3].into(), ..scenario.clone() };
        let [.., default, on_fewer, _, busier] = &study.scenarios[..] else {
            panic!("{}", text(&study))
        };
        for (row, truth) in [(default, &scenario), (on_fewer, &fewer)] {
            let truth = Spread::of(run(truth, "phased").iter().map(|it| it.total)).unwrap().mean;
            let error = row.figures.total_mean_ms.unwrap() / truth - 1.0;
            assert!(error.abs() < 0.15, "{error}\n{}", text(&study));
        }
        let more = busier.figures.requests as f64 / default.figures.requests as f64;
        assert!(
            (1.3..1.7).contains(&more)
                && busier.figures.total_mean_ms > default.figures.total_mean_ms
        );
    }
}

#[test]
fn what_offloading_would_give_is_forecast() {
    let mut scenario = agents(Workload::Agents, Profile::TwoH100With32B, 0.4);
    scenario.engines.iter_mut().for_each(|spec| spec.kv_tokens = 30_000);
    let questions = Questions { offload: vec![8.0], force: true, ..Questions::default() };
    let study = studied(&record(&scenario, "m"), questions);
    let [.., without, with] = &study.scenarios[..] else { panic!("{}", text(&study)) };
    let [without, with] = [without, with].map(|row| row.figures.total_mean_ms.unwrap());
    scenario.engines.iter_mut().for_each(|spec| spec.host_tokens = 240_000);
    let truth = Spread::of(run(&scenario, "phased").iter().map(|it| it.total)).unwrap().mean;
    assert!(with < 0.9 * without && (with / truth - 1.0).abs() < 0.2, "{truth}\n{}", text(&study));
}

#[test]
fn an_engine_on_which_each_sequence_has_its_own_cost_is_fitted() {
    let cpu = Spec { step_ms: 1.0, decode_ms: 8.0, ..Spec::GPU };
    let scenario =
        Scenario { engines: vec![cpu; 2], ..agents(Workload::Short, Profile::H100With8B, 0.09) };
    let questions = Questions { engines: vec![4], force: true, ..Questions::default() };
    let study = studied(&record(&scenario, "m"), questions);
    let truth = run(&Scenario { engines: vec![cpu; 4], ..scenario }, "phased");
    let truth = Spread::of(truth.iter().map(|it| it.total)).unwrap().mean;
    assert!(
        (study.scenarios[3].figures.total_mean_ms.unwrap() / truth - 1.0).abs() < 0.15,
        "{truth}\n{}",
        text(&study)
    );
}

#[test]
fn the_smallest_fleet_holds_the_budget_and_one_fewer_does_not() {
    let text = record(&agents(Workload::Agents, Profile::H100With8B, 0.5), "m");
    let study = studied(
        &text,
        Questions { engines: vec![1, 2, 3, 4], budget: Some(200.0), ..Questions::default() },
    );
    let of_default = study.scenarios.iter().filter(|row| row.conditions.strategy == "phased");
    let holding = of_default.filter(|row| holds(row, 200.0));
    assert_eq!(study.smallest_fleets[0].engines, holding.map(|row| row.conditions.engines).min());
    assert!(study.smallest_fleets[0].engines > Some(1));
    // With `least_loaded`, more engines also mean more misses of the cache.
    assert!(
        study.smallest_fleets[1]
            .engines
            .is_none_or(|needed| Some(needed) > study.smallest_fleets[0].engines)
    );
}

#[test]
fn flags_combine_and_the_advice_agrees_with_its_rows() {
    let recorded = record(&agents(Workload::Agents, Profile::H100With8B, 0.5), "m");
    let (engines, memory, load) = (vec![2, 4], vec![0.5], vec![2.0]);
    let questions =
        Questions { engines, memory, load, budget: Some(200.0), ..Questions::default() };
    let study = studied(&recorded, questions);
    let (rows, text) = (&study.scenarios[3..], text(&study));
    assert!(rows.iter().all(|it| (it.conditions.memory, it.conditions.load) == (0.5, 2.0)));
    assert!(!holds(&rows[0], 200.0) && study.smallest_fleets[0].engines.is_some(), "{text}");
    for fleet in &study.smallest_fleets {
        let own = || rows.iter().filter(|row| row.conditions.strategy == fleet.strategy);
        let shown = fleet.engines.unwrap_or(fleet.most_tried);
        assert!(own().any(|row| row.conditions.engines == shown), "{text}");
        let is_enough = |row: &Row| fleet.engines.is_some_and(|n| row.conditions.engines >= n);
        assert!(own().all(|row| holds(row, 200.0) == is_enough(row)), "{text}");
    }
    assert!(text.contains("with KV memory × 0.5 and traffic × 2, dio's default needs"), "{text}");
    assert!(!text.contains("No budget was given"));
}

#[test]
fn a_budget_that_nobody_gave_is_named() {
    let recorded = record(&agents(Workload::Agents, Profile::H100With8B, 0.5), "m");
    let text = text(&studied(&recorded, Questions::default()));
    assert!(text.contains("is the replay's p95 and 10% more; --budget-ms sets another"), "{text}");
}

#[test]
fn a_thin_recording_or_one_that_no_model_fits_gets_no_forecast() {
    let thin = agents(Workload::Agents, Profile::H100With8B, 0.1);
    let mut unsteady = agents(Workload::Agents, Profile::H100With8B, 0.3);
    unsteady.changes =
        Vec::from_iter((0..4).map(|engine| Change { at: 30e3, engine, to: Becomes::Slower(6.0) }));
    for (scenario, doubt) in [(thin, "too thin"), (unsteady, "too far")] {
        let study = studied(&record(&scenario, "m"), Questions::default());
        let text = text(&study);
        assert!(
            study.scenarios.is_empty() && text.contains("No forecast") && text.contains(doubt),
            "{text}"
        );
    }
}

#[test]
fn a_name_stays_text_in_the_table_and_the_page() {
    let name = "</script>\x1b[2JSCRIPT";
    let study = studied(
        &record(&agents(Workload::Agents, Profile::H100With8B, 0.1), name),
        Questions::default(),
    );
    assert!(text(&study).contains(r"</script>\u{1b}[2JSCRIPT"));
    assert!(page(&study).contains(r"\u003c/script>\u001b[2JSCRIPT"));
}

#[test]
fn version_1_loads_with_its_conversations() {
    let recording =
        load(&include_bytes!("../../../tests/fixtures/recording-v1.jsonl")[..]).unwrap();
    let turns = recording.requests.iter().filter(|request| request.next.is_some()).count();
    assert_eq!((recording.requests.len(), turns, recording.fleet.replicas.len()), (4, 2, 2));
}

#[test]
fn a_reply_is_no_longer_than_its_limit_and_its_time_allow() {
    let text = include_str!("../../../tests/fixtures/recording-v1.jsonl");
    let text = text.replace(r#""output_length":19"#, r#""output_length":10000000"#);
    let first = |text: &str| load(text.as_bytes()).unwrap().requests[0].output;
    assert_eq!([first(&text), first(&text.replace(r#""max_tokens":20,"#, ""))], [20, 4864]);
}

#[test]
fn a_plain_trace_and_joined_recordings_are_named() {
    let error = |text: &[u8]| load(text).err().unwrap().to_string();
    let plain = br#"{"timestamp":0,"input_length":1,"output_length":1,"hash_ids":[]}"#;
    assert!(error(plain).contains("not made by `dio record`"));
    let one = include_bytes!("../../../tests/fixtures/recording-v1.jsonl");
    assert!(error(&one.repeat(2)).contains("several recordings"));
}
