//! The gateway run from an nginx file, beside a real nginx and behind one.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::support::*;

/// A server process that listens on `socket(folder)`, so that no port has to be guessed.
pub struct Server {
    child: Child,
    client: reqwest::Client,
    _folder: tempfile::TempDir,
}

fn socket(folder: &Path) -> PathBuf {
    folder.join("listen")
}

/// A folder with `site.conf`, in which `LISTEN` stands for the folder's socket.
fn site(text: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let listen = format!("listen unix:{};", socket(folder.path()).display());
    fs::write(folder.path().join("site.conf"), text.replace("LISTEN", &listen)).unwrap();
    folder
}

impl Server {
    /// `None` where nginx is not installed.
    pub async fn nginx(text: &str) -> Option<Self> {
        let folder = site(text);
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path t;"));
        let http = format!("access_log off; {} include site.conf;", temporary.concat());
        let main = format!(
            "daemon off; master_process off; error_log stderr crit; pid pid; events {{}} http {{ {http} }}"
        );
        fs::write(folder.path().join("nginx.conf"), main).unwrap();
        let spawn = |program| {
            Command::new(program)
                .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                .arg(folder.path())
                .spawn()
        };
        let Ok(child) = spawn("nginx").or_else(|_| spawn("/usr/sbin/nginx")) else {
            assert!(std::env::var_os("CI").is_none(), "CI needs nginx");
            eprintln!("skipped: nginx is not installed");
            return None;
        };
        Some(Self::listening(child, folder).await)
    }

    async fn gateway(text: &str) -> Self {
        let folder = site(text);
        let mut command = dio();
        command.args([
            "serve",
            "--nginx",
            "site.conf",
            "--admin-listen",
            "off",
            "--runtime-dir",
            ".",
        ]);
        let child =
            command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Self::listening(child.unwrap(), folder).await
    }

    async fn listening(child: Child, folder: tempfile::TempDir) -> Self {
        let socket = socket(folder.path());
        let client = client().unix_socket(socket.clone()).build().unwrap();
        let mut server = Self { child, client, _folder: folder };
        until("the server listens", async || {
            assert_eq!(server.child.try_wait().unwrap(), None, "the server exited");
            UnixStream::connect(&socket).is_ok()
        })
        .await;
        server
    }

    fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(format!("http://llm.example:8443{path}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs the gateway on a port from the OS. The folder holds its file.
pub fn serve(text: &str, flags: &[&str]) -> (Dio, tempfile::TempDir) {
    let folder = site(text);
    let file = folder.path().join("site.conf");
    (Dio::spawn(None, &[&["--nginx", file.to_str().unwrap()], flags].concat()), folder)
}

#[tokio::test]
async fn a_backend_sees_the_paths_and_headers_that_nginx_gives_it() {
    let [engine] = mocks(Config::instant());
    let text = format!(
        r#"upstream pool {{ server {}; }}
        server {{
            LISTEN
            client_max_body_size 1k;
            proxy_set_header Host $host;
            proxy_set_header X-Real-IP $remote_addr;
            proxy_set_header X-Seen "$scheme ${{http_x_team}}/$arg_user $cookie_id $request_uri";
            proxy_set_header Cookie "";
            location /v1/ {{ proxy_pass http://pool; location /v1/files {{ return 404; }} }}
            location ~* \.bin$ {{ return 404; }}
            location ^~ /coder/ {{ proxy_pass http://pool/v1/; }}
            location = /ask {{ proxy_pass http://pool/v1/chat/completions; }}
            location /api/ {{ proxy_pass http://pool/a/; location ~ /x$ {{ proxy_pass http://pool; }} }}
            location / {{ return 404; }}
        }}"#,
        engine.addr()
    );
    let Some(nginx) = Server::nginx(&text).await else { return };
    let gateway = Server::gateway(&text).await;
    let outcome = async |server: &Server, path: &str, prompt: &str| {
        let before = engine.requests().len();
        let request = server.post(path).header("x-team", "t").header("cookie", "a=b; id=7");
        let status = Reply::of(request.json(&chat(prompt))).await.status;
        let seen = engine.requests().get(before).map(|seen| {
            let headers = ["host", "x-real-ip", "x-seen", "cookie", "x-team"];
            (seen.path.clone(), headers.map(|name| seen.headers.get(name).cloned()))
        });
        (status, seen)
    };

    let mut served = 0;
    for path in [
        "/v1/chat/completions?user=u",
        "/v1/other",
        "/v1/files/1",
        "/v1/%66iles",
        "/v1//files",
        "/v1/a.BIN",
        "/coder/a.bin",
        "/coder/chat/completions",
        "/coder/a%20b?c=%20",
        "/ask",
        "/ask/more",
        "/api/y",
        "/api/x",
        "/elsewhere",
    ] {
        let expected = outcome(&nginx, path, "hi").await;
        served += usize::from(expected.0 == 200);
        assert_eq!(outcome(&gateway, path, "hi").await, expected, "{path}");
    }
    assert_eq!(served, 8);
    for server in [&nginx, &gateway] {
        assert_eq!(outcome(server, CHAT, &"a".repeat(2000)).await, (413, None));
    }
}

#[tokio::test]
async fn a_backup_serves_only_when_the_socket_backend_is_gone_and_a_down_one_never() {
    let folder = tempfile::tempdir().unwrap();
    let mut primary =
        Mock::start_unix(Config::instant().named("primary"), &socket(folder.path())).unwrap();
    let [backup, down] = mocks(Config::instant());
    let text = format!(
        "upstream pool {{ server {} down; server {} backup; server {}; }}",
        down.addr(),
        backup.addr(),
        primary.url()
    );
    let (gateway, _file) = serve(&text, &[]);
    let is_up = |backend: &&Value| backend["state"] == "up" && backend["engine"] != "openai";
    until("both are up", async || gateway.backends().await.iter().filter(is_up).count() >= 2).await;

    for expected in ["primary", "b0"] {
        for turn in 0..6 {
            let request = streamed(&format!("{expected} {turn}"), 4);
            let reply = gateway.chat(&request).await;
            assert!(reply.answers(&request), "{reply:?}");
            assert_eq!(reply.header("x-mock-name"), expected);
        }
        primary.kill();
    }
    assert!(down.requests().is_empty());
}

#[tokio::test]
async fn round_robin_on_request_follows_the_weights() {
    let [heavy, light] = mocks(Config::instant());
    let text =
        format!("upstream pool {{ server {} weight=3; server {}; }}", heavy.addr(), light.addr());
    let (gateway, _file) = serve(&text, &["--strategy", "round_robin"]);
    let gateway = gateway.all_up().await;
    for _ in 0..12 {
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
    assert_eq!((heavy.requests().len(), light.requests().len()), (9, 3));
}

#[tokio::test]
async fn a_kept_hash_method_picks_the_backend_that_nginx_picks() {
    let engines: [Mock; 3] = mocks(Config::instant());
    let [a, b, c] = engines.each_ref().map(Mock::addr);
    for (method, strategy) in [("", "hash"), ("consistent", "sticky")] {
        let text = format!(
            "upstream pool {{ hash $http_x_user {method}; server {a} weight=2; server {b}; server {c}; }}
            server {{ LISTEN location / {{ proxy_pass http://pool; }} }}"
        );
        let Some(nginx) = Server::nginx(&text).await else { return };
        let (gateway, _file) = serve(&text, &["--strategy", strategy]);
        let gateway = gateway.all_up().await;
        for user in 0..24 {
            let mut picks = Vec::new();
            for request in [nginx.post(CHAT), gateway.post(CHAT)] {
                let reply =
                    Reply::of(request.header("x-user", format!("user-{user}")).json(&chat("hi")))
                        .await;
                assert_eq!(reply.status, 200);
                picks.push(reply.header("x-mock-name").to_owned());
            }
            assert_eq!(picks[0], picks[1], "{strategy}, user-{user}");
        }
    }
}

#[tokio::test]
async fn a_reload_reads_the_nginx_file_again() {
    let [old, new] = mocks(Config::instant());
    let pool = |engine: &Mock| format!("upstream pool {{ server {}; }}", engine.addr());
    let (gateway, folder) = serve(&pool(&old), &[]);
    let reload = |text: &str| {
        fs::write(folder.path().join("site.conf"), text).unwrap();
        gateway.command(&["reload"])
    };

    let refused = reload(&format!(
        "{}\nserver {{ auth_basic a; location / {{ proxy_pass http://pool; }} }}",
        pool(&new)
    ));
    assert!(
        String::from_utf8_lossy(&refused.stderr).contains("site.conf:2: `auth_basic`"),
        "{refused:?}"
    );
    assert_eq!(gateway.chat(&chat("hi")).await.backend(), old.addr().to_string());

    assert!(reload(&pool(&new)).status.success());
    assert_eq!(gateway.chat(&chat("hi")).await.backend(), new.addr().to_string());
}

#[tokio::test]
async fn a_clients_key_stays_with_the_gateway_when_the_file_copies_the_header() {
    let [engine] = mocks(Config::instant());
    let text = format!(
        "server {{ LISTEN location / {{ proxy_pass {}; proxy_set_header Authorization $http_authorization; }} }}",
        engine.url()
    );
    let (gateway, _file) = serve(&text, &["--client-keys", "k"]);
    assert_eq!(Reply::of(gateway.post(CHAT).bearer_auth("k").json(&chat("hi"))).await.status, 200);
    assert_eq!(engine.requests()[0].headers.get("authorization"), None);
}

#[tokio::test]
async fn a_stream_flows_through_a_buffering_nginx_edited_as_advised() {
    let [engine] = mocks(Config::instant());
    let text = format!(
        "upstream pool {{ server {}; }}
        server {{ LISTEN location /v1/ {{ allow all; deny all; proxy_pass http://pool; }} }}",
        engine.addr()
    );
    let (gateway, _file) = serve(&text, &["--upstream", "pool"]);
    let log = gateway.log();
    let advice = |start: &str| log.lines().find_map(|line| line.split_once(start)).expect(&log).1;
    // The advice was written before the OS chose the port.
    let upstream =
        advice("add to `http`: ").replace("127.0.0.1:0", &gateway.url["http://".len()..]);
    let edited = upstream + &text.replace("proxy_pass http://pool;", advice("change to: "));
    let Some(nginx) = Server::nginx(&edited).await else { return };

    // The engine holds its reply open, so a first token can only come unbuffered.
    engine.inject(Fault::AtToken(2, Break::Stall));
    let request = streamed("hi", 8);
    let mut response = nginx.post(CHAT).json(&request).send().await.unwrap();
    let mut body = Vec::new();
    while !String::from_utf8_lossy(&body).contains("\"content\"") {
        body.extend(response.chunk().await.unwrap().unwrap());
    }
    assert_eq!(gateway.in_flight().await, [1]);
    engine.heal();
    let headers = response.headers().clone();
    body.extend(response.bytes().await.unwrap());
    let reply = Reply { status: 200, headers, body: String::from_utf8(body).unwrap() };
    assert!(reply.answers(&request), "{reply:?}");
}
