//! Turns a request that has been read into what routing needs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::Asker;
use crate::api::{self, Api, Problem};
use crate::config::{Overflow, Tier};
use crate::exchange::{Fallbacks, Inference};
use crate::model::{Millis, Tokens, Work};
use crate::routing::{EngineSet, ModelError, Pool, Request, Rights, Tried};

/// Work on a larger body would hold up the other streams on its thread: this takes about 0.1 ms.
const LARGEST_INLINE: usize = 256 << 10;
/// How long a request for an unknown model waits for a backend that has yet to list its models.
const DISCOVERY_WAIT: Duration = Duration::from_secs(2);
const TIER: HeaderName = HeaderName::from_static("x-dio-tier");

pub(crate) struct Prepared {
    pub(crate) request: Request,
    pub(crate) pool: Arc<Pool>,
    pub(crate) fallbacks: Fallbacks,
    pub(crate) rights: Rights,
    pub(crate) tried: Tried,
    /// `None` for a request that is passed through.
    pub(crate) inference: Option<Inference>,
}

impl Prepared {
    pub(crate) async fn inference(
        asker: Asker<'_>,
        api: Api,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Result<Self, Problem> {
        let Asker { gateway, settings, .. } = asker;
        asker.check_attachments(body).await?;
        let (body, seed) = (body.clone(), gateway.router.seed());
        let mut scan = off_thread_if_large(body.len(), move || api::scan(api, &body, seed)).await?;
        if settings.prompt_chars_cap > 0 && scan.prompt.bytes.0 > settings.prompt_chars_cap as u64 {
            let message =
                format!("the prompt is longer than the limit of {}", settings.prompt_chars_cap);
            return Err(Problem::new(413, "request_too_large", message));
        }
        if settings.max_tokens_overflow == Overflow::Reject && settings.max_tokens_cap > 0 {
            scan.reject_limit_over(settings.max_tokens_cap)?;
        }
        let session = settings.session_header.as_ref().and_then(|name| headers.get(name));
        let work = api.work(scan.has_prompt);
        let previous = scan.previous_response_id.as_deref().filter(|id| !id.is_empty());
        if let Some(id) = previous {
            asker.check_own_response(id).await?;
        }
        // Another model's embeddings mean something else, and it has no stored response.
        let may_fall_back = work == Work::Generate && previous.is_none();
        let Pools { pool, fallbacks, is_fallback } =
            Pools::of(asker, scan.model.as_deref(), may_fall_back).await?;
        let sender = asker.sender(headers)?;
        let mut prompt = std::mem::take(&mut scan.prompt);
        if work != Work::Generate {
            // Engines keep no cache of these.
            prompt.blocks = Vec::new();
        }
        let request = Request {
            sender,
            work,
            prompt,
            max_tokens: scan.max_tokens.map(Tokens::from),
            stream: scan.stream,
            tools: scan.tools,
            session: session.map_or(scan.session, |key| scan.session_named(key.as_bytes())),
            names_session: session.is_some(),
            tier: parsed_header(headers, &TIER, "`small` or `large`", |tier| {
                Tier::parse(&tier.to_ascii_lowercase()).ok()
            })?,
            budget: asker.budget(headers, sender)?,
            ..Request::default()
        };
        let holder =
            scan.previous_response_id.as_deref().and_then(|id| gateway.router.holder_of(id));
        let loads = api.is_load_order(scan.has_prompt);
        let mut rights = Rights::new(asker.allows_paid());
        rights.narrow_to_engines(EngineSet::matching(|engine, style| {
            api.is_served_by(engine, style) && (!loads || engine.quirks().loads_on_request)
        }));
        if let Some(holder) = holder {
            rights.pin_to(vec![holder]);
        }
        let tried = Tried { is_fallback, ..Tried::default() };
        if asker.resumes_agents() {
            scan.hold_for_resuming(api);
        }
        let inference = Some(Inference { api, scan: Arc::new(scan) });
        Ok(Self { request, pool, fallbacks, rights, tried, inference })
    }
}

/// The models that a request may go to.
struct Pools {
    pool: Arc<Pool>,
    fallbacks: Fallbacks,
    /// No backend lists the one that was asked for.
    is_fallback: bool,
}

impl Pools {
    async fn of(
        asker: Asker<'_>,
        model: Option<&str>,
        may_fall_back: bool,
    ) -> Result<Self, Problem> {
        let Asker { gateway, settings, .. } = asker;
        let fallbacks =
            |pool| if may_fall_back { asker.fallbacks(model, pool) } else { Vec::new() };
        let known = gateway.router.resolve(model, settings).ok();
        if !asker.may_use(model, known.as_ref()) {
            return Err(asker.forbidden_model(model));
        }
        let mut pools = fallbacks(known.as_ref());
        let (pool, is_fallback) = match known {
            Some(pool) => (pool, false),
            None if pools.is_empty() => (find_pool(asker, model).await?, false),
            None => (pools.remove(0), true),
        };
        Ok(Self { pool, fallbacks: Fallbacks::new(pools), is_fallback })
    }
}

/// Does work on a body of this many bytes, on another thread if that takes long.
pub(crate) async fn off_thread_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    if bytes <= LARGEST_INLINE {
        return work();
    }
    let stopped = |_| Problem::new(500, "internal_error", "the request could not be processed");
    tokio::task::spawn_blocking(work).await.map_err(stopped)?
}

pub(super) async fn find_pool(asker: Asker<'_>, model: Option<&str>) -> Result<Arc<Pool>, Problem> {
    let Asker { gateway, settings, .. } = asker;
    let mut found = gateway.router.resolve(model, settings);
    if let Err(ModelError::Unknown { .. }) = found {
        Box::pin(gateway.fleet.refresh_models()).await;
        found = gateway.router.resolve(model, settings);
    }
    let (step, mut waited) = (Duration::from_millis(25), Duration::ZERO);
    while matches!(found, Err(ModelError::Undiscovered)) && waited < DISCOVERY_WAIT {
        tokio::time::sleep(step).await;
        waited += step;
        found = gateway.router.resolve(model, settings);
    }
    let name = || model.unwrap_or("default").chars().take(200).collect::<String>();
    let listed = |mut names: Vec<String>| {
        let pool = |name: &str| gateway.router.resolve(Some(name), settings);
        names.retain(|name| pool(name).is_ok_and(|pool| asker.sees(name, &pool)));
        names.join(", ")
    };
    found.map_err(|error| match error {
        ModelError::Undiscovered => Problem::unavailable(
            format!("no backend has listed the model `{}` yet, and some have not answered", name()),
            Millis::seconds(2.0),
        ),
        ModelError::Unknown { .. } if gateway.router.backends().is_empty() => {
            Problem::unavailable("the gateway has no backends", Millis::seconds(5.0))
        }
        ModelError::Unknown { on_offer } => Problem::new(
            404,
            "model_not_found",
            format!("model `{}` not found; on offer: {}", name(), listed(on_offer)),
        ),
        ModelError::Ambiguous { on_offer } => Problem::new(
            400,
            "model_required",
            format!("name a model, as no default is set; on offer: {}", listed(on_offer)),
        ),
    })
}

pub(super) fn parsed_header<T>(
    headers: &HeaderMap,
    name: &HeaderName,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Problem> {
    let invalid = || Problem::new(400, "invalid_header", format!("{name} must be {expected}"));
    headers
        .get(name)
        .map(|value| value.to_str().ok().and_then(|text| parse(text.trim())).ok_or_else(invalid))
        .transpose()
}
