//! Draining a backend or bringing it back, and waiting until that has taken effect.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::showing::{BackendReply, one};
use crate::admin::changes::{check_not_handed_over, unsaved};
use crate::admin::{Query, Rejection};
use crate::gateway::Gateway;

const LONGEST_WAIT_S: u64 = 600;
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) fn check_not_last(gateway: &Gateway, id: &str) -> Result<(), Rejection> {
    match gateway.router.served_only_by(id, gateway.now()).join(", ") {
        none if none.is_empty() => Ok(()),
        what => Err(Rejection::conflict(format!(
            "{id} is the last backend that serves {what}; --force, or force=true, takes it all the same"
        ))),
    }
}

pub(in crate::admin) async fn drain(
    gateway: &Gateway,
    id: &str,
    drained: bool,
    query: &Query<'_>,
) -> Result<BackendReply, Rejection> {
    let (is_forced, wait) = (query.flag("force")?, query.number::<u64>("wait")?);
    if wait.is_some_and(|seconds| seconds > LONGEST_WAIT_S) {
        return Err(Rejection::bad(format!("wait is at most {LONGEST_WAIT_S} seconds")));
    }
    one(gateway, id)?;
    if !drained {
        gateway.fleet.probe(id).await;
    }
    // Of two drains at once, the second must see the first.
    let turn = gateway.register.applying.lock().await;
    check_not_handed_over(gateway)?;
    if drained && !is_forced {
        check_not_last(gateway, id)?;
    }
    gateway.router.set_drained(id, drained);
    drop(turn);
    gateway.look_for_events(&gateway.measured_views());
    gateway.save_events();
    gateway.save_marks().await.map_err(unsaved)?;
    let until = wait.map(|seconds| Instant::now() + Duration::from_secs(seconds));
    loop {
        let backend = one(gateway, id)?;
        match (until, &backend.waits_for) {
            (Some(_), _) if backend.drained != drained => {
                return Err(Rejection::conflict(format!(
                    "somebody else changed the drain of {id} meanwhile"
                )));
            }
            (Some(until), Some(_)) if Instant::now() < until => sleep(LOOK_EVERY).await,
            (Some(_), Some(what)) => {
                return Err(Rejection::conflict(format!(
                    "it is done, but {id} still waits for {what}"
                )));
            }
            _ => return Ok(backend),
        }
    }
}
