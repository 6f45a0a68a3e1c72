//! What serving does not need: the benchmarks, the demo, the mock engine and the MCP server.
//! The `tools` cargo feature builds it.

mod bench;
pub(crate) mod commands;
mod mcp;
mod simulate;
mod what_if;

pub use simulate::{Simulation, simulate};
