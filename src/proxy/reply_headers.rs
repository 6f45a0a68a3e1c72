//! The headers that go to the client.

use std::time::SystemTime;

use http::header::{self, HeaderName};
use http::response::Parts;
use http::{HeaderValue, Response, Version};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use pingora::http::ResponseHeader;
use pingora::{Error, ErrorType, Result};
use smallvec::SmallVec;

use super::client_request::{ClientRequest, REQUEST_ID};
use super::redirect::Prefixes;
use super::spelling::HeadSpelling;
use crate::access::HeaderEdit;
use crate::api::Framing;
use crate::config::Address;
use crate::exchange::{End, Head, HttpExchange};
use crate::model::{Instant, Millis, Outcome};

const BACKEND: HeaderName = HeaderName::from_static("x-dio-backend");
const BUDGET: HeaderName = HeaderName::from_static("x-dio-budget-ms");
const OVER_BUDGET: HeaderName = HeaderName::from_static("x-dio-over-budget");
const PREDICTED: HeaderName = HeaderName::from_static("x-dio-predicted-ms");
const END_TO_END: HeaderName = HeaderName::from_static("x-dio-e2e-ms");
const MAX_TOKENS: HeaderName = HeaderName::from_static("x-dio-max-tokens");
const FALLBACK: HeaderName = HeaderName::from_static("x-dio-fallback");
const WAITING: HeaderName = HeaderName::from_static("x-dio-waiting");
const CHANGED: HeaderName = HeaderName::from_static("x-dio-changed");
const WARNING: HeaderName = HeaderName::from_static("x-dio-warning");
/// Tells an nginx in front not to hold a stream back.
const BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
const USUALLY_ADDED: usize = 8;
const LONGEST_WARNING: usize = 1000;

/// For a reply that the gateway gives without asking a backend.
pub(super) fn own(
    mut head: Parts,
    length: usize,
    client_request: &ClientRequest,
) -> Result<ResponseHeader> {
    for_client(&mut head, Some(length), client_request)?;
    Ok(head.into())
}

/// For the reply of an exchange. `from_backend` is the header that its backend last sent.
pub(super) fn forwarded(
    head: Head,
    from_backend: Option<ResponseHeader>,
    client_request: &ClientRequest,
    exchange: &HttpExchange,
    now: Instant,
) -> Result<ResponseHeader> {
    let blank = || (Response::new(()).into_parts().0, HeadSpelling::default());
    let from_backend = || from_backend.map_or_else(blank, HeadSpelling::split);
    let ((mut parts, spelling), length, framing) = match head {
        Head::Own(parts, length) => {
            // An error to `HEAD` states the length of a body that it does not have.
            let length =
                Some(length).filter(|&length| length > 0 || !client_request.is_head_request);
            ((*parts, HeadSpelling::default()), length, None)
        }
        Head::Whole(length) => (from_backend(), Some(length), None),
        Head::Stream(framing) => (from_backend(), None, Some(framing)),
        Head::OwnStream(framing) => (blank(), None, Some(framing)),
        Head::Flowing => {
            let (mut parts, spelling) = from_backend();
            if framing_of(&parts).is_some() || exchange.exchange().query().request.stream {
                set(&mut parts, BUFFERING, HeaderValue::from_static("no"))?;
            }
            ((parts, spelling), None, None)
        }
    };
    let response = &mut parts;
    response.headers.try_reserve(USUALLY_ADDED).map_err(unwritable)?;
    framing.map_or(Ok(()), |framing| mark_as_stream(response, framing))?;
    if let Some(attempt) = exchange.exchange().report().attempts.last() {
        let backend = &attempt.backend.member.spec.address;
        rewrite_redirects(response, &client_request.alterations.prefixes, backend)?;
    }
    for_client(response, length, client_request)?;
    add_routing(response, exchange, length.is_some(), now)?;
    spelling.join(parts)
}

fn set<V>(response: &mut Parts, name: HeaderName, value: V) -> Result<()>
where
    V: TryInto<HeaderValue>,
{
    let value = value.try_into().map_err(unwritable)?;
    response.headers.try_insert(name, value).map(drop).map_err(unwritable)
}

fn unwritable<E>(_: E) -> Box<Error> {
    Error::explain(ErrorType::InvalidHTTPHeader, "the reply's header cannot be written")
}

fn rewrite_redirects(response: &mut Parts, prefixes: &Prefixes, backend: &Address) -> Result<()> {
    for name in [header::LOCATION, header::REFRESH] {
        let value =
            response.headers.get(&name).and_then(|it| prefixes.for_client(&name, it, backend));
        value.map_or(Ok(()), |value| set(response, name, value))?;
    }
    Ok(())
}

fn framing_of(response: &Parts) -> Option<Framing> {
    Framing::of_content_type(response.headers.get(header::CONTENT_TYPE)?.as_bytes())
}

fn mark_as_stream(response: &mut Parts, framing: Framing) -> Result<()> {
    response.headers.remove(header::CONTENT_LENGTH);
    if framing_of(response) != Some(framing) {
        set(response, header::CONTENT_TYPE, framing.content_type())?;
    }
    set(response, header::CACHE_CONTROL, HeaderValue::from_static("no-cache"))?;
    set(response, BUFFERING, HeaderValue::from_static("no"))
}

/// What every reply needs. `length` is `None` for a body that is still arriving.
fn for_client(
    response: &mut Parts,
    length: Option<usize>,
    client_request: &ClientRequest,
) -> Result<()> {
    let is_upgrade = response.status == 101;
    if !is_upgrade {
        remove_hop_headers(response);
    }
    for edit in client_request.pass.reply_edits(response.status) {
        match edit.clone() {
            HeaderEdit::Remove(name) => drop(response.headers.remove(&name)),
            HeaderEdit::Set(name, value) => set(response, name, value)?,
            HeaderEdit::Add(name, value) => {
                response.headers.try_append(name, value).map_err(unwritable)?;
            }
        }
    }
    response.version = Version::HTTP_11;
    response.headers.remove(header::TRANSFER_ENCODING);
    let has_body = !is_upgrade && !matches!(response.status.as_u16(), 204 | 304);
    let mut stated = response.headers.get_all(header::CONTENT_LENGTH).iter().peekable();
    let states_length = stated.peek().is_some();
    match length {
        Some(length) if stated.eq([itoa::Buffer::new().format(length)]) => {}
        Some(length) if has_body => set(response, header::CONTENT_LENGTH, length)?,
        None if has_body && client_request.takes_chunks && !states_length => {
            set(response, header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"))?;
        }
        _ => {}
    }
    if let Some(allowance) = client_request.allowance {
        // A backend's own would be about the operator's account, and not the client's.
        let theirs = response.headers.keys().filter(|name| name.as_str().contains("-ratelimit-"));
        for name in Vec::from_iter(theirs.cloned()) {
            response.headers.remove(name);
        }
        for (name, value) in allowance.headers(client_request.envelope, SystemTime::now()) {
            set(response, name.try_into().map_err(unwritable)?, value)?;
        }
    }
    set(response, REQUEST_ID, &*client_request.request_id)
}

/// Removes the headers that were about the backend's connection.
fn remove_hop_headers(response: &mut Parts) {
    let values = response.headers.get_all(header::CONNECTION).iter();
    let names = values.filter_map(|value| value.to_str().ok()).flat_map(|names| names.split(','));
    let is_header =
        |name: &&str| !["close", "keep-alive"].iter().any(|word| name.eq_ignore_ascii_case(word));
    for name in names.map(str::trim).filter(is_header).map(String::from).collect::<Vec<_>>() {
        response.headers.remove(&name);
    }
    response.headers.remove(KEEP_ALIVE);
}

fn add_routing(
    response: &mut Parts,
    http: &HttpExchange,
    is_whole: bool,
    now: Instant,
) -> Result<()> {
    let (exchange, sent) = (http.exchange(), http.sent());
    let report = exchange.report();
    if let Some(attempt) = report.attempts.last() {
        set(response, BACKEND, &*attempt.backend.replica.backend.id)?;
        if is_whole {
            set(response, END_TO_END, &*tenths(now - attempt.sent_at))?;
        }
    }
    if exchange.query().tried.is_fallback {
        set(
            response,
            FALLBACK,
            utf8_percent_encode(&exchange.query().pool.name, CONTROLS).to_string(),
        )?;
    }
    if let Some(why) = exchange.why_asleep(now) {
        set(response, WAITING, why)?;
    }
    if let Some(tokens) = sent.clamped_to {
        set(response, MAX_TOKENS, tokens)?;
    }
    let changes = http.changes_made();
    if !changes.is_empty() {
        set(response, CHANGED, changes.to_string())?;
    }
    if !sent.warnings.is_empty() {
        let printable = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
        let text: String =
            sent.warnings.join("; ").chars().map(printable).take(LONGEST_WARNING).collect();
        set(response, WARNING, text)?;
    }
    let Some(predicted) = report.predicted else { return Ok(()) };
    let is_served = is_whole && matches!(exchange.end(), Some(End::Served));
    let latency = report.spent(now).filter(|_| is_served).unwrap_or(predicted);
    let budget = report.budget.limit;
    let is_over = http.outcome() == Outcome::Shed || budget.is_some_and(|budget| latency > budget);
    let mut digits = itoa::Buffer::new();
    set(response, BUDGET, budget.map_or("none", |budget| digits.format(budget.0.round() as u64)))?;
    set(response, OVER_BUDGET, HeaderValue::from_static(if is_over { "1" } else { "0" }))?;
    set(response, PREDICTED, &*tenths(predicted))
}

fn tenths(span: Millis) -> SmallVec<[u8; 24]> {
    let tenths = (span.0 * 10.0).round() as u64;
    let mut text = SmallVec::from_slice(itoa::Buffer::new().format(tenths / 10).as_bytes());
    text.extend_from_slice(&[b'.', b'0' + (tenths % 10) as u8]);
    text
}
