//! Sorts the directives around a `proxy_pass` into honoured, ignored and refused.
//!
//! Only what is known to be harmless is ignored. Skipping an access rule would open the backends,
//! and a third-party module's directive may be one.

use super::Lowering;
use super::routes::Route;
use super::syntax::{Directive, named};

/// A name that ends in `*` is a prefix.
const HONOURED: &str = "server upstream location listen http2 proxy_pass proxy_set_header \
    proxy_connect_timeout proxy_read_timeout client_body_timeout send_timeout client_max_body_size \
    proxy_next_upstream proxy_next_upstream_tries ssl_certificate ssl_certificate_key proxy_ssl_verify \
    proxy_ssl_name proxy_ssl_trusted_certificate proxy_ssl_certificate* proxy_ssl_crl \
    add_header proxy_hide_header default_type";

/// Honoured in a `server` or a `location`, and in an `if` there.
const ACTIONS: &str = "return rewrite break";

const HARMLESS: &str = "access_log error_log log_format log_not_found log_subrequest open_log_file_cache \
    rewrite_log server_name server_names_hash_* server_name_in_redirect server_tokens map map_hash_* \
    geo split_clients set types types_hash_* variables_hash_* charset* root index \
    autoindex* expires etag sendfile* aio directio tcp_nopush tcp_nodelay keepalive_* lingering_* \
    reset_timedout_connection gzip* brotli* zstd* open_file_cache* output_buffers postpone_output \
    client_body_buffer_size client_body_temp_path client_body_in_* client_header_* \
    large_client_header_buffers chunked_transfer_encoding underscores_in_headers merge_slashes \
    ignore_invalid_headers absolute_redirect port_in_redirect http2_* http3* quic_* resolver* \
    limit_req_zone limit_req_status limit_req_log_level limit_conn_zone limit_conn_status \
    limit_conn_log_level auth_basic_user_file satisfy set_real_ip_from real_ip_* lua_* \
    fastcgi_temp_path uwsgi_temp_path scgi_temp_path proxy_temp_* proxy_max_temp_file_size \
    proxy_http_version proxy_buffer* proxy_busy_buffers_size proxy_request_buffering proxy_cache* \
    proxy_no_cache proxy_redirect proxy_send_timeout proxy_next_upstream_timeout proxy_headers_hash_* \
    proxy_intercept_errors proxy_ignore_* proxy_pass_header proxy_cookie_* \
    proxy_socket_keepalive proxy_ssl_server_name proxy_ssl_protocols proxy_ssl_ciphers \
    proxy_ssl_session_reuse proxy_ssl_verify_depth ssl_protocols ssl_ciphers ssl_prefer_server_ciphers \
    ssl_session_cache ssl_session_timeout ssl_session_ticket* ssl_dhparam ssl_ecdh_curve ssl_stapling* \
    ssl_trusted_certificate ssl_client_certificate ssl_verify_depth ssl_buffer_size ssl_early_data \
    ssl_conf_command ssl_certificate_cache ssl_certificate_compression ssl_key_log ssl_ech_file \
    proxy_ssl_conf_command proxy_ssl_key_log proxy_bind proxy_socket_rcvbuf proxy_socket_sndbuf \
    proxy_limit_rate proxy_force_ranges proxy_send_lowat proxy_pass_trailers max_headers max_ranges \
    early_hints add_trailer add_trailer_inherit send_lowat read_ahead postpone_gzipping gunzip* \
    connection_pool_size request_pool_size subrequest_output_buffer_size if_modified_since msie_* \
    recursive_error_pages disable_symlinks directio_alignment aio_write override_charset source_charset \
    uninitialized_variable_warn limit_rate limit_rate_after limit_req_dry_run limit_conn_dry_run \
    auth_delay status_zone fastcgi_buffer* fastcgi_busy_buffers_size fastcgi_connect_timeout \
    fastcgi_read_timeout fastcgi_send_timeout uwsgi_read_timeout";

const ACCESS_RULES: &str = "auth_* limit_* internal ssl_verify_client ssl_reject_handshake \
    secure_link* valid_referers access_by_lua* modsecurity*";

const ROUTING: &str = "try_files error_page mirror rewrite_by_lua* content_by_lua* \
    js_content fastcgi_pass uwsgi_pass scgi_pass grpc_pass memcached_pass";

/// What a single word turns into no rule at all.
const SWITCHED_OFF: [(&str, &str); 7] = [
    ("add_header_inherit", "on"),
    ("auth_basic", "off"),
    ("auth_request", "off"),
    ("mirror", "off"),
    ("ssl_verify_client", "off"),
    ("proxy_pass_request_headers", "on"),
    ("proxy_pass_request_body", "on"),
];

pub(super) fn is_in(list: &str, name: &str) -> bool {
    list.split(' ')
        .any(|entry| entry.strip_suffix('*').map_or(entry == name, |p| name.starts_with(p)))
}

fn is_harmless(directive: &Directive) -> bool {
    let name = directive.name.as_str();
    let reroutes = || directive.args.iter().any(|argument| argument.starts_with(['=', '@']));
    is_in(HARMLESS, name)
        || SWITCHED_OFF.iter().any(|&(switch, word)| switch == name && directive.says(word))
        || name == "error_page" && !reroutes()
}

/// Whether it is an access rule, or may be one.
pub(super) fn may_guard(directive: &Directive) -> bool {
    !is_in(HONOURED, &directive.name) && !is_harmless(directive)
}

/// Whether an `error_page` leads to a location that only returns a fixed error.
fn only_rewords(error_page: &Directive, server: &Directive) -> bool {
    let is_target = |it: &&Directive| it.args.last() == error_page.args.last();
    let returns_error = |d: &Directive| {
        d.name == "return" && d.args.first().is_some_and(|status| status.starts_with(['4', '5']))
    };
    named(server.children(), "location").find(is_target).is_some_and(|target| {
        let block = target.children();
        block.iter().any(returns_error)
            && block.iter().all(|d| {
                is_in("return add_header default_type internal", &d.name) || is_harmless(d)
            })
    })
}

fn rewrites(block: &[Directive]) -> bool {
    let changes_path =
        |it: &Directive| !it.args.last().is_some_and(|it| is_in("redirect permanent", it));
    named(block, "rewrite").any(changes_path)
        || named(block, "if").any(|it| rewrites(it.children()))
}

impl Lowering<'_> {
    /// Checks the blocks that a route's requests pass through.
    pub(super) fn audit(&mut self, route: &Route<'_>) {
        let sends_original = route.pass.args.iter().any(|url| url.ends_with("$request_uri"));
        if sends_original && route.levels.iter().any(|block| rewrites(block)) {
            self.refuse(
                route.pass,
                "with `$request_uri` undoes a `rewrite`, and the gateway does not",
            );
        }
        for (depth, block) in route.levels.iter().enumerate() {
            let (in_server, in_location) = (depth >= 1, depth >= 2);
            for directive in *block {
                match directive.name.as_str() {
                    name if in_server && (name == "if" || is_in(ACTIONS, name)) => {}
                    "server" if in_server => {
                        let message = "this `server` is inside another; is a `}` missing?";
                        self.reader.error(&directive.origin, message);
                    }
                    "limit_except" if in_location => self.audit_limit_except(directive),
                    "error_page" if only_rewords(directive, route.server) => self.ignore(directive),
                    _ => self.audit_directive(directive),
                }
            }
        }
    }

    fn audit_directive(&mut self, directive: &Directive) {
        match directive.name.as_str() {
            "set" | "map" | "geo" if self.defines_needed_variable(directive) => {}
            "allow" | "deny" if self.definitions.has_real_ip && !directive.says("all") => {
                self.refuse_real_ip(directive);
            }
            "allow" | "deny" => {}
            "proxy_hide_header" | "default_type" => self.check_ends(directive),
            name if is_in(HONOURED, name) => {}
            "more_set_headers" => {
                let message = "these headers are not added; use `add_header`";
                self.reader.notice(&directive.origin, message);
            }
            _ if is_harmless(directive) => {
                self.check_ends(directive);
                self.ignore(directive);
            }
            name if matches!(name, "if" | "limit_except") || is_in(ACTIONS, name) => {
                self.reader.error(&directive.origin, format!("`{name}` is not allowed here"));
            }
            name if is_in(ACCESS_RULES, name) => {
                self.refuse(directive, "is an access rule that the gateway does not enforce");
            }
            name if is_in(ROUTING, name) => self.refuse_routing(directive),
            _ => self.refuse(directive, "is unknown to the gateway, and may be an access rule"),
        }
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
                name if is_in(HONOURED, name) || is_in("allow deny", name) => {
                    self.refuse(directive, "is not supported inside an `if`");
                }
                _ => self.audit_directive(directive),
            }
        }
    }

    fn audit_limit_except(&mut self, limit: &Directive) {
        for directive in limit.children() {
            match directive.name.as_str() {
                name if is_in(HONOURED, name) => {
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
                self.refuse_routing(directive);
            }
        }
    }

    fn refuse_routing(&mut self, directive: &Directive) {
        self.refuse(directive, "is routing that the gateway does not do");
    }

    pub(super) fn refuse_real_ip(&mut self, directive: &Directive) {
        let reason =
            "needs the address that `set_real_ip_from` gives, and the gateway has the peer's";
        self.refuse(directive, reason);
    }

    /// A directive that lost its `;` swallows the next one, which nginx would not have loaded.
    fn check_ends(&mut self, directive: &Directive) {
        const RULES: &str = "allow deny auth_basic auth_request limit_req limit_except if return";
        let swallowed = directive.args.iter().skip(1).find(|word| is_in(RULES, word));
        if let Some(word) = swallowed.filter(|_| directive.name != "set") {
            self.reader.error(&directive.origin, format!("is a `;` missing before `{word}`?"));
        }
    }
}
