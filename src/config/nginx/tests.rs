use std::fs;
use std::path::Path;
use std::process::Command;

use proptest::prelude::*;
use serde_json::json;

use super::syntax;
use crate::config::reader::Reader;
use crate::config::tests::{assert_has, assert_loads_again, load, repository, seeded};
use crate::config::{ConfigErrors, Loaded, Secret};

fn import(path: &Path, flags: &[&str]) -> Result<Loaded, ConfigErrors> {
    load(Path::new(""), &[&["--nginx", path.to_str().unwrap()], flags].concat(), &[])
}

fn sample(name: &str, flags: &[&str]) -> Result<Loaded, ConfigErrors> {
    let loaded = import(Path::new(&repository(&format!("tests/nginx/{name}.conf"))), flags)?;
    assert_loads_again(&loaded.settings);
    Ok(loaded)
}

fn snippet(text: &str, flags: &[&str]) -> Result<Loaded, ConfigErrors> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.conf"), text).unwrap();
    import(&folder.path().join("a.conf"), flags)
}

/// A pool, and on line 2 a server with `body`.
fn site(body: &str) -> String {
    format!(
        "upstream p {{ server 127.0.0.1:18001; }}\nserver {{ listen 127.0.0.1:18000; {body} }}\n"
    )
}

#[test]
fn a_bare_upstream_gives_backends_only() {
    let loaded = sample("bare-upstream", &[]).unwrap();
    let expected = json!({
        "backends": [
            {"id": "127.0.0.1:18101", "url": "http://127.0.0.1:18101", "weight": 3},
            {"id": "127.0.0.1:18102", "url": "http://127.0.0.1:18102"},
            {"id": "localhost:18103", "url": "http://localhost:18103"},
            {"id": "127.0.0.1:80", "url": "http://127.0.0.1"},
        ],
        "models": {"unknown": "forward"},
    });
    assert_eq!(loaded.settings.document(false), expected);
    assert_has(&loaded.notices.join("\n"), &["--strategy round_robin keeps it"]);
}

#[test]
fn an_excerpt_with_no_server_is_one_site() {
    let pool = "upstream p { server 127.0.0.1:18001; }";
    let (rules, pass) = ("allow 192.0.2.0/24; deny all;", "proxy_pass http://p;");
    let key = "if ($http_authorization != k) { return 401; }";
    for (excerpt, body) in [
        (format!("location /v1/ {{ {rules} {pass} }}"), None),
        (format!("{rules} {key} location /v1/ {{ {pass} }} location /a {{ deny all; }}"), None),
        (rules.into(), Some(format!("{rules} location / {{ {pass} }}"))),
        (format!("{key} {pass}"), Some(format!("{key} location / {{ {pass} }}"))),
    ] {
        let meant = snippet(&site(body.as_ref().unwrap_or(&excerpt)), &["-p", "8085"]).unwrap();
        for text in [format!("{pool}\n{excerpt}"), format!("http {{ {pool}\n{excerpt} }}")] {
            let loaded = snippet(&text, &[]).unwrap();
            assert_eq!(loaded.settings, meant.settings, "{text}");
            assert_has(&loaded.notices.join("\n"), &["a.conf:2: ", "read as one site"]);
        }
    }
    let alone = snippet("location /llm/ { proxy_pass http://127.0.0.1:18001/; }", &[]).unwrap();
    assert_eq!(alone.settings.document(false)["server"]["locations"][0]["to"], "/");

    let (root, admin) = (format!("location / {{ {pass} }}"), "location /admin { deny all; }");
    let beside = snippet(&format!("{}{admin}", site(&root)), &[]).unwrap();
    assert_eq!(beside.settings, snippet(&site(&format!("{root} {admin}")), &[]).unwrap().settings);
}

#[test]
fn no_misplaced_access_rule_is_passed_over() {
    let (pool, site) = ("upstream p { server a; }", site("location / { proxy_pass http://p; }"));
    let site = site.replace('\n', " ");
    for (before, rule) in [
        (pool.into(), "auth_basic staff;"),
        (pool.into(), "location / { deny all; }"),
        (pool.into(), "location /v1/ { auth_request /a; proxy_pass http://p; }"),
        (format!("http {{ {site} }}"), "deny all;"),
        (format!("http {{ {site} }}"), "location / { deny all; }"),
        (format!("http {{ {site} }}"), "http { deny all; }"),
        (format!("{site} server {{ listen 1; }}"), "location /a { deny all; }"),
        (
            format!("{pool} server {{ location / {{ proxy_pass http://p; }}"),
            "server { deny all; } }",
        ),
    ] {
        assert_has(
            &snippet(&format!("{before}\n{rule}"), &[]).unwrap_err().to_string(),
            &["a.conf:2: "],
        );
    }
}

#[test]
fn a_snippet_gives_listener_limits_and_headers() {
    let loaded = sample("confd-least-conn", &[]).unwrap();
    let expected = json!({
        "listen": ["127.0.0.1:18200"],
        "body_size_cap_bytes": 32 << 20,
        "first_token_timeout": "15m", "stall_timeout": "15m", "tool_stall_timeout": "15m",
        "locations": ["/"],
        "set_headers": {
            "host": "$host", "x-forwarded-for": "$proxy_add_x_forwarded_for",
            "x-forwarded-proto": "$scheme", "x-real-ip": "$remote_addr",
        },
    });
    assert_eq!(loaded.settings.document(false)["server"], expected);
    assert_has(&loaded.notices.join("\n"), &["replaces least_conn", "proxy_buffering (line 14)"]);
}

#[test]
fn every_server_parameter_is_honoured() {
    let document = sample("failover-mixed", &[]).unwrap().settings.document(false);
    let expected = json!([
        {"id": "127.0.0.1:18501", "url": "http://127.0.0.1:18501", "weight": 4, "max_conns": 16,
            "max_fails": 2, "fail_timeout": "1m 30s"},
        {"id": "::1:18502", "url": "http://[::1]:18502", "max_conns": 4, "fail_timeout": "45s"},
        {"id": "unix:run-llm-sample-gpu.sock", "url": "unix:/run/llm-sample-gpu.sock", "max_fails": 0},
        {"id": "127.0.0.1:18504", "url": "http://127.0.0.1:18504", "down": true},
        {"id": "localhost:18505", "url": "http://localhost:18505", "backup": true},
    ]);
    assert_eq!(document["backends"], expected);
    assert_eq!(document["server"]["connect_timeout"], "750ms");
    assert_eq!(document["server"]["body_size_cap_bytes"], 0);
}

#[test]
fn each_upstream_and_address_is_a_pool() {
    for (name, expected) in [
        ("direct-ollama", "localhost:18301, unix:/run/llm-sample-embed.sock"),
        ("multi-pool-routing", "chat, coder, embed, webui"),
    ] {
        let settings = sample(name, &[]).unwrap().settings;
        let pools = settings.upstreams.listed().iter().map(|pool| &*pool.upstream.name);
        assert_eq!(Vec::from_iter(pools).join(", "), expected);
    }
    let bare = snippet("upstream a { server a; } upstream b { server b; }", &[]).unwrap_err();
    assert_has(&bare.to_string(), &["a, b", "--upstream"]);
    let typo = sample("multi-pool-routing", &["--upstream", "cht"]).unwrap_err();
    assert_has(&typo.to_string(), &["did you mean `chat`?"]);
}

#[test]
fn one_pool_sits_behind_nginx() {
    let chat = sample("multi-pool-routing", &["--upstream", "CHAT", "-p", "9"]).unwrap();
    let document = chat.settings.document(false);
    assert_eq!(document["server"], json!({"port": 9}));
    let expected = json!({"session_header": "x-conversation", "hash_key": "$http_x_conversation"});
    assert_eq!(document["scheduler"], expected);
    assert_has(
        &chat.notices.join("\n"),
        &[
            "--strategy sticky keeps it",
            "upstream chat_dio { server 127.0.0.1:9 ",
            ":23: change to: proxy_pass http://chat_dio;",
            ":26: change to: proxy_pass http://chat_dio/health;",
        ],
    );

    let direct = sample("direct-ollama", &["--upstream", "localhost:18301"]).unwrap();
    assert_eq!(direct.settings.request_timeout_s.as_secs(), 1200);
    let big = sample("tls-auth-map", &["--upstream", "big"]).unwrap();
    let expected = json!({"id": "::1:18703", "url": "https://[::1]:18703", "tls_verify": false, "tls_name": "localhost"});
    assert_eq!(big.settings.document(false)["backends"][1], expected);
    assert_has(&big.notices.join("\n"), &["first save `dio config`"]);
}

#[test]
fn the_file_means_the_same_after_the_advised_edit() {
    let before = site("deny all; location / { proxy_pass http://p; proxy_read_timeout 1h; }");
    let after = before.replace("//p;", "//p_dio;") + "upstream p_dio { server 127.0.0.1:8085; }";
    let [before, after] = [before, after].map(|text| snippet(&text, &["--upstream", "p"]).unwrap());
    assert_eq!(before.settings, after.settings);
    assert!(!after.notices.concat().contains("proxy_pass"));
}

#[test]
fn no_access_rule_or_routing_is_dropped() {
    for rule in [
        "auth_basic llm;",
        "auth_basic llm; auth_basic_user_file absent;",
        "auth_jwt llm;",
        "set_real_ip_from 10.0.0.1; real_ip_header proxy_protocol;",
        "limit_conn a 1;",
        "limit_req zone=a;",
        "limit_except GET { auth_basic llm; }",
        "if ($ssl_client_v_remain = 0) { return 401; }",
        "if ($http_authorization != 'Bearer ${KEY}') { return 401; }",
        "if (-f /maintenance) { return 503; }",
        "if ($http_a) { third_party_guard on; }",
        "if ($http_a ~ '^(?!b)') { return 403; }",
        "ssl_verify_client on;",
        "access_by_lua_block { s = '}' .. [=[ } ]=] -- }\n }",
        "third_party_guard on;",
        "error_page 502 = @other;",
        "proxy_buffering off deny all;",
    ] {
        for text in [
            site(&format!("location / {{ proxy_pass http://p; {rule} }}")),
            site(&format!("{rule} location / {{ proxy_pass http://p; }}")),
            site(&format!("location / {{ {rule} location /a {{ proxy_pass http://p; }} }}")),
            format!("\n{rule}{}", site("location / { proxy_pass http://p; }")),
        ] {
            let Err(errors) = snippet(&text, &[]) else { panic!("{text} loads") };
            assert_has(&errors.to_string(), &["a.conf:2: "]);
            assert!(snippet(&text, &["--upstream", "p"]).is_ok(), "{text}");
        }
    }
}

#[test]
fn a_refusal_names_its_true_reason() {
    let root = "location / { proxy_pass http://p; }";
    for (text, cause) in [
        (site(&format!("{root} location /a {{ content_by_lua_block {{ }} }}")), "is Lua"),
        (site(&format!("{root} location /a {{ proxy_pass https://p; }}")), "TLS towards"),
        (site(&format!("{root} location /a {{ try_files $uri /b; }}")), "serves files"),
        (site("location / { proxy_pass http://$pool; }"), "does not know"),
        (site("location / { proxy_pass http://$arg_host:80; }"), "address from the request"),
        (site(&format!("listen 9 proxy_protocol; {root}")), "proxy_protocol"),
        (site(&format!("proxy_set_header A $mapped; {root}")), "unknown variable"),
    ] {
        assert_has(&snippet(&text, &[]).unwrap_err().to_string(), &[cause]);
    }
}

#[test]
fn locations_match_in_nginx_order() {
    let text = site(
        r"location /v1/ { proxy_pass http://p; location /v1/admin { deny all; } }
        location ~* /private$ { return 403; }
        location ^~ /coder/ { proxy_pass http://p/v1/; }
        location = /ready { proxy_pass http://p/health; }
        location /api/ { proxy_pass http://p$request_uri; location ~ ^/api/(pull|push) { deny all; } }",
    );
    let settings = snippet(&text, &[]).unwrap().settings;
    assert_loads_again(&settings);
    for (path, served) in [
        ("/v1/models", Some("/v1/models")),
        ("/v1/admin/a", None),
        ("/v1/PRIVATE", None),
        ("/coder/private", Some("/v1/private")),
        ("/ready", Some("/health")),
        ("/ready/a", None),
        ("/api/chat", Some("/api/chat")),
        ("/api/pull", None),
        ("/", None),
    ] {
        assert_eq!(crate::access::tests::served_as(&settings, path).as_deref(), served, "{path}");
    }
}

#[test]
fn a_key_in_a_header_becomes_the_backends_key() {
    let text =
        site("location / { proxy_pass http://p; proxy_set_header Authorization 'Bearer sk-1'; }");
    let loaded = snippet(&text, &[]).unwrap();
    assert_eq!(loaded.settings.backends[0].api_key, Some(Secret::new("sk-1")));
    assert!(!format!("{loaded:?}{}", loaded.settings.document(true)).contains("sk-1"));
    assert_has(
        &snippet(&text, &["--host", "0.0.0.0"]).unwrap_err().to_string(),
        &["allow_anonymous"],
    );
}

#[test]
fn the_common_shapes_are_printed_so_that_they_load_again_without_their_keys() {
    for entry in fs::read_dir(repository("tests/nginx/rules")).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        let text = text.replace("LISTEN", "listen 127.0.0.1:18000;").replace("ENGINE", "a:1");
        let settings = snippet(&text, &[]).unwrap_or_else(|e| panic!("{path:?}: {e}")).settings;
        let printed = serde_yaml::to_string(&settings.document(false)).unwrap();
        assert!(!format!("{printed}{settings:?}").contains("sesame"), "{printed}");
        if text.contains("sesame") {
            let again = crate::config::from_yaml(&printed, "dio.yaml").unwrap().settings;
            assert_eq!(again.document(false), settings.document(false));
        } else {
            assert_loads_again(&settings);
        }
    }
}

#[test]
fn what_only_decorates_a_reply_never_stops_a_file_from_loading() {
    let text = "map $a $unused { hostnames; *.a 1; }".to_owned()
        + &site(
            "set $timing $request_time; add_header X-Timing $timing; add_header Connection a;
            location / { proxy_pass http://p; add_header X-Upstream $upstream_addr; }
            location /up { return 200 $time_iso8601; }
            location /status { stub_status; set_real_ip_from 10.0.0.1; allow 127.0.0.1; deny all; }",
        );
    let notices = snippet(&text, &[]).unwrap().notices.join("\n");
    assert_has(&notices, &["a.conf:3: this header is left out", "a.conf:4: the text is left out"]);
}

#[test]
fn each_server_keeps_its_own_rules() {
    let server = |port, key| {
        let check = format!("if ($http_x_team != {key}) {{ return 401; }}");
        format!("server {{ listen {port}; location / {{ {check} proxy_pass http://a:1; }} }}")
    };
    let settings = snippet(&(server(8, "a") + &server(9, "b")), &[]).unwrap().settings;
    let [first, second] = settings.sites.all() else { panic!("{settings:?}") };
    assert_ne!(first.locations, second.locations);
    let open = server(8, "a") + "server { listen 9; location / { proxy_pass http://a:1; } }";
    let together = snippet(&open, &["--listen", "0.0.0.0:7"]).unwrap_err();
    assert_has(&together.to_string(), &["guarded differently"]);
}

#[test]
fn files_with_several_sites_are_printed_so_that_they_load_again() {
    for name in ["names", "pools", "passwords", "login", "limits", "real-ip"] {
        let text = site_file(name);
        let settings = snippet(&text, &[]).unwrap_or_else(|e| panic!("{name}: {e}")).settings;
        let printed = serde_yaml::to_string(&settings.document(false)).unwrap();
        let again = crate::config::from_yaml(&printed, "dio.yaml").unwrap().settings;
        assert_eq!(again.document(false), settings.document(false));
    }
}

fn site_file(name: &str) -> String {
    let folder = repository("tests/nginx/sites");
    let text = fs::read_to_string(format!("{folder}/{name}.conf")).unwrap();
    let places = "FIRST SECOND CHAT CODER APP LOGIN NOBODY".split(' ').zip(18000..);
    let text = places.fold(text, |text, (it, port)| text.replace(it, &format!("127.0.0.1:{port}")));
    text.replace("FOLDER", &folder)
}

#[test]
fn a_snippet_has_the_rules_of_the_file_around_it() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    fs::create_dir_all(folder.path().join("conf.d/a")).unwrap();
    write("conf.d/a/llm.conf", &site("location / { proxy_pass http://p; }"));
    write("conf.d/a/other.conf", "server { listen 9; location / { fastcgi_pass a:1; } }");
    for (rule, served) in [("deny all;", None), ("", Some("/v1/a"))] {
        write("nginx.conf", &format!("events {{}} http {{ {rule} include conf.d/a/*.conf; }}"));
        let settings = import(&folder.path().join("conf.d/a/llm.conf"), &[]).unwrap().settings;
        assert_eq!(crate::access::tests::served_as(&settings, "/v1/a").as_deref(), served);
    }
    let other = "server { listen 127.0.0.1:18000 default_server; root /srv; }";
    write("nginx.conf", &format!("http {{ {other} include conf.d/a/*.conf; }}"));
    let settings = import(&folder.path().join("conf.d/a/llm.conf"), &[]).unwrap().settings;
    let default = settings.sites.find(&settings.listeners()[0].entrance(), Some("b")).unwrap();
    assert!(!settings.sites.all()[default].proxies());
}

#[test]
fn a_variable_chooses_among_the_addresses_that_it_is_given() {
    let file = |body: &str| format!("server {{ listen 9; location / {{ {body} }} }}");
    for body in
        ["set $a a:1; proxy_pass http://$a;", "set $a http://a:1; proxy_pass ${a}$request_uri;"]
    {
        assert_eq!(snippet(&file(body), &[]).unwrap().settings.backends[0].id, "a:1");
    }
    let either = file("set $a a:1; if ($args) { set $a b:1; } proxy_pass http://$a;");
    assert_eq!(snippet(&either, &[]).unwrap().settings.upstreams.listed().len(), 2);
}

#[test]
fn a_stronger_source_cannot_drop_an_access_rule() {
    let text = site("location / { if ($http_x_key != a) { return 401; } proxy_pass http://p; }");
    let errors = snippet(&text, &["--locations", "/v1/"]).unwrap_err();
    assert_has(&errors.to_string(), &["--locations: ", "would replace access rules"]);
    assert!(snippet(&text, &["--address-rules", "deny 192.0.2.1"]).is_ok());
}

#[test]
fn a_checked_key_is_reason_enough_to_lend_the_backends() {
    let text = site(
        "location / { if ($http_authorization != 'Bearer a') { return 401; }
            proxy_pass http://p; proxy_set_header Authorization 'Bearer sk-1'; }",
    );
    assert!(snippet(&text, &["--host", "0.0.0.0"]).unwrap().settings.checks_clients());
}

#[test]
fn a_whole_configuration_follows_its_includes() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let pair = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    write("a.pem", &(pair.cert.pem() + &pair.signing_key.serialize_pem()));
    write("servers", "server a:1; server a:1;");
    write(
        "nginx.conf",
        "events {} stream { upstream t { server b:1; } } http { include conf.d/*; }",
    );
    write("conf.d/.swap", "}");
    write(
        "conf.d/llm.conf",
        "upstream p { include servers; include none/*; }
        server { listen 80; return 308 https://$host; }
        server { listen 443 ssl http2; listen [::]:443 ssl; ssl_certificate a.pem; ssl_certificate_key a.pem;
            location / { proxy_pass http://p; proxy_next_upstream off; } }",
    );
    let whole = import(&folder.path().join("nginx.conf"), &[]).unwrap();
    let document = whole.settings.document(false);
    assert_eq!(document["sites"][1]["listen"], json!(["0.0.0.0:443 tls", "[::]:443 tls"]));
    assert_eq!(document["backends"][1]["id"], "a:1-2");
    assert_eq!((whole.settings.retries, whole.inputs.files.len()), (false, 4));
    let part = import(&folder.path().join("conf.d/llm.conf"), &[]).unwrap();
    assert_eq!(part.settings, whole.settings);

    write("servers", "\ninclude servers;");
    let cycle = import(&folder.path().join("nginx.conf"), &[]).unwrap_err();
    assert_has(&cycle.to_string(), &["servers:2: ", "includes itself"]);
}

/// Whether `nginx -t` accepts `text` inside `http`; `None` without nginx.
fn nginx_accepts(text: &str) -> Option<bool> {
    let folder = tempfile::tempdir().unwrap();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|n| format!("{n}_temp_path t;"));
    let main = format!(
        "pid pid; events {{}} http {{ access_log off; {} include a; }}",
        temporary.concat()
    );
    fs::write(folder.path().join("nginx.conf"), main).unwrap();
    fs::write(folder.path().join("a"), text).unwrap();
    let run = |program| {
        let flags = ["-t", "-e", "stderr", "-c", "nginx.conf", "-p"];
        Command::new(program).args(flags).arg(folder.path()).output()
    };
    let output = run("nginx").or_else(|_| run("/usr/sbin/nginx")).ok()?;
    // What follows the syntax check binds the ports, which another test may hold.
    Some(String::from_utf8_lossy(&output.stderr).contains("syntax is ok"))
}

#[test]
fn accepts_and_rejects_what_nginx_does() {
    let servers = [
        "127.0.0.1",
        "[::1]",
        "::1",
        "127.0.0.1:0",
        "127.0.0.1:65536",
        "http://127.0.0.1",
        "127.0.0.1/a",
        "unix:/a.sock",
        "$a",
        "",
        "127.0.0.1 backup",
        "127.0.0.1 down",
        "127.0.0.1 weight=0",
        "127.0.0.1 weight=1 weight=2",
        "127.0.0.1 Weight=2",
        "127.0.0.1 \"weight=2\"",
        "127.0.0.1 weight=\"2\"",
        "127.0.0.1 weight=1.5",
        "127.0.0.1 max_conns=-1",
        "127.0.0.1 fail_timeout=500ms",
        "127.0.0.1 fail_timeout=1y",
        "127.0.0.1 'fail_timeout=1m 30s'",
        "127.0.0.1 fail_timeout=1s1m",
        "127.0.0.1;",
        "127.0.0.1;#}\nserver 127.0.0.2",
        "'127.0.0.1'a",
        "127.0.0.1\nserver 127.0.0.2",
        "127.0.0.1; hash a#b}c",
        "127.0.0.1; hash ${host}a consistent",
        "127.0.0.1; hash a b",
    ];
    let locations = [
        "client_max_body_size 1G;",
        "client_max_body_size 10MB;",
        "client_max_body_size 1m; client_max_body_size 2m;",
        "proxy_read_timeout 1h30m;",
        "proxy_read_timeout 1.5s;",
        "proxy_read_timeout 5 6;",
        "proxy_set_header A;",
        r#"proxy_set_header A "\"b\\";"#,
        "proxy_set_header A $nope;",
        "proxy_pass http://p;",
        "nonsense;",
        "};",
        "proxy_buffering off",
        "include absent;",
        "include absent/*;",
        "if ($a) { return 401; }",
        "if ( $args ) { return 401; }",
        "if $args { return 401; }",
        "if ($args == a) { return 401; }",
        "if ($args) { if ($args) { return 401; } }",
        "if ($args) { deny all; }",
        "return;",
        "return 1000;",
        "rewrite a;",
        "rewrite a /b onward;",
        "allow 10.0.0.0/33;",
        "allow localhost;",
        "deny ::1/128;",
        "add_header A b sometimes;",
        "limit_except { deny all; }",
        "proxy_bind 127.0.0.1;",
    ];
    let bodies = [
        "location ~ a { proxy_pass http://p/b; }",
        "location ~ a{2} { proxy_pass http://p; }",
        "location ~ 'a{2}' { proxy_pass http://p; }",
        "location =/a { proxy_pass http://p/b; }",
        "location / { proxy_pass http://p:80; }",
        "location / { proxy_pass p; }",
        "proxy_pass http://p;",
        "location / { proxy_pass http://p; } location / {}",
        "location / { proxy_pass http://P; ",
    ];
    let others =
        ["upstream p {}", "upstream p { server 127.0.0.1; } upstream P { server 127.0.0.1; }"];
    let cases = (servers.iter().map(|server| format!("upstream p {{ server {server}; }}")))
        .chain(locations.map(|line| site(&format!("location / {{ proxy_pass http://p; {line} }}"))))
        .chain(bodies.map(site))
        .chain(others.map(String::from));
    for text in cases {
        let Some(expected) = nginx_accepts(&text) else {
            assert!(std::env::var_os("CI").is_none(), "CI needs nginx");
            return eprintln!("skipped: nginx is not installed");
        };
        let verdict = snippet(&text, &[]);
        assert_eq!(verdict.is_ok(), expected, "{text}\n{:?}", verdict.err());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn quoted_words_come_back_as_written(words in prop::collection::vec("[a;{}#$'\"\\\\ \né]{0,6}", 1..5)) {
        let quote = |word: &String| format!("\"{}\" ", word.replace('\\', "\\\\").replace('"', "\\\""));
        let text = format!("a {};", words.iter().map(quote).collect::<String>());
        let directives = syntax::parse(&text, Path::new("a"), &mut Reader::default()).unwrap();
        prop_assert_eq!(&directives[0].args, &words);
    }

    #[test]
    fn damaged_rules_load_or_name_the_place(
        name in prop::sample::select(vec!["key-by-map", "key-by-set", "rewrites", "addresses"]),
        at in 80..500_usize, cut in 0..12_usize, junk in "[;{}()$~?1'\\\\ =!é]{0,3}",
    ) {
        let text = fs::read_to_string(repository(&format!("tests/nginx/rules/{name}.conf"))).unwrap();
        let mut text = text.replace("LISTEN", "listen 9;").replace("ENGINE", "a:1");
        text.replace_range(at.min(text.len())..(at + cut).min(text.len()), &junk);
        match snippet(&text, &[]) {
            Ok(loaded) => drop(crate::access::tests::served_as(&loaded.settings, "/llm/v1/a")),
            Err(errors) => prop_assert!(errors.to_string().lines().skip(1).all(|line| line.contains("a.conf")), "{}", errors),
        }
    }

    #[test]
    fn damaged_sites_load_or_name_the_place(
        name in prop::sample::select(vec!["names", "pools", "passwords", "login", "limits", "real-ip"]),
        at in 0..1200_usize, cut in 0..12_usize, junk in "[;{}()$~@*1'\\\\ =!é]{0,3}",
    ) {
        let mut text = site_file(name);
        let at = at % text.len();
        text.replace_range(at..(at + cut).min(text.len()), &junk);
        match snippet(&text, &[]) {
            Ok(loaded) => drop(crate::access::tests::served_as(&loaded.settings, "/map/v1/a")),
            Err(errors) => prop_assert!(errors.to_string().lines().skip(1).all(|line| line.contains("a.conf")), "{}", errors),
        }
    }

    #[test]
    fn a_damaged_file_loads_or_names_the_place(at in 0..800_usize, cut in 0..12_usize, junk in "[;{}#$'\"\\\\ =:/0é]{0,3}") {
        let mut text = fs::read_to_string(repository("tests/nginx/failover-mixed.conf")).unwrap();
        text.replace_range(at..at + cut, &junk);
        if let Err(errors) = snippet(&text, &[]) {
            prop_assert!(errors.to_string().lines().skip(1).all(|line| line.contains("a.conf")), "{}", errors);
        }
    }
}
