//! The backend's side of an attempt: finding it, writing its request, and what its errors mean.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, SystemTime};

use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType, Result};
use pingora_proxy::Session;

use super::body::BodyRoom;
use super::forwarding::{Forwarding, aborted};
use super::limits;
use super::pingora::flush;
use crate::clients::Payer;
use crate::config::{Priority, Settings};
use crate::exchange::{Action, Failure, HttpExchange};
use crate::gateway::off_thread_if_large;
use crate::model::Millis;
use crate::routing::Backend;

/// Engines close idle connections after five seconds.
const POOLED_FOR: Duration = Duration::from_secs(3);
/// A reused connection that closes this soon, with no reply, was closed before the request came.
const STALE_WITHIN: Millis = Millis::seconds(1.0);

/// Asks the exchange for a backend, waiting in the queue if need be. An error means that the
/// exchange is over.
pub(super) async fn begin_attempt(
    forwarding: &Forwarding,
    session: &mut Session,
) -> Result<Box<HttpPeer>> {
    loop {
        if next_action(forwarding, session).await? == Action::Done {
            return Err(aborted());
        }
        match prepare(forwarding).await {
            Ok(peer) => return Ok(peer),
            Err(failure) => forwarding.drive(|exchange, env| exchange.on_failure(failure, env)),
        }
    }
}

async fn next_action(forwarding: &Forwarding, session: &mut Session) -> Result<Action> {
    let poll = |waker: &Waker| match forwarding.drive(|exchange, env| exchange.poll(env, waker)) {
        Action::Wait => Poll::Pending,
        action => Poll::Ready(action),
    };
    // What an earlier attempt left for the client must not wait for this one.
    if forwarding.has_writes() {
        flush(session).await?;
    }
    loop {
        let changed = forwarding.gateway.rights_changed.notified();
        forwarding.review(session);
        if let Poll::Ready(action) = poll(Waker::noop()) {
            return Ok(action);
        }
        tokio::select! {
            biased;
            () = changed => {}
            action = poll_fn(|context| poll(context.waker())) => return Ok(action),
            // The stand-in tells the exchange of a hang-up or a deadline.
            _ = session.read_body_or_idle(true) => {}
        }
    }
}

/// For a backend that has a quota.
async fn pay(forwarding: &Forwarding, backend: &Backend) -> Result<(), Failure> {
    let (expectation, price) = forwarding.with_exchange(|http| {
        let query = http.exchange().query();
        let price = query.settings.prices.of(&query.pool.name);
        (http.meter().expectation(), price)
    });
    let member = backend.member();
    let drawn =
        limits::draw(&forwarding.gateway, Payer::Backend(&member.spec), expectation, price).await;
    let drawn = drawn.inspect_err(|_| backend.uncount_request()).map_err(Failure::Unsendable)?;
    forwarding
        .with_exchange(|http| drawn.into_iter().for_each(|it| http.meter().draw_for_backend(it)));
    Ok(())
}

async fn prepare(forwarding: &Forwarding) -> Result<Box<HttpPeer>, Failure> {
    let (check, mut draft, backend, has_quota, is_fresh) = forwarding.with_exchange(|http| {
        let backend = http.exchange().backend().map(|backend| backend.replica.backend.clone());
        let has_quota = http.exchange().backend().is_some_and(|it| it.member.spec.quota.is_some());
        (
            http.wanted_check(),
            http.draft(),
            backend,
            has_quota,
            http.exchange().needs_fresh_connection(),
        )
    });
    if let Some(backend) = backend.as_ref().filter(|_| has_quota) {
        Box::pin(pay(forwarding, backend)).await?;
    }
    // The request waits for the answer, so that all of a conversation's turns are written alike.
    if let Some((check, backend)) = check.zip(backend.as_ref())
        && let Some(hoists) = Box::pin(forwarding.gateway.fleet.hoists(&backend.id, &check)).await
    {
        draft = forwarding.drive(|http, _| {
            http.on_checked(hoists);
            http.draft()
        });
    }
    let draft =
        draft.ok_or_else(|| Failure::Shortage("its body was dropped to free memory".into()))?;
    let peer = backend.and_then(|it| forwarding.gateway.fleet.peer(&it));
    let (mut peer, host) = peer.ok_or_else(|| Failure::Unreachable("it has no address".into()))?;
    let room = BodyRoom::new(
        &forwarding.gateway.memory,
        &forwarding.client_request.settings,
        Priority::Interactive,
    );
    let charge = room.for_copy(draft.size()).await.map_err(Failure::Unsendable)?;
    let outgoing = off_thread_if_large(draft.size(), move || draft.write(SystemTime::now())).await;
    let outgoing = outgoing.map_err(Failure::Unsendable)?;
    forwarding.on_sending(outgoing, charge, host);

    limit_connecting(&mut peer, &forwarding.client_request.settings);
    (peer.options.read_timeout, peer.options.write_timeout) = (None, None);
    if is_fresh {
        peer.group_key = fastrand::u64(..);
        peer.options.idle_timeout = Some(Duration::from_millis(1));
    }
    Ok(peer)
}

pub(super) fn limit_connecting(HttpPeer { options, .. }: &mut HttpPeer, pool: &Settings) {
    options.connection_timeout = Some(pool.connect_timeout);
    // With the TLS handshake.
    options.total_connection_timeout = Some(pool.connect_timeout * 2);
    options.idle_timeout = Some(POOLED_FOR);
}

/// Returns whether there may be another attempt.
pub(super) fn failed_to_connect(forwarding: &Forwarding, error: &Error) -> bool {
    fail(forwarding, |_, _| why_unconnected(error))
}

pub(super) fn why_unconnected(error: &Error) -> Failure {
    let cause = error.root_cause().to_string();
    match error.etype() {
        ErrorType::SocketError | ErrorType::BindError | ErrorType::InternalError => {
            Failure::Shortage(cause)
        }
        ErrorType::ConnectRefused => Failure::Unreachable("connection refused".into()),
        ErrorType::ConnectTimedout => Failure::Unreachable("connecting timed out".into()),
        kind => Failure::Unreachable(format!("{}: {}", kind.as_str(), cause.trim())),
    }
}

/// An attempt ended early, perhaps at the exchange's own word. Returns whether there may be another.
pub(super) fn broke(forwarding: &Forwarding, error: &Error, reused: bool) -> bool {
    let was_never_sent = *error.esource() != ErrorSource::Upstream && forwarding.has_unsent_body();
    let kind = error.etype();
    let is_closed =
        matches!(kind, ErrorType::ConnectionClosed | ErrorType::ReadError | ErrorType::WriteError);
    fail(forwarding, |exchange, age| {
        if was_never_sent {
            Failure::Unsendable(crate::api::Problem::invalid(format!(
                "the request cannot be forwarded ({})",
                kind.as_str()
            )))
        } else if !is_closed {
            Failure::Broken(format!("its reply is not valid HTTP ({})", kind.as_str()))
        } else if reused && exchange.awaits_head() && age < STALE_WITHIN {
            Failure::StaleConnection
        } else {
            Failure::Broken("the connection closed before the reply was complete".into())
        }
    })
}

/// `diagnose` gets the attempt's age. It is not called if the exchange has ended the attempt itself.
fn fail(forwarding: &Forwarding, diagnose: impl FnOnce(&HttpExchange, Millis) -> Failure) -> bool {
    forwarding.drive(|http, env| {
        if let Some(attempt) =
            http.exchange().backend().and(http.exchange().report().attempts.last())
        {
            let failure = diagnose(http, env.now - attempt.sent_at);
            http.on_failure(failure, env);
        }
        http.exchange().end().is_none()
    })
}
