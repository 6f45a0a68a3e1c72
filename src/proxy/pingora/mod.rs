//! All that relies on Pingora's internals, which is why its version is pinned.
//!
//! Pingora's proxy passes bytes on as they come. dio must do more, and has no hook for it:
//!
//! | Need | How |
//! |---|---|
//! | Send a body that was already read, on every attempt | [`StandIn`] |
//! | Withhold a reply's header, and lose no byte when an attempt fails | [`StandIn`] |
//! | End an attempt at its deadline, while the backend is silent | [`StandIn`] |
//! | Keep the client's connection after an attempt has failed | [`serve_connection`] |
//! | Send a burst of events in one write | [`client_stream::ClientStream`] |
//! | Read a request's body without copying it | [`BodyReader`] |
//! | Move an accepted connection to another thread | [`DetachedSocket`] |
//!
//! `tests` has a test for each, which fails if a new version of Pingora behaves otherwise.

mod body_reader;
mod client_stream;
mod connection;
mod detached;
mod stand_in;
#[cfg(test)]
mod tests;

pub(super) use self::body_reader::BodyReader;
pub(super) use self::client_stream::gather_writes;
pub(crate) use self::connection::{ConnectionLimits, serve_connection};
pub(crate) use self::detached::DetachedSocket;
pub(super) use self::stand_in::{ReplySource, StandIn, flush};
