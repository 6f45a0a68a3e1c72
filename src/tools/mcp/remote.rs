//! The running gateway, over HTTP.

use serde_json::{Value, json};

use crate::config::{Address, ApiRoot, Secret, Target};
use crate::engines::EngineReply;
use crate::fleet::client::{EngineCall, EngineClient};

/// What a tool tells its caller when it fails.
pub(super) type ToolError = Value;

pub(crate) struct Remote {
    pub(super) data: Port,
    pub(super) admin: Port,
}

pub(super) struct Port {
    pub(super) address: Address,
    pub(super) key: Option<Secret>,
    /// The flag that mends a 401.
    key_flag: &'static str,
}

impl Remote {
    pub(crate) fn new(
        gateway: Address,
        admin: Option<Address>,
        api_key: Option<Secret>,
        admin_key: Option<Secret>,
    ) -> Self {
        let admin = admin.unwrap_or_else(|| match admin_key {
            Some(_) => gateway.clone(),
            None => default_admin(&gateway),
        });
        Self {
            data: Port { address: gateway, key: api_key, key_flag: "--api-key" },
            admin: Port { address: admin, key: admin_key, key_flag: "--admin-key or --admin-url" },
        }
    }
}

/// The admin listener is on loopback, so a gateway elsewhere can only be asked on its data port.
fn default_admin(gateway: &Address) -> Address {
    let is_loopback = |host: &str| {
        host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    };
    match &gateway.target {
        Target::Tcp { host, port } if is_loopback(host) => Address {
            target: Target::Tcp { host: "127.0.0.1".into(), port: port.saturating_add(1) },
            tls: false,
            base_path: String::new(),
            ..gateway.with_api_root(ApiRoot::UnderV1)
        },
        _ => gateway.clone(),
    }
}

impl Port {
    /// Any reply, whatever its status.
    pub(super) async fn send(&self, call: &EngineCall<'_>) -> Result<EngineReply, ToolError> {
        let sent = async {
            EngineClient::to(self.address.clone(), self.key.clone()).await?.call(call).await
        };
        sent.await.map_err(|cause| {
            json!({
                "status": "offline",
                "error": format!("{}: {cause}", self.address),
                "hint": "start the gateway with `dio serve`, or set --gateway-url and --admin-url",
            })
        })
    }

    pub(super) async fn json(&self, call: &EngineCall<'_>) -> Result<Value, ToolError> {
        self.success(&self.send(call).await?)
    }

    pub(super) fn success(&self, reply: &EngineReply) -> Result<Value, ToolError> {
        let (status, body) = (reply.status(), body(reply));
        if status.is_success() && body.is_object() {
            return Ok(body);
        }
        let mut failure =
            json!({"error": format!("{} answers {status}", self.address), "details": body});
        if matches!(status.as_u16(), 401 | 403) {
            failure["hint"] = format!("start `dio mcp` with {}", self.key_flag).into();
        }
        Err(failure)
    }
}

pub(super) fn body(reply: &EngineReply) -> Value {
    let as_text = |_| format!("{:.500}", String::from_utf8_lossy(reply.body())).into();
    serde_json::from_slice(reply.body()).unwrap_or_else(as_text)
}
