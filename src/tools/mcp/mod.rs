//! The tools of `dio mcp`. Each asks the running gateway; none works anything out by itself.

mod remote;

use std::time::{Duration, Instant};

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::{ServerHandler, schemars, tool, tool_handler, tool_router};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::remote::Remote;
use self::remote::ToolError;
use crate::fleet::client::EngineCall;

/// As long as the gateway waits for a reply by default.
const REPLY_TIMEOUT: Duration = Duration::from_secs(900);
const BYTES_PER_TOKEN: u64 = 4;

pub(crate) struct Tools {
    remote: Remote,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Prediction {
    /// The prompt that would be sent.
    prompt: String,
    /// Needed when the gateway serves several models and has no default.
    model: Option<String>,
    /// The prompt's length in tokens, in place of the length of `prompt`.
    tokens: Option<u64>,
    /// The output budget.
    max_tokens: Option<u64>,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Prompt {
    /// The user's message.
    prompt: String,
    /// Needed when the gateway serves several models and has no default.
    model: Option<String>,
    /// The output budget; 256 unless set.
    max_tokens: Option<u64>,
    /// 0.7 unless set.
    temperature: Option<f64>,
}

#[tool_router]
impl Tools {
    /// List the models that the gateway serves.
    #[tool(annotations(read_only_hint = true))]
    async fn dio_get_models(&self) -> CallToolResult {
        shown(self.models().await)
    }

    /// Predict a prompt's latency on each backend, and say where it would go. Sends nothing.
    #[tool(annotations(read_only_hint = true))]
    async fn dio_predict_latency(&self, Parameters(ask): Parameters<Prediction>) -> CallToolResult {
        shown(self.predict(ask).await)
    }

    /// Send a prompt through the gateway, and return the reply and the backend that made it.
    #[tool(annotations(destructive_hint = false))]
    async fn dio_route_prompt(&self, Parameters(ask): Parameters<Prompt>) -> CallToolResult {
        shown(self.route(ask).await)
    }

    /// Show the gateway's health, what it has learned about each backend, and the engines' gauges.
    #[tool(annotations(read_only_hint = true))]
    async fn dio_cluster_status(&self) -> CallToolResult {
        shown(self.status().await)
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("dio-mcp", env!("CARGO_PKG_VERSION")))
    }
}

impl Tools {
    pub(crate) fn new(remote: Remote) -> Self {
        Self { remote }
    }

    async fn models(&self) -> Result<Value, ToolError> {
        let list = self.remote.data.json(&EngineCall::get("/v1/models")).await?;
        let names: Vec<_> =
            list["data"].as_array().into_iter().flatten().map(|m| &m["id"]).collect();
        Ok(json!({
            "status": "online",
            "gateway_url": self.remote.data.address.to_string(),
            "models": names,
            "model_details": list["data"],
            "cluster_health": self.health().await?,
        }))
    }

    async fn predict(&self, ask: Prediction) -> Result<Value, ToolError> {
        let admin = &self.remote.admin;
        let model = ask.model.as_deref().unwrap_or("default");
        // Only the admin may see whether a prompt is in a cache; others are quoted by its size.
        let dry_run = if admin.key.is_some() && ask.tokens.is_none() {
            let body = chat(model, &ask.prompt, ask.max_tokens).to_string();
            admin.json(&EngineCall::post("/debug/explain", body.as_bytes())).await?
        } else {
            let bytes =
                ask.tokens.map_or(ask.prompt.len() as u64, |n| n.saturating_mul(BYTES_PER_TOKEN));
            let path = {
                let mut query = url::form_urlencoded::Serializer::new(String::new());
                query.append_pair("model", model).append_pair("prompt_bytes", &bytes.to_string());
                query.extend_pairs(ask.max_tokens.map(|budget| ("max_tokens", budget.to_string())));
                format!("/debug/explain?{}", query.finish())
            };
            admin.json(&EngineCall::get(&path)).await?
        };
        let quotes = || dry_run["candidates"].as_array().into_iter().flatten();
        let chosen =
            quotes().find(|quote| quote["worker_id"] == dry_run["chosen"]).unwrap_or(&Value::Null);
        Ok(json!({
            "status": "ok",
            "estimated_tokens": dry_run["prompt_tokens"],
            "model": dry_run["model"],
            "recommended_backend": dry_run["chosen"],
            "predicted_latency_ms": chosen["predicted_total_ms"],
            "predicted_first_token_ms": chosen["predicted_first_token_ms"],
            "slo_ms": dry_run["budget_ms"],
            "admissible": dry_run["admissible"],
            "candidate_backends": quotes().map(candidate).collect::<Vec<_>>(),
        }))
    }

    async fn route(&self, ask: Prompt) -> Result<Value, ToolError> {
        let model = ask.model.as_deref().unwrap_or("default");
        let mut body = chat(model, &ask.prompt, ask.max_tokens.or(Some(256)));
        body["temperature"] = ask.temperature.unwrap_or(0.7).into();
        let body = body.to_string();
        let call = EngineCall {
            timeout: REPLY_TIMEOUT,
            ..EngineCall::post("/v1/chat/completions", body.as_bytes())
        };
        let sent_at = Instant::now();
        let reply = self.remote.data.send(&call).await?;
        let answer = self.remote.data.success(&reply)?;
        Ok(json!({
            "content": answer["choices"][0]["message"]["content"],
            "backend_used": reply.headers().get("x-dio-backend").and_then(|id| id.to_str().ok()),
            "latency_ms": sent_at.elapsed().as_secs_f64() * 1e3,
            "model": answer["model"],
            "usage": answer["usage"],
        }))
    }

    async fn status(&self) -> Result<Value, ToolError> {
        let gateway = self.health().await?;
        let mut scheduler = self.remote.admin.json(&EngineCall::get("/debug/metrics")).await?;
        // Hundreds of past decisions would fill a model's context.
        if let Some(scheduler) = scheduler.as_object_mut() {
            scheduler.shift_remove("decisions");
        }
        if let Some(prediction) = scheduler.get_mut("predictions").and_then(Value::as_object_mut) {
            prediction.shift_remove("samples");
        }
        let engines = scheduler.as_object_mut().and_then(|it| it.shift_remove("engines"));
        Ok(
            json!({"status": "online", "gateway": gateway, "scheduler": scheduler, "engine_metrics": engines}),
        )
    }

    /// Its body is the answer even when the status is 503.
    async fn health(&self) -> Result<Value, ToolError> {
        Ok(remote::body(&self.remote.data.send(&EngineCall::get("/health")).await?))
    }
}

fn chat(model: &str, prompt: &str, max_tokens: Option<u64>) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens})
}

fn candidate(quote: &Value) -> Value {
    json!({
        "backend_id": quote["worker_id"],
        "predicted_first_token_ms": quote["predicted_first_token_ms"],
        "predicted_execution_ms": quote["exec_ms"],
        "queue_wait_ms": quote["wait_ms"],
        "total_score": quote["total_ms"],
        "pending_requests": quote["pending"],
        "learned_slope_ms_per_token": quote["rates"]["decode"],
        "healthy": quote["healthy"],
    })
}

fn shown(result: Result<Value, ToolError>) -> CallToolResult {
    let content = |value: Value| vec![ContentBlock::text(format!("{value:#}"))];
    match result {
        Ok(value) => CallToolResult::success(content(value)),
        Err(failure) => CallToolResult::error(content(failure)),
    }
}
