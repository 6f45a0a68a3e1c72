//! `dio mcp`, spoken to over its standard input and output.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::support::*;

struct Mcp {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
    last_id: u64,
}

impl Mcp {
    fn start(args: &[&str]) -> Self {
        let mut child = dio()
            .arg("mcp")
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut mcp = Self { child, replies, last_id: 0 };
        let client = json!({"name": "test", "version": "1"});
        let hello =
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
        assert_eq!(mcp.ask("initialize", hello)["serverInfo"]["name"], "dio-mcp");
        mcp.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        mcp
    }

    fn send(&mut self, message: Value) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        self.send(
            json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}),
        );
        self.replies.next().unwrap().unwrap().parse::<Value>().unwrap()["result"].take()
    }

    fn tool(&mut self, name: &str, arguments: Value) -> Result<Value, Value> {
        let result = self.ask("tools/call", json!({"name": name, "arguments": arguments}));
        let value = result["content"][0]["text"].as_str().unwrap().parse().unwrap();
        if result["isError"] == true { Err(value) } else { Ok(value) }
    }
}

impl Drop for Mcp {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[tokio::test]
async fn the_four_tools_work_with_keys() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &["--client-keys", "c", "--admin-key", "a"]).await;
    let mut mcp = Mcp::start(&["-g", &gateway.url, "--api-key", "c", "--admin-key", "a"]);
    assert_eq!(mcp.ask("tools/list", json!({}))["tools"].as_array().unwrap().len(), 4);
    assert_eq!(mcp.tool("dio_get_models", json!({})).unwrap()["models"], json!(["mock-model"]));
    let prediction = mcp.tool("dio_predict_latency", json!({"prompt": "hi"})).unwrap();
    assert_eq!(prediction["recommended_backend"], "b0");
    assert!(
        prediction["candidate_backends"][0].as_object().unwrap().values().all(|v| !v.is_null())
    );
    assert!(mock.requests().is_empty());
    let reply = mcp.tool("dio_route_prompt", json!({"prompt": "hi"})).unwrap();
    assert_eq!(
        (&reply["content"], &reply["backend_used"]),
        (&json!(expected_text(&chat("hi"))), &json!("b0"))
    );
    let status = mcp.tool("dio_cluster_status", json!({})).unwrap();
    assert_eq!(status["scheduler"]["backends"]["b0"]["can_serve"], true);

    let ports = ["-g", &gateway.url, "--admin-url", &gateway.admin_url];
    let keyless = Mcp::start(&ports).tool("dio_cluster_status", json!({})).unwrap_err();
    assert!(keyless["hint"].as_str().unwrap().contains("--admin-key"));
    let mut keyed = Mcp::start(&[&ports[..], &["--admin-key", "a"]].concat());
    assert!(keyed.tool("dio_cluster_status", json!({})).is_ok());

    let refused = Mcp::start(&["-g", &gateway.url]).tool("dio_get_models", json!({})).unwrap_err();
    assert!(refused["hint"].as_str().unwrap().contains("--api-key"));
}

#[tokio::test]
async fn a_prediction_is_the_routers_own() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &[]).await;
    let mut mcp = Mcp::start(&["-g", &gateway.url, "--admin-url", &gateway.admin_url]);
    let prediction = mcp.tool("dio_predict_latency", json!({"prompt": "", "tokens": 500})).unwrap();
    let dry_run = gateway.admin("/debug/explain?prompt_bytes=2000").await.json();
    assert!(prediction["predicted_latency_ms"].is_number());
    assert_eq!(prediction["predicted_latency_ms"], dry_run["candidates"][0]["predicted_total_ms"]);
    assert!(mcp.tool("dio_predict_latency", json!({"prompt": "hi", "model": "a&b"})).is_err());
}

#[test]
fn a_gateway_that_is_not_there_is_an_error_and_not_a_guess() {
    let folder = tempfile::tempdir().unwrap();
    let mut mcp = Mcp::start(&["-g", &format!("unix:{}/none", folder.path().display())]);
    let failure = mcp.tool("dio_predict_latency", json!({"prompt": "hi"})).unwrap_err();
    assert_eq!(failure["status"], "offline");
    drop(mcp.child.stdin.take());
    assert!(mcp.child.wait().unwrap().success());
}
