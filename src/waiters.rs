//! Requests that wait for one cause to end, such as a full memory budget.
//!
//! When it may have, they look one after the other, the oldest first. One that must wait on lets the
//! next look, since that may hold just what it waits for.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// In the order in which they came. Nothing is taken under its lock.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<BTreeMap<u64, Arc<Notify>>>);

/// Dropping it leaves the line.
struct WaitingPlace<'a> {
    line: &'a Waiters,
    number: u64,
    call: Arc<Notify>,
    /// It was called, and has yet to call the next.
    has_turn: bool,
}

impl Waiters {
    pub(crate) fn wake(&self) {
        self.call_from(0);
    }

    /// Returns false if it was not over in time.
    pub(crate) async fn until(&self, longest: Duration, mut is_over: impl FnMut() -> bool) -> bool {
        let began = Instant::now();
        let look = || match longest.checked_sub(began.elapsed()) {
            _ if is_over() => Break(true),
            Some(left) => Continue(left),
            None => Break(false),
        };
        self.wait(look).await
    }

    /// Looks at once, and then in its turn, or after the time that the last look gave.
    pub(crate) async fn wait<T>(&self, mut look: impl FnMut() -> ControlFlow<T, Duration>) -> T {
        let mut place = self.join();
        loop {
            let longest = match look() {
                Break(result) => return result,
                Continue(longest) => longest,
            };
            place.call_next();
            place.has_turn = timeout(longest, place.call.notified()).await.is_ok();
        }
    }

    fn join(&self) -> WaitingPlace<'_> {
        let mut all = self.0.lock();
        let number = all.last_key_value().map_or(0, |(last, _)| last + 1);
        WaitingPlace {
            line: self,
            number,
            call: all.entry(number).or_default().clone(),
            has_turn: false,
        }
    }

    fn call_from(&self, number: u64) {
        if let Some((_, call)) = self.0.lock().range(number..).next() {
            call.notify_one();
        }
    }
}

impl WaitingPlace<'_> {
    fn call_next(&mut self) {
        if std::mem::take(&mut self.has_turn) {
            self.line.call_from(self.number + 1);
        }
    }
}

impl Drop for WaitingPlace<'_> {
    fn drop(&mut self) {
        self.line.0.lock().remove(&self.number);
        self.has_turn |= self.call.notified().now_or_never().is_some();
        self.call_next();
    }
}

/// Polls each that waits, the newest first, until none can go on. Returns the indices that ended.
#[cfg(test)]
pub(crate) fn ended<F: Future + Unpin>(waiting: &mut [Option<F>]) -> Vec<usize> {
    let mut ended = Vec::new();
    for index in (0..waiting.len()).rev().cycle().take(waiting.len().pow(2)) {
        ended.extend(waiting[index].take_if(|it| it.now_or_never().is_some()).map(|_| index));
    }
    ended
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn the_oldest_that_fits_goes_first_and_one_that_leaves_passes_its_turn_on() {
        let (line, free) = (Waiters::default(), &Cell::new(0_u32));
        let mut waiting = [1, 9, 2, 2, 1].map(|needed| {
            let take = move || free.get().checked_sub(needed).map(|left| free.set(left)).is_some();
            let mut wait = Box::pin(line.until(Duration::from_secs(600), take));
            assert_eq!((&mut wait).now_or_never(), None);
            Some(wait)
        });
        free.set(3);
        assert!(ended(&mut waiting).is_empty());
        line.wake();
        waiting[0] = None;
        assert_eq!(ended(&mut waiting), [2, 4]);
        drop(waiting);
        assert!(line.0.lock().is_empty());
    }

    #[tokio::test]
    async fn a_wait_ends_at_its_deadline() {
        assert!(!Waiters::default().until(Duration::from_millis(5), || false).await);
    }
}
