//! Timeouts, the body limit and retries. What the file does not state keeps the gateway's default.

use super::routes::ProxyPass;
use super::units::BadUnit;
use super::{Lowering, units};

type Measure = fn(&str) -> Result<u64, BadUnit>;

const MINUTE_MS: u64 = 60_000;
/// Stands for `client_max_body_size 0`, and is the most that the setting takes.
const UNLIMITED_BYTES: u64 = 1 << 40;

fn milliseconds(text: &str) -> Result<u64, BadUnit> {
    units::time(text).map(|time| time.as_millis() as u64)
}

fn bytes(text: &str) -> Result<u64, BadUnit> {
    units::size(text).map(|size| if size == 0 { UNLIMITED_BYTES } else { size })
}

impl Lowering<'_> {
    pub(super) fn client_timeout(&mut self, routes: &[ProxyPass<'_>]) {
        self.timeout(routes, &["client_body_timeout", "send_timeout"], &["client_timeout"]);
    }

    fn timeout(&mut self, routes: &[ProxyPass<'_>], names: &[&'static str], keys: &[&str]) {
        if let Some((ms, origin)) = self.largest(routes, names, milliseconds, MINUTE_MS) {
            keys.iter()
                .for_each(|key| self.set(&format!("server.{key}"), &origin, format!("{ms}ms")));
        }
    }

    /// `routes` are those of one pool.
    pub(super) fn limits(&mut self, routes: &[ProxyPass<'_>]) {
        // nginx limits the gap between two reads, which is what each of these is to its reply.
        let gaps = ["first_token_timeout", "stall_timeout", "tool_stall_timeout", "timeout"];
        self.timeout(routes, &["proxy_connect_timeout"], &["connect_timeout"]);
        self.timeout(routes, &["proxy_read_timeout"], &gaps);
        if let Some((size, origin)) =
            self.largest(routes, &["client_max_body_size"], bytes, 1 << 20)
        {
            let size = if size >= UNLIMITED_BYTES { 0 } else { size };
            self.set("server.body_size_cap_bytes", &origin, size.to_string());
        }
        self.retries(routes);
    }

    /// A pool has one limit for all its paths, so it takes the most generous.
    fn largest(
        &mut self,
        routes: &[ProxyPass<'_>],
        names: &[&'static str],
        measure: Measure,
        default: u64,
    ) -> Option<(u64, super::Origin)> {
        let (mut values, mut stated) = (Vec::new(), Vec::new());
        for (route, name) in routes.iter().flat_map(|r| names.iter().map(move |name| (r, name))) {
            let Some((directive, text)) = route.one(name, self.reader) else {
                values.push(default);
                continue;
            };
            let value = self.reader.accept(&directive.origin, measure(text));
            values.extend(value);
            stated.extend(value.map(|value| (value, directive)));
        }
        let (_, directive) = stated.into_iter().max_by_key(|(value, _)| *value)?;
        let largest = values.iter().copied().max()?;
        if values.iter().any(|&value| value != largest) {
            let names = names.join("` and `");
            let message = format!("the most generous `{names}` applies to every path of its pool");
            self.reader.notice(&directive.origin, message);
        }
        Some((largest, directive.origin.clone()))
    }

    fn retries(&mut self, routes: &[ProxyPass<'_>]) {
        for route in routes {
            let conditions = route.all("proxy_next_upstream").map(|d| (d, "off"));
            for (directive, off) in
                conditions.chain(route.all("proxy_next_upstream_tries").map(|d| (d, "1")))
            {
                if directive.args.iter().any(|argument| argument.eq_ignore_ascii_case(off)) {
                    self.set("server.retries", &directive.origin, "false");
                    self.set("server.resume", &directive.origin, "false");
                } else {
                    let message = format!("the gateway's retry rules replace `{}`", directive.name);
                    self.reader.notice(&directive.origin, message);
                }
            }
        }
    }
}
