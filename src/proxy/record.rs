//! The end of a request: learning from it, counting it and logging it.

use http::header::USER_AGENT;
use pingora_proxy::Session;

use super::arrival::Received;
use super::client_request::ClientRequest;
use super::plain::Plain;
use super::{booking, retelling};
use crate::api::Problem;
use crate::clients::Counts;
use crate::exchange::HttpExchange;
use crate::gateway::Gateway;
use crate::model::{Instant, Outcome, Tokens, Work};
use crate::telemetry::{AttemptTrace, RequestRecord};

pub(super) fn conclude(
    gateway: &Gateway,
    session: &Session,
    received: &Received,
    has_failed: bool,
) {
    match received {
        Received::Plain(plain) => record_plain(gateway, session, plain, has_failed),
        Received::Answered(answered) => {
            let Some(record) = basics(&answered.client_request, session, answered.outcome) else {
                return;
            };
            if answered.outcome == Outcome::Limited
                && answered.client_request.pass.identity.client.is_some()
            {
                let counts = Counts { limited: 1, ..Counts::default() };
                booking::book(gateway, &answered.client_request, counts);
            }
            let total_ms = gateway.now() - answered.client_request.arrived;
            let record = RequestRecord { total_ms, cause: answered.cause.as_deref(), ..record };
            gateway.telemetry.record(&record);
            answered.client_request.span.iter().for_each(|span| span.end(&record, &[]));
            retelling::keep_story(
                gateway,
                &answered.client_request,
                &record,
                answered.detail.as_deref(),
                None,
            );
        }
        Received::Forwarded(forwarding) => forwarding.drive(|exchange, env| {
            let outcome = exchange.finish(env);

            if let Some(record) = basics(&forwarding.client_request, session, outcome) {
                let agent = session.req_header().headers.get(USER_AGENT);
                retelling::check_cache(
                    gateway,
                    &forwarding.client_request,
                    agent,
                    exchange.exchange(),
                );
                record_forwarded(gateway, &forwarding.client_request, exchange, record, env.now);
            }
        }),
    }
}

/// `None` for a request that is not logged.
fn basics<'a>(
    client_request: &'a ClientRequest,
    session: &'a Session,
    outcome: Outcome,
) -> Option<RequestRecord<'a>> {
    let status = session.response_written().map(|header| header.status.as_u16());
    Some(RequestRecord {
        id: &client_request.request_id,
        client: client_request.address.map(|address| address.ip()),
        client_name: client_request.pass.identity.client.as_ref().map(|client| &*client.name),
        user: client_request.pass.identity.person.as_ref().map(|person| &*person.name),
        method: session.req_header().method.as_str(),
        path: session.req_header().uri.path(),
        route: client_request.route?,
        pool: client_request.settings.upstream.label(),
        status: status.filter(|&status| status != 100).unwrap_or(0),
        outcome,
        ..RequestRecord::default()
    })
}

/// It gets no story, which would push out those of inference.
fn record_plain(gateway: &Gateway, session: &Session, plain: &Plain, has_failed: bool) {
    let Some(basics) = basics(&plain.client_request, session, Outcome::Ok) else { return };
    let (backend, cause) = (plain.backend(), plain.problem.as_ref().map(Problem::cause));
    let record = RequestRecord {
        outcome: plain.outcome(basics.status, has_failed),
        backend: backend.map(|it| &*it.id),
        attempts: plain.attempts,
        total_ms: gateway.now() - plain.client_request.arrived,
        cause: cause.as_deref(),
        ..basics
    };
    gateway.telemetry.record(&record);
    backend.inspect(|it| it.tally(|totals| record.add_to(totals)));
}

fn record_forwarded(
    gateway: &Gateway,
    client_request: &ClientRequest,
    http: &HttpExchange,
    basics: RequestRecord<'_>,
    now: Instant,
) {
    let (query, report) = (http.exchange().query(), http.exchange().report());
    for attempt in &report.attempts {
        if let Some(reason) = attempt.retried_for {
            let backend = &attempt.backend.replica.backend.id;
            log::debug!("request {}: backend {backend} failed ({reason})", basics.id);
            gateway.telemetry.retry(backend, reason);
            attempt.backend.replica.backend.tally(|totals| totals.retried += 1);
        }
    }
    let (first, last) = (report.attempts.first(), report.attempts.last());
    let (stream, has_prompt) = (query.request.stream, query.request.work != Work::Opaque);
    let forecast = last.filter(|_| has_prompt).map(|attempt| attempt.backend.forecast);
    let cause = http.cause();
    let record = RequestRecord {
        model: http.inference().map(|_| &*query.pool.name),
        backend: last.map(|attempt| &*attempt.backend.replica.backend.id),
        attempts: report.attempts.len() as u32,
        resumes: report.resumes,
        is_batch: query.request.is_batch(),
        is_fallback: query.tried.is_fallback,
        bill: http.exchange().bill(),
        stream,
        queue_ms: report.queued,
        held_ms: report.held,
        first_token_ms: report.first_token.filter(|_| stream),
        total_ms: now - report.arrived,
        prompt_tokens: report.usage.prompt_tokens.map(Tokens::whole),
        cached_tokens: report.usage.cached_tokens.map(Tokens::whole),
        output_tokens: report.usage.output_tokens.map(Tokens::whole),
        predicted_ms: forecast
            .map(|forecast| if stream { forecast.first_token } else { forecast.total() }),
        affinity_hit: first.filter(|_| has_prompt).map(|attempt| attempt.backend.affinity_hit),
        cause: cause.as_deref(),
        ..basics
    };
    gateway.telemetry.record(&record);
    last.inspect(|attempt| attempt.backend.replica.backend.tally(|totals| record.add_to(totals)));
    retelling::keep_story(gateway, client_request, &record, None, Some(http.exchange()));
    if has_prompt && gateway.tap.is_open() {
        retelling::feed_recording(gateway, &record, http.exchange());
    }
    if let Some(span) = &client_request.span {
        let attempts = report.attempts.iter().map(|attempt| AttemptTrace {
            sent_at: gateway.system_time(attempt.sent_at),
            backend: &attempt.backend.replica.backend.id,
            engine: attempt.backend.engine.name(),
            model: attempt.backend.replica.model.as_deref(),
            failure: attempt.retried_for,
        });
        span.end(&record, &Vec::from_iter(attempts));
    }
}
