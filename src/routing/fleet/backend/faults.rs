//! What a backend is told about the attempts that failed on it. Whose fault each was is decided in
//! `exchange`.

use super::{Backend, Fitness};
use crate::model::{Instant, Millis};

/// A backend that produced tokens this recently is not hung, whatever one request found.
const JUST_PROGRESSED: Millis = Millis::seconds(1.0);

impl Backend {
    /// It answered that it has no room.
    pub(crate) fn note_busy(&self, now: Instant) {
        self.lock().health.refused(now);
    }

    /// It failed a request, and it is not yet known whose fault that is.
    pub(crate) fn note_failure(&self, fingerprint: Option<u64>, now: Instant) {
        self.lock().health.record.note_failure(fingerprint, now);
    }

    /// A client did not get its reply from it, and the request was not shown to be at fault.
    pub(crate) fn note_loss(&self, fingerprint: Option<u64>, now: Instant) {
        self.lock().health.losses.lost(fingerprint, now);
    }

    /// Whether it has failed a request since it last served one, or lost a reply lately.
    pub(crate) fn has_failed_lately(&self) -> bool {
        let health = &self.lock().health;
        health.record.has_failed() || health.losses.include_a_recent_one()
    }

    pub(crate) fn has_failed_varied_requests(&self) -> bool {
        self.lock().health.record.has_failed_varied_requests()
    }

    /// The failure at `failed_at` was its fault. `max_fails` in a row take it out.
    pub(crate) fn blame(&self, condition: Fitness, cause: &str, failed_at: Instant, now: Instant) {
        let mut state = self.lock();
        let max_fails = state.spec().max_fails;
        let Some(in_a_row) = state.health.record.blame(failed_at) else { return };
        if max_fails > 0 && (in_a_row >= max_fails || state.health.is_out()) {
            state.take_out(
                condition,
                format!("{in_a_row} failures in a row, the last: {cause}"),
                now,
            );
        }
    }

    /// It said nothing to a request in all the time that it had.
    pub(crate) fn blame_silence(&self, cause: String, now: Instant) {
        let mut state = self.lock();
        if now - state.health.progress_at() > JUST_PROGRESSED {
            state.take_out(Fitness::Hung, cause, now);
        }
    }

    /// Whether it should be probed at once, and not at the usual interval.
    pub(crate) fn is_in_doubt(&self, now: Instant) -> bool {
        let health = &self.lock().health;
        !health.condition(now).can_serve() || health.record.has_just_failed(now)
    }

    pub(crate) fn is_paid(&self) -> bool {
        self.lock().is_paid()
    }
}
