//! `dio what-if`: fits simulated engines to a recording, and replays it under other conditions.

mod figures;
mod fit;
mod load;
mod page;
mod recording;
mod replay;
mod study;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use self::load::load;
pub(crate) use self::page::page;
pub(crate) use self::study::{Questions, study};
pub(crate) use self::text::text;
