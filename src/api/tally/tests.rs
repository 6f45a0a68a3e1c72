use proptest::prelude::*;

use super::*;

/// Each reply, and its prompt and output tokens.
const REPLIES: [(&str, u64, u64); 11] = [
    (
        r#"{"id":"a","choices":[{"text":"\"usage\":{"}],"usage":{"prompt_tokens":9,"completion_tokens":40}}"#,
        9,
        40,
    ),
    (
        r#"{"metadata":{"usage":{"output_tokens":1000}},"usage":{"input_tokens":9,"output_tokens":4}}"#,
        9,
        4,
    ),
    (
        r#"{"content":"a","tokens_evaluated":9,"tokens_predicted":4,"timings":{"prompt_n":2,"prompt_ms":1.75,"predicted_n":4}}"#,
        9,
        4,
    ),
    (
        r#"[{"meta_info":{"prompt_tokens":9,"completion_tokens":4}},{"meta_info":{"prompt_tokens":1,"completion_tokens":2}}]"#,
        10,
        6,
    ),
    (r#"{"data":[{"embedding":[0.5,-1e-3]}],"usage":{"total_tokens":9}}"#, 9, 0),
    (r#"{"usageMetadata":{"promptTokenCount":9,"candidatesTokenCount":4}}"#, 9, 4),
    (
        r#"{"usage":{"billed_units":{"input_tokens":1},"tokens":{"input_tokens":9,"output_tokens":4}}}"#,
        9,
        4,
    ),
    (
        ": a {\"comment\ndata: {\"message\":{\"usage\":{\"input_tokens\":2,\"cache_read_input_tokens\":7}}}\n\ndata: {\"usage\":{\"output_tokens\":4}}\n\ndata: [DONE]\n\n",
        9,
        4,
    ),
    (
        "data: {\"index\":0,\"meta_info\":{\"prompt_tokens\":4,\"completion_tokens\":1}}\n\ndata: {\"index\":1,\"meta_info\":{\"prompt_tokens\":5,\"completion_tokens\":2}}\n\ndata: {\"index\":0,\"meta_info\":{\"prompt_tokens\":4,\"completion_tokens\":2}}\n\n",
        9,
        4,
    ),
    (
        "{\"custom_id\":\"1\",\"response\":{\"body\":{\"usage\":{\"prompt_tokens\":4,\"completion_tokens\":2}}}}\n{\"custom_id\":\"2\",\"response\":{\"body\":{\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":2}}}}\n",
        9,
        4,
    ),
    (r#"{"data":[{"usage":{"prompt_tokens":9,"completion_tokens":4}}]}"#, 0, 0),
];

fn read(reply: &str, piece: usize) -> Tally {
    let mut tally = if reply.contains("data: ") { Tally::of_events() } else { Tally::default() };
    reply.as_bytes().chunks(piece).for_each(|piece| tally.push(piece));
    tally
}

#[test]
fn each_engines_counts_are_found_in_pieces_of_any_size() {
    for (reply, prompt, output) in REPLIES {
        for piece in [1, 2, 7, 1000] {
            let Usage { prompt_tokens, output_tokens, .. } = read(reply, piece).usage();
            let counts = [prompt_tokens, output_tokens].map(|it| it.map_or(0, Tokens::whole));
            assert_eq!(counts, [prompt, output], "{piece}: {reply}");
        }
    }
}

#[test]
fn the_id_is_that_of_the_reply_and_not_of_a_part() {
    for (reply, id) in [
        (r#"{"output":[{"id":"part"}],"file_id":"f","id":"v\/1"}"#, Some("v/1")),
        (r#"{"job_id":17}"#, Some("17")),
        (r#""s1""#, Some("s1")),
        ("data: {\"response\":{\"id\":\"r\"}}\n\n", Some("r")),
        (r#"[{"id":"listed"}]"#, None),
        (r#"{"data":[{"id":"listed"}]}"#, None),
    ] {
        assert_eq!(read(reply, 3).things.id.as_deref(), id, "{reply}");
    }
    let batch = r#"{"id":"b","status":"finalizing","output_file_id":"o","result_files":["r"]}"#;
    let ThingsNamed { products, is_unfinished, .. } = read(batch, 5).things;
    assert_eq!((products, is_unfinished), (vec!["o".into(), "r".into()], true));
}

proptest! {
    #![proptest_config(crate::api::seeded(512))]

    #[test]
    fn no_other_member_changes_the_counts(text in crate::api::scan::tests::json_text(), piece in 1..9_usize) {
        let reply = format!(r#"{{"a":{text},"usage":{{"prompt_tokens":9}},"b":{text}}}"#);
        let tally = read(&reply, piece);
        if reply.parse::<serde_json::Value>().is_ok() {
            prop_assert_eq!(tally.usage().prompt_tokens, Some(Tokens(9.0)));
        }
    }

    #[test]
    fn any_bytes_leave_it_small(noise in prop::collection::vec(prop::sample::select(&b"{[]}\"\\:,1.id\n"[..]), 0..3000)) {
        let mut tally = Tally::default();
        tally.push(&noise);
        prop_assert!(tally.open.len() <= MOST_DEPTH && tally.word.len() <= LONGEST_WORD + 1);
    }
}
