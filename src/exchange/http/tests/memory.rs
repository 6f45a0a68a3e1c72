use super::*;

const CAP: usize = 256 << 10;

fn short_of_memory() -> Fleet {
    Fleet::new(2, Settings { buffered_bytes_cap: CAP, ..Settings::default() })
}

fn padded(mut body: Value, bytes: usize) -> Value {
    body["messages"][0]["content"] = "x".repeat(bytes).into();
    body
}

#[test]
fn a_buffered_reply_counts_until_the_client_has_it() {
    let (fleet, reply) = (Fleet::of(1), answer(&"x".repeat(100_000)));
    let mut call = fleet.call(Api::Chat, chat(false));
    let before = fleet.memory.used();
    call.head(200, &[JSON]);
    call.chunk(&reply[..60_000]);
    assert_eq!((call.client.status, fleet.memory.used()), (None, before + 60_000));
    call.last_chunk(&reply[60_000..]);
    assert_eq!(fleet.memory.used(), before + reply.len());
    call.client.parts.clear();
    assert_eq!(fleet.memory.used(), before);
    drop(call);
    assert_eq!(fleet.memory.used(), 0);
}

#[test]
fn a_reply_flows_on_when_there_is_no_memory_to_hold_it() {
    let reply = answer(&"x".repeat(2 * CAP));
    let length = reply.len().to_string();
    for (headers, buffered) in [(&[JSON][..], 1000), (&[JSON, ("content-length", &length)], 0)] {
        let fleet = short_of_memory();
        let mut call = fleet.call(Api::Chat, chat(false));
        call.head(200, headers);
        call.chunk(&reply[..1000]);
        assert_eq!(call.text().len(), 1000 - buffered);
        call.chunk(&reply[1000..CAP]);
        assert_eq!(call.text().len(), CAP);
        call.last_chunk(&reply[CAP..]);
        assert!(call.text() == reply && call.client.has_end);
    }
}

#[test]
fn a_reply_that_must_be_translated_and_has_no_room_is_a_503() {
    let fleet = short_of_memory();
    let mut call = fleet.call(Api::OllamaChat, chat(false));
    call.head(200, &[JSON]);
    assert_eq!(call.chunk(&"x".repeat(2 * CAP)), Flow::Abort);
    assert_eq!(call.client.status, Some(503));
    assert!(call.text().contains("buffered_bytes_cap"));
}

#[test]
fn a_rewritten_request_counts_until_it_is_sent() {
    for (api, copies) in [(Api::Chat, 1), (Api::OllamaChat, 2)] {
        let fleet = Fleet::of(1);
        let mut call = fleet.receive(api, padded(chat(false), 100_000));
        let payload = call.send();
        assert_eq!(fleet.memory.used() / 100_000, copies);
        drop(payload);
        assert_eq!(fleet.memory.used() / 100_000, 1);
    }
}

#[test]
fn a_body_gives_way_soon_after_it_is_sent_and_its_request_is_then_not_retried() {
    let fleet = short_of_memory();
    let mut call = fleet.call(Api::Chat, padded(chat(false), CAP * 2 / 3));
    let another_fits = || fleet.memory.empty_charge().grow(CAP * 2 / 3, CAP);
    assert!(!another_fits());
    call.wait(2.0);
    assert!(another_fits());
    call.break_connection();
    assert_eq!(call.client.status, Some(502));
}

#[test]
fn resume_text_counts_and_is_given_up_when_there_is_no_room() {
    let (fleet, text) = (short_of_memory(), "x".repeat(CAP / 4));
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&token(&text));
    assert!(fleet.memory.used() >= text.len());
    for _ in 0..3 {
        call.chunk(&token(&text));
    }
    assert!(fleet.memory.used() < text.len());
    call.break_connection();
    assert!(call.text().starts_with(&token(&text).repeat(4)) && call.client.has_end);
    assert_eq!(call.finish(), Outcome::Failed);
}
