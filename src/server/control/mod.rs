//! The private socket on which a gateway takes commands: one request and one reply a connection.

mod channel;
mod client;
mod feed;
mod messages;
mod runtime_dir;
mod socket;

pub(super) use channel::Channel;
pub(crate) use client::GatewayChoice;
pub(super) use client::ask;
pub(crate) use feed::Feed;
pub(super) use messages::{ControlError, Leftovers, LoadReply, ReleasedLoad, RoundReply};
pub(crate) use messages::{ControlRequest, Reloaded, Upgraded};
pub(super) use socket::ControlSocket;
