//! An ended request, as the journal and a recording want it.

use http::HeaderValue;

use http::Method;

use super::client_request::ClientRequest;
use crate::api::{Route, SPENT};
use crate::config::Priority;
use crate::exchange::Exchange;
use crate::gateway::Gateway;
use crate::journal::{Checked, StoryFacts};
use crate::model::{Instant, Tokens, Work};
use crate::routing::CacheCheck;
use crate::telemetry::RequestRecord;
use crate::trace::Ended;

/// `exchange` is `None` for a request that the gateway answered itself.
pub(super) fn keep_story(
    gateway: &Gateway,
    client_request: &ClientRequest,
    record: &RequestRecord<'_>,
    detail: Option<&str>,
    exchange: Option<&Exchange>,
) {
    let is_batch_client = client_request
        .pass
        .identity
        .client
        .as_ref()
        .is_some_and(|it| it.priority == Priority::Batch);
    let mut facts = StoryFacts {
        is_fallback: record.is_fallback,
        is_batch: record.is_batch || is_batch_client,
        is_rightly_refused: matches!(record.status, 400..500)
            && (is_stray(record) || (exchange.is_none() && record.cause == Some(SPENT))),
        queued: record.queue_ms,
        held: record.held_ms,
        resumes: record.resumes,
        first_token: record.first_token_ms,
        total: record.total_ms,
        bill: record.bill,
        cached_tokens: record.cached_tokens,
        status: record.status,
        outcome: record.outcome,
        cause: detail.or(record.cause).map(Into::into),
        ..basics(client_request)
    };
    if let Some(exchange) = exchange {
        facts.model = record.model.map(|_| exchange.query().pool.name.clone());
        facts.add_exchange(exchange, exchange.report().arrived + record.total_ms);
    }
    gateway.journal.ended(facts);
}

/// It asks for no model's work, as a scanner's requests do not.
fn is_stray(record: &RequestRecord<'_>) -> bool {
    let is_known = matches!(
        Route::of(&Method::POST, record.path),
        Route::Inference(_) | Route::OtherInference
    );
    record.method != "POST" || !(is_known || record.path.contains("/v1/"))
}

/// Of a request that has not ended.
pub(super) fn so_far(
    client_request: &ClientRequest,
    exchange: &Exchange,
    now: Instant,
) -> StoryFacts {
    let (query, report) = (exchange.query(), exchange.report());
    let mut facts = StoryFacts {
        model: Some(query.pool.name.clone()),
        is_fallback: query.tried.is_fallback,
        is_batch: query.request.is_batch(),
        queued: report.queued,
        held: report.held,
        total: now - report.arrived,
        ..basics(client_request)
    };
    facts.add_exchange(exchange, now);
    facts
}

fn basics(client_request: &ClientRequest) -> StoryFacts {
    let (who, upstream) = (&client_request.pass.identity, &client_request.settings.upstream);
    StoryFacts {
        id: client_request.request_id.clone(),
        arrived: client_request.arrived_unix_ms as u64,
        route: client_request.route.unwrap_or_default(),
        pool: upstream.label().map(|_| upstream.name.clone()),
        client: who.client.as_ref().map(|client| client.name.clone()),
        user: who.person.as_ref().map(|person| person.name.clone()),
        ..StoryFacts::default()
    }
}

pub(super) fn check_cache(
    gateway: &Gateway,
    client_request: &ClientRequest,
    user_agent: Option<&HeaderValue>,
    exchange: &Exchange,
) {
    let (query, report) = (exchange.query(), exchange.report());
    let last = report.attempts.last().filter(|_| report.cache_check != CacheCheck::Ordinary);
    let Some(attempt) = last else { return };
    let request = Checked {
        client: client_request.pass.identity.client.as_ref().map(|client| &client.name),
        user_agent: user_agent.map_or(&[], HeaderValue::as_bytes),
        model: &query.pool.name,
        backend: &attempt.backend.replica.backend.id,
        layout: &query.request.prompt.layout,
        check: report.cache_check,
    };
    gateway.journal.cache_checked(&request, gateway.unix_now());
}

pub(super) fn feed_recording(gateway: &Gateway, record: &RequestRecord<'_>, exchange: &Exchange) {
    let (pool, request) = (&exchange.query().pool, &exchange.query().request);
    let was_read = record.bill.prompt > 0;
    gateway.tap.add(&Ended {
        arrived: gateway.unix_ms(exchange.report().arrived),
        model: &pool.full_name(),
        client: record.client_name,
        backend: record.backend,
        outcome: record.outcome.name(),
        attempts: record.attempts,
        is_batch: record.is_batch,
        stream: request.stream,
        tools: request.tools,
        has_reply: request.work == Work::Generate,
        mid_conversation: request.prompt.mid_conversation,
        is_estimated: record.bill.is_estimated() || !was_read,
        session: request.session,
        max_tokens: request.max_tokens.map(Tokens::whole),
        prompt_tokens: match was_read {
            true => record.bill.prompt,
            false => pool.prompt_tokens(request).whole(),
        },
        cached_tokens: record.cached_tokens,
        output_tokens: record.bill.output,
        queued: record.queue_ms,
        first_token: record.first_token_ms,
        total: record.total_ms,
        bytes: request.prompt.bytes,
        blocks: (&request.prompt.blocks).into(),
    });
}
