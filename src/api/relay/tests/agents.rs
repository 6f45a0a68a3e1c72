//! Streams of every API, cut everywhere, as a strict client reads them.

use dio_mock::{Turn, whole_stream};
use proptest::prelude::*;

use super::*;

const PATHS: [&str; 3] = ["/v1/chat/completions", "/v1/messages", "/v1/responses"];

fn api_at(path: &str) -> Api {
    Api::at(path).unwrap()
}

fn simulated(path: &str, tool: &str, prompt: &str) -> Vec<u8> {
    let request =
        json!({"input": prompt, "stream": true, "mock_tokens": 9, "tools": [{"name": tool}]});
    whole_stream(path, &request).unwrap().into_bytes()
}

/// Each API's streams: those of real engines, and simulated ones for reasoning.
pub(super) fn streams(path: &str) -> Vec<Vec<u8>> {
    let on_each = |name: &str| ENGINES.map(|engine| format!("{engine}/{name}")).to_vec();
    let mut recorded = match path.rsplit('/').next().unwrap() {
        "completions" => [on_each("tool-call-sse"), on_each("chat-sse")].concat(),
        "chat" => {
            vec!["ollama/api-chat-tool-call-stream".into(), "ollama/api-chat-stream-default".into()]
        }
        other => {
            [on_each(&format!("{other}-sse")), vec![format!("llama.cpp/{other}-tool-call-sse")]]
                .concat()
        }
    }
    .iter()
    .map(|name| recordings::body(name))
    .collect::<Vec<_>>();
    if path == "/api/chat" {
        let line = |thought| {
            format!("{}\n", json!({"message": {"content": "", "thinking": thought}, "done": false}))
        };
        recorded.push([(line("So") + &line(" then")).as_bytes(), &recorded[0]].concat());
    } else {
        recorded.extend(
            [("mock_think", "a"), ("mock_think", "b"), ("mock_call", "c")]
                .map(|(tool, prompt)| simulated(path, tool, prompt)),
        );
    }
    recorded
}

/// Before and after every event's end, and in its middle.
fn cuts(stream: &[u8]) -> Vec<usize> {
    let ends = Vec::from_iter(memchr::memchr_iter(b'\n', stream));
    ends.windows(2).flat_map(|pair| [pair[0], pair[0] + 1, pair[0].midpoint(pair[1])]).collect()
}

pub(super) fn read(path: &str, stream: &[u8]) -> Turn {
    let stream = String::from_utf8_lossy(stream);
    Turn::read(path, &stream).unwrap_or_else(|broken| panic!("{broken}\n{stream}"))
}

/// What the client gets from one engine after another, and an error if none finishes.
fn relayed(path: &str, extent: Withholding, attempts: &[&[u8]], size: usize) -> Turn {
    let (mut relay, mut all) = (relay_of(api_at(path), true).withholding(extent), Vec::new());
    for (number, stream) in attempts.iter().enumerate() {
        if number > 0
            && relay.is_started()
            && !relay.is_withholding()
            && relay.resumable_text().is_none()
        {
            break;
        } else if relay.is_started() {
            relay.prepare_resume(None, |_| 0);
        }
        let (out, outcome) = feed(&mut relay, stream, size, false);
        all.extend(out);
        if outcome.is_ok() {
            return read(path, &all);
        }
    }
    all.extend(relay.close(Some(&Problem::new(502, "backend_failed", "it died"))));
    read(path, &all)
}

/// The answer is one attempt's, and the reasoning is the start of each earlier one's and all of its.
fn check_whole(path: &str, attempts: &[&[u8]], wholes: &[&[u8]], size: usize) {
    let (turn, wholes) = (
        relayed(path, Withholding::AllButReasoning, attempts, size),
        Vec::from_iter(wholes.iter().map(|it| read(path, it))),
    );
    let served = wholes.iter().rfind(|it| {
        (&it.text, &it.calls) == (&turn.text, &turn.calls)
            && turn.reasoning.ends_with(&it.reasoning)
    });
    assert!(turn.error.is_none() && served.is_some(), "{turn:?}");
    let is_known = |piece: &str| wholes.iter().any(|it| it.reasoning.starts_with(piece));
    assert!(turn.reasoning.split("\n\n").all(|piece| is_known(piece.trim_start())), "{turn:?}");
}

#[test]
fn a_withheld_turn_that_is_cut_anywhere_arrives_whole_or_ends_with_no_part_of_a_call() {
    for path in PATHS.into_iter().chain(["/api/chat"]) {
        let streams = streams(path);
        for (number, first) in streams.iter().enumerate() {
            let whole = feed(
                &mut relay_of(api_at(path), true).withholding(Withholding::AllButReasoning),
                first,
                50,
                false,
            );
            assert_eq!(&whole.0, first, "with no fault, not a byte changes");
            for (count, cut) in cuts(first).into_iter().enumerate() {
                let second = &streams[streams.len() - 1 - (number + count) % 3];
                check_whole(path, &[&first[..cut], second], &[first, second], usize::MAX);
                let alone =
                    relayed(path, Withholding::AllButReasoning, &[&first[..cut]], usize::MAX);
                assert!(
                    alone == read(path, first)
                        || (alone.error.is_some()
                            && alone.calls.is_empty()
                            && alone.text.is_empty())
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::api::seeded(300))]

    #[test]
    fn any_engine_may_follow_any_other_twice(api in 0..4_usize, picks in any::<[(usize, usize); 3]>(), size in 1..400_usize) {
        let path = *PATHS.get(api).unwrap_or(&"/api/chat");
        let streams = streams(path);
        let wholes = picks.map(|(stream, _)| &streams[stream % streams.len()][..]);
        let [first, second] = [0, 1].map(|at| &wholes[at][..picks[at].1 % wholes[at].len()]);
        check_whole(path, &[first, second, wholes[2]], &wholes, size);
    }
}

#[test]
fn plain_text_goes_on_in_its_block_and_a_stream_that_is_not_withheld_ends_well() {
    for path in &PATHS[1..] {
        let (streams, mut resumed) = (streams(path), 0);
        let rest =
            String::from_utf8(streams[1].clone()).unwrap().replace("The", "Thus").into_bytes();
        for first in &streams {
            for cut in cuts(first) {
                let had = relayed(path, Withholding::Nothing, &[&first[..cut]], usize::MAX);
                let turn = relayed(path, Withholding::Nothing, &[&first[..cut], &rest], usize::MAX);
                if had.error.is_some() && turn.error.is_none() {
                    assert_eq!(
                        turn,
                        Turn {
                            text: had.text.clone() + &read(path, &rest).text,
                            ..Turn::default()
                        }
                    );
                    resumed += usize::from(!had.text.is_empty());
                } else {
                    assert_eq!(turn, had);
                }
            }
        }
        assert!(resumed > 50, "{path}: {resumed}");
    }
}

#[test]
fn withholding_ends_at_its_limits_and_plain_text_is_never_withheld() {
    let text = |text: &str| chunk("a", json!({"content": text}), None);
    let (small, large, thought) =
        (text("a"), text(&"a".repeat(5 << 20)), chunk("a", json!({"reasoning": "a"}), None));
    for (extent, events, is_withholding, is_started) in [
        (Withholding::AllButReasoning, vec![(&small, 1), (&small, 120)], true, false),
        (Withholding::AllButReasoning, vec![(&small, 1), (&small, 121)], false, true),
        (Withholding::AllButReasoning, vec![(&thought, 500), (&small, 600)], true, true),
        (Withholding::AllButReasoning, vec![(&large, 1)], false, true),
        (Withholding::IfItReasons, vec![(&small, 1)], false, true),
        (Withholding::IfItReasons, vec![(&thought, 1), (&small, 1)], true, true),
        (Withholding::Everything, vec![(&thought, 1)], true, false),
    ] {
        let mut relay = relay_of(Api::Chat, true).withholding(extent);
        let mut upstream = relay.begin(Engine::Vllm, Framing::Sse, None, false);
        for (event, at) in &events {
            relay.push(&mut upstream, event.as_bytes(), false, Duration::from_secs(*at)).unwrap();
        }
        assert_eq!(
            (relay.is_withholding(), relay.is_started()),
            (is_withholding, is_started),
            "{extent:?}"
        );
        let had = relay.take().len();
        assert!(relay.buffered_bytes() > 0 || !is_withholding);
        relay.give_up_resuming();
        assert_eq!(
            had + relay.take().len(),
            events.iter().map(|(event, _)| event.len()).sum::<usize>()
        );
    }
}
