//! Where a request goes. No I/O: every decision is handed the time and the RNG.

mod facts;

pub(crate) use facts::*;

/// Milliseconds, as a span or on a clock that never goes back.
pub(crate) type Ms = f64;
