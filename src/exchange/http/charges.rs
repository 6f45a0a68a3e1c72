//! What one exchange holds in memory, counted in the gateway's budget.

use bytes::Bytes;

use crate::memory::{Charge, KeptBody};
use crate::model::{Instant, Millis};

/// A backend that cannot take a request mostly says so at once, so the body is kept this long after
/// it is sent, however short memory is.
const KEPT_AFTER_SENDING: Millis = Millis::seconds(1.0);
/// A stream's bytes are counted in steps of this size, so that few events touch the shared count.
const STREAM_STEP: usize = 4 << 10;

pub(super) struct MemoryCharges {
    body: KeptBody,
    /// When the body may start to give way to others.
    droppable_at: Instant,
    /// For the text that a resume needs, and for events that are withheld.
    stream: Charge,
    cap: usize,
}

impl MemoryCharges {
    pub(super) fn new(body: KeptBody, cap: usize) -> Self {
        Self { stream: body.budget().empty_charge(), body, droppable_at: Instant::NEVER, cap }
    }

    /// `None` once it was dropped to make room.
    pub(super) fn body(&self) -> Option<Bytes> {
        self.body.get()
    }

    pub(super) fn on_body_sent(&mut self, now: Instant) {
        if self.body.is_worth_dropping() {
            self.droppable_at = now + KEPT_AFTER_SENDING;
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.droppable_at
    }

    pub(super) fn on_time(&mut self, now: Instant) {
        if now >= self.droppable_at {
            self.allow_dropping_body();
        }
    }

    pub(super) fn allow_dropping_body(&mut self) {
        self.droppable_at = Instant::NEVER;
        self.body.allow_dropping();
    }

    pub(super) fn charge_for(&self, length: Option<usize>) -> Charge {
        self.body.budget().charge_for(length)
    }

    /// Counts what a backend is sent for as long as it lives, unless that is the client's own bytes.
    pub(super) fn count_if_copy(&self, sent: Bytes, mut room: Charge) -> Bytes {
        if sent.is_empty() || self.body().is_some_and(|body| body.as_ptr() == sent.as_ptr()) {
            return sent;
        }
        room.set(sent.len(), self.cap);
        room.attach(sent)
    }

    /// Counts what the stream now holds. Returns false if it has grown beyond the budget.
    pub(super) fn count_stream(&mut self, bytes: usize) -> bool {
        self.stream.set(bytes - bytes % STREAM_STEP, self.cap)
    }
}
