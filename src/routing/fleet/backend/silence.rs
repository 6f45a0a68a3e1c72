//! The requests that a backend has been sent since it last showed any progress.
//!
//! An engine can hang while its health route stays green, and clients may give up long before a
//! timeout. Counting what it leaves unanswered bounds how many it can swallow.
//!
//! A silent backend gets work only if the others are full. It is hung if all its clients then
//! leave while others serve, if a request stays overdue, or if one times out there that another
//! backend could have served.

use crate::model::Instant;

/// One late request may just be long.
const UNANSWERED_WHEN_SILENT: u32 = 4;

pub(crate) struct Silence {
    unanswered: u32,
    /// When the first of them should have shown something.
    late_at: Instant,
}

impl Default for Silence {
    fn default() -> Self {
        Self { unanswered: 0, late_at: Instant::NEVER }
    }
}

impl Silence {
    pub(crate) fn sent(&mut self, late_at: Instant) {
        self.unanswered = self.unanswered.saturating_add(1);
        self.late_at = self.late_at.min(late_at);
    }

    /// Any token, reply or error ends it.
    pub(crate) fn end(&mut self) {
        *self = Self::default();
    }

    /// A client that left before its reply was due says nothing about the backend.
    pub(crate) fn left_early(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
        if self.unanswered == 0 {
            self.end();
        }
    }

    /// Since when it has been suspicious, if it is.
    pub(crate) fn since(&self, now: Instant) -> Option<Instant> {
        Some(self.late_at).filter(|&at| self.unanswered >= UNANSWERED_WHEN_SILENT && now > at)
    }
}
