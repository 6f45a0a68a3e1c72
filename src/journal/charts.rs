//! A day of the dashboard's figures, kept at three resolutions.
//!
//! A point holds sums, so that points merge by adding, and the page divides. A span in which the
//! gateway did not run has no point.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::UnixMs;

/// With the 960 points, this bounds the charts at about 10 MB.
const MOST_BACKENDS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Range {
    TenMinutes,
    Hour,
    Day,
}

impl Range {
    const ALL: [Self; 3] = [Self::TenMinutes, Self::Hour, Self::Day];

    pub(crate) fn named(name: &str) -> Option<Self> {
        let mut names = ["10m", "1h", "24h"].into_iter().zip(Self::ALL);
        names.find_map(|(known, range)| (known == name).then_some(range))
    }

    pub(crate) fn length(self) -> UnixMs {
        [600_000, 3_600_000, super::DAY][self as usize]
    }

    /// The time that one point covers.
    pub(crate) fn step(self) -> UnixMs {
        [5000, 30_000, 120_000][self as usize]
    }
}

/// Declares sums that are stored and sent as a list of numbers, and the names of those.
macro_rules! sums {
    ($name:ident { $($(#[$doc:meta])* $field:ident,)* }) => {
        #[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
        #[serde(from = "Vec<f32>", into = "Vec<f32>")]
        pub(crate) struct $name { $($(#[$doc])* pub(crate) $field: f32,)* }

        impl $name {
            pub(crate) const NAMES: &[&str] = &[$(stringify!($field)),*];

            fn add(&mut self, other: &Self) { $(self.$field += other.$field;)* }
        }

        impl From<$name> for Vec<f32> {
            fn from(sums: $name) -> Self {
                [$(sums.$field),*].map(|sum| if sum.is_finite() { sum } else { 0.0 }).into()
            }
        }

        impl From<Vec<f32>> for $name {
            fn from(list: Vec<f32>) -> Self {
                let mut list = list.into_iter();
                Self { $($field: list.next().unwrap_or(0.0),)* }
            }
        }
    };
}

// New fields go at the end, since saved charts have them by position.
sums!(Sums {
    /// For which the gateway was watched.
    seconds,
    requests,
    shed,
    failed,
    generated_tokens,
    first_tokens,
    first_token_ms,
    /// Requests that waited in the gateway, times seconds.
    waiting,
});

sums!(BackendSums {
    sent,
    first_tokens,
    first_token_ms,
    replies,
    reply_ms,
    /// Those of which the engine said how many it had cached.
    reported_tokens,
    cached_tokens,
    /// Requests times seconds.
    in_flight,
    /// The learned output tokens a second, times `speed_seconds`.
    speed,
    speed_seconds,
});

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Point {
    /// When its span begins.
    pub(crate) at_ms: UnixMs,
    pub(crate) all: Sums,
    pub(crate) backends: BTreeMap<Arc<str>, BackendSums>,
}

/// The points of each range, oldest first.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Charts([VecDeque<Point>; 3]);

impl Charts {
    pub(crate) fn add(&mut self, sample: &Point) {
        for (range, points) in Range::ALL.into_iter().zip(&mut self.0) {
            let at_ms = sample.at_ms - sample.at_ms % range.step();
            // The system's clock was set back.
            while points.pop_back_if(|last| last.at_ms > at_ms).is_some() {}
            if points.back().is_none_or(|last| last.at_ms < at_ms) {
                points.push_back(Point { at_ms, ..Point::default() });
            }
            points.back_mut().into_iter().for_each(|point| point.add(sample));
        }
        self.forget_old(sample.at_ms);
    }

    /// The last one is still filling.
    pub(crate) fn since(&self, range: Range, since: UnixMs) -> Vec<Point> {
        self.0[range as usize].iter().filter(|point| point.at_ms >= since).cloned().collect()
    }

    pub(super) fn forget_old(&mut self, now: UnixMs) {
        for (range, points) in Range::ALL.into_iter().zip(&mut self.0) {
            let is_old = |first: &mut Point| now.saturating_sub(first.at_ms) > range.length();
            while points.pop_front_if(is_old).is_some() {}
        }
    }
}

impl Point {
    fn add(&mut self, other: &Self) {
        self.all.add(&other.all);
        for (id, sums) in &other.backends {
            if self.backends.len() < MOST_BACKENDS || self.backends.contains_key(id) {
                self.backends.entry(id.clone()).or_default().add(sums);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(at: u64, backends: usize) -> Point {
        let backend = |index| (format!("b{index}").into(), BackendSums::default());
        let all = Sums { seconds: 1.0, requests: 2.0, ..Sums::default() };
        Point { at_ms: at * 1000, all, backends: (0..backends).map(backend).collect() }
    }

    #[test]
    fn two_days_leave_one_in_bounded_points_that_add_up() {
        let mut charts = Charts::default();
        (0..2 * 86_400).for_each(|at| charts.add(&second(at, 0)));
        charts.add(&second(2 * 86_400 - 1, 1000));
        assert_eq!(Range::ALL.map(|range| charts.since(range, 0).len()), [120, 120, 720]);
        let day = charts.since(Range::Day, 0);
        assert_eq!((day[0].all.requests, day[719].backends.len()), (240.0, MOST_BACKENDS));
    }

    #[test]
    fn a_time_without_samples_is_a_gap_and_a_clock_set_back_keeps_the_order() {
        let mut charts = Charts::default();
        [0, 1, 20, 500, 30].into_iter().for_each(|at| charts.add(&second(at, 1)));
        let times = charts.since(Range::TenMinutes, 0).into_iter().map(|point| point.at_ms);
        assert_eq!(Vec::from_iter(times), [0, 20_000, 30_000]);
    }
}
