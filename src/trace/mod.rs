//! Recordings of traffic: what a gateway hands over, and the file that is made of it.

mod batch;
mod line;
#[cfg(any(test, feature = "tools"))]
mod reader;
mod recorder;

pub(crate) use self::batch::{BatchHead, Ended, TraceBatch};
#[cfg(any(test, feature = "tools"))]
pub(crate) use self::line::{BLOCK_TOKENS, HEAD_BLOCK_TOKENS, TraceLine};
pub(crate) use self::line::{TracedFleet, TracedReplica};
#[cfg(any(test, feature = "tools"))]
pub(crate) use self::reader::{BadTrace, read};
pub(crate) use self::recorder::Recorder;
