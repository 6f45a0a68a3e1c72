//! The private socket on which a gateway takes commands: one request and one reply a connection.

mod admin;
mod channel;
mod client;
mod feed;
mod messages;
mod runtime_dir;
mod socket;

pub(crate) use admin::AdminChoice;
pub(super) use channel::Channel;
pub(crate) use client::GatewayChoice;
pub(super) use client::ask;
pub(crate) use feed::Feed;
pub(crate) use messages::{AdminCall, ControlRequest, Reloaded, Upgraded};
pub(super) use messages::{ControlError, Leftovers, LoadReply, ReleasedLoad, RoundReply};
pub(super) use socket::ControlSocket;
