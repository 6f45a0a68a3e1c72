use std::time::Duration;

use super::*;

const FILLER: &str = ": keep-alive\n\n";

#[test]
fn a_silent_stream_gets_filler_in_every_api_and_its_failure_is_an_event() {
    for (api, filler, error) in [
        (Api::Chat, FILLER, "data: {\"error\""),
        (Api::Completions, FILLER, "data: {\"error\""),
        (Api::Responses, FILLER, "event: error"),
        (Api::Messages, FILLER, "event: error"),
        (Api::OllamaChat, " ", "{\"error\""),
        (Api::OllamaGenerate, " ", "{\"error\""),
    ] {
        let fleet = Fleet::of(1);
        let mut call = fleet.call(api, chat(true));
        call.wait(19.9);
        assert_eq!(call.client.status, None);
        call.wait(21.0);
        assert_eq!((call.client.status, call.text()), (Some(200), filler.repeat(2)));
        call.reply(400, &[JSON], r#"{"error":{"message":"too long"}}"#);
        let text = call.text();
        assert!(text[2 * filler.len()..].starts_with(error) && text.contains("too long"), "{text}");
        assert!(call.client.has_end);
        assert_eq!(call.finish(), Outcome::ClientError);
    }
}

#[test]
fn a_retry_after_filler_is_unseen() {
    let fleet = Fleet::of(2);
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&event(json!({"id": "lost", "choices": [{"delta": {"role": "assistant"}}]})));
    call.wait(21.0);
    call.break_connection();
    call.send();
    call.reply(200, &[SSE], &(token("a") + &finish()));
    assert_eq!(call.text(), [FILLER, &token("a"), &finish()].concat());
    assert_eq!(call.finish(), Outcome::Ok);
}

#[test]
fn filler_goes_between_whole_events_and_does_not_hide_a_stall() {
    let fleet = Fleet::new(1, without_retries());
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    for _ in 0..3 {
        call.wait(15.0);
        call.chunk(&token("a"));
    }
    call.chunk("data: {");
    call.wait(59.0);
    assert_eq!(call.text(), token("a").repeat(3) + &FILLER.repeat(2));
    call.wait(2.0);
    assert_eq!(call.finish(), Outcome::Timeout);
}

#[test]
fn there_is_none_without_a_stream_or_when_it_is_off() {
    let off = Settings { stream_keep_alive: Duration::ZERO, ..Settings::default() };
    for (settings, stream) in [(Settings::default(), false), (off, true)] {
        let fleet = Fleet::new(1, settings);
        let mut call = fleet.call(Api::Chat, chat(stream));
        call.wait(200.0);
        assert_eq!(call.client.status, None);
    }
}

fn queue_of_30_s(keep_alive_in_queue: bool) -> Fleet {
    let queue_timeout = Duration::from_secs(30);
    Fleet::new(1, Settings { keep_alive_in_queue, queue_timeout, ..Settings::default() })
}

#[test]
fn a_queued_stream_keeps_its_503_unless_it_is_to_be_kept_alive() {
    for (keep_alive, status) in [(false, 503), (true, 200)] {
        let fleet = queue_of_30_s(keep_alive);
        let _running = fleet.call(Api::Chat, chat(true));
        let mut call = fleet.receive(Api::Chat, chat(true));
        assert_eq!(call.poll(), Action::Wait);
        call.wait(31.0);
        assert_eq!(call.client.status, Some(status));
        assert_eq!(call.text().starts_with(FILLER), keep_alive);
        assert!(call.text().contains("overloaded"));
        assert_eq!(call.finish(), Outcome::Shed);
    }
}

#[test]
fn time_in_the_queue_counts_as_silence_but_the_engine_may_refuse_first() {
    let fleet = queue_of_30_s(false);
    let mut running = fleet.call(Api::Chat, chat(false));
    let mut call = fleet.receive(Api::Chat, chat(true));
    call.poll();
    call.wait(25.0);
    running.now = call.now;
    running.reply(200, &[JSON], &answer("a"));
    call.send();
    call.wait(0.9);
    assert_eq!(call.client.status, None);
    call.wait(0.2);
    assert_eq!(call.text(), FILLER);
}

#[test]
fn an_engines_progress_flows_at_once_and_the_attempt_can_still_be_dropped() {
    let progress = event(json!({"choices": [{"index": 0, "delta": {"content": null}}],
        "prompt_progress": {"total": 9, "processed": 1}}));
    let fleet = Fleet::of(2);
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&progress);
    assert_eq!(call.text(), progress);
    call.break_connection();
    call.send();
    call.reply(200, &[SSE], &(token("a") + &finish()));
    assert_eq!(call.text(), progress + &token("a") + &finish());
}

#[test]
fn a_client_that_holds_up_a_write_is_not_written_filler_for_it() {
    let fleet = Fleet::of(1);
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&token("a"));
    call.http.on_slow_client(Millis::seconds(30.0));
    call.wait(45.0);
    assert_eq!(call.text(), token("a"));
}

#[test]
fn a_whole_reply_after_filler_is_one_line_to_an_ollama_client() {
    let fleet = Fleet::of(1);
    let mut call = fleet.call(Api::OllamaChat, chat(true));
    call.wait(21.0);
    call.reply(200, &[JSON], &answer("hello"));
    let line: Value = serde_json::from_str(&call.text()).unwrap();
    assert_eq!((&line["message"]["content"], &line["done"]), (&json!("hello"), &json!(true)));
    assert_eq!(call.finish(), Outcome::Ok);
}
