//! Quantities that must not be mistaken for one another.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, Sub, SubAssign};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A number with a unit: it adds to its own kind, and scales by a plain number.
macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
        #[serde(transparent)]
        pub(crate) struct $name(pub(crate) f64);

        impl $name {
            pub(crate) fn max(self, other: Self) -> Self {
                Self(self.0.max(other.0))
            }
        }

        impl Add for $name {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl Sub for $name {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                self.0 += other.0;
            }
        }

        impl SubAssign for $name {
            fn sub_assign(&mut self, other: Self) {
                self.0 -= other.0;
            }
        }

        impl Mul<f64> for $name {
            type Output = Self;
            fn mul(self, factor: f64) -> Self {
                Self(self.0 * factor)
            }
        }

        impl Mul<$name> for f64 {
            type Output = $name;
            fn mul(self, quantity: $name) -> $name {
                quantity * self
            }
        }

        impl Div<f64> for $name {
            type Output = Self;
            fn div(self, divisor: f64) -> Self {
                Self(self.0 / divisor)
            }
        }

        impl Div for $name {
            type Output = f64;
            fn div(self, other: Self) -> f64 {
                self.0 / other.0
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
                Self(parts.map(|part| part.0).sum())
            }
        }
    };
}

quantity! {
    /// A span of time. Unlike a `Duration` it can be negative or infinite, as costs can.
    Millis
}

quantity! {
    /// A number of tokens. An estimate need not be whole.
    Tokens
}

quantity! {
    /// Milliseconds for each token.
    Pace
}

/// A moment on the clock that the caller keeps, which never goes back. It may be a virtual one.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Instant(f64);

/// A length of text, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ByteCount(pub(crate) u64);

impl Millis {
    pub(crate) const ZERO: Self = Self(0.0);
    pub(crate) const FOREVER: Self = Self(f64::INFINITY);

    pub(crate) const fn seconds(seconds: f64) -> Self {
        Self(seconds * 1000.0)
    }

    pub(crate) fn as_seconds(self) -> f64 {
        self.0 / 1000.0
    }

    /// A negative span becomes zero.
    pub(crate) fn as_duration(self) -> Duration {
        Duration::try_from_secs_f64(self.as_seconds().max(0.0)).unwrap_or(Duration::MAX)
    }

    pub(crate) fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }
}

impl From<Duration> for Millis {
    fn from(span: Duration) -> Self {
        Self::seconds(span.as_secs_f64())
    }
}

impl Tokens {
    pub(crate) const ZERO: Self = Self(0.0);

    pub(crate) fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    /// Rounded down.
    pub(crate) fn whole(self) -> u64 {
        self.0 as u64
    }
}

impl From<u64> for Tokens {
    fn from(count: u64) -> Self {
        Self(count as f64)
    }
}

impl Mul<Tokens> for Pace {
    type Output = Millis;
    fn mul(self, tokens: Tokens) -> Millis {
        Millis(self.0 * tokens.0)
    }
}

impl Div<Pace> for Millis {
    type Output = Tokens;
    fn div(self, pace: Pace) -> Tokens {
        Tokens(self.0 / pace.0)
    }
}

impl Instant {
    /// When the clock began.
    pub(crate) const START: Self = Self(0.0);
    /// Before every other moment: when something last happened that never has.
    pub(crate) const LONG_AGO: Self = Self(f64::NEG_INFINITY);
    /// After every other moment: a deadline that does not come.
    pub(crate) const NEVER: Self = Self(f64::INFINITY);

    pub(crate) fn since_start(self) -> Millis {
        self - Self::START
    }

    pub(crate) fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }
}

impl Add<Millis> for Instant {
    type Output = Self;
    fn add(self, span: Millis) -> Self {
        Self(self.0 + span.0)
    }
}

impl AddAssign<Millis> for Instant {
    fn add_assign(&mut self, span: Millis) {
        self.0 += span.0;
    }
}

impl Sub<Millis> for Instant {
    type Output = Self;
    fn sub(self, span: Millis) -> Self {
        Self(self.0 - span.0)
    }
}

impl Sub for Instant {
    type Output = Millis;
    fn sub(self, earlier: Self) -> Millis {
        Millis(self.0 - earlier.0)
    }
}

impl ByteCount {
    pub(crate) const ZERO: Self = Self(0);

    pub(crate) fn as_f64(self) -> f64 {
        self.0 as f64
    }
}

impl AddAssign for ByteCount {
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.saturating_add(other.0);
    }
}
