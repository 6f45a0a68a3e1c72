//! A gateway process, a client for it, and ways to wait.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use dio_mock::{Break, Config, Fault, Mock, expected_text};
use reqwest::{RequestBuilder, Response};
pub use serde_json::{Value, json};

/// Long enough for a busy machine; no test passes by reaching it.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const CHAT: &str = "/v1/chat/completions";
/// A flag with which the gateway listens where its file says.
pub const AS_WRITTEN: &str = "--admin-listen=127.0.0.1:0";
/// No folder can be made here, so that no test stores state in the user's home.
const NOWHERE: &str = "/dev/null";

pub struct Dio {
    pub child: Child,
    /// Of the first data listener.
    pub url: String,
    pub admin_url: String,
    pub admin_key: Option<String>,
    /// The runtime folder. It holds `dio.yaml`, and the process's stderr as `log`.
    pub dir: tempfile::TempDir,
    pub client: reqwest::Client,
}

/// The binary, with no `DIO_*` variable of the caller's.
pub fn dio() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dio"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("DIO_")) {
        command.env_remove(name);
    }
    command.env_remove("STATE_DIRECTORY").env("XDG_STATE_HOME", NOWHERE);
    command.stdin(Stdio::null());
    command
}

#[expect(deprecated, reason = "the gateway has ring alone")]
pub fn client() -> reqwest::ClientBuilder {
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Loading the system's certificates is slow, and no test needs them.
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(2 * PATIENCE)
}

pub fn mocks<const N: usize>(config: Config) -> [Mock; N] {
    std::array::from_fn(|index| Mock::start(config.clone().named(&format!("b{index}"))).unwrap())
}

impl Dio {
    /// Serves `backends` as b0, b1... and waits until all are up.
    pub async fn start(backends: &[&Mock], flags: &[&str]) -> Self {
        let urls: Vec<_> = backends.iter().map(|mock| mock.url()).collect();
        let args: Vec<_> =
            urls.iter().flat_map(|url| ["-b", url]).chain(flags.iter().copied()).collect();
        Self::with_args(&args).await
    }

    /// Runs `dio serve` with these arguments and waits until all backends are up.
    pub async fn with_args(args: &[&str]) -> Self {
        Self::spawn(None, args).all_up().await
    }

    pub async fn with_yaml(yaml: &str) -> Self {
        Self::spawn(Some(yaml), &[]).all_up().await
    }

    /// Returns once it listens, on ports from the OS unless `args` has `--listen`.
    pub fn spawn(yaml: Option<&str>, args: &[&str]) -> Self {
        Self::spawn_with(dio(), yaml, args)
    }

    pub fn spawn_with(mut command: Command, yaml: Option<&str>, args: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        command.current_dir(&dir).arg("serve").arg("--runtime-dir").arg(dir.path()).args(args);
        if command
            .get_envs()
            .all(|(name, value)| name != "XDG_STATE_HOME" || value == Some(NOWHERE.as_ref()))
        {
            command.env("XDG_STATE_HOME", dir.path());
        }
        if !args.contains(&"--listen") && !args.contains(&AS_WRITTEN) {
            command.args(["--port", "0"]);
        }
        if let Some(yaml) = yaml {
            std::fs::write(dir.path().join("dio.yaml"), yaml).unwrap();
            command.arg("-c").arg(dir.path().join("dio.yaml"));
        }
        let log = std::fs::File::create(dir.path().join("log")).unwrap();
        let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let banner: Vec<_> = lines.by_ref().take_while(|line| !line.starts_with("ready")).collect();
        // A successor prints its own banner here.
        std::thread::spawn(move || lines.count());
        let after = |start| {
            banner.iter().find_map(|line| line.strip_prefix(start)).unwrap_or_default().to_owned()
        };
        let flagged = args.iter().skip_while(|arg| **arg != "--admin-key").nth(1).copied();
        let is_end = |c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c);
        let written = || yaml?.split_once("admin_key: ")?.1.split(is_end).next();
        let gateway = Self {
            admin_key: flagged.or_else(written).map(str::to_owned),
            child,
            url: after("listening on "),
            admin_url: after("admin on "),
            dir,
            client: client().build().unwrap(),
        };
        assert!(!gateway.url.is_empty(), "it did not start");
        gateway
    }

    pub async fn all_up(self) -> Self {
        let is_up = |backend: &Value| backend["state"] == "up" && backend["engine"] != "openai";
        until("all backends are up", async || self.backends().await.iter().all(is_up)).await;
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    /// Runs a local command, such as `reload`, against this gateway.
    pub fn command(&self, args: &[&str]) -> std::process::Output {
        dio().args(args).arg("--runtime-dir").arg(self.dir.path()).output().unwrap()
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    pub async fn send(&self, path: &str, body: &Value) -> Reply {
        Reply::of(self.post(path).json(body)).await
    }

    pub async fn chat(&self, body: &Value) -> Reply {
        self.send(CHAT, body).await
    }

    pub async fn send_as(&self, key: &str, path: &str, body: &Value) -> Reply {
        // An idle connection may close under a request as an upgraded process exits.
        Reply::of(self.post(path).header("connection", "close").bearer_auth(key).json(body)).await
    }

    pub async fn until_queued(&self, count: usize) {
        let is_so = async || self.metric("dio_queue_depth", "").await == count as f64;
        until("they wait in the gateway", is_so).await;
    }

    /// A GET on the admin port.
    pub async fn admin(&self, path: &str) -> Reply {
        let request = self.client.get(format!("{}{path}", self.admin_url));
        Reply::of(self.admin_key.iter().fold(request, RequestBuilder::bearer_auth)).await
    }

    pub async fn backends(&self) -> Vec<Value> {
        self.admin("/debug/status").await.json()["backends"].as_array().unwrap().clone()
    }

    pub async fn in_flight(&self) -> Vec<u64> {
        self.backends().await.iter().map(|backend| backend["in_flight"].as_u64().unwrap()).collect()
    }

    pub async fn until_idle(&self) {
        until("nothing is in flight", async || {
            self.in_flight().await.iter().all(|&count| count == 0)
        })
        .await;
    }

    /// The sum of a metric's series whose labels contain `labels`.
    pub async fn metric(&self, name: &str, labels: &str) -> f64 {
        let page = self.admin("/metrics").await.body;
        assert!(name.ends_with("_total") || page.contains(name), "there is no {name}");
        let series = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(labels));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn resident_kb(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok())
            .unwrap()
    }
}

impl Drop for Dio {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the gateway's log ends:\n{}",
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn chat(prompt: &str) -> Value {
    json!({"model": "mock-model", "messages": [{"role": "user", "content": prompt}]})
}

pub fn streamed(prompt: &str, tokens: usize) -> Value {
    with(chat(prompt), json!({"stream": true, "mock_tokens": tokens}))
}

pub fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: String,
}

impl Reply {
    pub async fn of(request: RequestBuilder) -> Self {
        Self::read(request.send().await.unwrap()).await
    }

    pub async fn read(response: Response) -> Self {
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.text().await.unwrap(),
        }
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn backend(&self) -> &str {
        self.header("x-dio-backend")
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The JSON of each event or line. Half an event fails the test.
    pub fn events(&self) -> Vec<Value> {
        let is_sse = self.header("content-type").starts_with("text/event-stream");
        let payloads = self
            .body
            .lines()
            .filter_map(|line| if is_sse { line.strip_prefix("data: ") } else { Some(line) });
        payloads
            .filter(|data| *data != "[DONE]")
            .map(|data| serde_json::from_str(data).expect(data))
            .collect()
    }

    /// The generated text, in any API, streamed or not.
    pub fn text(&self) -> String {
        let places = [
            "/choices/0/delta/content",
            "/choices/0/message/content",
            "/choices/0/text",
            "/message/content",
            "/response",
            "/delta/text",
            "/delta",
        ];
        self.events()
            .iter()
            .filter_map(|event| places.iter().find_map(|place| event.pointer(place)?.as_str()))
            .collect()
    }

    /// Whether it is the whole, undamaged answer to a chat request.
    pub fn answers(&self, request: &Value) -> bool {
        let finishes = self
            .events()
            .iter()
            .filter(|event| event["choices"][0]["finish_reason"].is_string())
            .count();
        let is_closed = request["stream"] != true || self.body.ends_with("data: [DONE]\n\n");
        self.status == 200 && finishes == 1 && is_closed && self.text() == expected_text(request)
    }
}
