use std::fs;
use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::clients::ObjectKey;
use crate::config::{ClientId, from_yaml};
use crate::journal::Range;

// Every later release must load these.
/// Written by dio 0.5.0.
const STATE_1: &str = include_str!("../../../tests/fixtures/state-v1");
/// These three by dio 0.6.0. In the first a predictor has diverged, and is saved as `null`.
const SPOILT_STATE_1: &str = include_str!("../../../tests/fixtures/state-v1-spoilt");
const USAGE_1: &str = include_str!("../../../tests/fixtures/usage-v1");
const HISTORY_1: &str = include_str!("../../../tests/fixtures/history-v1");

const ONE: &str = "[{id: a, url: 'http://127.0.0.1:19301'}]";
const TWO: &str =
    "[{id: a, url: 'http://127.0.0.1:19311'}, {id: b, url: 'http://127.0.0.1:19312'}]";

fn folder_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn state_in(folder: &Path, backends: &str) -> State {
    let yaml = format!("backends: {backends}\nserver: {{state_file: {:?}}}", folder.join("state"));
    let settings = Arc::new(from_yaml(&yaml, "dio.yaml").unwrap().settings);
    State::new(&Gateway::new(settings, Default::default()).unwrap(), None, None).unwrap()
}

async fn started(folder: &Path, backends: &str) -> State {
    let state = state_in(folder, backends);
    state.load().await;
    state
}

/// The file, with a change to its body and the checksum to match.
fn edited(file: &str, from: &str, to: &str) -> String {
    let (header, body) = file.split_once('\n').unwrap();
    assert!(body.contains(from), "{from}");
    let body = body.replace(from, to);
    format!(
        "{} {:08x}\n{body}",
        header.rsplit_once(' ').unwrap().0,
        crc32fast::hash(body.as_bytes())
    )
}

fn usage_of(requests: u64) -> String {
    edited(USAGE_1, "\"requests\":2", &format!("\"requests\":{requests}"))
}

impl State {
    async fn rows(&self) -> Vec<crate::clients::Sum> {
        self.gateway.usage(&Default::default()).await.unwrap()
    }

    async fn requests(&self) -> u64 {
        self.rows().await.iter().map(|row| row.counts.requests).sum()
    }

    fn drained(&self) -> Vec<bool> {
        self.gateway.backend_views().iter().map(|view| view.drained).collect()
    }

    async fn assert_has_the_spoilt_states_facts(&self) {
        assert_eq!(self.drained(), [false, true]);
        let owners =
            self.gateway.owners_of(&["file-1", "resp_1"].map(ObjectKey::of)).await.unwrap();
        let expected = (ClientId::of("desk"), self.gateway.router.backend("a").unwrap().holder());
        assert_eq!(Vec::from_iter(owners.iter().map(|it| (it.owner, it.holder))), [expected; 2]);
    }
}

#[tokio::test]
async fn earlier_files_load_once_and_stay_as_they_were() {
    let files = [("state", STATE_1), ("state.usage", USAGE_1), ("state.history", HISTORY_1)];
    let folder = folder_with(&files);
    fs::write(folder.path().join("state.usage.0123abcd.tmp"), "left by a kill").unwrap();
    for _ in 0..2 {
        let state = started(folder.path(), ONE).await;
        let Gateway { router, journal, .. } = &*state.gateway;
        let views = state.gateway.backend_views();
        assert!((views[0].models[0].rates.decode.0 - 10.26).abs() < 0.1);
        assert_eq!((&*views[1].id, state.drained()), ("late", vec![false, true]));
        assert_eq!(router.affinity().entries, 7);

        let [row] = &state.rows().await[..] else { panic!() };
        assert_eq!(
            (row.heading.client.as_deref(), row.counts.values()),
            (Some("desk"), [2, 1, 30, 0, 48, 0, 0, 0, 0])
        );

        assert!(journal.events(0).iter().any(|event| event.text.starts_with("backend b1 is dead")));
        assert_eq!(journal.explain("retried")[0].backends, ["b1", "b0"]);
        let day = journal.charts.lock().since(Range::Day, 0);
        assert!(day.iter().map(|point| point.backends["b0"].sent).sum::<f32>() > 0.0);
        state.save_caches().await;
        state.gateway.facts.close().await.unwrap();
    }
    for (name, text) in files {
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), text);
    }
    let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names = Vec::from_iter(names);
    names.sort();
    assert_eq!(
        names,
        ["state", "state.cache", "state.charts", "state.db", "state.history", "state.usage"]
    );
}

#[tokio::test]
async fn a_bad_number_costs_its_entry_and_no_fact() {
    let samples = |state: &State| state.gateway.backend_views()[0].models[0].samples;
    let folder = folder_with(&[("state", SPOILT_STATE_1)]);
    let state = started(folder.path(), TWO).await;
    state.assert_has_the_spoilt_states_facts().await;
    assert!(samples(&state) > 0);

    for field in ["\"decode\":", "\"value\":", "\"cache_tokens\":", "\"index_scheme\":"] {
        let spoilt = edited(SPOILT_STATE_1, field, &format!("{field}null,\"was\":"));
        let folder = folder_with(&[("state", &spoilt), ("state.charts", "junk")]);
        started(folder.path(), TWO).await.assert_has_the_spoilt_states_facts().await;
    }
}

#[tokio::test]
async fn an_index_of_another_scheme_is_dropped() {
    let folder =
        folder_with(&[("state", &edited(STATE_1, "\"index_scheme\":1", "\"index_scheme\":9"))]);
    let gateway = started(folder.path(), ONE).await.gateway;
    assert_eq!(
        (gateway.router.affinity().entries, gateway.backend_views()[0].models[0].samples > 0),
        (0, true)
    );
}

#[tokio::test]
async fn going_back_and_forward_neither_loses_nor_doubles() {
    // The running process has counted 5, of which its file has 2.
    let folder = folder_with(&[("state", SPOILT_STATE_1), ("state.usage", USAGE_1)]);
    let handed = || Handed {
        database: None,
        added: Vec::new(),
        state: SPOILT_STATE_1.into(),
        history: HISTORY_1.into(),
        usage: Some(OldUsage::decode(usage_of(5).as_bytes()).unwrap()),
    };
    // The first successor dies before it is ready.
    for is_ready in [false, true] {
        let state = state_in(folder.path(), TWO);
        start_fleet(&state.gateway, &[]).await;
        state.take_over(handed()).await.unwrap();
        state.assert_has_the_spoilt_states_facts().await;
        assert_eq!(state.requests().await, 5);
        if is_ready {
            state.finish_take_over().await;
            state.gateway.router.set_drained("b", false);
            state.gateway.save_marks().await.unwrap();
        }
    }
    let state = started(folder.path(), TWO).await;
    assert_eq!((state.requests().await, state.drained()), (5, vec![false, false]));

    // The earlier release runs again, counts 10 more, and drains the other backend too.
    fs::write(folder.path().join("state.usage"), usage_of(12)).unwrap();
    fs::write(
        folder.path().join("state"),
        edited(SPOILT_STATE_1, "\"drained\":false", "\"drained\":true"),
    )
    .unwrap();
    for _ in 0..2 {
        let state = started(folder.path(), TWO).await;
        assert_eq!((state.requests().await, state.drained()), (15, vec![true, false]));
    }
}

#[tokio::test]
async fn a_mark_waits_for_a_backend_that_is_absent() {
    let folder = folder_with(&[("state", SPOILT_STATE_1)]);
    started(folder.path(), ONE).await.gateway.save_marks().await.unwrap();
    started(folder.path(), TWO).await.assert_has_the_spoilt_states_facts().await;
}

#[tokio::test]
async fn a_mark_never_goes_to_a_backend_that_only_shares_the_address() {
    let folder = folder_with(&[("state", &edited(STATE_1, "\"added\":", "\"was\":"))]);
    let state = started(folder.path(), ONE).await;
    state.gateway.fleet.apply(&state.gateway.settings()).await;
    assert_eq!(state.drained(), [false]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn any_cut_or_changed_byte_is_noticed(at in 0..STATE_1.len(), flip in 1..=u8::MAX) {
        let mut bytes = STATE_1.as_bytes().to_vec();
        prop_assert!(SavedState::decode(&bytes[..at]).is_err());
        bytes[at] ^= flip;
        prop_assert!(SavedState::decode(&bytes).is_err());
    }
}
