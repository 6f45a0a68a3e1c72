//! Bulletins on their way. A process writes each once, and the store and every other process of an
//! upgrade take it at their own pace.

use super::{EXPIRY, Local, Participant};
use crate::model::Instant;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BoardReader {
    Store,
    /// By its pid.
    Process(u32),
}

pub(crate) struct Board {
    pub(crate) member: Participant,
    pub(crate) has_store: bool,
    is_open: bool,
    /// Those of the last [`EXPIRY`], among which each process has told all its counts.
    pinned: Vec<Pinned>,
}

struct Pinned {
    at: Instant,
    bytes: Vec<u8>,
    had_by: Vec<BoardReader>,
}

impl Board {
    pub(crate) fn new(member: Participant) -> Self {
        Self { member, has_store: false, is_open: false, pinned: Vec::new() }
    }

    /// Call before each use.
    pub(crate) fn open(&mut self, local: Local<'_>) {
        self.pinned.retain(|it| local.now - it.at < EXPIRY);
        if !std::mem::replace(&mut self.is_open, true) {
            self.member.set_open(true, local);
        }
    }

    /// News costs each request a little. The drain marks keep their times, so that a process which
    /// was only silent cannot bring back an old one.
    pub(crate) fn close_if_unread(&mut self, local: Local<'_>) {
        if !self.has_store && self.member.others.is_empty() && std::mem::take(&mut self.is_open) {
            self.member.set_open(false, local);
            self.pinned.clear();
        }
    }

    /// Pins this round's bulletin, and gives all that `reader` has not had.
    pub(crate) fn news_for(
        &mut self,
        reader: BoardReader,
        local: Local<'_>,
        unix_ms: u64,
    ) -> Vec<Vec<u8>> {
        let own = self.member.compose(local, unix_ms);
        self.pinned.extend(own.map(|bytes| Pinned { at: local.now, bytes, had_by: Vec::new() }));
        let give = |it: &mut Pinned| {
            it.had_by.push(reader);
            it.bytes.clone()
        };
        self.pinned.iter_mut().filter(|it| !it.had_by.contains(&reader)).map(give).collect()
    }

    /// Processes that drain talk only to the newest, and hear of each other through it. Each tells
    /// the store itself.
    pub(crate) fn pass_on(&mut self, pid: u32, bytes: Vec<u8>, at: Instant) {
        let had_by = vec![BoardReader::Store, BoardReader::Process(pid)];
        self.pinned.push(Pinned { at, bytes, had_by });
    }
}
