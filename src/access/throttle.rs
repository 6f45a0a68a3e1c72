//! The counts behind `limit_req` and `limit_conn`.
//!
//! A rate is nginx's leaky bucket. Each request adds one to its key's excess, and time takes the
//! rate off. The first request is free, one over `burst` is refused, and one over `at_once` waits
//! until the excess is down to that.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::api::Problem;
use crate::config::{ConnectionLimit, RateLimit, Zone};
use crate::model::{Instant, Millis};

/// In each zone, at about 64 bytes. Beyond that the key that was seen longest ago is forgotten.
const MOST_KEYS: usize = 160_000;

#[derive(Default)]
pub(crate) struct Throttle {
    /// Keys are kept as hashes, which a client must not be able to make equal.
    hasher: RandomState,
    /// By zone and key, the last one seen at the back.
    buckets: Mutex<HashMap<u64, LinkedHashMap<u64, LeakyBucket>>>,
    /// By a hash of zone and key. It has only those with an open request.
    open: Arc<Mutex<HashMap<u64, u32>>>,
}

#[derive(Clone, Copy)]
struct LeakyBucket {
    excess: f64,
    at: Instant,
    /// From then on it is as good as new.
    empty_at: Instant,
}

/// A request's part of a `limit_conn`, until it is dropped.
pub(crate) struct OpenPlace {
    open: Arc<Mutex<HashMap<u64, u32>>>,
    key: u64,
}

impl Throttle {
    /// Counts a request in all of `rates`, or in none. Gives how long it must wait.
    pub(crate) fn pace(
        &self,
        rates: &[(Arc<RateLimit>, String)],
        now: Instant,
    ) -> Result<Millis, Problem> {
        let (mut zones, mut counted, mut wait) = (self.buckets.lock(), Vec::new(), Millis::ZERO);
        for (limit, key) in rates {
            let (key, rate) = (self.hasher.hash_one(key), limit.rate.per_second());
            // A key that keeps asking must not be forgotten while it is refused.
            let before = zones.entry(limit.zone.id).or_default().to_back(&key).copied();
            let drained = |it: LeakyBucket| rate * (now - it.at).as_seconds().max(0.0);
            let excess = before.map_or(0.0, |it| (it.excess - drained(it) + 1.0).max(0.0));
            if excess > f64::from(limit.burst) {
                let fits_in = Millis::seconds((excess - f64::from(limit.burst)) / rate);
                return Err(refusal(&limit.zone, "too many requests", fits_in));
            }
            wait = wait.max(Millis::seconds((excess - f64::from(limit.at_once)) / rate));
            let empty_at = now + Millis::seconds((excess + 1.0) / rate);
            counted.push((limit.zone.id, key, LeakyBucket { excess, at: now, empty_at }));
        }
        for (zone, key, bucket) in counted {
            let keys = zones.entry(zone).or_default();
            keys.insert(key, bucket);
            if keys.len() > MOST_KEYS || keys.front().is_some_and(|(_, it)| it.empty_at <= now) {
                keys.pop_front();
            }
        }
        Ok(wait)
    }

    pub(crate) fn enter(&self, limit: &ConnectionLimit, key: &str) -> Result<OpenPlace, Problem> {
        let (key, mut open) = (self.hasher.hash_one((limit.zone.id, key)), self.open.lock());
        let count = open.entry(key).or_default();
        if *count >= limit.most {
            return Err(refusal(&limit.zone, "too many requests at once", Millis::ZERO));
        }
        *count += 1;
        Ok(OpenPlace { open: self.open.clone(), key })
    }

    /// Drops the zones that hold nothing back, such as those that a reload has removed.
    pub(crate) fn forget_idle(&self, now: Instant) {
        self.buckets.lock().retain(|_, keys| keys.values().rev().any(|it| it.empty_at > now));
    }
}

fn refusal(zone: &Zone, message: &str, fits_in: Millis) -> Problem {
    Problem { status: zone.status, ..Problem::limited(message.into(), fits_in) }
}

impl Drop for OpenPlace {
    fn drop(&mut self) {
        let mut open = self.open.lock();
        match open.get_mut(&self.key) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = open.remove(&self.key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::from_yaml;

    fn rates(list: &str, key: &str) -> Vec<(Arc<RateLimit>, String)> {
        let settings =
            from_yaml(&format!("security: {{limit_req: {list}}}"), "a").unwrap().settings;
        settings.site.limit_req.iter().map(|it| (it.clone(), key.into())).collect()
    }

    #[test]
    fn a_burst_goes_at_once_then_in_turn_and_then_not_at_all() {
        let (throttle, limits) =
            (Throttle::default(), rates("{rate: 2/s, burst: 3, at_once: 1}", "a"));
        let ask = |ms| {
            throttle
                .pace(&limits, Instant::START + Millis(ms))
                .map(|it| it.0)
                .map_err(|it| it.status)
        };
        let answers = [0.0, 0.0, 0.0, 0.0, 0.0, 500.0, 500.0, 9000.0].map(ask);
        assert_eq!(
            answers,
            [Ok(0.0), Ok(0.0), Ok(500.0), Ok(1000.0), Err(429), Ok(1000.0), Err(429), Ok(0.0)]
        );
    }

    #[test]
    fn a_request_that_one_limit_refuses_counts_in_no_other() {
        let (throttle, both) = (Throttle::default(), rates("[2/m, 1/m]", "a"));
        let passed = (0..5).filter(|_| throttle.pace(&both, Instant::START).is_ok()).count();
        assert_eq!(passed, 1);
        assert!(throttle.pace(&both[..1], Instant::START).is_ok());
    }

    #[test]
    fn a_flood_of_keys_stays_bounded_and_frees_nobody_who_keeps_asking() {
        let (throttle, mut limits, hog) =
            (Throttle::default(), rates("1/m", ""), rates("1/m", "hog"));
        assert!(throttle.pace(&hog, Instant::START).is_ok());
        for key in 0..MOST_KEYS + 1000 {
            limits[0].1 = key.to_string();
            assert!(throttle.pace(&limits, Instant::START).is_ok());
            assert!(key % 1000 > 0 || throttle.pace(&hog, Instant::START).is_err());
        }
        assert_eq!(throttle.buckets.lock()[&hog[0].0.zone.id].len(), MOST_KEYS);
        throttle.forget_idle(Instant::START + Millis::seconds(61.0));
        assert!(throttle.buckets.lock().is_empty());
    }
}
