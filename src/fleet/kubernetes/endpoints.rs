//! From Kubernetes's objects to the engines that they list.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

use crate::fleet::addresses::{Host, is_forbidden};
use crate::routing::Pod;

const TERMINATING: &str = "its Pod is terminating";
const NOT_READY: &str = "its Pod is not ready";
const NOT_ACTIVE: &str = "its Pod does not list the port as active";
/// The annotations by which a Pod narrows its pool's ports. llm-d's own goes first, as it does there.
const ACTIVE_PORTS: [&str; 2] =
    ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];

/// One address of one Pod.
#[derive(Clone)]
pub(super) struct PodAddress {
    name: String,
    address: SocketAddr,
    pod: Pod,
}

/// What an InferencePool says of its Pods.
#[derive(Clone, PartialEq)]
pub(super) struct PodSelection {
    pub(super) labels: String,
    ports: Vec<u16>,
}

/// `port` chooses among several. A slice has the Pods' own ports, and not the Service's.
pub(super) fn of_slice(slice: &Value, port: u16) -> Result<Vec<PodAddress>, String> {
    let ports = Vec::from_iter(items(&slice["ports"]).filter_map(|it| number(&it["port"])));
    let port = match ports[..] {
        [] => return Ok(Vec::new()),
        [only] => only,
        _ if ports.contains(&port) => port,
        _ => return Err(format!("its Pods have the ports {ports:?}; put one of them in the URL")),
    };
    let endpoint = |entry: &Value| {
        let (ip, target): (IpAddr, _) =
            (entry["addresses"][0].as_str()?.parse().ok()?, &entry["targetRef"]);
        // A slice that was made by hand may state no condition, and no Pod.
        let withdrawn = withdrawn(
            entry["conditions"]["terminating"] == true,
            entry["conditions"]["ready"] != false,
        );
        Some(PodAddress {
            name: target["name"].as_str().map_or_else(|| format!("{ip}:{port}"), String::from),
            address: SocketAddr::new(ip, port),
            pod: Pod { uid: target["uid"].as_str().unwrap_or_default().into(), withdrawn },
        })
    };
    Ok(items(&slice["endpoints"]).filter_map(endpoint).collect())
}

pub(super) fn of_pool(pool: &Value) -> Result<PodSelection, String> {
    let labels = pool["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    let labels =
        Vec::from_iter(labels.filter_map(|(key, it)| Some(format!("{key}={}", it.as_str()?))));
    let ports =
        Vec::from_iter(items(&pool["spec"]["targetPorts"]).filter_map(|it| number(&it["number"])));
    if labels.is_empty() || ports.is_empty() {
        return Err("the InferencePool has no selector or no targetPorts".into());
    }
    Ok(PodSelection { labels: labels.join(","), ports })
}

/// Each of the pool's ports is an engine. One that is not active finishes its streams.
pub(super) fn of_pod(pod: &Value, PodSelection { ports, .. }: &PodSelection) -> Vec<PodAddress> {
    let (metadata, status) = (&pod["metadata"], &pod["status"]);
    let has_ended = status["phase"] == "Succeeded" || status["phase"] == "Failed";
    let is_ready =
        items(&status["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
    let withdrawn = withdrawn(metadata["deletionTimestamp"].is_string(), is_ready);
    let active = ACTIVE_PORTS.iter().find_map(|key| metadata["annotations"][key].as_str());
    let endpoint = |&port: &u16| {
        let is_active =
            active.is_none_or(|list| list.split(',').any(|it| it.trim().parse() == Ok(port)));
        let withdrawn = withdrawn.or((!is_active).then_some(NOT_ACTIVE));
        let (name, ip) = (metadata["name"].as_str()?, status["podIP"].as_str()?.parse().ok()?);
        Some(PodAddress {
            name: if ports.len() == 1 { name.into() } else { format!("{name}:{port}") },
            address: SocketAddr::new(ip, port),
            pod: Pod { uid: metadata["uid"].as_str()?.into(), withdrawn },
        })
    };
    ports.iter().filter(|_| !has_ended).filter_map(endpoint).collect()
}

/// A Pod is in two slices if it has two kinds of address, or while it moves between them.
pub(super) fn hosts(id: &str, endpoints: impl Iterator<Item = PodAddress>) -> Vec<Host> {
    let mut hosts = BTreeMap::<String, Host>::new();
    for PodAddress { name, address, pod } in endpoints.filter(|it| !is_forbidden(it.address.ip())) {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._:-".contains(c);
        let id = format!("{id}@{:.260}", name.replace(|c| !is_plain(c), "_"));
        let new = Host { id: id.clone(), addrs: Vec::new(), pod: Some(pod.clone()) };
        let host = hosts.entry(id).or_insert(new);
        host.pod.iter_mut().for_each(|known| known.withdrawn = known.withdrawn.or(pod.withdrawn));
        host.addrs.push(address);
        host.addrs.sort_unstable();
        host.addrs.dedup();
    }
    hosts.into_values().collect()
}

fn withdrawn(is_terminating: bool, is_ready: bool) -> Option<&'static str> {
    if is_terminating { Some(TERMINATING) } else { (!is_ready).then_some(NOT_READY) }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn number(port: &Value) -> Option<u16> {
    port.as_u64()?.try_into().ok().filter(|&port| port > 0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_narrows_its_pools_ports() {
        let selection = PodSelection { labels: String::new(), ports: vec![8000, 8001, 8002] };
        let serving = |annotations: Value| {
            let pod = json!({
                "metadata": {"name": "a", "uid": "a", "annotations": annotations},
                "status": {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
            });
            let all = of_pod(&pod, &selection).into_iter();
            Vec::from_iter(all.filter(|it| it.pod.withdrawn.is_none()).map(|it| it.address.port()))
        };
        assert_eq!(serving(Value::Null), [8000, 8001, 8002]);
        for key in ACTIVE_PORTS {
            assert_eq!(serving(json!({key: "8002, 8000,x,9,99999"})), [8000, 8002]);
            assert_eq!(serving(json!({key: ""})), [0; 0]);
        }
    }

    #[test]
    fn slices_give_each_pod_once_with_its_standing() {
        let entry = |name: &str, ip: &str, conditions: Value| json!({"addresses": [ip], "conditions": conditions, "targetRef": {"name": name, "uid": name}});
        let slice = |endpoints: Value| json!({"ports": [{"port": 8000}, {"port": 9}], "endpoints": endpoints});
        let slices = [
            slice(json!([entry("a", "fd00::1", json!({"ready": true}))])),
            slice(json!([
                entry("a", "10.0.0.1", json!({})),
                entry(
                    "b",
                    "10.0.0.2",
                    json!({"ready": false, "serving": true, "terminating": true})
                ),
                entry("c", "10.0.0.3", json!({"ready": false})),
                entry("metadata", "169.254.169.254", json!({})),
                entry("name", "a.example", json!({})),
            ])),
            json!({"ports": null, "endpoints": null}),
        ];
        let found = hosts("v", slices.iter().flat_map(|slice| of_slice(slice, 8000).unwrap()));
        let found =
            found.iter().map(|it| (&*it.id, it.addrs.len(), it.pod.as_ref().unwrap().withdrawn));
        assert!(found.eq([
            ("v@a", 2, None),
            ("v@b", 1, Some(TERMINATING)),
            ("v@c", 1, Some(NOT_READY))
        ]));
        assert!(of_slice(&slices[0], 80).err().unwrap().contains("[8000, 9]"));
    }
}
