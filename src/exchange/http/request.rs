//! The request as the backend of one attempt gets it.

use std::time::SystemTime;

use bytes::Bytes;

use super::{HttpExchange, Inference};
use crate::api::translate::ReplyTranslator;
use crate::api::{self, AttemptTarget, Need, Needs, Outgoing, Patch, Problem};
use crate::config::{Alias, Overflow};
use crate::memory::Charge;
use crate::model::{ByteCount, Instant, Work};
use crate::routing::{AssignedBackend, BackendQuery, is_default};

/// All that is needed to write the request. That can take long for a large body, so it is a value
/// that the driver may take to another thread.
pub(crate) struct RequestDraft {
    body: Bytes,
    edits: Option<(Inference, AttemptTarget)>,
    /// For a request that is passed through.
    patch: Patch,
}

/// What was done to the request, which bears on its reply.
#[derive(Default)]
pub(crate) struct Sent {
    pub(crate) clamped_to: Option<u64>,
    pub(crate) warnings: Vec<String>,
    pub(super) is_rewritten: bool,
    pub(super) asked_usage: bool,
    pub(super) translator: Option<Box<dyn ReplyTranslator>>,
}

/// What goes on the wire.
pub(crate) struct Payload {
    /// `None` keeps the client's.
    pub(crate) path: Option<&'static str>,
    pub(crate) body: Bytes,
}

impl RequestDraft {
    /// The bytes that writing it may copy.
    pub(crate) fn size(&self) -> usize {
        if self.edits.is_some() || !self.patch.is_empty() { self.body.len() } else { 0 }
    }

    /// `now` dates a translated reply.
    pub(crate) fn write(self, now: SystemTime) -> Result<Outgoing, Problem> {
        match self.edits {
            Some((Inference { api, scan, .. }, target)) => {
                api::outgoing(api, &scan, self.body, &target, now)
            }
            None if self.patch.is_empty() => {
                Ok(Outgoing { body: self.body, ..Outgoing::default() })
            }
            None => Ok(Outgoing {
                body: self.patch.applied_to(&self.body).into(),
                ..Outgoing::default()
            }),
        }
    }
}

impl HttpExchange {
    /// For the attempt that has just begun. `None` if the body was dropped to free memory.
    pub(crate) fn draft(&mut self) -> Option<RequestDraft> {
        let (backend, query) = (self.exchange.backend()?, self.exchange.query());
        let needs = self.needs();
        let edits = self.inference.clone().zip(self.relay.as_mut()).map(|(inference, relay)| {
            let mut target = target(&inference, self.alias.as_deref(), backend, query, needs);
            if relay.is_started() {
                let limit = inference
                    .scan
                    .max_tokens
                    .map(|asked| target.max_tokens_cap.map_or(asked, |cap| asked.min(cap)));
                let estimate =
                    |bytes: usize| query.pool.output_tokens(ByteCount(bytes as u64)).whole();
                let tokens = relay.prepare_resume(limit, estimate);
                let text = relay.resumable_text().filter(|text| !text.is_empty());
                target.resume = text.map(|text| (text.into(), tokens));
            }
            (inference, target)
        });
        Some(RequestDraft { body: self.charges.body()?, edits, patch: self.edits.clone() })
    }

    /// Takes the written draft, and returns what is to be sent. `room` was set aside for writing it.
    pub(crate) fn on_sending(&mut self, outgoing: Outgoing, room: Charge) -> Payload {
        let Outgoing { path, body, clamped_to, is_rewritten, asked_usage, warnings, translator } =
            outgoing;
        self.sent = Sent { clamped_to, warnings, is_rewritten, asked_usage, translator };
        Payload { path, body: self.charges.count_if_copy(body, room) }
    }

    /// The backend is connected, and the payload is on its way.
    pub(crate) fn on_body_sent(&mut self, now: Instant) {
        self.charges.on_body_sent(now);
    }

    pub(crate) fn sent(&self) -> &Sent {
        &self.sent
    }
}

fn target(
    inference: &Inference,
    alias: Option<&Alias>,
    backend: &AssignedBackend,
    query: &BackendQuery,
    needs: Needs,
) -> AttemptTarget {
    let settings = &query.settings;
    let named = inference.scan.model.as_deref().filter(|name| !is_default(name));
    let named = match query.tried.is_fallback {
        true => Some(&*query.pool.name),
        false => alias.map(|it| &*it.model).or(named).or(settings.default_model.as_deref()),
    };
    AttemptTarget {
        engine: backend.engine,
        style: backend.member.spec.api_style,
        served_model: backend.replica.name_in_requests(),
        requested_model: named.map(Into::into),
        context: backend
            .replica
            .context
            .filter(|_| settings.max_tokens_overflow == Overflow::Clamp),
        max_tokens_cap: inference.output_cap,
        cache_salt: inference
            .cache_salt
            .clone()
            .filter(|_| !backend.is_paid && query.request.work != Work::Opaque),
        ask_usage: !needs.has(Need::NoStreamOptions),
        needs,
        resume: None,
    }
}
