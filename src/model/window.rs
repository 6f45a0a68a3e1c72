//! What was used in the last minute.
//!
//! A token bucket lets twice the limit through in its first minute. This never lets more than the
//! limit through in any minute, and keeps at most 61 sums.

use std::collections::VecDeque;

use super::{Instant, Millis};

const LENGTH: Millis = Millis::seconds(60.0);
/// Amounts this close together are summed, and leave with the last of them.
const BUCKET_WIDTH: Millis = Millis::seconds(1.0);

#[derive(Debug, Default)]
pub(crate) struct Window {
    /// The oldest first.
    buckets: VecDeque<Bucket>,
    used: u64,
}

#[derive(Debug)]
struct Bucket {
    first_at: Instant,
    last_at: Instant,
    amount: u64,
}

impl Window {
    pub(crate) fn used(&self, now: Instant) -> u64 {
        let gone = self.buckets.iter().take_while(|bucket| bucket.has_left(now));
        self.used - gone.map(|bucket| bucket.amount).sum::<u64>()
    }

    /// Returns the moment under which it is kept, for [`Window::give_back`].
    pub(crate) fn add(&mut self, amount: u64, now: Instant) -> Instant {
        while let Some(gone) = self.buckets.pop_front_if(|bucket| bucket.has_left(now)) {
            self.used -= gone.amount;
        }
        let amount = amount.min(u64::MAX - self.used);
        self.used += amount;
        match self.buckets.back_mut().filter(|bucket| now - bucket.first_at < BUCKET_WIDTH) {
            Some(bucket) => {
                (bucket.last_at, bucket.amount) = (bucket.last_at.max(now), bucket.amount + amount);
                bucket.first_at
            }
            None => {
                self.buckets.push_back_mut(Bucket { first_at: now, last_at: now, amount }).first_at
            }
        }
    }

    /// Takes back some of what was added, unless it has left already. Returns how much.
    pub(crate) fn give_back(&mut self, amount: u64, kept_under: Instant) -> u64 {
        let Some(bucket) = self.buckets.iter_mut().rfind(|bucket| bucket.first_at == kept_under)
        else {
            return 0;
        };
        let amount = amount.min(bucket.amount);
        (bucket.amount, self.used) = (bucket.amount - amount, self.used - amount);
        amount
    }

    /// The same, where it is not known when it was added.
    pub(crate) fn give_back_latest(&mut self, mut amount: u64) {
        for bucket in self.buckets.iter_mut().rev() {
            let part = amount.min(bucket.amount);
            (bucket.amount, self.used, amount) =
                (bucket.amount - part, self.used - part, amount - part);
        }
    }

    /// The time until no more than `most` is used.
    pub(crate) fn time_until(&self, most: u64, now: Instant) -> Millis {
        self.time_until_together(&Self::default(), most, now)
    }

    /// The time until no more than `most` is used in the two.
    pub(crate) fn time_until_together(&self, other: &Self, most: u64, now: Instant) -> Millis {
        let (mut left, mut wait) = (self.used.saturating_add(other.used), Millis::ZERO);
        let mut buckets = Vec::from_iter(self.buckets.iter().chain(&other.buckets));
        buckets.sort_by(|a, b| (a.last_at - b.last_at).0.total_cmp(&0.0));
        for bucket in buckets {
            if left <= most {
                break;
            }
            (left, wait) = (left.saturating_sub(bucket.amount), bucket.last_at + LENGTH - now);
        }
        wait.max(Millis::ZERO).min(LENGTH)
    }

    /// Each amount with its age, the oldest first. Adding them to another window makes a copy.
    pub(crate) fn amounts(&self, now: Instant) -> Vec<(Millis, u64)> {
        let live = self.buckets.iter().filter(|bucket| !bucket.has_left(now));
        live.map(|bucket| (now - bucket.last_at, bucket.amount)).collect()
    }
}

impl Bucket {
    fn has_left(&self, now: Instant) -> bool {
        now - self.last_at >= LENGTH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minute_has_more_than_the_limit_and_the_wait_is_enough() {
        for seed in 0..20 {
            let (mut window, mut rng) = (Window::default(), fastrand::Rng::with_seed(seed));
            let (limit, mut now, mut taken) = (rng.u64(1..200), Instant::START, Vec::new());
            for _ in 0..3000 {
                now += Millis(f64::from(rng.u32(..400)));
                if window.used(now) < limit {
                    window.add(1, now);
                    taken.push(now);
                } else {
                    let wait = window.time_until(limit - 1, now);
                    assert!(window.used(now + wait) < limit);
                    assert!(window.used(now + wait - Millis(1.0)) >= limit);
                }
                assert!(window.buckets.len() <= 62);
            }
            let most_at_once = taken.windows(limit as usize + 1);
            assert!(most_at_once.clone().all(|run| run[limit as usize] - run[0] >= LENGTH));
            assert!(most_at_once.count() as u64 > 5 * limit);
        }
    }

    #[test]
    fn only_what_is_still_counted_is_given_back() {
        let mut window = Window::default();
        let early = window.add(10, Instant::START);
        window.give_back(4, early);
        assert_eq!(window.used(Instant::START), 6);
        let later = Instant::START + LENGTH;
        window.add(5, later);
        window.give_back(6, early);
        assert_eq!(window.used(later), 5);
    }
}
