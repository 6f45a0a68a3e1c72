//! The addresses on which the gateway listens.

use std::net::SocketAddr;

use pingora::protocols::l4::socket;

use super::Gateway;
use crate::config::{Address, Entrance};

pub(crate) struct BoundListener {
    pub(crate) bound: String,
    /// `None` for a unix socket.
    pub(crate) inet: Option<SocketAddr>,
    /// Its address in the settings, if it is a site's and they write it otherwise.
    pub(crate) written: Option<String>,
}

impl BoundListener {
    fn accepts_at(&self, own: SocketAddr) -> bool {
        self.inet.is_some_and(|bound| {
            own.port() == bound.port() && (own.ip() == bound.ip() || bound.ip().is_unspecified())
        })
    }
}

impl Gateway {
    /// Where a connection came in, from the address of the gateway's end.
    pub(crate) fn entrance(&self, own: &socket::SocketAddr) -> Entrance<'_> {
        let address = own.as_inet().copied();
        let written = self.bound_listeners().find_map(|it| {
            it.written.as_ref().filter(|_| address.is_some_and(|own| it.accepts_at(own)))
        });
        let path = own
            .as_unix()
            .and_then(|it| Some(format!("unix:{}", it.as_pathname()?.display()).into()));
        Entrance { address, written: path.or(written.map(Into::into)) }
    }

    pub(crate) fn listens_at(&self, address: &Address) -> bool {
        self.bound_listeners().any(|it| address.reaches(&it.bound))
    }

    fn bound_listeners(&self) -> impl Iterator<Item = &BoundListener> {
        self.listeners.get().into_iter().flatten()
    }
}
