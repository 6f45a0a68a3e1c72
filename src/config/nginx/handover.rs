//! The lines to change in an nginx that stays in front of the gateway.

use super::pool::NginxPool;
use super::routes::ProxyPass;
use crate::config::Settings;
use crate::config::reader::{Origin, printable};

pub(in crate::config) struct NginxHandover {
    upstream: String,
    origin: Origin,
    edits: Vec<String>,
}

impl NginxHandover {
    /// `None` once nginx sends everything to the gateway.
    ///
    /// The pool's own block stays as it is, so the gateway can go on reading its backends there.
    pub(super) fn new(pool: &NginxPool<'_>, routes: &[ProxyPass<'_>]) -> Option<Self> {
        let upstream = pool.gateway_name();
        let pending: Vec<_> =
            routes.iter().filter(|route| route.target.as_ref() != Some(&upstream)).collect();
        if pending.is_empty() {
            return None;
        }
        let mut edits = Vec::new();
        if pool.block.is_none() || routes.iter().any(|route| route.tls) {
            edits.push(format!(
                "{}: the edits remove what says how to reach the backends, \
                 so first save `dio config` with these flags as a dio.yaml, and serve that",
                pool.origin
            ));
        }
        edits.extend(pending.iter().map(|ProxyPass { pass, target, uri, .. }| match target {
            Some(_) => format!("{}: change to: proxy_pass http://{upstream}{uri};", pass.origin),
            None => {
                format!("{}: what goes to {} must go to http://{upstream}", pass.origin, pool.name)
            }
        }));
        Some(Self { upstream, origin: pool.origin.clone(), edits })
    }

    pub(in crate::config) fn lines(&self, settings: &Settings) -> Vec<String> {
        let Self { upstream, origin, edits } = self;
        let listeners = settings.listeners();
        let address = listeners.first().map_or("", |listener| &listener.address);
        let address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:");
        // The gateway's 503 is about one request, and must not take the gateway out of use.
        let block =
            format!("upstream {upstream} {{ server {address} max_fails=0; keepalive 64; }}");
        let add = format!("{origin}: to put the gateway behind nginx, add to `http`: {block}");
        [&add].into_iter().chain(edits).map(|line| printable(line)).collect()
    }
}
