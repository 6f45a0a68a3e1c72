//! An ended request, as the journal and a recording want it.

use http::HeaderValue;

use super::caller::Caller;
use crate::exchange::Exchange;
use crate::gateway::Gateway;
use crate::journal::{Attempt, Checked, Facts};
use crate::model::{Tokens, Work};
use crate::routing::CacheCheck;
use crate::telemetry::RequestRecord;
use crate::trace::Ended;

/// `exchange` is `None` for a request that the gateway answered itself.
pub(super) fn keep_story(
    gateway: &Gateway,
    caller: &Caller,
    record: &RequestRecord<'_>,
    exchange: Option<&Exchange>,
) {
    let mut facts = Facts {
        id: caller.request_id.clone(),
        arrived: gateway.unix_ms(caller.arrived) as u64,
        route: record.route,
        pool: record.pool.map(|_| caller.settings.upstream.name.clone()),
        client: caller.pass.client.as_ref().map(|client| client.name.clone()),
        is_fallback: record.is_fallback,
        is_batch: record.is_batch,
        queued: record.queue_ms,
        held: record.held_ms,
        resumes: record.resumes,
        first_token: record.first_token_ms,
        total: record.total_ms,
        bill: record.bill,
        cached_tokens: record.cached_tokens,
        status: record.status,
        outcome: record.outcome,
        cause: record.cause.map(Into::into),
        ..Facts::default()
    };
    if let Some(exchange) = exchange {
        let report = exchange.report();
        facts.model = record.model.map(|_| exchange.inquiry().pool.name.clone());
        facts.awaited_wake = report.awaited_wake;
        facts.is_over_budget = report.is_over_budget(report.arrived + record.total_ms);
        facts.attempts.extend(report.attempts.iter().map(|attempt| Attempt {
            backend: attempt.backend.replica.backend.id.clone(),
            sent: attempt.sent_at - report.arrived,
            decision: attempt.backend.decision.clone(),
            failure: attempt.failure.clone().map(|(at, why)| (at - report.arrived, why)),
        }));
    }
    gateway.journal.ended(facts);
}

pub(super) fn check_cache(
    gateway: &Gateway,
    caller: &Caller,
    user_agent: Option<&HeaderValue>,
    exchange: &Exchange,
) {
    let (inquiry, report) = (exchange.inquiry(), exchange.report());
    let last = report.attempts.last().filter(|_| report.cache_check != CacheCheck::Ordinary);
    let Some(attempt) = last else { return };
    let request = Checked {
        client: caller.pass.client.as_ref().map(|client| &client.name),
        user_agent: user_agent.map_or(&[], HeaderValue::as_bytes),
        model: &inquiry.pool.name,
        backend: &attempt.backend.replica.backend.id,
        layout: &inquiry.request.prompt.layout,
        check: report.cache_check,
    };
    gateway.journal.cache_checked(&request, gateway.unix_now());
}

pub(super) fn feed_recording(gateway: &Gateway, record: &RequestRecord<'_>, exchange: &Exchange) {
    let (pool, request) = (&exchange.inquiry().pool, &exchange.inquiry().request);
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
