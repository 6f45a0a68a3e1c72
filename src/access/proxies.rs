//! Where a request comes from, when proxies stand in front.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;

use crate::config::Site;

/// `None` is a peer on a unix socket.
pub(crate) fn is_trusted_proxy(peer: Option<IpAddr>, site: &Site) -> bool {
    site.trusted_proxies.iter().any(|trusted| trusted.include(peer))
}

/// The last address in the site's `address_header` that is no trusted proxy's. Any before it may be made up.
pub(crate) fn origin(
    peer: Option<SocketAddr>,
    headers: &HeaderMap,
    site: &Site,
) -> Option<SocketAddr> {
    if site.trusted_proxies.is_empty() {
        return peer;
    }
    let mut origin = peer;
    let lines = headers.get_all(&site.address_header).iter().rev();
    let mut hops = lines
        .flat_map(|line| line.as_bytes().rsplit(|byte| b", ".contains(byte)))
        .filter(|it| !it.is_empty());
    while is_trusted_proxy(origin.map(|address| address.ip()), site)
        && let Some(hop) = hops.next().and_then(address)
    {
        origin = Some(hop);
        if !site.address_recursive {
            break;
        }
    }
    origin
}

fn address(hop: &[u8]) -> Option<SocketAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    hop.parse().map(|ip| SocketAddr::new(ip, 0)).or_else(|_| hop.parse()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_trusted_proxies_added_is_believed() {
        let yaml = "backends: []\nsecurity: {trusted_proxies: [10.0.0.0/8]}";
        let settings = crate::config::from_yaml(yaml, "dio.yaml").unwrap().settings;
        for (peer, forwarded, expected) in [
            ("10.0.0.1:9", "1.1.1.1, 2.2.2.2, 10.0.0.2", "2.2.2.2"),
            ("10.0.0.1:9", "é, [::2]:80", "::2"),
            ("10.0.0.1:9", "1.1.1.1, unknown", "10.0.0.1"),
            ("10.0.0.1:9", "1.1.1.1 10.0.0.2,", "1.1.1.1"),
            ("3.3.3.3:9", "10.0.0.2", "3.3.3.3"),
        ] {
            let value = http::HeaderValue::from_bytes(forwarded.as_bytes()).unwrap();
            let headers = HeaderMap::from_iter([("x-forwarded-for".parse().unwrap(), value)]);
            let found = origin(peer.parse().ok(), &headers, &settings.site).unwrap();
            assert_eq!(found.ip().to_string(), expected);
        }
    }
}
