//! The rules on what a module may use and define.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::sources::{ELAPSED, Path, Sources};

/// The folders that decide. They are handed the time and the RNG, and do no I/O.
pub const CORE: [&str; 10] = [
    "model", "clients", "cluster", "routing", "exchange", "api", "engines", "access", "journal",
    "trace",
];
/// The rest of the crate that the core may use: the settings, the count of bytes held, and the
/// lines of requests that it wakes.
const BESIDE_THE_CORE: [&str; 3] = ["config", "memory", "waiters"];

/// What the core may not use. The longest match in this list and the next decides.
const FORBIDDEN: &str = "std::time::Instant std::time::SystemTime::now \
    std::time::SystemTime::elapsed std::env std::fs std::os std::process std::thread \
    std::io::stdin std::io::stdout std::io::stderr std::net::TcpListener std::net::TcpStream \
    std::net::ToSocketAddrs std::net::UdpSocket print println eprint eprintln dbg \
    fastrand fastrand::Rng::new fastrand::Rng::default rand getrandom \
    tokio rustix reqwest pingora pingora_core pingora_proxy pingora_load_balancing";
const ALLOWED: &str = "fastrand::Rng pingora::http \
    pingora_load_balancing::Backend pingora_load_balancing::selection";

/// Each use of a clock, I/O or a global RNG in the core.
pub fn impurities(sources: &Sources) -> BTreeSet<String> {
    let is_core = |module: &Path| module.get(1).is_some_and(|top| CORE.contains(&top.as_str()));
    let is_impure = |used: &Path| match used.as_slice() {
        [root, top, ..] if root == "crate" => {
            sources.is_module(&used[..2])
                && !is_core(used)
                && !BESIDE_THE_CORE.contains(&top.as_str())
        }
        _ => is_forbidden(&used.join("::")),
    };
    let found = sources.uses().filter(|(module, used)| is_core(module) && is_impure(used));
    found.map(|(module, used)| describe(module, &used)).collect()
}

fn is_forbidden(path: &str) -> bool {
    let longest_match = |list: &str| {
        let covers = |entry: &&str| path == *entry || path.starts_with(&format!("{entry}::"));
        list.split(' ').filter(covers).map(str::len).max()
    };
    let is_glob_over_one = path
        .strip_suffix('*')
        .is_some_and(|parent| FORBIDDEN.split(' ').any(|entry| entry.starts_with(parent)));
    path == ELAPSED || is_glob_over_one || longest_match(FORBIDDEN) > longest_match(ALLOWED)
}

fn describe(module: &[String], used: &[String]) -> String {
    format!("{} uses {}", module.join("::"), used.join("::"))
}

/// For each module, the siblings that it uses, each with one such use.
type Graph = BTreeMap<Path, BTreeMap<Path, String>>;

/// Each pair of sibling files or folders that use each other, be it by way of others, with the uses
/// that close the cycle.
pub fn cycles(sources: &Sources) -> Vec<Vec<String>> {
    let mut graph = Graph::new();
    for (module, used) in sources.uses() {
        let shared = module.iter().zip(&used).take_while(|(ours, theirs)| ours == theirs).count();
        if let (Some(from), Some(to)) = (module.get(..=shared), used.get(..=shared))
            && sources.is_module(from)
            && sources.is_module(to)
        {
            let edges = graph.entry(from.to_vec()).or_default();
            edges.entry(to.to_vec()).or_insert_with(|| describe(module, &used));
        }
    }
    let pairs =
        graph.keys().flat_map(|a| graph.keys().filter(move |b| a < *b).map(move |b| (a, b)));
    pairs.filter_map(|(a, b)| Some([chain(&graph, a, b)?, chain(&graph, b, a)?].concat())).collect()
}

/// The fewest uses that lead from one sibling to another.
fn chain(graph: &Graph, from: &Path, to: &Path) -> Option<Vec<String>> {
    let mut seen = BTreeSet::from([from]);
    let mut open = VecDeque::from([(from, Vec::new())]);
    while let Some((module, uses)) = open.pop_front() {
        if module == to {
            return Some(uses);
        }
        for (next, by) in graph.get(module).into_iter().flatten() {
            if seen.insert(next) {
                open.push_back((next, uses.iter().chain([by]).cloned().collect()));
            }
        }
    }
    None
}

/// Each name that stands for several types, with their modules. Commands and tools are left out:
/// each command has its own `Args`.
pub fn shared_names(sources: &Sources) -> BTreeMap<&str, Vec<String>> {
    let mut modules = BTreeMap::<_, Vec<_>>::new();
    for (module, name) in sources.types() {
        if module.get(1).is_none_or(|top| top != "cli" && top != "tools") {
            modules.entry(name).or_default().push(module.join("::"));
        }
    }
    modules.retain(|_, modules| modules.len() > 1);
    modules
}
