//! Keeps new clients waiting while file descriptors are short, so that the requests that are
//! already in can still reach their backends.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use async_trait::async_trait;
use pingora::listeners::ConnectionFilter;
use pingora::server::ShutdownWatch;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;

use super::workers::Workers;
use crate::gateway::Gateway;

/// Kept for probes, the admin port, logs and state: an eighth of the limit, or at least this many.
const FEWEST_SPARE: u64 = 64;
/// A lower limit earns a warning. It is enough for a full queue of the default size.
const ENOUGH_FILES: u64 = 16_384;
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

pub(in crate::server) fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // The warning below covers a failure.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (limit, clients) = (limit(), most_clients(limit()));
    if limit < ENOUGH_FILES {
        log::warn!(
            "the limit of {limit} open files allows only about {clients} requests at once; more clients wait to connect"
        );
    }
}

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn usable(limit: u64) -> u64 {
    limit - (limit / 8).max(FEWEST_SPARE).min(limit / 2)
}

/// Each needs a second descriptor, for its backend.
fn most_clients(limit: u64) -> u64 {
    usable(limit) / 2
}

/// The kernel hands out the lowest free number, so all below it are in use.
fn lowest_free() -> u64 {
    let copy = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0);
    match copy {
        Ok(copy) => copy.as_raw_fd() as u64,
        Err(Errno::MFILE) => u64::MAX,
        Err(_) => 0,
    }
}

/// Tries `open` until it gets its descriptor. The last ones can go after a client has passed the
/// gate, when many requests leave the queue at once.
pub(super) async fn when_one_is_free<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        let opened = open();
        if opened.as_ref().err().and_then(Errno::from_io_error) != Some(Errno::MFILE) {
            return opened;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

pub(in crate::server) struct DescriptorGate {
    gateway: Arc<Gateway>,
    workers: Arc<Workers>,
    /// True while a client waits. Idle connections then close.
    shortage: watch::Sender<bool>,
    /// Clients that a listener has accepted, and that have not passed yet.
    holding: AtomicUsize,
    is_closing: AtomicBool,
}

impl DescriptorGate {
    pub(in crate::server) fn new(
        gateway: Arc<Gateway>,
        workers: Arc<Workers>,
        shortage: watch::Sender<bool>,
    ) -> Self {
        Self {
            gateway,
            workers,
            shortage,
            holding: AtomicUsize::new(0),
            is_closing: AtomicBool::new(false),
        }
    }

    /// Passes `stop` on once the gate holds nobody. A listener that stops would reset that client.
    pub(in crate::server) fn when_empty(self: Arc<Self>, mut stop: ShutdownWatch) -> ShutdownWatch {
        let (later, stops_later) = watch::channel(false);
        tokio::spawn(async move {
            let _ = stop.wait_for(|stop| *stop).await;
            self.is_closing.store(true, SeqCst);
            while self.holding.load(SeqCst) > 0 {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
            later.send_replace(true);
            // Pingora takes a sender that is gone for an error.
            later.closed().await;
        });
        stops_later
    }

    async fn until_there_is_room(&self) {
        // The client before this one is counted once its task has run.
        tokio::task::yield_now().await;
        while !self.is_closing.load(SeqCst) {
            let is_short = self.is_short();
            self.shortage.send_if_modified(|was| std::mem::replace(was, is_short) != is_short);
            if !is_short {
                return;
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    fn is_short(&self) -> bool {
        let (limit, clients) = (limit(), self.workers.connections() as u64);
        // A queued request needs no second descriptor: it takes that of one that ends.
        let queued = || self.gateway.router.queue_depth() as u64;
        let is_full = clients >= most_clients(limit)
            && clients.saturating_sub(queued() / 2) >= most_clients(limit);
        is_full || lowest_free() >= usable(limit)
    }
}

impl fmt::Debug for DescriptorGate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DescriptorGate").finish_non_exhaustive()
    }
}

#[async_trait]
impl ConnectionFilter for DescriptorGate {
    /// The listener accepts nobody else meanwhile, so the rest wait in its backlog.
    async fn should_accept(&self, _client: Option<&SocketAddr>) -> bool {
        self.holding.fetch_add(1, SeqCst);
        if !self.is_closing.load(SeqCst) {
            self.until_there_is_room().await;
        }
        self.holding.fetch_sub(1, SeqCst);
        true
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_listener_stops_only_once_the_client_that_it_has_accepted_is_through() {
        let gateway = Gateway::new(Arc::default(), Default::default()).unwrap();
        let gate =
            Arc::new(DescriptorGate::new(gateway, Workers::new(1), watch::Sender::new(false)));
        let mut accepted = gate.should_accept(None);
        assert_eq!((&mut accepted).now_or_never(), None);
        let stop = watch::Sender::new(true);
        let mut stops_later = gate.clone().when_empty(stop.subscribe());
        tokio::time::sleep(3 * LOOK_INTERVAL).await;
        assert!(!*stops_later.borrow() && accepted.await);
        stops_later.changed().await.unwrap();
        assert_eq!(gate.should_accept(None).now_or_never(), Some(true));
    }

    #[tokio::test]
    async fn a_shortage_is_waited_out_and_no_other_error_is() {
        let mut results =
            [Err(Errno::MFILE), Err(Errno::MFILE), Ok(7), Err(Errno::BADF), Ok(8)].into_iter();
        let mut open = || results.next().unwrap().map_err(io::Error::from);
        assert_eq!(when_one_is_free(&mut open).await.unwrap(), 7);
        assert!(when_one_is_free(&mut open).await.is_err());
    }

    #[test]
    fn every_client_that_is_let_in_has_a_descriptor_for_its_backend() {
        for limit in [64, 256, 1024, 1 << 20, u64::MAX] {
            assert!((limit / 4..=limit / 2 - 16).contains(&most_clients(limit)), "{limit}");
        }
    }
}
