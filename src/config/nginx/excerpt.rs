//! Excerpts as guides print them: `location`s and access rules with no `server` around them.
//!
//! nginx would not load one. Here it is completed, so that none of its rules is passed over.

use super::audit::{is_in, may_guard};
use super::syntax::{Directive, named};
use crate::config::reader::{Origin, Reader, quote};

const OF_A_SERVER: &str = "location listen if return rewrite set break";
const OF_A_LOCATION: &str = "proxy_pass limit_except";
const OF_THE_PROCESS: &str = "events worker_* user pid daemon load_module env";
/// The argument of a `server` that was not written.
const IMPLIED: &str = "(implied)";

pub(super) fn complete(file: &mut Vec<Directive>, reader: &mut Reader) {
    let Some(main) = file.iter().position(|it| it.name == "http") else {
        file.retain(|it| !is_in(OF_THE_PROCESS, &it.name));
        return complete_http(file, reader);
    };
    for (index, directive) in file.iter_mut().enumerate() {
        let name = directive.name.as_str();
        if index == main {
            complete_http(directive.block.get_or_insert_default(), reader);
        } else if is_in("http server location allow deny if auth_* limit_*", name) {
            let message = "is outside the first `http` block, where its rules would not apply";
            reader.error(&directive.origin, format!("{} {message}", quote(name)));
        }
    }
}

/// Such a server has no port of nginx's, so the gateway keeps its own.
pub(super) fn lacks_listener(server: &Directive) -> bool {
    server.says(IMPLIED) && named(server.children(), "listen").next().is_none()
}

fn complete_http(http: &mut Vec<Directive>, reader: &mut Reader) {
    if named(http, "server").next().is_some() {
        return adopt_locations(http, reader);
    }
    let is_of_a_site = |it: &&Directive| is_in("location proxy_pass", &it.name) || may_guard(it);
    let Some(at) = http.iter().find(is_of_a_site).map(|it| it.origin.clone()) else { return };
    let mut site = take(http, OF_A_SERVER);
    let mut root = take(http, OF_A_LOCATION);
    if !root.is_empty() || named(&site, "location").next().is_none() {
        if named(&root, "proxy_pass").next().is_none()
            && let Some(pool) = named(http, "upstream").find_map(|it| it.args.first())
        {
            root.push(directive("proxy_pass", &format!("http://{pool}"), None, &at));
        }
        site.push(directive("location", "/", Some(root), &at));
    }
    reader.notice(&at, "this is in no `server`, so the file is read as one site");
    http.push(directive("server", IMPLIED, Some(site), &at));
}

/// A `}` that came too early leaves a `location` beside its server.
fn adopt_locations(http: &mut Vec<Directive>, reader: &mut Reader) {
    let strays = take(http, "location");
    let mut servers: Vec<_> = http.iter_mut().filter(|it| it.name == "server").collect();
    for stray in strays {
        if let [server] = servers.as_mut_slice() {
            let message =
                format!("this `location` is read as a part of the `server` at {}", server.origin);
            reader.notice(&stray.origin, message);
            server.block.get_or_insert_default().push(stray);
        } else {
            reader.error(&stray.origin, "this `location` is in no `server`; move it into one");
        }
    }
}

fn take(block: &mut Vec<Directive>, names: &str) -> Vec<Directive> {
    block.extract_if(.., |it| is_in(names, &it.name)).collect()
}

pub(super) fn directive(
    name: &str,
    argument: &str,
    block: Option<Vec<Directive>>,
    at: &Origin,
) -> Directive {
    Directive { name: name.into(), args: vec![argument.into()], block, origin: at.clone() }
}
