//! One budget for the memory that clients and engines can make the gateway hold.
//!
//! It counts bodies, their rewritten copies, buffered replies, withheld events, and a stream's text. Outside
//! it are connections' buffers, the allocator's freed blocks and the windows of decoders.
//!
//! Before anything waits, large bodies that are kept only for a retry are dropped. Then reading
//! pauses, and room goes to the longest waiter that fits. A large upload is read further only
//! while all the rest of it would fit, so one can always finish. Only bytes that have arrived
//! count, so a client that promises a large body and stalls holds up nobody. One copy at a time
//! may go beyond the room for bodies, so that they can always get out.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::waiters::Waiters;

/// Dropping a smaller body would free too little to be worth losing its retries.
const WORTH_DROPPING: usize = 64 << 10;

/// Large things leave an eighth of the budget spare, for those that take at most a 64th of it. On
/// the default of 1 GiB, that is room for a thousand prompts of 128 KiB.
const SPARE_DIVISOR: usize = 8;
const SMALL_DIVISOR: usize = 64;
/// A large thing of unknown size is expected to need a quarter of the budget.
const UNKNOWN_DIVISOR: usize = 4;

type BodyCopy = Mutex<Option<Bytes>>;

#[derive(Default)]
pub(crate) struct MemoryBudget {
    used: AtomicUsize,
    /// How often a large thing has grown.
    large_steps: AtomicUsize,
    /// The copies of bodies that exist now.
    copies: AtomicUsize,
    /// Bodies that were sent, and are kept only in case of a retry.
    droppable: Mutex<Vec<Weak<BodyCopy>>>,
    pub(crate) waiters: Waiters,
    /// With less than this in use, something that was refused would fit. Until then the small
    /// requests that come and go wake nobody.
    wanted_below: AtomicUsize,
}

/// A part of the budget, which is given back when this is dropped.
pub(crate) struct Charge {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    /// What it will come to, if that is known.
    expected: Option<usize>,
    /// The budget's `large_steps` when it last grew.
    last_step: Option<usize>,
    is_copy: bool,
}

/// A request's body, kept for further attempts for as long as memory allows.
pub(crate) struct KeptBody {
    budget: Arc<MemoryBudget>,
    copy: Arc<BodyCopy>,
    is_droppable: bool,
}

/// Bytes that stay charged until their last copy is dropped.
struct Charged {
    bytes: Bytes,
    _charge: Charge,
}

impl MemoryBudget {
    pub(crate) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub(crate) fn empty_charge(self: &Arc<Self>) -> Charge {
        self.charge_for(Some(0))
    }

    /// An empty charge, for something that arrives in parts and has stated this length, or none.
    pub(crate) fn charge_for(self: &Arc<Self>, length: Option<usize>) -> Charge {
        Charge { budget: self.clone(), bytes: 0, expected: length, last_step: None, is_copy: false }
    }

    /// A charge of `bytes` for a short-lived copy of a body that is counted already. Bodies may fill
    /// all their room and each need a copy to get out, so one copy at a time may go beyond it.
    pub(crate) fn charge_copy(self: &Arc<Self>, bytes: usize, cap: usize) -> Option<Charge> {
        let mut charge = self.charge_for(Some(bytes));
        if charge.grow(bytes, cap) {
            self.copies.fetch_add(1, SeqCst);
        } else {
            self.copies.compare_exchange(0, 1, SeqCst, SeqCst).ok()?;
            charge.set(bytes, cap);
        }
        charge.is_copy = true;
        Some(charge)
    }

    pub(crate) fn keep(self: &Arc<Self>, body: Bytes) -> KeptBody {
        KeptBody {
            budget: self.clone(),
            copy: Arc::new(Mutex::new(Some(body))),
            is_droppable: false,
        }
    }

    /// Takes `bytes`, if `needed` would fit under `ceiling`. Bodies that are kept only for a retry
    /// give way first.
    fn take(&self, bytes: usize, needed: usize, ceiling: usize) -> bool {
        let within = |used: usize| (used.saturating_add(needed) <= ceiling).then(|| used + bytes);
        while self.used.fetch_update(SeqCst, SeqCst, within).is_err() {
            let (copy, wanted) = (self.droppable.lock().pop(), ceiling.saturating_sub(needed) + 1);
            match copy {
                Some(copy) => drop(copy.upgrade().and_then(|copy| copy.lock().take())),
                None if self.wanted_below.fetch_max(wanted, SeqCst) >= wanted => return false,
                // What was given back before that was noted has woken nobody.
                None => {}
            }
        }
        true
    }

    fn give_back(&self, bytes: usize) {
        if self.used.fetch_sub(bytes, SeqCst) - bytes < self.wanted_below.load(SeqCst) {
            self.wanted_below.store(0, SeqCst);
            self.waiters.wake();
        }
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// For a thing that has stated no size, and will come to `largest` at most.
    pub(crate) fn expect_at_most(&mut self, largest: usize, cap: usize) {
        self.expected = Some(largest.min(cap / UNKNOWN_DIVISOR));
    }

    /// Takes more, if all the rest that is expected would fit too. So whoever took last can always
    /// finish, and large uploads take turns instead of each holding a part of the budget. Yet a size
    /// that is only promised holds nothing.
    pub(crate) fn grow(&mut self, bytes: usize, cap: usize) -> bool {
        let (so_far, largest_small) = (self.bytes.saturating_add(bytes), cap / SMALL_DIVISOR);
        let guess = if so_far <= largest_small { 0 } else { cap / UNKNOWN_DIVISOR };
        let expected = self.expected.unwrap_or(guess).max(so_far);
        let is_large = expected > largest_small;
        // Small things that have come since must not stop the large one that is sure to finish.
        let took_last = self.last_step == Some(self.budget.large_steps.load(SeqCst));
        let spare = if is_large && !took_last { cap / SPARE_DIVISOR } else { 0 };
        // Something that could never fit beside the spare part may use it.
        let ceiling = expected.saturating_add(spare).clamp(cap - spare, cap);
        let has_room = self.budget.take(bytes, expected - self.bytes, ceiling);
        if has_room && is_large {
            self.last_step = Some(self.budget.large_steps.fetch_add(1, SeqCst) + 1);
        }
        self.bytes += if has_room { bytes } else { 0 };
        has_room
    }

    /// Counts bytes that exist already, so even beyond `cap`. Returns false if there was no room.
    pub(crate) fn set(&mut self, bytes: usize, cap: usize) -> bool {
        (self.expected, self.last_step) = (Some(bytes), None);
        if bytes == self.bytes || (bytes > self.bytes && self.grow(bytes - self.bytes, cap)) {
            return true;
        }
        let before = std::mem::replace(&mut self.bytes, bytes);
        match bytes.checked_sub(before) {
            Some(more) => _ = self.budget.used.fetch_add(more, SeqCst),
            None => self.budget.give_back(before - bytes),
        }
        bytes < before
    }

    /// Ties the charge to the bytes that it stands for.
    pub(crate) fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.give_back(self.bytes);
        }
        if self.is_copy && self.budget.copies.fetch_sub(1, SeqCst) == 1 {
            self.budget.waiters.wake();
        }
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl KeptBody {
    /// `None` once it was dropped to make room.
    pub(crate) fn get(&self) -> Option<Bytes> {
        self.copy.lock().clone()
    }

    pub(crate) fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    pub(crate) fn is_worth_dropping(&self) -> bool {
        self.copy.lock().as_ref().is_some_and(|body| body.len() >= WORTH_DROPPING)
    }

    /// A backend has the body, so this copy may go when memory is short.
    pub(crate) fn allow_dropping(&mut self) {
        if self.is_worth_dropping() && !std::mem::replace(&mut self.is_droppable, true) {
            let mut droppable = self.budget.droppable.lock();
            if droppable.len() == droppable.capacity() {
                droppable.retain(|copy| copy.strong_count() > 0);
            }
            droppable.push(Arc::downgrade(&self.copy));
            drop(droppable);
            self.budget.waiters.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_kept_for_a_retry_give_way_before_anything_is_refused() {
        let (budget, size, cap) =
            (Arc::<MemoryBudget>::default(), 2 * WORTH_DROPPING, 3 * WORTH_DROPPING);
        let (mut first, mut second) = (budget.empty_charge(), budget.empty_charge());
        assert!(first.grow(size, cap));
        let mut sent = budget.keep(first.attach(vec![0; size].into()));
        assert!(!second.grow(size, cap));
        sent.allow_dropping();
        assert!(second.grow(size, cap));
        assert_eq!(sent.get(), None);
        drop((sent, second));
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn uploads_that_do_not_fit_together_all_finish_while_small_ones_pass() {
        let (cap, part) = (64_000, 250);
        for (seed, states_length) in (0..20).zip([true, false].into_iter().cycle()) {
            let (budget, mut rng) =
                (Arc::<MemoryBudget>::default(), fastrand::Rng::with_seed(seed));
            let upload = |size| (budget.charge_for(states_length.then_some(size)), size);
            let mut uploads: Vec<_> = (0..24).map(|_| upload(part * rng.usize(8..64))).collect();
            while !uploads.is_empty() {
                rng.shuffle(&mut uploads);
                let grown = uploads.iter_mut().map(|(charge, _)| charge.grow(part, cap));
                assert!(grown.filter(|&grew| grew).count() > 0, "none can go on, with seed {seed}");
                assert!(budget.charge_for(Some(900)).grow(900, cap));
                assert!(budget.used() <= cap);
                uploads.retain(|(charge, size)| charge.bytes() < *size);
            }
            assert_eq!(budget.used(), 0);
        }
    }

    #[test]
    fn a_promised_size_holds_nothing_and_one_body_may_take_the_whole_budget() {
        let budget = Arc::<MemoryBudget>::default();
        let mut stalled = budget.charge_for(Some(1000));
        assert!(stalled.grow(10, 1000));
        assert!(budget.charge_for(Some(990)).grow(990, 1000));
        assert!(!budget.charge_for(Some(991)).grow(1, 1000));
        assert!(stalled.grow(990, 1000));
    }

    #[test]
    fn copies_of_bodies_that_fill_the_budget_take_turns_within_it() {
        let (budget, size, cap) = (Arc::<MemoryBudget>::default(), 4000, 64_000);
        let upload =
            || Some(budget.empty_charge()).and_then(|mut it| it.grow(size, cap).then_some(it));
        let bodies = Vec::from_iter(std::iter::from_fn(upload));
        for _ in &bodies {
            let copy = budget.charge_copy(size, cap);
            assert!(copy.is_some() && budget.charge_copy(size, cap).is_none());
            assert!(budget.used() <= cap && budget.charge_copy(100, cap).is_some());
        }
    }

    #[test]
    fn small_things_that_stay_stop_neither_the_last_upload_nor_its_copy() {
        let (budget, cap) = (Arc::<MemoryBudget>::default(), 64_000);
        let (mut other, mut last) =
            (budget.charge_for(Some(50_000)), budget.charge_for(Some(7000)));
        let mut small = budget.empty_charge();
        assert!(other.grow(49_000, cap) && last.grow(1000, cap) && small.grow(900, cap));
        assert!(last.grow(6000, cap) && budget.charge_copy(7000, cap).is_some());
    }

    #[test]
    fn bytes_that_exist_are_counted_beyond_the_cap() {
        let budget = Arc::<MemoryBudget>::default();
        let mut charge = budget.empty_charge();
        assert_eq!((charge.set(1500, 1000), budget.used()), (false, 1500));
        assert!(!budget.empty_charge().grow(1, 1000));
        assert_eq!((charge.set(200, 1000), budget.used()), (true, 200));
    }
}
