//! Sorts the directives around a `proxy_pass` into honoured, ignored and refused.
//!
//! Only what is known to be harmless is ignored. Skipping an access rule would open the backends,
//! and a third-party module's directive may be one.

use super::Lowering;
use super::routes::{ProxyPass, all};
use super::syntax::{Directive, named};

/// A name that ends in `*` is a prefix.
const HONOURED: &str = "server upstream location listen http2 proxy_pass proxy_set_header \
    proxy_connect_timeout proxy_read_timeout client_body_timeout send_timeout client_max_body_size \
    proxy_next_upstream proxy_next_upstream_tries ssl_certificate ssl_certificate_key proxy_ssl_verify \
    proxy_ssl_name proxy_ssl_trusted_certificate proxy_ssl_certificate* proxy_ssl_crl \
    add_header proxy_hide_header default_type server_name error_page auth_basic_user_file \
    auth_request_set limit_req_zone limit_req_status limit_req_dry_run limit_conn_zone \
    limit_conn_status limit_conn_dry_run ssl_client_certificate ssl_verify_depth ssl_crl";

/// Honoured, and each makes a file without a `server` a site.
const CHECKS: &str = "allow deny auth_basic auth_request satisfy limit_req limit_conn \
    set_real_ip_from real_ip_*";
/// The same, outside a `location`.
const OF_A_CONNECTION: &str = "ssl_verify_client ssl_reject_handshake";

/// Honoured in a `server` or a `location`, and in an `if` there.
const ACTIONS: &str = "return rewrite break";

const HARMLESS: &str = "access_log error_log log_format log_not_found log_subrequest \
    open_log_file_cache rewrite_log server_names_hash_* server_name_in_redirect server_tokens \
    map map_hash_* geo split_clients set types types_hash_* variables_hash_* charset* root index \
    autoindex* expires etag sendfile* aio directio tcp_nopush tcp_nodelay keepalive_* \
    lingering_* reset_timedout_connection gzip* brotli* zstd* open_file_cache* output_buffers \
    postpone_output client_body_buffer_size client_body_temp_path client_body_in_* \
    client_header_* large_client_header_buffers chunked_transfer_encoding underscores_in_headers \
    merge_slashes ignore_invalid_headers absolute_redirect port_in_redirect http2_* http3* \
    quic_* resolver* limit_req_log_level limit_conn_log_level lua_* fastcgi_temp_path \
    uwsgi_temp_path scgi_temp_path proxy_temp_* proxy_max_temp_file_size proxy_http_version \
    proxy_buffer* proxy_busy_buffers_size proxy_request_buffering proxy_cache* proxy_no_cache \
    proxy_redirect proxy_send_timeout proxy_next_upstream_timeout proxy_headers_hash_* \
    proxy_intercept_errors proxy_ignore_* proxy_pass_header proxy_cookie_* \
    proxy_socket_keepalive proxy_ssl_server_name proxy_ssl_protocols proxy_ssl_ciphers \
    proxy_ssl_session_reuse proxy_ssl_verify_depth ssl_protocols ssl_ciphers \
    ssl_prefer_server_ciphers ssl_session_cache ssl_session_timeout ssl_session_ticket* \
    ssl_dhparam ssl_ecdh_curve ssl_stapling* ssl_trusted_certificate ssl_buffer_size \
    ssl_early_data ssl_conf_command ssl_certificate_cache ssl_certificate_compression \
    ssl_key_log ssl_ech_file proxy_ssl_conf_command proxy_ssl_key_log proxy_bind \
    proxy_socket_rcvbuf proxy_socket_sndbuf proxy_limit_rate proxy_force_ranges proxy_send_lowat \
    proxy_pass_trailers max_headers max_ranges early_hints add_trailer add_trailer_inherit \
    send_lowat read_ahead postpone_gzipping gunzip* connection_pool_size request_pool_size \
    subrequest_output_buffer_size if_modified_since msie_* recursive_error_pages \
    disable_symlinks directio_alignment aio_write override_charset source_charset \
    uninitialized_variable_warn limit_rate limit_rate_after auth_delay status_zone \
    fastcgi_buffer* fastcgi_busy_buffers_size fastcgi_connect_timeout fastcgi_read_timeout \
    fastcgi_send_timeout uwsgi_read_timeout otel_* opentelemetry* opentracing* \
    vhost_traffic_status_zone";

const ACCESS_RULES: &str = "auth_* limit_* secure_link* valid_referers modsecurity* ssl_ocsp*";

pub(super) const ROUTING: &str = "try_files mirror rewrite_by_lua* content_by_lua* js_content \
    fastcgi_pass uwsgi_pass scgi_pass grpc_pass memcached_pass";

/// What a single word turns into no rule at all.
const SWITCHED_OFF: [(&str, &str); 4] = [
    ("add_header_inherit", "on"),
    ("mirror", "off"),
    ("proxy_pass_request_headers", "on"),
    ("proxy_pass_request_body", "on"),
];

pub(super) fn is_in(list: &str, name: &str) -> bool {
    list.split(' ')
        .any(|entry| entry.strip_suffix('*').map_or(entry == name, |p| name.starts_with(p)))
}

fn is_harmless(directive: &Directive) -> bool {
    let name = directive.name.as_str();
    is_in(HARMLESS, name)
        || SWITCHED_OFF.iter().any(|&(switch, word)| switch == name && directive.says(word))
}

/// Whether it is an access rule, or may be one.
pub(super) fn may_guard(directive: &Directive) -> bool {
    !is_in(HONOURED, &directive.name) && !is_harmless(directive)
}

/// Whether an `auth_request` in the route's server asks the route's location.
fn is_asked(route: &ProxyPass<'_>) -> bool {
    let own = route.levels.last().copied().unwrap_or_default();
    let mut blocks = route.levels.first().into_iter().copied().collect::<Vec<_>>();
    let path =
        named(route.server.children(), "location").find(|it| std::ptr::eq(it.children(), own));
    let path = path.and_then(|location| location.args.last());
    while let Some(block) = blocks.pop() {
        if named(block, "auth_request").any(|it| {
            it.args.first().zip(path).is_some_and(|(asked, path)| asked.starts_with(path))
        }) {
            return true;
        }
        blocks.extend(block.iter().map(Directive::children));
    }
    false
}

impl Lowering<'_> {
    /// Checks the blocks that a route's requests pass through.
    pub(super) fn audit(&mut self, route: &ProxyPass<'_>) {
        self.audit_password(&route.levels);
        for (depth, block) in route.levels.iter().enumerate() {
            let (in_server, in_location) = (depth >= 1, depth >= 2);
            for directive in *block {
                match directive.name.as_str() {
                    name if in_server && (name == "if" || is_in(ACTIONS, name)) => {}
                    "server" if in_server => {
                        let message = "this `server` is inside another; is a `}` missing?";
                        self.reader.error(&directive.origin, message);
                    }
                    "limit_except" if in_location => self.audit_limit_except(directive, route),
                    "internal" if in_location => {}
                    "proxy_pass_request_body" if in_location && is_asked(route) => {}
                    "proxy_method" if in_location && directive.says("GET") && is_asked(route) => {}
                    name if !in_location && is_in(OF_A_CONNECTION, name) => {}
                    _ => self.audit_directive(directive),
                }
            }
        }
    }

    /// nginx would let everyone in, which cannot be meant.
    fn audit_password(&mut self, levels: &[&[Directive]]) {
        if let Some(realm) = all(levels, "auth_basic").find(|it| !it.says("off"))
            && all(levels, "auth_basic_user_file").next().is_none()
        {
            self.reader.error(&realm.origin, "`auth_basic` has no `auth_basic_user_file`");
        }
    }

    fn audit_directive(&mut self, directive: &Directive) {
        match directive.name.as_str() {
            "set" | "map" | "geo" | "split_clients" if self.defines_needed_variable(directive) => {}
            "proxy_hide_header" | "default_type" | "server_name" | "limit_req_zone"
            | "limit_conn_zone" => self.check_ends(directive),
            name if is_in(HONOURED, name) || is_in(CHECKS, name) => {}
            "more_set_headers" => {
                let message = "these headers are not added; use `add_header`";
                self.reader.notice(&directive.origin, message);
            }
            _ if is_harmless(directive) => {
                self.check_ends(directive);
                self.ignore(directive);
            }
            name if is_in("if limit_except internal", name)
                || is_in(ACTIONS, name)
                || is_in(OF_A_CONNECTION, name) =>
            {
                self.reader.error(&directive.origin, format!("`{name}` is not allowed here"));
            }
            _ => self.refuse_other(directive),
        }
    }

    fn refuse_other(&mut self, directive: &Directive) {
        let reason = match directive.name.as_str() {
            name if name.contains("_by_lua") => "is Lua, which the gateway does not run",
            name if name.starts_with("js_") => "is JavaScript, which the gateway does not run",
            "try_files" => "serves files, which the gateway does not",
            name if is_in(ACCESS_RULES, name) => {
                "is an access rule that the gateway does not enforce"
            }
            name if is_in(ROUTING, name) => "is routing that the gateway does not do",
            name if is_in("sub_filter* proxy_set_body proxy_method proxy_pass_request_*", name) => {
                "changes a request or a reply in a way that the gateway does not"
            }
            _ => "is unknown to the gateway, and may be an access rule",
        };
        self.refuse(directive, reason);
    }

    fn defines_needed_variable(&self, directive: &Directive) -> bool {
        let name =
            if directive.name == "set" { directive.args.first() } else { directive.args.last() };
        name.is_some_and(|name| self.definitions.is_needed(name))
    }

    /// Checks the inside of an `if`.
    pub(super) fn audit_conditional(&mut self, block: &[Directive]) {
        for directive in block {
            match directive.name.as_str() {
                name if name == "add_header" || is_in(ACTIONS, name) => {}
                name if is_in(HONOURED, name) || is_in(CHECKS, name) => {
                    self.refuse(directive, "is not supported inside an `if`");
                }
                _ => self.audit_directive(directive),
            }
        }
    }

    fn audit_limit_except(&mut self, limit: &Directive, route: &ProxyPass<'_>) {
        self.audit_password(&[&route.levels[..], &[limit.children()]].concat());
        for directive in limit.children() {
            match directive.name.as_str() {
                name if is_in("allow deny auth_basic*", name) => {}
                name if is_in(HONOURED, name) || is_in(CHECKS, name) => {
                    self.refuse(directive, "is not supported inside a `limit_except`");
                }
                _ => self.audit_directive(directive),
            }
        }
    }

    /// Checks a location that nginx answers by itself. Unless a rule answers, the gateway gives 404.
    pub(super) fn audit_unproxied(&mut self, block: &[Directive]) {
        for directive in block.iter().filter(|d| is_in(ROUTING, &d.name) && !is_harmless(d)) {
            let ends_here = directive.args.last().is_some_and(|last| last.starts_with('='));
            if directive.name != "try_files" || !ends_here {
                self.refuse_other(directive);
            }
        }
    }

    /// A directive that lost its `;` swallows the next one, which nginx would not have loaded.
    fn check_ends(&mut self, directive: &Directive) {
        const RULES: &str = "allow deny auth_basic auth_request limit_req limit_conn limit_except if return ssl_verify_client";
        let swallowed = directive.args.iter().skip(1).find(|word| is_in(RULES, word));
        if let Some(word) = swallowed.filter(|_| directive.name != "set") {
            self.reader.error(&directive.origin, format!("is a `;` missing before `{word}`?"));
        }
    }
}
