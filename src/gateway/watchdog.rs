//! Deadlines on upstream connections.
//!
//! Pingora has one read timeout for a whole exchange, and no hook that runs on silence. To give
//! the first token and the gaps after it their own limits, the watchdog keeps a duplicate of each
//! upstream socket and shuts it down when its deadline passes.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::routing::{Ms, Request};

const SHARDS: usize = 16;
/// Unread bytes this long after the last read mean that the client is holding things up.
const BEHIND_AFTER: Ms = 500.0;

#[derive(Default)]
pub(crate) struct Watchdog {
    shards: [Mutex<Vec<Weak<Watch>>>; SHARDS],
    next: AtomicUsize,
}

pub(crate) struct Watch {
    socket: Mutex<Socket>,
    request: Arc<Request>,
    deadline: AtomicU64,
    read_at: AtomicU64,
}

enum Socket {
    Watched(OwnedFd),
    Released,
    Cut,
}

impl Watchdog {
    /// `socket` must be open during this call.
    pub(crate) fn watch(
        &self,
        socket: RawFd,
        request: Arc<Request>,
        deadline: Ms,
        now: Ms,
    ) -> std::io::Result<Arc<Watch>> {
        #[allow(
            unsafe_code,
            reason = "Pingora passes only the raw descriptor, and holds it open over the hook"
        )]
        let socket = unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned()?;
        let watch = Arc::new(Watch {
            socket: Mutex::new(Socket::Watched(socket)),
            request,
            deadline: AtomicU64::new(deadline.to_bits()),
            read_at: AtomicU64::new(now.to_bits()),
        });
        self.shards[self.next.fetch_add(1, Relaxed) % SHARDS].lock().push(Arc::downgrade(&watch));
        Ok(watch)
    }

    pub(super) fn patrol(&self, now: Ms) {
        for shard in &self.shards {
            shard.lock().retain(|watch| watch.upgrade().is_some_and(|watch| watch.check(now)));
        }
    }
}

impl Watch {
    pub(crate) fn heard(&self, now: Ms) {
        self.read_at.store(now.to_bits(), Relaxed);
    }

    pub(crate) fn extend(&self, deadline: Ms) {
        self.deadline.store(deadline.to_bits(), Relaxed);
    }

    /// Stops watching, before the connection returns to the pool. Returns whether it was cut.
    pub(crate) fn release(&self) -> bool {
        let mut socket = self.socket.lock();
        let was_cut = matches!(*socket, Socket::Cut);
        if !was_cut {
            *socket = Socket::Released;
        }
        was_cut
    }

    /// Returns whether to go on watching.
    fn check(&self, now: Ms) -> bool {
        let silent_for = now - f64::from_bits(self.read_at.load(Relaxed));
        let expired = now > f64::from_bits(self.deadline.load(Relaxed));
        if silent_for < BEHIND_AFTER && !expired {
            return true;
        }
        let mut socket = self.socket.lock();
        let Socket::Watched(fd) = &*socket else { return false };
        if silent_for >= BEHIND_AFTER
            && rustix::io::ioctl_fionread(fd).is_ok_and(|unread| unread > 0)
        {
            // The engine is not at fault, and the write timeout deals with the client.
            self.request.client_slow.store(true, Relaxed);
        } else if expired {
            // An error means that it is closed already.
            let _ = rustix::net::shutdown(fd, rustix::net::Shutdown::Both);
            *socket = Socket::Cut;
            return false;
        }
        true
    }
}
