//! Sorts the directives around a `proxy_pass` into honoured, ignored and refused.
//!
//! Only what is known to be harmless is ignored. Skipping an access rule would open the backends,
//! and a third-party module's directive may be one.

use super::Lowering;
use super::syntax::Directive;

/// A name that ends in `*` is a prefix.
const HONOURED: &str = "server upstream location listen http2 proxy_pass proxy_set_header \
    proxy_connect_timeout proxy_read_timeout client_body_timeout send_timeout client_max_body_size \
    proxy_next_upstream proxy_next_upstream_tries ssl_certificate ssl_certificate_key proxy_ssl_verify \
    proxy_ssl_name proxy_ssl_trusted_certificate proxy_ssl_certificate* proxy_ssl_crl";

const HARMLESS: &str = "access_log error_log log_format log_not_found log_subrequest open_log_file_cache \
    rewrite_log server_name server_names_hash_* server_name_in_redirect server_tokens map map_hash_* \
    geo split_clients set types types_hash_* variables_hash_* default_type charset* root index \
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
    proxy_intercept_errors proxy_ignore_* proxy_pass_header proxy_hide_header proxy_cookie_* \
    proxy_socket_keepalive proxy_ssl_server_name proxy_ssl_protocols proxy_ssl_ciphers \
    proxy_ssl_session_reuse proxy_ssl_verify_depth ssl_protocols ssl_ciphers ssl_prefer_server_ciphers \
    ssl_session_cache ssl_session_timeout ssl_session_ticket* ssl_dhparam ssl_ecdh_curve ssl_stapling* \
    ssl_trusted_certificate ssl_client_certificate ssl_verify_depth ssl_buffer_size ssl_early_data";

const ACCESS_RULES: &str = "allow deny auth_* limit_* internal ssl_verify_client ssl_reject_handshake \
    secure_link* valid_referers access_by_lua* modsecurity*";

const ROUTING: &str = "if rewrite return try_files error_page mirror rewrite_by_lua* content_by_lua* \
    js_content fastcgi_pass uwsgi_pass scgi_pass grpc_pass memcached_pass";

/// What a single word turns into no rule at all.
const SWITCHED_OFF: [(&str, &str); 7] = [
    ("allow", "all"),
    ("auth_basic", "off"),
    ("auth_request", "off"),
    ("mirror", "off"),
    ("ssl_verify_client", "off"),
    ("proxy_pass_request_headers", "on"),
    ("proxy_pass_request_body", "on"),
];

fn is_in(list: &str, name: &str) -> bool {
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

impl Lowering<'_> {
    /// Checks a block that proxied requests pass through.
    pub(super) fn audit(&mut self, block: &[Directive]) {
        for directive in block {
            match directive.name.as_str() {
                name if is_in(HONOURED, name) => {}
                "add_header" | "more_set_headers" => {
                    let message = "reply headers are not added; for CORS, set `allowed_origins`";
                    self.reader.notice(&directive.origin, message);
                }
                _ if is_harmless(directive) => self.ignore_plain(directive),
                name if is_in(ACCESS_RULES, name) => {
                    self.refuse(directive, "is an access rule that the gateway does not enforce");
                }
                name if is_in(ROUTING, name) => self.refuse_routing(directive),
                _ => self.refuse(directive, "is unknown to the gateway, and may be an access rule"),
            }
        }
    }

    /// Checks a location that nginx answers by itself, and the gateway will answer with 404.
    pub(super) fn audit_unproxied(&mut self, block: &[Directive]) {
        for directive in block.iter().filter(|d| is_in(ROUTING, &d.name) && !is_harmless(d)) {
            let first = directive.args.first().map_or("", String::as_str);
            let stays_here = match directive.name.as_str() {
                "return" => first.starts_with(['2', '4', '5']),
                "try_files" => directive.args.last().is_some_and(|last| last.starts_with('=')),
                _ => false,
            };
            if !stays_here {
                self.refuse_routing(directive);
            }
        }
    }

    fn refuse_routing(&mut self, directive: &Directive) {
        self.refuse(directive, "is routing that the gateway does not do");
    }

    /// A directive that lost its `;` swallows the next one, which nginx would not have loaded.
    fn ignore_plain(&mut self, directive: &Directive) {
        let is_rule = |word: &&String| is_in("allow deny auth_basic auth_request limit_req", word);
        match directive.args.iter().skip(1).find(is_rule) {
            Some(word) if directive.name != "set" => {
                self.reader.error(&directive.origin, format!("is a `;` missing before `{word}`?"));
            }
            _ => self.ignore(directive),
        }
    }
}
