//! The listening sockets. They are bound here, before any service starts, because Pingora answers a
//! taken port by running on without a listener, and does not tell which port 0 became.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::net::{self, AddressFamily, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::config::{AdminListen, Port, Settings};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

#[derive(Clone, Debug)]
pub(in crate::server) struct Socket {
    pub(in crate::server) port: Port,
    pub(in crate::server) tls: bool,
    pub(in crate::server) name: SocketName,
    /// `None` leaves it to the Pingora server to find the socket.
    pub(in crate::server) fd: Option<RawFd>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::server) struct SocketName {
    /// As configured: `host:port` or `unix:PATH`.
    pub(in crate::server) wanted: String,
    /// With the host resolved and port 0 replaced.
    pub(in crate::server) bound: String,
}

impl Socket {
    pub(in crate::server) fn unix_path(&self) -> Option<&str> {
        self.name.bound.strip_prefix("unix:")
    }

    pub(in crate::server) fn inet(&self) -> Option<SocketAddr> {
        self.name.bound.parse().ok()
    }

    /// For the files of the gateway whose first listener it is.
    pub(in crate::server) fn file_name(&self) -> String {
        match self.inet() {
            Some(address) => format!("{}-{}", address.ip(), address.port()),
            None => format!("unix-{:08x}", crc32fast::hash(self.name.bound.as_bytes())),
        }
    }

    /// Whether the system has chosen its port.
    pub(in crate::server) fn has_chosen_port(&self) -> bool {
        self.inet().is_some() && self.name.wanted.ends_with(":0")
    }

    pub(in crate::server) fn is_beyond_loopback(&self) -> bool {
        self.inet().is_some_and(|address| !address.ip().is_loopback())
    }

    pub(in crate::server) fn url(&self) -> String {
        match (self.unix_path(), self.tls) {
            (Some(_), _) => self.name.bound.clone(),
            (None, true) => format!("https://{}", self.name.bound),
            (None, false) => format!("http://{}", self.name.bound),
        }
    }
}

/// Where sockets come from.
pub(in crate::server) enum SocketSource {
    /// These, handed over by the process that this one replaces, and otherwise new ones.
    Bind(Vec<(SocketName, RawFd)>),
    /// The table of a Pingora server that is itself being upgraded.
    Server,
}

/// Every socket that `settings` ask for, those of the data port first.
pub(in crate::server) fn open(
    settings: &Settings,
    mut source: SocketSource,
) -> io::Result<Vec<Socket>> {
    let listeners = settings.listeners();
    let data: Vec<&str> = listeners.iter().map(|listener| listener.address.as_str()).collect();
    let mut take = |port, wanted: &str, tls| {
        let (bound, fd) = source.take(wanted, &data).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {wanted}: {error}"))
        })?;
        io::Result::Ok(Socket { port, tls, name: SocketName { wanted: wanted.into(), bound }, fd })
    };
    let mut sockets = Vec::new();
    for listener in &listeners {
        match take(Port::Data, &listener.address, listener.tls) {
            // Such as port 80 with a redirect, for a user who may not have it.
            Err(error) if !settings.proxies_on(&listener.address) && !sockets.is_empty() => {
                log::warn!("{error}; its sites proxy nothing, and are left out");
            }
            socket => sockets.push(socket?),
        }
    }
    // Before the default admin port, which must not take an address that was asked for.
    if let Some(address) = &settings.metrics_listen {
        sockets.push(take(Port::Metrics, address, false)?);
    }
    match (&settings.admin_listen, default_admin_address(&data)) {
        (Some(AdminListen::Off), _) | (None, None) => {}
        (Some(AdminListen::At(address)), _) => sockets.push(take(Port::Admin, address, false)?),
        (None, Some(address)) => match take(Port::Admin, &address, false) {
            Ok(socket) => sockets.push(socket),
            Err(error) => log::warn!("no dashboard or metrics ({error}); set admin_listen"),
        },
    }
    Ok(sockets)
}

impl SocketSource {
    fn take(&mut self, wanted: &str, data: &[&str]) -> io::Result<(String, Option<RawFd>)> {
        let Self::Bind(inherited) = self else {
            let bound = match wanted.starts_with("unix:") {
                true => wanted.into(),
                false => resolve(wanted)?.to_string(),
            };
            return Ok((bound, None));
        };
        let is_same =
            |(name, _): &(SocketName, RawFd)| name.wanted == wanted || name.bound == wanted;
        if let Some(index) = inherited.iter().position(is_same) {
            let (name, fd) = inherited.remove(index);
            return Ok((name.bound, Some(fd)));
        }
        if let Some(path) = wanted.strip_prefix("unix:") {
            let listener = bind_unix(Path::new(path))?;
            return Ok((wanted.into(), Some(listener.into_raw_fd())));
        }
        let listener = bind_tcp(resolve(wanted)?, data)?;
        Ok((listener.local_addr()?.to_string(), Some(listener.into_raw_fd())))
    }
}

fn port_of(address: &str) -> Option<u16> {
    address.rsplit_once(':').filter(|_| !address.starts_with("unix:"))?.1.parse().ok()
}

fn default_admin_address(data: &[&str]) -> Option<String> {
    let ports: Vec<u16> = data.iter().filter_map(|address| port_of(address)).collect();
    let port = match *ports.first()? {
        0 => 0,
        first => (first..=u16::MAX).find(|port| !ports.contains(port))?,
    };
    Some(format!("127.0.0.1:{port}"))
}

/// Of a name's addresses the IPv4 one, which is what most clients of `localhost` try.
fn resolve(address: &str) -> io::Result<SocketAddr> {
    let found = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    found.ok_or_else(|| io::Error::other("the name has no address"))
}

fn bind_tcp(address: SocketAddr, data: &[&str]) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = net::socket(family, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        // `[::]` takes IPv4 too, unless IPv4 has a listener of its own on that port.
        let is_twin =
            |other: &&str| !other.starts_with('[') && port_of(other) == Some(address.port());
        sockopt::set_ipv6_v6only(&socket, data.iter().any(is_twin))?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    let listener = TcpListener::from(socket);
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Replaces a socket that a dead process left behind, and nothing else.
pub(in crate::server) fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    if is_abandoned(path) {
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(in crate::server) fn is_abandoned(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_admin_port_follows_the_first_tcp_port() {
        let admin = |data| default_admin_address(data);
        assert_eq!(admin(&["unix:/a:1", "[::]:8085"]).unwrap(), "127.0.0.1:8086");
        assert_eq!(admin(&["0.0.0.0:0"]).unwrap(), "127.0.0.1:0");
        assert_eq!(admin(&["0.0.0.0:80", "0.0.0.0:81"]).unwrap(), "127.0.0.1:82");
        assert_eq!(admin(&["0.0.0.0:65535"]), None);
        assert_eq!(admin(&["unix:/a"]), None);
    }

    #[test]
    fn only_an_abandoned_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let (socket, file) = (dir.path().join("socket"), dir.path().join("file"));
        let live = bind_unix(&socket).unwrap();
        assert!(bind_unix(&socket).is_err());
        // Unlike a close, this also reaches the copy in a process that another test just forked.
        net::shutdown(&live, net::Shutdown::Both).unwrap();
        drop(live);
        assert!(bind_unix(&socket).is_ok());
        std::fs::write(&file, "kept").unwrap();
        assert!(bind_unix(&file).is_err());
        assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
    }
}
