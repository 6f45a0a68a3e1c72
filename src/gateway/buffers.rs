//! One cap on the memory of all buffered request bodies.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

/// Smaller bodies are not worth the chance of a retry.
const WORTH_DROPPING: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Buffers {
    used: AtomicUsize,
    /// Bodies that were sent and are kept only in case of a retry.
    replay_copies: Mutex<Vec<Weak<Held>>>,
}

/// One request's share, and its body once that is read.
pub(crate) struct Reservation(Arc<Held>);

struct Held {
    buffers: Arc<Buffers>,
    bytes: AtomicUsize,
    body: Mutex<Option<Bytes>>,
}

impl Buffers {
    pub(crate) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    fn take(&self, bytes: usize, cap: usize) -> bool {
        self.used
            .fetch_update(SeqCst, SeqCst, |used| used.checked_add(bytes).filter(|&sum| sum <= cap))
            .is_ok()
    }
}

impl Reservation {
    pub(crate) fn new(buffers: &Arc<Buffers>) -> Self {
        Self(Arc::new(Held {
            buffers: buffers.clone(),
            bytes: AtomicUsize::new(0),
            body: Mutex::default(),
        }))
    }

    /// Takes more of the budget, at the expense of replay copies if need be.
    pub(crate) fn grow(&self, bytes: usize, cap: usize) -> bool {
        let buffers = &self.0.buffers;
        while !buffers.take(bytes, cap) {
            let Some(copy) = buffers.replay_copies.lock().pop() else { return false };
            copy.upgrade().inspect(|held| held.free());
        }
        self.0.bytes.fetch_add(bytes, SeqCst);
        true
    }

    pub(crate) fn keep(&self, body: Bytes) {
        *self.0.body.lock() = Some(body);
    }

    /// `None` once it was dropped to make room.
    pub(crate) fn body(&self) -> Option<Bytes> {
        self.0.body.lock().clone()
    }

    /// A backend has the body, so this copy may go when memory is short.
    pub(crate) fn offer_up(&self) {
        if self.0.bytes.load(SeqCst) >= WORTH_DROPPING {
            let mut copies = self.0.buffers.replay_copies.lock();
            if copies.len() == copies.capacity() {
                copies.retain(|copy| copy.strong_count() > 0);
            }
            copies.push(Arc::downgrade(&self.0));
        }
    }
}

impl Held {
    fn free(&self) {
        *self.body.lock() = None;
        self.buffers.used.fetch_sub(self.bytes.swap(0, SeqCst), SeqCst);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.free();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replay_copies_give_way_before_anything_is_refused() {
        let (buffers, cap) = (Arc::<Buffers>::default(), 3 * WORTH_DROPPING);
        let (sent, reading) = (Reservation::new(&buffers), Reservation::new(&buffers));
        assert!(sent.grow(2 * WORTH_DROPPING, cap));
        sent.keep(Bytes::from_static(b"body"));
        assert!(!reading.grow(2 * WORTH_DROPPING, cap));
        sent.offer_up();
        assert!(reading.grow(2 * WORTH_DROPPING, cap));
        assert_eq!(sent.body(), None);
        drop((sent, reading));
        assert_eq!(buffers.used(), 0);
    }
}
