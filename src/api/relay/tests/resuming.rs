//! What the client gets when one engine goes on from another.

use super::*;

fn words(words: &[&str]) -> String {
    words.iter().map(|word| chunk("a", json!({"content": word}), None)).collect()
}

fn finish() -> String {
    chunk("a", json!({}), Some("stop"))
}

/// Resumes, and returns the text that the client gets and whether the reply is then whole.
fn resume(relay: &mut Relay, stream: &str) -> (String, bool) {
    relay.prepare_resume(None, |_| 0);
    let (out, outcome) = feed(relay, stream.as_bytes(), 11, false);
    let text = |event: &Value| event["choices"][0]["delta"]["content"].as_str().map(String::from);
    (events(&out).iter().filter_map(text).collect(), outcome.is_ok())
}

fn cut_after(said: &[&str]) -> Relay {
    let mut relay = relay_of(Api::Chat, true);
    assert!(feed(&mut relay, words(said).as_bytes(), 11, false).1.is_err());
    relay
}

#[test]
fn a_continuation_that_starts_again_never_reaches_the_client() {
    let said = ["The", " capital", " of", " France", " is", " the", " city"];
    for again in [
        words(&said),
        words(&["\n", "The capital of France is Paris"]),
        words(&["<th", "ink>"]),
        words(&[" Sure", "!", " Here", " is"]),
        chunk("a", json!({"reasoning": "The user asks"}), None),
    ] {
        let mut relay = cut_after(&said);
        assert_eq!(resume(&mut relay, &(again + &finish())), (String::new(), false));
        let rest = words(&[" of", " Paris"]) + &finish();
        assert_eq!(resume(&mut relay, &rest), (" of Paris".into(), true));
    }
}

#[test]
fn text_that_only_looks_like_the_opening_passes() {
    for (said, rest) in [
        (&["The", " end", "."][..], &[" The", " next"][..]),
        (&["The", " end", "."], &[" The"]),
        (&["ha ", "ha "], &["ha ", "ha ", "ha "]),
    ] {
        assert_eq!(resume(&mut cut_after(said), &(words(rest) + &finish())), (rest.concat(), true));
    }
}

#[test]
fn each_resume_counts_the_tokens_that_the_client_has() {
    let mut relay = cut_after(&["One", " two"]);
    assert_eq!(resume(&mut relay, &words(&[" three", " four"])), (" three four".into(), false));
    assert_eq!(resume(&mut relay, &words(&["One"])), (String::new(), false));
    assert_eq!(relay.prepare_resume(Some(9), |_| 0), 4);
    assert_eq!(relay.resumable_text(), Some("One two three four"));
    let usage = r#"data: {"choices":[],"usage":{"prompt_tokens":14,"completion_tokens":1}}"#;
    let rest = format!("{}{}{usage}\n\n", words(&[" five"]), finish());
    feed(&mut relay, rest.as_bytes(), 11, false).1.unwrap();
    assert_eq!(
        (relay.usage.prompt_tokens, relay.usage.output_tokens),
        (Some(10.into()), Some(5.into()))
    );
}

#[test]
fn whitespace_at_the_seam_is_neither_doubled_nor_lost() {
    for (said, rest, added) in [
        ("a ", &[" b"][..], "b"),
        ("a", &[" b"], " b"),
        ("a ", &["b"], "b"),
        ("a\n", &["\n", "\n", "b", " c"], "\nb c"),
        ("a\n\n", &[" b"], "b"),
        ("a:\n  ", &["\n", "   ", " b"], "  b"),
    ] {
        assert_eq!(
            resume(&mut cut_after(&[said]), &(words(rest) + &finish())).0,
            added,
            "{said:?}"
        );
    }
}

#[test]
fn a_response_that_its_engine_may_store_has_no_seam() {
    let stream = recordings::body("vllm/responses-sse");
    let cut =
        &stream[..memchr::memmem::rfind(&stream, b"event: response.output_text.delta").unwrap()];
    for (engine, asks, has_seam) in
        [(Engine::Vllm, true, false), (Engine::Vllm, false, true), (Engine::LlamaCpp, true, true)]
    {
        let mut relay = relay_of(Api::Responses, true).asking_to_store(asks);
        assert!(feed_from(engine, &mut relay, cut, 64, false).1.is_err());
        assert_eq!(relay.resumable_text().is_some(), has_seam, "{engine:?}");
    }
    let mut turn = relay_of(Api::Responses, true)
        .withholding(Withholding::AllButReasoning)
        .asking_to_store(true);
    feed(&mut turn, cut, 64, false).1.unwrap_err();
    assert_eq!(turn.withheld.unwrap().extent, Withholding::Everything);
}
