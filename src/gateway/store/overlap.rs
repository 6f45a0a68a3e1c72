//! The processes of an upgrade are gateways to each other, with the control socket for a store.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use crate::cluster::{Board, BoardReader, Bulletins, Local, Overlap, Participant};
use crate::gateway::Gateway;

impl Gateway {
    /// The bulletins that the process `pid` has not had.
    pub(crate) fn news_for(&self, pid: u32) -> Bulletins {
        let unix_ms = self.unix_now();
        Bulletins(
            self.with_board(|board, local| {
                board.news_for(BoardReader::Process(pid), local, unix_ms)
            }),
        )
    }

    /// What an `older` process has sent is passed on to the others that drain.
    pub(crate) fn hear(&self, Bulletins(all): Bulletins, older: Option<u32>) {
        let unix_ms = self.unix_now();
        self.with_board(|board, local| {
            for bytes in all {
                match (board.member.read_direct(&bytes, local), older) {
                    (Ok(()), Some(pid)) => board.pass_on(pid, bytes, local.now),
                    (Ok(()), None) => {}
                    (Err(why), _) => log::debug!("from another process of this gateway, {why}"),
                }
            }
            board.member.heed_marks(local.router, unix_ms);
            board.member.let_time_pass(local, &mut Rng::new());
        });
    }

    pub(crate) fn overlap(&self) -> Overlap {
        self.store.board.lock().as_ref().map(|board| board.member.overlap()).unwrap_or_default()
    }

    /// Forgets those that have fallen silent, and writes no more news once nobody reads it.
    pub(crate) fn forget_the_silent(&self) {
        let (mut board, local) = (self.store.board.lock(), self.local());
        let Some(board) = &mut *board else { return };
        board.member.let_time_pass(local, &mut Rng::new());
        if !self.handing_over.load(Relaxed) {
            board.close_if_unread(local);
        }
    }

    pub(super) fn with_board<T>(&self, act: impl FnOnce(&mut Board, Local<'_>) -> T) -> T {
        let (mut board, local) = (self.store.board.lock(), self.local());
        let lineage = self.store.lineage.load(Relaxed);
        let new =
            || Board::new(Participant::new(fastrand::u64(..), lineage, self.store.name(), local));
        let board = board.get_or_insert_with(new);
        board.open(local);
        act(board, local)
    }

    fn local(&self) -> Local<'_> {
        Local { router: &self.router, limits: &self.clients.limits, now: self.now() }
    }
}
