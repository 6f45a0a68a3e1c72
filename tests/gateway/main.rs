//! Runs the real `dio` binary against simulated engines. One binary, since each links slowly.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, unreachable_pub)]

mod access;
mod bodies;
mod embedding;
mod failures;
mod load;
mod nginx;
mod admin;
mod churn;
mod lifecycle;
mod listeners;
mod operator;
mod proxying;
mod soak;
mod dialects;
mod discovery;
mod init;
mod mcp;
mod support;
