//! The tools' part of the command line: a file per command.

pub(crate) mod bench;
pub(crate) mod bench_smoke;
pub(crate) mod demo;
pub(crate) mod mcp;
pub(crate) mod mock;
pub(crate) mod what_if;
