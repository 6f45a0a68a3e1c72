//! The plain values that every other folder speaks in. It depends on none of them.

mod lenient;
mod outcome;
mod prompt;
mod totals;
mod units;
mod usage;
mod window;

pub(crate) use lenient::Lenient;
pub(crate) use outcome::Outcome;
pub(crate) use prompt::{Block, Layout, Prompt, PromptSize, Rewrite, Work};
pub(crate) use totals::Totals;
pub(crate) use units::{ByteCount, Instant, Millis, Pace, Tokens};
pub(crate) use usage::{Bill, Generated, Usage};
pub(crate) use window::Window;
