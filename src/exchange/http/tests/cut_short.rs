//! A reply that is not whole never looks whole.

use super::*;

fn choice(index: u32) -> String {
    event(json!({"choices": [{"index": index, "text": "a", "finish_reason": "stop"}]}))
}

#[test]
fn a_second_prompt_that_starts_late_is_waited_for() {
    for (rest, outcome) in [(choice(1) + DONE, Outcome::Ok), (DONE.into(), Outcome::Failed)] {
        let fleet = Fleet::of(1);
        let body = json!({"model": "m", "stream": true, "prompt": ["a", "b"]});
        let mut call = fleet.call(Api::Completions, body);
        call.head(200, &[SSE]);
        call.chunk(&choice(0));
        call.wait(6.0);
        assert!(!call.client.has_end);
        call.last_chunk(&rest);
        assert_eq!(call.text().contains("\"error\""), outcome == Outcome::Failed);
        assert_eq!(call.finish(), outcome);
    }
}

#[test]
fn a_stream_that_is_cut_at_any_byte_ends_in_an_error() {
    let stream = token("a") + &token("b") + &finish();
    let finished_at = stream.len() - DONE.len() - "\n\n".len();
    for api in [Api::Chat, Api::OllamaChat] {
        for (cut, is_clean) in (0..finished_at).flat_map(|cut| [(cut, true), (cut, false)]) {
            let fleet = Fleet::new(1, without_retries());
            let mut call = fleet.call(api, chat(true));
            call.head(200, &[SSE]);
            call.chunk(&stream[..cut]);
            if is_clean {
                call.last_chunk("")
            } else {
                call.break_connection()
            }
            assert!(call.text().contains("\"error\""), "at {cut}: {}", call.text());
            assert_eq!(call.finish(), Outcome::Failed, "at {cut}");
        }
    }
}

#[test]
fn a_json_reply_that_is_cut_is_asked_for_again() {
    let (fleet, reply) = (Fleet::of(2), answer("a"));
    let mut call = fleet.call(Api::Chat, chat(false));
    call.reply(200, &[JSON], &reply[..20]);
    call.send();
    call.reply(200, &[JSON], &reply);
    assert_eq!(call.text(), reply);
}

#[test]
fn a_flowing_reply_that_breaks_is_left_without_an_end() {
    let fleet = Fleet::of(2);
    let mut call = fleet.call(Api::Chat, chat(false));
    call.head(200, &[JSON, ("content-length", "99000000")]);
    call.chunk("{");
    call.break_connection();
    assert_eq!((call.poll(), call.client.has_end), (Action::Done, false));
    assert_eq!(call.finish(), Outcome::Failed);
}

#[test]
fn an_empty_200_is_a_failure_in_every_api() {
    for api in [Api::Chat, Api::Messages, Api::Responses, Api::OllamaChat] {
        for (kind, stream) in [(SSE, true), (JSON, false)] {
            let fleet = Fleet::new(1, without_retries());
            let mut call = fleet.call(api, chat(stream));
            call.reply(200, &[kind], "");
            assert_eq!(call.client.status, Some(502));
        }
    }
}

#[test]
fn a_continuation_that_starts_again_is_never_spliced_on() {
    let (fleet, opening) = (Fleet::of(2), token("Once upon a time there was a gateway"));
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&opening);
    call.break_connection();
    call.send();
    call.reply(200, &[SSE], &(opening.clone() + &finish()));
    assert_eq!(call.text().matches("Once upon").count(), 1);
    assert_ne!(call.finish(), Outcome::Ok);
}

#[test]
fn a_slow_reader_does_not_make_the_engine_look_stalled() {
    let fleet = Fleet::of(1);
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&token("a"));
    call.http.on_slow_client(Millis::seconds(100.0));
    call.wait(101.0);
    call.last_chunk(&finish());
    assert_eq!(call.finish(), Outcome::Ok);
}

#[test]
fn all_that_a_death_cuts_off_is_sent_again_however_much_it_is() {
    let fleet = Fleet::with(2, Settings::default(), |_, _| {});
    let [dying, spare] = [0, 1].map(|index| fleet.router.backends()[index].clone());
    spare.set_drained(true);
    let mut calls =
        Vec::from_iter((0..2015).map(|index| fleet.call(Api::Chat, chat(index % 4 > 0))));
    spare.set_drained(false);
    dying.set_drained(true);
    for call in calls.iter_mut().filter(|call| call.http.exchange().query().request.stream) {
        call.head(200, &[SSE]);
        call.chunk(&token("one"));
    }
    calls.iter_mut().for_each(Call::break_connection);
    for call in &mut calls {
        call.send();
        call.reply(200, &[SSE], &(token(" two") + &finish()));
        assert_eq!(call.finish(), Outcome::Ok);
    }
    assert!(calls[2014].now > calls[1500].now && calls[1500].now > calls[0].now);
}
