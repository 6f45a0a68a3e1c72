//! Keeps the line in the gateway, and not in the engines.
//!
//! Engines serve first come, first served, so priorities and shares hold only among requests that
//! have not been sent. So batch work and named clients' work leave an engine only a short backlog.
//! Batch work also leaves it some slots and memory. While it has interactive work, it gets the next
//! batch prompt when it has all but finished the last, and none beyond the count at which more would
//! slow every reply and add little:
//!
//! ```text
//! work   = own prefill + output × decode × added load     what one more request costs the engine
//! steps  = output × decode                                what all requests in flight share
//! enough = USEFUL_SHARE / (1 − USEFUL_SHARE) × steps / work
//! ```
//!
//! The constants were tuned in virtual time, on `dio bench --teams`.

use super::input::PricingInput;
use crate::config::ClientId;
use crate::model::{Millis, Work};
use crate::routing::fleet::backend::Snapshot;

/// The prefill that may be left to do when the next prompt is sent: for batch work beside
/// interactive work; for batch work alone, behind which the first chat will wait; and otherwise
/// enough to keep an engine busy whose speed is only guessed.
const SHARED_BACKLOG: Millis = Millis(40.0);
const BACKLOG_OF_BATCH: Millis = Millis(300.0);
const USUAL_BACKLOG: Millis = Millis::seconds(2.0);
const FREE_SHARE_OF_SLOTS: f64 = 1.0 / 16.0;
const FREE_SHARE_OF_MEMORY: f64 = 0.05;
/// Of what the engine could do with any number of requests in flight.
const USEFUL_SHARE: f64 = 0.9;
/// An engine's slots show only once all are taken, and a chat must then wait for replies to end. So
/// batch work alone goes beyond this share only while they end this often.
const USEFUL_SHARE_UNPROVEN: f64 = 0.75;
const QUICK_TURNOVER: Millis = Millis(250.0);

/// Whether the request must wait for this backend. `own` is its prefill there.
pub(crate) fn must_wait(input: &PricingInput<'_>, snapshot: &Snapshot, own: Millis) -> bool {
    let (load, batch) = (&snapshot.load, snapshot.batch);
    let request = input.request;
    let is_named = request.sender.client != ClientId::UNNAMED && request.work != Work::Opaque;
    let is_exempt = if request.is_batch() { batch.is_owed } else { !is_named };
    if load.all_requests == 0 || is_exempt {
        return false;
    }
    let backlog = load.backlog_pace * load.backlog.max(batch.unstarted).min(batch.since_no_queue);
    if !request.is_batch() {
        return backlog > USUAL_BACKLOG;
    }
    let takes_last_slots = load.slots.is_some_and(|slots| {
        (slots.wanted + 1) as f64 > (1.0 - FREE_SHARE_OF_SLOTS) * slots.count as f64
    });
    // The requests in flight will grow by their replies.
    let replies = input.expected_output * (load.requests + 1) as f64;
    let takes_last_memory = snapshot.kv_capacity.is_some_and(|all| {
        input.memory_needed(snapshot) + replies > (1.0 - FREE_SHARE_OF_MEMORY) * all
    });
    let is_enough = |share| batch.requests as f64 >= enough(input, snapshot, own, share);
    let has_its_fill = match batch.is_shared {
        false => {
            let may_hit_unknown_limit = load.slots.is_none_or(|slots| slots.is_on_trust)
                && batch.since_last_end > QUICK_TURNOVER;
            backlog > BACKLOG_OF_BATCH
                || (may_hit_unknown_limit && is_enough(USEFUL_SHARE_UNPROVEN))
        }
        true => {
            (load.backlog_pace * load.backlog.max(batch.unstarted)).max(batch.hidden_backlog)
                > SHARED_BACKLOG
                || is_enough(USEFUL_SHARE)
        }
    };
    has_its_fill || takes_last_slots || takes_last_memory
}

fn enough(input: &PricingInput<'_>, snapshot: &Snapshot, own: Millis, share: f64) -> f64 {
    let steps = snapshot.speed.rates.decode * input.expected_output;
    let work = own + steps * snapshot.speed.context_cost.added_load(1, input.prompt);
    // An embedding has no steps to share, and is paced by its prefill alone.
    if steps <= Millis::ZERO { f64::INFINITY } else { share / (1.0 - share) * (steps / work) }
}
