//! From a host name to the engines behind it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::call_error::CallError;
use crate::config::{Address, Target};
use crate::routing::Pod;

/// One engine, and the addresses that reach it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Host {
    pub(super) id: String,
    pub(super) addrs: Vec<SocketAddr>,
    pub(super) pod: Option<Pod>,
}

/// A unix socket has no addresses.
pub(super) async fn resolve(
    address: &Address,
    limit: Duration,
) -> Result<Vec<SocketAddr>, CallError> {
    let Target::Tcp { host, port } = &address.target else {
        return Ok(Vec::new());
    };
    let failed = |cause: String| CallError::Unreachable(format!("cannot resolve {host}: {cause}"));
    let lookup = tokio::time::timeout(limit, tokio::net::lookup_host((host.as_str(), *port)));
    let answer = lookup.await.map_err(|_| failed("timed out".into()))?;
    permitted(host, answer.map_err(|e| failed(e.to_string()))?.collect())
}

/// The addresses that may be contacted, sorted, IPv4 first.
fn permitted(host: &str, mut addrs: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, CallError> {
    if addrs.is_empty() {
        return Err(CallError::Unreachable(format!("{host} has no address")));
    }
    addrs.retain(|addr| !is_forbidden(addr.ip()));
    if addrs.is_empty() {
        let reason = format!("{host} is a link-local or cloud metadata address");
        return Err(CallError::Misconfigured(reason));
    }
    addrs.sort_unstable();
    addrs.dedup();
    Ok(addrs)
}

/// Link-local addresses and the clouds' metadata services, also when wrapped in IPv6.
pub(super) fn is_forbidden(ip: IpAddr) -> bool {
    // Alibaba, Azure and Oracle.
    const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];
    // AWS (twice), Google and Oracle.
    const METADATA_V6: [[u16; 8]; 4] = [
        [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254],
        [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23],
        [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254],
        [0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe],
    ];
    match ip {
        IpAddr::V4(ip) => ip.is_link_local() || METADATA_V4.contains(&ip.octets()),
        IpAddr::V6(ip) => {
            ip.is_unicast_link_local()
                || METADATA_V6.contains(&ip.segments())
                || wrapped_v4(ip).is_some_and(|ip| is_forbidden(ip.into()))
        }
    }
}

fn wrapped_v4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    match ip.segments() {
        // Compatible, mapped, translated, NAT64 and 6to4.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, _, _, _, _, high, low]
        | [0x2002, high, low, ..] => Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))),
        _ => None,
    }
}

/// Splits a sorted answer into engines. An address keeps its id for as long as it is listed.
///
/// Engines are counted by IPv4 address where there is one: a machine has one of those beside
/// any number of IPv6 addresses, while a headless service has one for each pod.
pub(super) fn hosts(id: &str, addrs: &[SocketAddr], before: &[Host]) -> Vec<Host> {
    let any_v4 = addrs.iter().any(SocketAddr::is_ipv4);
    let leading: Vec<_> = addrs.iter().filter(|addr| addr.is_ipv4() == any_v4).collect();
    let known = |addr: &SocketAddr| {
        before.iter().find(|host| host.addrs.first() == Some(addr)).map(|host| host.id.clone())
    };
    if leading.len() <= 1 {
        let id = addrs.first().and_then(known).unwrap_or_else(|| id.into());
        return vec![Host { id, addrs: addrs.to_vec(), pod: None }];
    }
    let host = |addr: &SocketAddr| Host {
        id: known(addr).unwrap_or_else(|| format!("{id}@{}", addr.ip())),
        addrs: vec![*addr],
        pod: None,
    };
    leading.into_iter().map(host).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addrs(ips: &str) -> Vec<SocketAddr> {
        ips.split_whitespace().map(|ip| SocketAddr::new(ip.parse().unwrap(), 80)).collect()
    }

    fn split(ips: &str, before: &[Host]) -> Vec<Host> {
        hosts("pool", &permitted("name", addrs(ips)).unwrap(), before)
    }

    fn ids(hosts: &[Host]) -> Vec<&str> {
        hosts.iter().map(|host| host.id.as_str()).collect()
    }

    #[test]
    fn metadata_addresses_are_refused_in_every_wrapping() {
        let refused = "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 fe80::1 \
            fd00:ec2::254 ::ffff:169.254.169.254 ::ffff:a9fe:a9fe ::a9fe:a9fe ::ffff:0:a9fe:a9fe \
            64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::1";
        assert!(matches!(permitted("name", addrs(refused)), Err(CallError::Misconfigured(_))));
        let allowed = "10.0.0.1 100.100.100.201 127.0.0.1 ::1 ::ffff:10.0.0.1 fd00::254";
        assert_eq!(permitted("name", addrs(&format!("{refused} {allowed}"))), Ok(addrs(allowed)));
    }

    #[test]
    fn a_dual_stack_machine_is_one_engine() {
        let one = Host { id: "pool".into(), addrs: addrs("127.0.0.1 ::1"), pod: None };
        assert_eq!(split("::1 127.0.0.1 127.0.0.1", &[]), [one]);
        assert_eq!(ids(&split("fd00::1 fd00::2", &[])), ["pool@fd00::1", "pool@fd00::2"]);
    }

    #[test]
    fn an_address_keeps_its_id_as_the_service_scales() {
        let one = split("10.0.0.2", &[]);
        let three = split("10.0.0.3 10.0.0.2 10.0.0.1 fd00::1 fd00::2", &one);
        assert_eq!(ids(&three), ["pool@10.0.0.1", "pool", "pool@10.0.0.3"]);
        assert_eq!(ids(&split("10.0.0.3", &three)), ["pool@10.0.0.3"]);
    }
}
