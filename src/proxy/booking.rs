//! Hands what an exchange has found out to the database.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use futures_util::future::BoxFuture;

use super::client_request::ClientRequest;
use crate::clients::{Counts, Day, Payer, UNNAMED, UsageRow};
use crate::exchange::{Env, Fact, HttpExchange, StoredThing};
use crate::gateway::{Gateway, until_saved};

/// Adds to `commits` what must end before the client may have any more of its reply.
pub(super) fn keep_facts(
    gateway: &Arc<Gateway>,
    client_request: &ClientRequest,
    http: &mut HttpExchange,
    env: &Env<'_>,
    commits: &mut Vec<BoxFuture<'static, ()>>,
) {
    // No other open request has its caller at this address.
    let (request, mut owners) = (std::ptr::from_ref(client_request).addr(), Vec::new());
    while let Some(fact) = http.next_fact(env) {
        let row = |counts| {
            let (pool, inference) = (&http.exchange().query().pool, http.inference());
            let model = if inference.is_some() || pool.is_listed {
                pool.name.clone()
            } else {
                Arc::default()
            };
            row(
                gateway,
                client_request,
                model,
                inference.and_then(|it| it.scan.user.as_deref()),
                counts,
            )
        };
        match fact {
            Fact::Owned(owner) => owners.push(owner),
            Fact::Indebted(debt) => commits.push(Box::pin(until_saved(debt))),
            Fact::Running(counts) => gateway.facts.note_running(request, row(counts)),
            Fact::Used(counts) => {
                gateway.facts.book_ended(request, shown(gateway, client_request, row(counts)))
            }
            Fact::Uploaded(StoredThing { key, holder }, input) => {
                gateway.clients.batch_inputs.set(key, holder, input.map(|it| *it))
            }
            Fact::Owed(StoredThing { key, holder }, estimate) => {
                gateway.facts.open_bill(key, holder, shown(gateway, client_request, row(estimate)));
            }
            Fact::Reported(place, counts) => settle(gateway, client_request, place, counts),
            Fact::Moved(StoredThing { key, holder }, to) => {
                gateway.facts.move_bill(key, to, holder)
            }
        }
    }
    if !owners.is_empty() {
        commits.push(Box::pin(gateway.record_owners(owners)));
    }
}

/// For a request that names no model.
pub(super) fn book(gateway: &Gateway, client_request: &ClientRequest, counts: Counts) {
    gateway.book(shown(
        gateway,
        client_request,
        row(gateway, client_request, Arc::default(), None, counts),
    ));
}

/// The row, which the metrics are given too.
fn shown(gateway: &Gateway, client_request: &ClientRequest, row: UsageRow) -> UsageRow {
    if !client_request.settings.clients.is_empty() {
        gateway.telemetry.by_client.add(&row);
    }
    row
}

/// `label` is the request's own `user`.
fn row(
    gateway: &Gateway,
    client_request: &ClientRequest,
    model: Arc<str>,
    label: Option<&str>,
    counts: Counts,
) -> UsageRow {
    static NO_NAME: LazyLock<Arc<str>> = LazyLock::new(|| UNNAMED.into());
    let (who, day) = (&client_request.pass.identity, Day::of(SystemTime::now()));
    let client = who.client.as_ref().map_or(&*NO_NAME, |client| &client.name).clone();
    let labelled = || label.map(|it| gateway.clients.labels.label(&client, it, day));
    let user = who.person.as_ref().map(|it| it.name.clone()).or_else(labelled).unwrap_or_default();
    let counts = counts.priced(client_request.settings.prices.of(&model));
    UsageRow { day, client, user, model, counts }
}

/// The limits have had the estimate, and now get what the work took beyond it.
fn settle(
    gateway: &Arc<Gateway>,
    client_request: &ClientRequest,
    StoredThing { key, holder }: StoredThing,
    counts: Counts,
) {
    let settled =
        gateway.facts.settle_bill(key, holder, counts, client_request.settings.prices.clone());
    let (gateway, who) = (gateway.clone(), client_request.pass.identity.clone());
    tokio::spawn(async move {
        let Some(more) = settled.await else { return };
        for account in who.accounts() {
            gateway.clients.limits.add_late(account, more.tokens(), gateway.now());
            let purse = gateway.purse(Payer::Client(account));
            purse.inspect(|it| gateway.clients.quotas.add_late(it, more.tokens(), more.cost_nanos));
        }
    });
}
