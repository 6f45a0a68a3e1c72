//! How much extra work retries may give the fleet, so that they cannot turn a fault into overload.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::model::{Instant, Millis};

/// Retries that each request earns, and that time earns when traffic is low. Both are the defaults
/// of Linkerd's retry budget.
const PER_REQUEST: f64 = 0.2;
const PER_SECOND: f64 = 10.0;
/// Enough for every stream of a large engine that dies.
const MOST_SAVED: f64 = 1000.0;
/// Comparing stops here, so that a flood of bad requests leaves this much for a death.
const KEPT_FOR_RECOVERY: f64 = MOST_SAVED / 2.0;
/// Beyond the budget, what a death has cut off goes out one by one, this far apart.
const BETWEEN_TURNS: Millis = Millis(5.0);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To get a reply that a backend failed to give.
    Recovery,
    /// To find out whether a refusal was the request's fault.
    Comparison,
}

pub(crate) struct RetryBudget {
    /// Since `saved` was last brought up to date.
    requests: AtomicU64,
    saved: Mutex<(f64, Instant)>,
    last_turn: Mutex<Instant>,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self {
            requests: AtomicU64::new(0),
            saved: Mutex::new((MOST_SAVED, Instant::START)),
            last_turn: Mutex::new(Instant::START),
        }
    }
}

impl RetryBudget {
    pub(crate) fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    /// Returns whether one retry could be paid for.
    pub(crate) fn spend(&self, purpose: Purpose, now: Instant) -> bool {
        let (saved, at) = &mut *self.saved.lock();
        let by_time = (now - *at).as_seconds().max(0.0) * PER_SECOND;
        let by_requests = self.requests.swap(0, Relaxed) as f64 * PER_REQUEST;
        (*saved, *at) = ((*saved + by_time + by_requests).min(MOST_SAVED), now.max(*at));
        let reserve = if purpose == Purpose::Comparison { KEPT_FOR_RECOVERY } else { 0.0 };
        let is_affordable = *saved >= reserve + 1.0;
        if is_affordable {
            *saved -= 1.0;
        }
        is_affordable
    }

    /// When work that was lost with its engine may be sent again. It only takes the place of what
    /// was running, so a spent budget delays it. `None` if that would be for over `longest`.
    pub(crate) fn take_turn(&self, longest: Millis, now: Instant) -> Option<Instant> {
        if self.spend(Purpose::Recovery, now) {
            return Some(now);
        }
        let mut last_turn = self.last_turn.lock();
        *last_turn =
            Some(now.max(*last_turn) + BETWEEN_TURNS).filter(|&turn| turn - now <= longest)?;
        Some(*last_turn)
    }

    /// A retry turned out to be no extra work, as the first backend had done none.
    pub(crate) fn refund(&self) {
        self.saved.lock().0 += 1.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_the_budget_turns_are_spread_out_up_to_the_longest_wait() {
        let (budget, now) = (RetryBudget::default(), Instant::START);
        let turns = std::iter::from_fn(|| budget.take_turn(Millis(100.0), now));
        let waits = Vec::from_iter(turns.map(|turn| (turn - now).0));
        assert_eq!((waits.len(), &waits[999..1002]), (1020, &[0.0, 5.0, 10.0][..]));
    }

    #[test]
    fn retries_run_out_and_are_earned_again_and_comparing_leaves_half() {
        let budget = RetryBudget::default();
        let spent = |purpose, ms| {
            (0..5000).take_while(|_| budget.spend(purpose, Instant::START + Millis(ms))).count()
        };
        assert_eq!([spent(Purpose::Comparison, 0.0), spent(Purpose::Recovery, 0.0)], [500, 500]);
        assert_eq!([spent(Purpose::Recovery, 0.0), spent(Purpose::Recovery, 1000.0)], [0, 10]);
        (0..100).for_each(|_| budget.count_request());
        assert_eq!(spent(Purpose::Recovery, 1000.0), 20);
    }
}
