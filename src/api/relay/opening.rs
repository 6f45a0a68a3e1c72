//! The events with which a client saw a reply begin, from which an encoder can take it up.
//!
//! Only a reply's first part can have a seam.

use crate::api::events::{Boundary, Reading};
use crate::api::frames::{Framer, Framing};

/// A response repeats its request's tools and instructions, which are far smaller.
const MOST_BYTES: usize = 2 << 20;

pub(super) struct Opening {
    /// Whether the API opens and closes each part with events of its own.
    has_blocks: bool,
    /// Up to the first that had output.
    events: Vec<u8>,
    is_part_open: bool,
    is_whole: bool,
}

impl Opening {
    pub(super) fn new(has_blocks: bool) -> Self {
        Self { has_blocks, events: Vec::new(), is_part_open: false, is_whole: false }
    }

    /// Returns false if the events close the first part, or begin another.
    pub(super) fn follow(&mut self, reading: &Reading<'_>, events: &[u8]) -> bool {
        let has_output = reading.output_bytes > 0;
        let is_in_first_part = match reading.boundary.filter(|_| self.has_blocks) {
            Some(Boundary::Opens) => !std::mem::replace(&mut self.is_part_open, true),
            Some(Boundary::Closes) => false,
            None => !self.has_blocks || self.is_part_open || !has_output,
        };
        if !self.is_whole && is_in_first_part && (self.has_blocks || has_output) {
            if self.events.len() + events.len() > MOST_BYTES {
                return false;
            }
            self.events.extend_from_slice(events);
            self.is_whole = has_output;
        }
        is_in_first_part
    }

    pub(super) fn forget(&mut self) {
        self.events = Vec::new();
    }

    pub(super) fn size(&self) -> usize {
        self.events.len()
    }

    pub(super) fn payloads(&self, framing: Framing) -> Vec<Vec<u8>> {
        let mut payloads = Vec::new();
        // They are whole events, so none is left over to grow too long.
        let _ = Framer::new(framing)
            .push(&self.events, |event| payloads.extend(framing.payload(event).map(Vec::from)));
        payloads
    }
}
