//! Hands what an exchange has found out to the database.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use futures_util::future::BoxFuture;

use super::caller::Caller;
use crate::clients::{Counts, Day, UNNAMED, UsageRow};
use crate::exchange::{Env, Fact, HttpExchange, Place};
use crate::gateway::Gateway;

/// Gives what must end before the client may have any more of its reply.
pub(super) fn keep_facts(
    gateway: &Arc<Gateway>,
    caller: &Caller,
    http: &mut HttpExchange,
    env: &Env<'_>,
) -> Option<BoxFuture<'static, ()>> {
    // No other open request has its caller at this address.
    let (request, mut owners) = (std::ptr::from_ref(caller).addr(), Vec::new());
    while let Some(fact) = http.next_fact(env) {
        let model = || {
            let pool = &http.exchange().inquiry().pool;
            let has_model = http.inference().is_some() || pool.is_listed;
            if has_model { pool.name.clone() } else { Arc::default() }
        };
        match fact {
            Fact::Owned(owner) => owners.push(owner),
            Fact::Running(counts) => {
                gateway.facts.note_running(request, row(caller, model(), counts))
            }
            Fact::Used(counts) => {
                gateway.facts.book_ended(request, shown(gateway, caller, model(), counts))
            }
            Fact::Uploaded(Place { key, holder }, input) => {
                gateway.clients.batch_inputs.set(key, holder, input.map(|it| *it))
            }
            Fact::Owed(Place { key, holder }, estimate) => {
                gateway.facts.open_bill(key, holder, shown(gateway, caller, model(), estimate));
            }
            Fact::Reported(place, counts) => settle(gateway, caller, place, counts),
            Fact::Moved(Place { key, holder }, to) => gateway.facts.move_bill(key, to, holder),
        }
    }
    (!owners.is_empty()).then(|| Box::pin(gateway.record_owners(owners)) as _)
}

pub(super) fn book(gateway: &Gateway, caller: &Caller, model: Arc<str>, counts: Counts) {
    gateway.book(shown(gateway, caller, model, counts));
}

/// The row, which the metrics are given too.
fn shown(gateway: &Gateway, caller: &Caller, model: Arc<str>, counts: Counts) -> UsageRow {
    let row = row(caller, model, counts);
    if !caller.settings.clients.is_empty() {
        gateway.telemetry.by_client.add(&row);
    }
    row
}

fn row(caller: &Caller, model: Arc<str>, counts: Counts) -> UsageRow {
    static NO_NAME: LazyLock<Arc<str>> = LazyLock::new(|| UNNAMED.into());
    let client = caller.pass.client.as_ref().map_or(&*NO_NAME, |client| &client.name).clone();
    UsageRow { day: Day::of(SystemTime::now()), client, model, counts }
}

/// The limit has had the estimate, and now gets what the work took beyond it.
fn settle(gateway: &Arc<Gateway>, caller: &Caller, Place { key, holder }: Place, counts: Counts) {
    let (settled, gateway) = (gateway.facts.settle_bill(key, holder, counts), gateway.clone());
    let client = caller.pass.client.clone();
    tokio::spawn(async move {
        let tokens = |it: Counts| it.prompt_tokens.saturating_add(it.output_tokens);
        if let Some((estimate, client)) = settled.await.zip(client) {
            let more = tokens(counts).saturating_sub(tokens(estimate));
            gateway.clients.limits.add_late(&client, more, gateway.now());
        }
    });
}
