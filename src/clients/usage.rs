//! Requests and tokens by day, client, person and model.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use crate::config::{Period, TokenPrice};
use crate::model::Bill;

const SECONDS_IN_A_DAY: u64 = 86_400;
/// The last of the year 9999.
const LAST_DAY: u64 = 2_932_896;

/// A day in UTC. It is written as `2026-01-31`.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Day(u64);

#[derive(Debug, thiserror::Error)]
#[error("expected a date such as 2026-01-31")]
pub(crate) struct BadDay;

/// Their names are a part of the database, of the store, of `dio usage` and of `/debug/usage`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Counts {
    /// Those that were sent to a backend.
    pub(crate) requests: u64,
    /// Those that a limit refused.
    pub(crate) limited: u64,
    pub(crate) prompt_tokens: u64,
    pub(crate) cached_tokens: u64,
    pub(crate) output_tokens: u64,
    /// The parts of the counts above that no engine reported.
    pub(crate) estimated_requests: u64,
    pub(crate) estimated_prompt_tokens: u64,
    pub(crate) estimated_output_tokens: u64,
    /// In billionths, at the prices of the time.
    pub(crate) cost_nanos: u64,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct UsageRow {
    pub(crate) day: Day,
    pub(crate) client: Arc<str>,
    /// A person, a request's own label in parentheses, or nothing.
    #[serde(default)]
    pub(crate) user: Arc<str>,
    /// Empty for a request that named none, or was refused before its body was read.
    pub(crate) model: Arc<str>,
    #[serde(flatten)]
    pub(crate) counts: Counts,
}

pub(crate) type ByClientAndModel = HashMap<(Arc<str>, Arc<str>), Counts>;

impl Counts {
    pub(crate) const NAMES: [&str; 9] = [
        "requests",
        "limited",
        "prompt_tokens",
        "cached_tokens",
        "output_tokens",
        "estimated_requests",
        "estimated_prompt_tokens",
        "estimated_output_tokens",
        "cost_nanos",
    ];

    pub(crate) fn of_request(bill: Bill) -> Self {
        Self {
            requests: 1,
            limited: 0,
            prompt_tokens: bill.prompt,
            cached_tokens: bill.cached,
            output_tokens: bill.output,
            estimated_requests: bill.is_estimated().into(),
            estimated_prompt_tokens: bill.estimated_prompt,
            estimated_output_tokens: bill.estimated_output,
            cost_nanos: 0,
        }
    }

    pub(crate) fn priced(self, price: TokenPrice) -> Self {
        Self {
            cost_nanos: price.of(self.prompt_tokens, self.cached_tokens, self.output_tokens),
            ..self
        }
    }

    pub(crate) fn tokens(self) -> u64 {
        self.prompt_tokens.saturating_add(self.output_tokens)
    }

    pub(crate) fn add(&mut self, other: Self) {
        for (sum, more) in self.each().into_iter().zip(other.values()) {
            *sum = sum.saturating_add(more);
        }
    }

    /// In the order of [`Counts::NAMES`].
    pub(crate) fn values(mut self) -> [u64; 9] {
        self.each().map(|count| *count)
    }

    pub(crate) fn from_values(values: &[u64]) -> Self {
        let mut counts = Self::default();
        counts.each().into_iter().zip(values).for_each(|(count, value)| *count = *value);
        counts
    }

    /// Of two copies of a row whose counts only rise, the later.
    pub(crate) fn greater(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    /// What it has gained since it was `earlier`.
    pub(crate) fn beyond(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        let (these, those) = (self.values(), other.values());
        Self::from_values(&std::array::from_fn::<_, 9, _>(|at| how(these[at], those[at])))
    }

    fn each(&mut self) -> [&mut u64; 9] {
        [
            &mut self.requests,
            &mut self.limited,
            &mut self.prompt_tokens,
            &mut self.cached_tokens,
            &mut self.output_tokens,
            &mut self.estimated_requests,
            &mut self.estimated_prompt_tokens,
            &mut self.estimated_output_tokens,
            &mut self.cost_nanos,
        ]
    }
}

impl Day {
    pub(crate) const FIRST: Self = Self(0);
    pub(crate) const LAST: Self = Self(LAST_DAY);

    /// It and the days before, the latest first.
    pub(crate) fn and_earlier(self) -> impl Iterator<Item = Self> {
        (0..=self.0).rev().map(Self)
    }

    pub(crate) fn before(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The first day of its period, and that of the next. A week begins on Monday.
    pub(crate) fn period(self, per: Period) -> (Self, Self) {
        let date = NaiveDate::from_epoch_days(self.0 as i32).unwrap_or_default();
        let (past, length) = match per {
            Period::Day => (0, 1),
            Period::Week => (date.weekday().num_days_from_monday(), 7),
            Period::Month => (date.day0(), date.num_days_in_month().into()),
        };
        (
            Self(self.0.saturating_sub(past.into())),
            Self((self.0 + u64::from(length - past)).min(LAST_DAY)),
        )
    }

    pub(crate) fn of(moment: SystemTime) -> Self {
        let seconds = moment.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self((seconds / SECONDS_IN_A_DAY).min(LAST_DAY))
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.10}", humantime::format_rfc3339_seconds((*self).into()).to_string())
    }
}

/// Its midnight.
impl From<Day> for SystemTime {
    fn from(day: Day) -> Self {
        UNIX_EPOCH + Duration::from_secs(day.0 * SECONDS_IN_A_DAY)
    }
}

impl FromStr for Day {
    type Err = BadDay;

    fn from_str(text: &str) -> Result<Self, BadDay> {
        let midnight = humantime::parse_rfc3339(&format!("{text}T00:00:00Z"));
        midnight.map(Self::of).map_err(|_| BadDay)
    }
}

impl TryFrom<String> for Day {
    type Error = BadDay;

    fn try_from(text: String) -> Result<Self, BadDay> {
        text.parse()
    }
}

impl From<Day> for String {
    fn from(day: Day) -> Self {
        day.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_names_are_those_of_the_fields() {
        let mut counts = Counts::default();
        counts.each().into_iter().zip(1..).for_each(|(count, value)| *count = value);
        let written = serde_json::to_value(counts).unwrap();
        assert_eq!(Counts::NAMES.map(|name| written[name].as_u64().unwrap()), counts.values());
    }

    #[test]
    fn periods_follow_the_calendar() {
        for (day, per, first, next) in [
            ("2028-02-29", Period::Month, "2028-02-01", "2028-03-01"),
            ("2027-01-03", Period::Week, "2026-12-28", "2027-01-04"),
            ("2026-12-31", Period::Day, "2026-12-31", "2027-01-01"),
        ] {
            assert_eq!(
                day.parse::<Day>().unwrap().period(per),
                (first.parse().unwrap(), next.parse().unwrap())
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn a_day_reads_back_and_no_text_panics(day in 0..=LAST_DAY, text in "[-0-9Té:]{0,12}") {
            prop_assert_eq!(Day(day).to_string().parse::<Day>().unwrap(), Day(day));
            prop_assert!(text.parse::<Day>().is_err() || text.len() == 10);
        }
    }
}
