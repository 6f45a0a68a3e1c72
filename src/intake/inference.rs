//! The terms of a request whose body the gateway reads.

use std::borrow::Cow;
use std::sync::Arc;

use http::{HeaderMap, HeaderName};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::content::Scanned;
use super::permissions::parsed_header;
use super::pools::Pools;
use super::{Admitted, Case, KeyUse};
use crate::api::{Api, Patch, Problem};
use crate::clients::Expectation;
use crate::config::{ClientId, Tier};
use crate::exchange::{ClientProgram, Fallbacks, Inference, Subject};
use crate::model::{Instant, Tokens, Work};
use crate::routing::{EngineSet, Request};

const TIER: HeaderName = HeaderName::from_static("x-dio-tier");
/// Where agents name a conversation, the most specific first.
static SESSION_HEADERS: [HeaderName; 8] = [
    HeaderName::from_static("x-claude-code-session-id"),
    // Codex's subagents share a session, and each has a thread.
    HeaderName::from_static("thread-id"),
    HeaderName::from_static("conversation_id"),
    HeaderName::from_static("session-id"),
    HeaderName::from_static("session_id"),
    // opencode's.
    HeaderName::from_static("x-session-affinity"),
    HeaderName::from_static("x-opencode-session"),
    HeaderName::from_static("x-session-id"),
];
/// Tells Claude Code's subagents apart.
const SUBAGENT: HeaderName = HeaderName::from_static("x-claude-code-agent-id");

impl Case<'_> {
    pub(super) fn inference(
        self,
        Scanned { api, mut scan, cache_salt, output_cap }: Scanned,
        now: Instant,
    ) -> Result<Admitted, Problem> {
        let Self { permissions, head, request_path, objects, mut rights } = self;
        let (settings, headers) = (permissions.settings, &head.headers);
        if settings.prompt_chars_cap > 0 && scan.prompt_bytes > settings.prompt_chars_cap as u64 {
            let message =
                format!("the prompt is longer than the limit of {}", settings.prompt_chars_cap);
            return Err(Problem::new(413, "request_too_large", message));
        }
        let work = api.work(scan.has_prompt);
        // Another model's embeddings mean something else.
        let may_fall_back =
            (work == Work::Generate || api == Api::CountTokens) && !rights.is_pinned();
        let mut pools = Pools::of(permissions, scan.model.as_deref(), may_fall_back, now)?;
        if !objects.mentioned.is_empty() {
            // Only one model has the stored things. It is a fallback if that is where they were made.
            let holder =
                std::mem::take(&mut pools.fallbacks).into_iter().find(|it| objects.are_on(it));
            if let Some(holder) = holder.filter(|_| !objects.are_on(&pools.first)) {
                (pools.first, pools.is_fallback) = (holder, true);
            }
        }
        objects.narrow(&mut rights, &pools.first)?;
        let loads = api.is_load_order(scan.has_prompt);
        rights.narrow_to_engines(EngineSet::matching(|engine, style| {
            api.is_served_by(engine, style) && (!loads || engine.quirks().loads_on_request)
        }));

        let mut prompt = std::mem::take(&mut scan.prompt);
        if work != Work::Generate {
            // Engines keep no cache of these.
            prompt.blocks = Vec::new();
        }
        let configured = settings.session_header.as_ref().and_then(|name| headers.get(name));
        let name = configured.map(|name| name.as_bytes().into()).or_else(|| session_name(headers));
        let session = name.as_ref().map_or(scan.session, |name| scan.session_named(name));
        // An agent gives its session's name to side calls too, such as one for a title. Those hold
        // no reply, and must not be taken for the conversation.
        let names_session = configured.is_some() || (name.is_some() && prompt.mid_conversation);
        let sender = permissions.sender(headers)?;
        let request = Request {
            sender,
            work,
            api: api.label(),
            prompt,
            max_tokens: scan.sure_limit.map(Tokens::from),
            stream: scan.stream,
            tools: scan.tools,
            session: own_session(session, sender.owner),
            names_session,
            tier: parsed_header(headers, &TIER, "`small` or `large`", |tier| {
                Tier::parse(&tier.to_ascii_lowercase()).ok()
            })?,
            budget: permissions.budget(headers, sender)?,
            ..Request::default()
        };
        if permissions.resumes_agents() {
            scan.withhold_for_resuming(api);
        }
        let expectation = match work {
            Work::Generate => Expectation::of(&scan, scan.size, output_cap),
            Work::Encode => Expectation::of_prompt(scan.size),
            Work::Opaque => Expectation::Nothing,
        };
        let is_allowed = request_path.is_allowed(settings);
        Ok(Admitted {
            request,
            pool: pools.first,
            is_fallback: pools.is_fallback,
            fallbacks: Fallbacks::new(pools.fallbacks),
            rights,
            expectation,
            subject: Subject::default(),
            inference: Some(Inference {
                api,
                scan: Arc::new(scan),
                cache_salt,
                output_cap,
                program: ClientProgram::of(api, headers),
            }),
            edits: Patch::default(),
            path: request_path.path.clone(),
            query: None,
            key_use: if is_allowed { KeyUse::Always } else { KeyUse::ForOwnModels },
        })
    }
}

/// The name that an agent gives its conversation by itself.
fn session_name(headers: &HeaderMap) -> Option<Cow<'_, [u8]>> {
    let mut given = SESSION_HEADERS.iter().filter_map(|name| headers.get(name));
    let session = given.find(|value| !value.is_empty())?.as_bytes();
    Some(match headers.get(SUBAGENT) {
        Some(agent) => [session, b"\n", agent.as_bytes()].concat().into(),
        None => session.into(),
    })
}

/// Two clients or people that use one name have two conversations.
fn own_session(session: u64, client: ClientId) -> u64 {
    match client {
        ClientId::UNNAMED => session,
        ClientId(client) => xxh3_64_with_seed(&session.to_le_bytes(), client),
    }
}
