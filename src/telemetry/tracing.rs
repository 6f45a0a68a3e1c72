//! OpenTelemetry: a span for each request and for each of its attempts, with no prompt in them.
//!
//! The SDK reads the standard variables. It sends spans from a thread of its own and drops them when
//! its queue is full, so a dead collector holds nothing up.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, Method};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use parking_lot::Mutex;
use reqwest::{Certificate, Identity};

use super::RequestRecord;
use crate::api::Route;
use crate::model::Outcome;

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const LONGEST_FLUSH: Duration = Duration::from_secs(1);
/// A client chooses the path, and an engine its models' names.
const LONGEST_VALUE: usize = 256;

pub(crate) struct Tracing {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

pub(crate) struct RequestSpan {
    tracer: SdkTracer,
    context: Context,
    /// By the attempt's number. One that never connected gets its span at the end.
    attempts: Mutex<HashMap<usize, Context>>,
}

/// One attempt, as its span tells it.
pub(crate) struct AttemptTrace<'a> {
    pub(crate) sent_at: SystemTime,
    pub(crate) backend: &'a str,
    pub(crate) engine: &'static str,
    pub(crate) model: Option<&'a str>,
    /// The kind of its failure, if another attempt followed.
    pub(crate) failure: Option<&'static str>,
}

impl Tracing {
    /// `None` unless an endpoint is set. A setting that cannot be used is logged, and stops nothing.
    pub(super) fn from_environment() -> Option<Self> {
        let is_off =
            variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let is_on = variable("OTEL_TRACES_EXPORTER")
            .map_or(of_exporter("ENDPOINT").is_some(), |it| it.contains("otlp"));
        if is_off || !is_on {
            return None;
        }
        let protocol = match of_exporter("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => Protocol::HttpBinary,
            Some("http/json") => Protocol::HttpJson,
            Some(other) => {
                log::warn!(
                    "no spans are sent: the OTLP protocol is {other:?}; use http/protobuf, on port 4318"
                );
                return None;
            }
        };
        let _ = crate::config::crypto().install_default();
        let exporter = http_client().and_then(|client| {
            let builder = SpanExporter::builder().with_http().with_http_client(client);
            builder.with_protocol(protocol).build().map_err(|error| error.to_string())
        });
        let exporter =
            exporter.inspect_err(|error| log::warn!("no spans are sent: {error}")).ok()?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name"));
        let resource = if is_named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("dio")
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        Some(Self { tracer: provider.tracer("dio"), provider })
    }

    /// For a request that began at `arrived`, with these headers.
    pub(crate) fn begin(
        &self,
        headers: &HeaderMap,
        is_tls: bool,
        arrived: SystemTime,
    ) -> RequestSpan {
        let given =
            |name: &&str| Some(((*name).to_owned(), headers.get(*name)?.to_str().ok()?.to_owned()));
        let given = HashMap::<String, String>::from_iter(HEADERS.iter().filter_map(given));
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &given);
        let span = self
            .tracer
            .span_builder("request")
            .with_kind(SpanKind::Server)
            .with_attributes([text("url.scheme", if is_tls { "https" } else { "http" })])
            .with_start_time(arrived);
        let context = parent.with_span(span.start_with_context(&self.tracer, &parent));
        RequestSpan { tracer: self.tracer.clone(), context, attempts: Mutex::default() }
    }

    pub(super) fn flush(&self) {
        let _ = self.provider.shutdown_with_timeout(LONGEST_FLUSH);
    }
}

impl RequestSpan {
    /// The headers that make the engine's spans children of this attempt's.
    pub(crate) fn headers(&self, attempt: usize, sent_at: SystemTime) -> HashMap<String, String> {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.attempt(attempt, sent_at), &mut headers);
        headers
    }

    pub(crate) fn end(&self, record: &RequestRecord<'_>, attempts: &[AttemptTrace<'_>]) {
        let (span, operation) = (self.context.span(), operation(record));
        if !span.is_recording() {
            return;
        }
        let failure = Some(record.outcome).filter(|it| *it != Outcome::Ok).map(Outcome::name);
        for (number, attempt) in attempts.iter().enumerate() {
            let (context, next) = (self.attempt(number, attempt.sent_at), attempts.get(number + 1));
            let (span, model) = (context.span(), attempt.model.or(record.model));
            span.update_name(format!(
                "{} {:.LONGEST_VALUE$}",
                operation.unwrap_or(record.method),
                model.unwrap_or(attempt.backend)
            ));
            span.set_attributes([text("dio.backend", attempt.backend)]);
            span.set_attributes(
                operation.into_iter().flat_map(|it| gen_ai(it, attempt.engine, model, record)),
            );
            span.set_attributes(usage(record).filter(|_| next.is_none()));
            if let Some(kind) = attempt.failure.or(next.map_or(failure, |_| Some("failed"))) {
                span.set_attribute(text("error.type", kind));
                span.set_status(Status::error(kind));
            }
            span.end_with_timestamp(next.map_or_else(SystemTime::now, |next| next.sent_at));
        }
        span.update_name(format!("{:.20} {}", record.method, record.route));
        span.set_attributes([
            text("http.request.method", record.method),
            text("url.path", record.path),
            KeyValue::new("http.response.status_code", i64::from(record.status)),
            text("dio.request_id", record.id),
            text("dio.outcome", record.outcome.name()),
            KeyValue::new("dio.queue_ms", record.queue_ms.0),
        ]);
        span.set_attributes(matched_route(record).map(|route| text("http.route", route)));
        span.set_attributes(record.client_name.map(|name| text("dio.client_name", name)));
        span.set_attributes(
            record.first_token_ms.map(|ms| KeyValue::new("dio.first_token_ms", ms.0)),
        );
        span.set_attributes(
            operation.into_iter().flat_map(|it| gen_ai(it, "dio", record.model, record)),
        );
        span.set_attributes(usage(record));
        if let Outcome::Shed | Outcome::NoBackend | Outcome::Failed | Outcome::Timeout =
            record.outcome
        {
            span.set_attribute(text("error.type", record.outcome.name()));
            span.set_status(Status::error(record.outcome.name()));
        }
        span.end();
    }

    fn attempt(&self, number: usize, sent_at: SystemTime) -> Context {
        let begin = || {
            let span = self
                .tracer
                .span_builder("attempt")
                .with_kind(SpanKind::Client)
                .with_start_time(sent_at);
            self.context.with_span(span.start_with_context(&self.tracer, &self.context))
        };
        self.attempts.lock().entry(number).or_insert_with(begin).clone()
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn of_exporter(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The exporter's own client reads no variable for certificates.
fn http_client() -> Result<reqwest::blocking::Client, String> {
    let file = |name: &str| {
        let read = |path: String| std::fs::read(&path).map_err(|error| format!("{path}: {error}"));
        of_exporter(name).map(read).transpose()
    };
    let timeout = of_exporter("TIMEOUT").and_then(|ms| ms.parse().ok()).map(Duration::from_millis);
    let mut builder = reqwest::blocking::Client::builder()
        .timeout(timeout.unwrap_or(opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT));
    if let Some(pem) = file("CERTIFICATE")? {
        let authorities = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
        builder = builder.tls_certs_only(authorities.ok_or("the OTLP certificate is not PEM")?);
    }
    match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => {
            let identity = Identity::from_pem(&[certificate, key].join(&b'\n'));
            builder = builder.identity(identity.or(Err("the OTLP client's files are not PEM"))?);
        }
        (None, None) => {}
        _ => return Err("the OTLP client needs both a certificate and a key".into()),
    }
    // A blocking client cannot be built on a thread that has a runtime.
    let built =
        std::thread::spawn(|| builder.build()).join().or(Err("its client did not start"))?;
    built.map_err(|error| error.to_string())
}

/// The path, if it is one of the gateway's own. The conventions allow no other, as a client could
/// make up any number.
fn matched_route<'a>(record: &RequestRecord<'a>) -> Option<&'a str> {
    let route = Route::of(&Method::POST, record.path);
    let is_matched = matches!(route, Route::Inference(api) if api.label() == record.route);
    is_matched.then(|| record.path.trim_end_matches('/'))
}

/// As the GenAI conventions name it. `None` for what is no inference.
fn operation(record: &RequestRecord<'_>) -> Option<&'static str> {
    let has = |words: &[&str]| words.iter().any(|word| record.route.contains(word));
    record.model.map(|_| match record.route {
        _ if has(&["chat", "messages", "responses"]) => "chat",
        _ if has(&["embed"]) => "embeddings",
        _ if has(&["completion", "generate", "native"]) => "text_completion",
        other => other,
    })
}

fn gen_ai(
    operation: &str,
    provider: &str,
    model: Option<&str>,
    record: &RequestRecord<'_>,
) -> [KeyValue; 4] {
    [
        text("gen_ai.operation.name", operation),
        text("gen_ai.provider.name", provider),
        text("gen_ai.request.model", model.unwrap_or_default()),
        KeyValue::new("gen_ai.request.stream", record.stream),
    ]
}

fn usage(record: &RequestRecord<'_>) -> impl Iterator<Item = KeyValue> {
    let counts = [
        ("gen_ai.usage.input_tokens", record.prompt_tokens),
        ("gen_ai.usage.output_tokens", record.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", record.cached_tokens),
    ];
    counts
        .into_iter()
        .filter_map(|(key, count)| Some(KeyValue::new(key, i64::try_from(count?).ok()?)))
}

fn text(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, format!("{value:.LONGEST_VALUE$}"))
}
