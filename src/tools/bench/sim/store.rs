//! The store between simulated gateways: one log, which each reads in its own rounds.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::clients::Limits;
use crate::cluster::{Local, Participant};
use crate::model::{Instant, Millis};
use crate::routing::Router;

pub(super) struct Store {
    /// From a gateway's call to the moment when others can read it.
    delay: Millis,
    gateways: Vec<StoreUser>,
    /// Those that some gateway has yet to read, after `dropped` that all have.
    log: VecDeque<(Instant, Vec<u8>)>,
    dropped: usize,
    pub(super) written_bytes: usize,
}

struct StoreUser {
    member: Participant,
    limits: Limits,
    /// The bulletins that it has read.
    read: usize,
}

impl Store {
    pub(super) fn new(routers: &[Router], delay: Millis) -> Self {
        let gateway = |(router, id): (&Router, u64)| {
            let limits = Limits::default();
            let local = Local { router, limits: &limits, now: Instant::START };
            StoreUser { member: Participant::new(id, id, String::new(), local), limits, read: 0 }
        };
        let gateways = routers.iter().zip(0..).map(gateway).collect();
        Self { delay, gateways, log: VecDeque::new(), dropped: 0, written_bytes: 0 }
    }

    pub(super) fn round(&mut self, gateway: usize, router: &Router, now: Instant, rng: &mut Rng) {
        let StoreUser { member, limits, read } = &mut self.gateways[gateway];
        let local = Local { router, limits, now };
        if let Some(bulletin) = member.compose(local, now.since_start().0 as u64) {
            self.written_bytes += bulletin.len();
            self.log.push_back((now, bulletin));
        }
        while let Some((at, bulletin)) =
            self.log.get(*read - self.dropped).filter(|(at, _)| now - *at >= self.delay)
        {
            // They are the simulator's own.
            let _ = member.read(bulletin, now - *at, local);
            *read += 1;
        }
        member.end_round(local, rng);
        let least = self.gateways.iter().map(|it| it.read).min().unwrap_or(0);
        self.log.drain(..least - std::mem::replace(&mut self.dropped, least));
    }
}
