//! Ports, unix sockets, TLS, HTTP/2, and how commands find their gateway.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use reqwest::tls::Certificate;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::operator::*;
use crate::support::*;

#[tokio::test]
async fn a_taken_port_is_an_error_that_names_it() {
    let [mock] = mocks(Config::instant());
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flags in [&["--listen", &address][..], &["--port", "0", "--admin-listen", &address]] {
        let output = dio().args(["serve", "-b", &mock.url()]).args(flags).output().unwrap();
        assert!(!output.status.success());
        assert!(
            String::from_utf8_lossy(&output.stderr)
                .contains(&format!("cannot listen on {address}"))
        );
    }
}

#[tokio::test]
async fn listening_beyond_loopback_without_a_key_warns_and_a_reload_cannot_cause_it() {
    let mocks = mocks::<1>(Config::instant());
    let open = Dio::with_yaml(&yaml(&mocks, &[0], "server: {host: 0.0.0.0}")).await;
    assert!(open.log().contains("client_keys is not set"));
    drop(open);

    let keyed = Dio::with_yaml(&yaml(
        &mocks,
        &[0],
        "server: {host: 0.0.0.0}\nsecurity: {client_keys: [k]}",
    ))
    .await;
    assert!(!keyed.log().contains("client_keys is not set"));
    // The file is safe as it stands, but the listener would stay where it is.
    keyed.rewrite(&yaml(&mocks, &[0], "server: {host: 127.0.0.1}"));
    assert!(keyed.fails(&["reload"]).contains("would have no client_keys"));
}

#[tokio::test]
async fn a_unix_listener_survives_an_upgrade_and_is_removed_at_the_end() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("data");
    let listen = format!("127.0.0.1:0,unix:{}", socket.display());
    let mut gateway = Dio::start(&[&mock], &["--listen", &listen]).await;
    let _successors = gateway.successors();
    gateway.ok(&["upgrade"]);
    gateway.exits_cleanly().await;
    let client = client().unix_socket(socket.as_path()).build().unwrap();
    assert_eq!(
        Reply::of(client.post(format!("http://localhost{CHAT}")).json(&chat("hi"))).await.status,
        200
    );
    signal(pid_in(gateway.dir.path()).unwrap(), rustix::process::Signal::TERM);
    until("both are removed", async || !socket.exists() && pid_in(gateway.dir.path()).is_none())
        .await;
}

#[tokio::test]
async fn commands_find_the_only_gateway_and_ask_which_of_several() {
    let [mock] = mocks(Config::instant());
    let home = tempfile::tempdir().unwrap();
    let command = |args: &[&str]| {
        let mut command = tokio::process::Command::from(dio());
        command
            .args(args)
            .env("XDG_RUNTIME_DIR", home.path())
            .env("TMPDIR", home.path())
            .kill_on_drop(true);
        command
    };
    let serve = || {
        command(&["serve", "--port", "0", "-b", &mock.url()]).stdout(Stdio::null()).spawn().unwrap()
    };
    let sockets = || {
        let entries = home
            .path()
            .join("dio")
            .read_dir()
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        entries
            .filter(|path| path.extension().is_some_and(|found| found == "sock"))
            .collect::<Vec<_>>()
    };
    let says = async |args: &[&str]| {
        let output = command(args).output().await.unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };

    let first = serve();
    until("it runs", async || sockets().len() == 1).await;
    let socket = sockets().remove(0);
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let is_first = |text: String| text.contains(&format!("pid {},", first.id().unwrap()));
    // A packaged gateway on this machine would be found too.
    assert!(Path::new("/run/dio").exists() || is_first(says(&["status"]).await));

    let _second = serve();
    until("both run", async || sockets().len() == 2).await;
    assert!(says(&["status"]).await.contains("several gateways run"));
    let port = socket.file_stem().unwrap().to_str().unwrap().rsplit('-').next().unwrap();
    assert!(is_first(says(&["status", "--port", port]).await));
}

/// Writes a new certificate and key into `dir`.
fn issue(dir: &Path) -> rcgen::Certificate {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(dir.join("cert"), issued.cert.pem()).unwrap();
    std::fs::write(dir.join("key"), issued.signing_key.serialize_pem()).unwrap();
    issued.cert
}

async fn serve_tls(mock: &Mock, dir: &Path) -> Dio {
    let (cert, key) = (dir.join("cert"), dir.join("key"));
    Dio::start(&[mock], &["--tls-cert", cert.to_str().unwrap(), "--tls-key", key.to_str().unwrap()])
        .await
}

#[tokio::test]
async fn tls_holds_no_event_back() {
    let ([mock], dir) = (mocks(Config::instant()), tempfile::tempdir().unwrap());
    let trusted = Certificate::from_der(issue(dir.path()).der()).unwrap();
    let gateway = serve_tls(&mock, dir.path()).await;
    mock.inject(Fault::AtToken(1, Break::Stall));
    let request =
        client().tls_certs_only([trusted]).build().unwrap().post(format!("{}{CHAT}", gateway.url));
    let mut response = request.json(&streamed("a", 9)).send().await.unwrap();
    assert!(response.chunk().await.unwrap().unwrap().ends_with(b"\n\n"));
    assert_eq!(mock.stats().running, 1);
}

#[tokio::test]
async fn a_reload_swaps_the_certificate_unless_it_does_not_match_its_key() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let old = issue(dir.path());
    let gateway = serve_tls(&mock, dir.path()).await;
    let presents = async |cert: &rcgen::Certificate| {
        let client =
            client().tls_certs_only([Certificate::from_der(cert.der()).unwrap()]).build().unwrap();
        client
            .post(format!("{}{CHAT}", gateway.url))
            .json(&chat("hi"))
            .send()
            .await
            .is_ok_and(|reply| reply.status() == 200)
    };
    assert!(presents(&old).await);
    let new = issue(dir.path());
    gateway.ok(&["reload"]);
    assert!(presents(&new).await && !presents(&old).await);

    std::fs::write(dir.path().join("cert"), old.pem()).unwrap();
    assert!(gateway.fails(&["reload"]).contains("key"));
    assert!(presents(&new).await);
}

async fn stream_over_h2(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    url: &str,
) -> Result<bool, h2::Error> {
    let (mut sender, connection) = h2::client::handshake(io).await?;
    tokio::spawn(connection);
    let request = streamed("hi", 30);
    let (response, mut upload) = sender
        .send_request(http::Request::post(format!("{url}{CHAT}")).body(()).unwrap(), false)?;
    upload.send_data(request.to_string().into(), true)?;
    let (head, mut download) = response.await?.into_parts();
    let mut body = Vec::new();
    while let Some(chunk) = download.data().await {
        body.extend(chunk?);
    }
    Ok(Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        body: String::from_utf8(body).unwrap(),
    }
    .answers(&request))
}

async fn connect(gateway: &Dio) -> tokio::net::TcpStream {
    tokio::net::TcpStream::connect(gateway.url.split_once("://").unwrap().1).await.unwrap()
}

#[tokio::test]
async fn tls_offers_http2() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(issue(dir.path()).der().clone()).unwrap();
    let gateway = serve_tls(&mock, dir.path()).await;
    #[expect(deprecated, reason = "the client above has installed the provider")]
    let mut config =
        rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let connector = pingora::tls::TlsConnector::from(std::sync::Arc::new(config));
    let stream =
        connector.connect("127.0.0.1".try_into().unwrap(), connect(&gateway).await).await.unwrap();
    assert!(stream_over_h2(stream, &gateway.url).await.unwrap());
}

#[tokio::test]
async fn http2_without_tls_is_opt_in() {
    let [mock] = mocks(Config::instant());
    for (flags, works) in [(&["--h2c"][..], true), (&[], false)] {
        let gateway = Dio::start(&[&mock], flags).await;
        assert_eq!(
            stream_over_h2(connect(&gateway).await, &gateway.url).await.unwrap_or(false),
            works
        );
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
}
