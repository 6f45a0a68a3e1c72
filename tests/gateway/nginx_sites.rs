//! Each file in tests/nginx/sites is served by nginx and by the gateway. The same request must get
//! the same status, from the same pool.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;

use base64::prelude::*;
use rcgen::{CertificateParams, CertifiedIssuer, DnType, KeyPair};
use reqwest::{Client, ClientBuilder, RequestBuilder};

use crate::nginx::Server;
use crate::support::*;
use crate::web_app;

const SITES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nginx/sites");

struct Pair {
    engines: [Mock; 2],
    /// `FIRST` and `SECOND`, of nginx and of the gateway.
    addresses: [[SocketAddr; 2]; 2],
    /// The status and the server of each reply so far.
    seen: BTreeSet<String>,
    _running: (Server, Dio, tempfile::TempDir),
}

/// No other test binds this host, so its ports stay free.
pub fn free_addresses<const N: usize>() -> [SocketAddr; N] {
    let host = IpAddr::from([127, 9, fastrand::u8(..), fastrand::u8(1..255)]);
    [(); N].map(|()| TcpListener::bind((host, 0)).unwrap()).map(|it| it.local_addr().unwrap())
}

fn from(source: &str) -> ClientBuilder {
    client()
        .local_address(source.parse::<IpAddr>().unwrap())
        .redirect(reqwest::redirect::Policy::none())
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

impl Pair {
    async fn start(file: &str, prepare: impl FnOnce(&Path)) -> Option<Self> {
        let (engines, folder) = (mocks(Config::instant()), tempfile::tempdir().unwrap());
        fs::copy(format!("{SITES}/htpasswd"), folder.path().join("htpasswd")).unwrap();
        prepare(folder.path());
        let [a, b, c, d, nobody] = free_addresses();
        let text = fs::read_to_string(format!("{SITES}/{file}.conf")).unwrap();
        let servers = [
            ("CHAT", engines[0].addr()),
            ("CODER", engines[1].addr()),
            ("APP", web_app::start("app", false)),
            ("LOGIN", web_app::start("login", false)),
            ("NOBODY", nobody),
        ];
        let filled = |first, second| {
            let all = servers.into_iter().chain([("FIRST", first), ("SECOND", second)]);
            let text =
                all.fold(text.clone(), |text, (name, it)| text.replace(name, &it.to_string()));
            text.replace("FOLDER", folder.path().to_str().unwrap())
        };
        let nginx = Server::nginx(&format!("{} server {{ LISTEN }}", filled(a, b))).await?;
        let path = folder.path().join("site.conf");
        fs::write(&path, filled(c, d)).unwrap();
        let gateway = Dio::spawn(None, &["--nginx", path.to_str().unwrap(), AS_WRITTEN]);
        until("each backend is known", async || {
            let is_known = |it: &Value| {
                it["state"] == "dead" || it["state"] == "up" && it["engine"] != "openai"
            };
            gateway.backends().await.iter().all(is_known)
        })
        .await;
        Some(Self {
            engines,
            addresses: [[a, b], [c, d]],
            seen: BTreeSet::new(),
            _running: (nginx, gateway, folder),
        })
    }

    async fn outcome(&self, request: RequestBuilder) -> Vec<String> {
        let before = self.engines.each_ref().map(|it| it.requests().len());
        let Ok(response) = request.send().await else { return vec!["closed".into()] };
        let certificate = response
            .extensions()
            .get::<reqwest::tls::TlsInfo>()
            .and_then(|it| it.peer_certificate());
        let certificate = certificate.map(|it| BASE64_STANDARD.encode(it)).unwrap_or_default();
        let reply = Reply::read(response).await;
        let server = reply.header("x-mock-name");
        let mut parts = vec![format!("{} {server}", reply.status).trim().into(), certificate];
        parts.extend((reply.status == 401).then(|| reply.header("www-authenticate").into()));
        parts.extend(["set-cookie", "x-asked"].map(|it| reply.header(it).into()));
        // nginx makes its own redirects absolute.
        parts.extend(reply.header("location").rsplit_once("/login").map(|it| it.1.into()));
        parts.extend((reply.status == 200 && server.is_empty()).then(|| reply.body.clone()));
        for asked in
            self.engines.iter().zip(before).flat_map(|(it, known)| it.requests().split_off(known))
        {
            parts.push(format!("{} {:?}", asked.path, asked.header("x-seen")));
        }
        parts
    }

    async fn compare(&mut self, request: impl Fn([SocketAddr; 2]) -> RequestBuilder) {
        let [nginx, gateway] = self.addresses.map(&request);
        let asked = format!("{gateway:?}");
        let expected = self.outcome(nginx).await;
        assert_eq!(self.outcome(gateway).await, expected, "{asked}");
        self.seen.insert(expected[0].clone());
    }

    /// A chat and a GET under each of `prefixes`, with each of `headers`.
    async fn compare_all(&mut self, client: &Client, prefixes: &str, headers: &[(&str, String)]) {
        for (prefix, (name, value)) in
            prefixes.split(' ').flat_map(|it| headers.iter().map(move |h| (it, h)))
        {
            let url = |[first, _]: [SocketAddr; 2], path| format!("http://{first}{prefix}{path}");
            self.compare(|at| client.post(url(at, CHAT)).header(*name, value).json(&chat("hi")))
                .await;
            self.compare(|at| client.get(url(at, "/v1/other?q=1")).header(*name, value)).await;
        }
    }

    fn has_seen(&self, outcomes: &str) {
        assert!(outcomes.split(", ").all(|it| self.seen.contains(it)), "{:?}", self.seen);
    }
}

#[tokio::test]
async fn a_site_is_chosen_by_port_and_name() {
    let Some(mut pair) = Pair::start("names", |_| {}).await else { return };
    let client = from("127.0.0.1").build().unwrap();
    let hosts = "first.test LLM.A.TEST llm.a.test.:80 llm.a.test:1:2 a.test b.a.test llm.b.test llm.a.org llm.org \
        gpu7.org gpu7.test other.example unknown.example";
    for (host, port) in hosts.split(' ').flat_map(|host| [(host, 0), (host, 1)]) {
        pair.compare(|at| {
            client.post(format!("http://{}{CHAT}", at[port])).header("host", host).json(&chat("hi"))
        })
        .await;
    }
    pair.has_seen("200, 200 app, 200 b0, closed");
}

#[tokio::test]
async fn a_pool_is_chosen_by_location_or_variable() {
    let challenge = |folder: &Path| {
        fs::create_dir_all(folder.join(".well-known/acme-challenge")).unwrap();
        fs::write(folder.join(".well-known/acme-challenge/token"), "proof").unwrap();
    };
    let Some(mut pair) = Pair::start("pools", challenge).await else { return };
    let client = from("127.0.0.1").build().unwrap();
    let keys = ["code", "web", "none", "a", "b", "c", "d"].map(|it| ("x-key", it.to_owned()));
    pair.compare_all(&client, " /coder /map /half /if /inner /sent /else /query /app", &keys).await;
    for path in [
        "/health",
        "/metrics",
        "/api/tags",
        "/",
        "/debug/status",
        "/.well-known/acme-challenge/token",
        "/.well-known/acme-challenge/none",
    ] {
        pair.compare(|[first, _]| client.get(format!("http://{first}{path}"))).await;
    }
    pair.has_seen("200, 200 app, 200 login, 200 b0, 200 b1, 404, 500");
}

#[tokio::test]
async fn a_password_is_asked_for_as_by_nginx() {
    let Some(mut pair) = Pair::start("passwords", |_| {}).await else { return };
    let users = "bcrypt apr1 sha256 sha512 sha1 crypt md5 openssl plain salted nobody".split(' ');
    let all = users
        .flat_map(|user| ["sesame", "Sesame", ""].map(|it| ("authorization", basic(user, it))));
    pair.compare_all(&from("127.0.0.1").build().unwrap(), "", &Vec::from_iter(all)).await;
    let some = [basic("apr1", "sesame"), basic("apr1", "no"), "Basic !".into(), "Bearer a".into()];
    for source in ["127.0.0.1", "127.0.0.2"] {
        let (client, headers) =
            (from(source).build().unwrap(), some.clone().map(|it| ("authorization", it)));
        pair.compare_all(&client, "/open /any /all /read /fixed /app", &headers).await;
    }
    pair.has_seen("200, 200 app, 200 b0, 401, 403");
}

#[tokio::test]
async fn an_outside_check_decides_as_in_nginx() {
    let Some(mut pair) = Pair::start("login", |_| {}).await else { return };
    let tokens = ["sesame", "banned", "moved", "crash", "wrong"].map(|it| format!("Bearer {it}"));
    let tokens =
        tokens.into_iter().chain([basic("apr1", "sesame")]).map(|it| ("authorization", it));
    let headers =
        Vec::from_iter(tokens.chain([("x-key", "code".into()), ("x-seen", "root".into())]));
    for source in ["127.0.0.1", "127.0.0.2"] {
        let client = from(source).build().unwrap();
        pair.compare_all(&client, " /open /any /either /dead /fixed /told /page /app", &headers)
            .await;
        pair.compare(|[first, _]| {
            client.get(format!("http://{first}/_auth")).bearer_auth("sesame")
        })
        .await;
    }
    let client = from("127.0.0.1").build().unwrap();
    for token in ["sesame", "banned"] {
        pair.compare(|[first, _]| client.get(format!("http://{first}/verify")).bearer_auth(token))
            .await;
    }
    pair.has_seen("200 app, 200 b0, 302, 401, 403, 404, 500");
}

#[tokio::test]
async fn limits_refuse_what_nginx_refuses() {
    let Some(mut pair) = Pair::start("limits", |_| {}).await else { return };
    let keys = ["a", "b", "code"].map(|it| ("x-key", it.to_owned()));
    for source in ["127.0.0.1", "127.0.0.2"] {
        let client = from(source).build().unwrap();
        pair.compare_all(&client, " /shared /single /dry /paced /strangers", &keys).await;
    }
    pair.has_seen("200 app, 200 b0, 429, 503");

    let [client, other] = ["127.0.0.1", "127.0.0.2"].map(|it| from(it).build().unwrap());
    for [first, _] in pair.addresses {
        let hold = async |client: &Client| {
            client.get(format!("http://{first}/hold")).send().await.unwrap()
        };
        let held = [hold(&client).await, hold(&client).await, hold(&other).await];
        assert_eq!(held.each_ref().map(|it| it.status().as_u16()), [200; 3]);
        assert_eq!(hold(&client).await.status(), 429);
        drop(held);
        until("there is room again", async || hold(&client).await.status() == 200).await;
    }
}

#[tokio::test]
async fn a_proxy_tells_the_address_as_to_nginx() {
    let Some(mut pair) = Pair::start("real-ip", |_| {}).await else { return };
    let told =
        ["192.0.2.1", "192.0.2.66", "192.0.2.66, 10.0.0.1", "10.0.0.1,192.0.2.1:80", "::1", "junk"];
    for client in ["127.0.0.1", "127.0.0.2"].map(|it| from(it).build().unwrap()) {
        for host in ["usual.test", "last.test", "recursive.test"] {
            for (name, value) in
                told.iter().flat_map(|it| [("x-real-ip", it), ("x-forwarded-for", it)])
            {
                let ask = |[first, _]: [SocketAddr; 2]| {
                    client.post(format!("http://{first}{CHAT}")).json(&chat("hi"))
                };
                pair.compare(|at| ask(at).header("host", host).header(name, *value)).await;
            }
        }
    }
    pair.has_seen("200 b0, 403");
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key, as PEM.
fn issue(by: &CertifiedIssuer<'_, KeyPair>, name: &str, serial: u64, last_year: i32) -> String {
    let (mut params, key) =
        (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, name);
    params.distinguished_name.push(DnType::OrganizationName, "A, B");
    (params.serial_number, params.not_after) =
        (Some(serial.into()), rcgen::date_time_ymd(last_year, 1, 1));
    params.signed_by(&key, by).unwrap().pem() + &key.serialize_pem()
}

#[tokio::test]
async fn certificates_are_shown_and_asked_for_as_by_nginx() {
    let (ca, stranger) = (authority("ours"), authority("theirs"));
    let revoked = rcgen::RevokedCertParams {
        serial_number: 13.into(),
        revocation_time: rcgen::date_time_ymd(2020, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = rcgen::CertificateRevocationListParams {
        this_update: rcgen::date_time_ymd(2020, 1, 1),
        next_update: rcgen::date_time_ymd(2200, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    let names = ["open.test", "strict.test", "optional.test", "shut.test", "unknown.test"];
    let write = |folder: &Path| {
        fs::write(folder.join("ca.pem"), ca.pem()).unwrap();
        fs::write(folder.join("crl.pem"), list.signed_by(&ca).unwrap().pem().unwrap()).unwrap();
        for name in names {
            fs::write(folder.join(format!("{name}.pem")), issue(&ca, name, 1, 2200)).unwrap();
        }
    };
    let Some(mut pair) = Pair::start("certificates", write).await else { return };
    let issued = [(&ca, 0xab, 2200), (&ca, 13, 2200), (&ca, 2, 2020), (&stranger, 3, 2200)];
    let identities = issued.map(|(by, serial, last_year)| issue(by, "ana", serial, last_year));
    for identity in identities.iter().map(Some).chain([None]) {
        for (name, host) in
            names.map(|it| (it, it)).into_iter().chain([("open.test", "strict.test")])
        {
            pair.compare(|[first, _]| {
                let client = client()
                    .resolve(name, first)
                    .tls_danger_accept_invalid_certs(true)
                    .tls_info(true);
                let identity =
                    identity.map(|it| reqwest::Identity::from_pem(it.as_bytes()).unwrap());
                let client =
                    identity.into_iter().fold(client, ClientBuilder::identity).build().unwrap();
                client
                    .post(format!("https://{name}:{}{CHAT}", first.port()))
                    .header("host", host)
                    .json(&chat("hi"))
            })
            .await;
        }
    }
    pair.has_seen("200 app, 200 b0, 200 b1, 400, 421, closed");
}
