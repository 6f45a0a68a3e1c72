//! Runs the real `dio` binary against simulated engines. One binary, since each links slowly.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, unreachable_pub)]

mod access;
mod admin;
mod agent_turns;
mod bodies;
mod churn;
mod clients;
mod compression;
mod connections;
mod crashes;
mod dialects;
mod differential;
mod discovery;
mod embedding;
mod facts;
mod failures;
mod fallbacks;
mod fleet;
mod gpus;
mod history;
mod holding;
mod init;
mod lifecycle;
mod listeners;
mod load;
mod logs;
mod mcp;
mod meter;
mod nginx;
mod nginx_rules;
mod operator;
mod passing;
mod proxying;
mod recording;
mod replies;
mod rights;
mod safe_config;
mod soak;
mod streams;
mod structure;
mod support;
mod usage;
