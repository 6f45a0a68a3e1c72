//! The changes that an attempt's request gets, and what its reply shows of the backend's needs.
//!
//! A refused request keeps its place, and is sent again at once with one more change. That needs
//! no `retries`, spends no retry budget and blames nobody.
//!
//! The Messages and Responses routes of llama.cpp and Ollama carry less than their chat. So a
//! request with structured output, a forced call, or both tools and images is translated there. So
//! is a response with an output limit, which they call completed when it is cut, and a Responses
//! stream from llama.cpp to OpenAI's SDKs, which need the item indexes that it leaves out.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use serde_json::json;

use super::trial::{Candidates, Trial};
use super::{ClientProgram, Head, HttpExchange, Inference};
use crate::api::{Api, Need, Needs, OrderCheck};
use crate::config::{Overflow, Repair};
use crate::engines::SystemOrder;
use crate::exchange::{Env, Failure};
use crate::model::Instant;
use crate::routing::{AssignedBackend, Shown};

/// For one request, on all its backends together.
const MOST_REPEATS: u8 = 6;

#[derive(Default)]
pub(super) struct Changes {
    /// What the backend of this attempt is known to need.
    known: Needs,
    /// What it likely needs, and a refusal can disprove.
    presumed: Needs,
    /// Its own route would move later system messages to the front. Its chat is another matter.
    hoists: bool,
    /// This request's check has shown that.
    has_checked: bool,
    trial: Trial,
    is_accepted: bool,
    repeats: u8,
    /// Needs that were found, and are yet to be logged.
    news: Needs,
}

impl HttpExchange {
    /// The changes that were made to the request.
    pub(crate) fn changes_made(&self) -> Needs {
        let Some(inference) = &self.inference else { return Needs::default() };
        let changes = self.needs().among(applicable(inference));
        // The scan errs on the side of a repair.
        if self.sent.is_rewritten { changes } else { changes.except(Needs::REPAIRS) }
    }

    /// A line for the log, once for each need that is found.
    pub(crate) fn take_news(&mut self) -> Option<String> {
        let news = Some(std::mem::take(&mut self.changes.news)).filter(|it| !it.is_empty())?;
        let backend = &self.exchange.report().attempts.last()?.backend.replica.backend.id;
        Some(format!("backend {backend} needs {news} for {:?}", self.exchange.query().pool.name))
    }

    /// Calls to make before the request is written. They are wanted once for each model on an
    /// engine, and only by a request that the answer could change.
    pub(crate) fn wanted_check(&self) -> Option<OrderCheck> {
        let (inference, backend) = self.inference.as_ref().zip(self.exchange.backend())?;
        let is_open = self.depends_on_check(inference, backend)
            && !self.needs().has(Need::OneSystemMessage)
            && backend.replica.with_findings(|it| it.hoists(inference.api)).is_none();
        is_open.then(|| {
            let model = backend.replica.name_in_requests();
            OrderCheck::new(inference.api, model.as_deref().or(inference.scan.model.as_deref()))
        })
    }

    pub(crate) fn on_checked(&mut self, hoists: bool) {
        let Some((inference, backend)) = self.inference.as_ref().zip(self.exchange.backend())
        else {
            return;
        };
        let before = backend.replica.with_findings(|findings| {
            let before = findings.hoists(inference.api);
            findings.set_hoists(inference.api, hoists);
            before
        });
        (self.changes.hoists, self.changes.has_checked) = (hoists, before.is_none());
    }

    /// For an attempt on a backend that has just been chosen.
    pub(super) fn plan_changes(&mut self) {
        let Some((inference, backend)) = self.inference.as_ref().zip(self.exchange.backend())
        else {
            return;
        };
        let Changes { repeats, news, .. } = self.changes;
        self.changes = Changes { known: backend.needs, repeats, news, ..Changes::default() };
        self.changes.hoists = self.depends_on_check(inference, backend)
            && backend.findings.hoists(inference.api) == Some(true);
        if self.is_chat_better(inference, backend) && self.needs_full_route(inference, backend) {
            self.changes.known = self.changes.known.and(Needs::from_iter(self.without_route()));
        }
        // OpenAI and Anthropic take only their own reasoning. Others insist on getting it all back.
        if backend.member.spec.is_marked_paid() && self.may_repair() && self.is_on_agents_route() {
            self.changes.presumed =
                Needs::from(Need::NoOpenReasoning).except(backend.findings.done_without);
        }
    }

    pub(super) fn needs(&self) -> Needs {
        let Changes { known, presumed, hoists, trial, .. } = &self.changes;
        let needs = known.and(trial.tried);
        match self.lacks_route() {
            // No engine drops the line from a chat.
            true if self.may_repair() => needs.with(Need::NoBillingLine),
            true => needs,
            // What was presumed is tried by doing without it.
            false => (needs.and(*presumed).except(presumed.among(trial.tried)))
                .and(Needs::from_iter(hoists.then_some(Need::OneSystemMessage))),
        }
    }

    /// Whether the gateway makes up for a route that the attempt's backend lacks.
    pub(super) fn lacks_route(&self) -> bool {
        let needs = self.changes.known.and(self.changes.trial.tried);
        self.without_route().is_some_and(|need| needs.has(need))
    }

    /// Returns whether the request is to go to the same backend again, with one more change.
    pub(super) fn repeat_with_a_change(&mut self, failure: &Failure, env: &Env<'_>) -> bool {
        let Failure::Answered(answer) = failure else { return false };
        let candidates = self.candidates().filter(|_| self.changes.repeats < MOST_REPEATS);
        let trial = candidates.and_then(|it| self.changes.trial.after(&answer.error, &it));
        let Some(trial) = trial.filter(|_| self.exchange.repeat(failure, env)) else {
            return false;
        };
        self.changes.trial = trial;
        self.changes.repeats += 1;
        true
    }

    /// The backend has taken the request in its present form.
    pub(super) fn note_accepted(&mut self, now: Instant) {
        if std::mem::replace(&mut self.changes.is_accepted, true) {
            return;
        }
        let Some((inference, backend)) = self.inference.as_ref().zip(self.exchange.backend())
        else {
            return;
        };
        let (needs, Trial { mut helped, is_firm, .. }) = (self.needs(), self.changes.trial.clone());
        if backend.is_paid {
            // It cannot read what another has sealed, and must still be sent its own.
            helped = helped.except(Need::NoSealedReasoning);
        }
        if !backend.member.spec.is_marked_paid() {
            // A server of one's own that refuses one engine's field may well take the others.
            helped = helped.except(Need::StandardFields);
        }
        if self.changes.hoists && self.changes.has_checked && !self.lacks_route() {
            self.changes.news = self.changes.news.with(Need::OneSystemMessage);
        }
        let (helped, done_without) = (helped.among(needs), applicable(inference).except(needs));
        let evidence = Shown { helped, is_firm, done_without };
        if backend.findings.are_changed_by(evidence) {
            let news = backend.replica.with_findings(|findings| findings.learn(evidence, now));
            self.changes.news = self.changes.news.and(news);
        }
    }

    /// Returns whether the request was a count of tokens that its backend cannot make.
    pub(super) fn answer_with_estimate(&mut self, env: &Env<'_>) -> bool {
        if self.without_route() != Some(Need::EstimatedCount) || !self.lacks_route() {
            return false;
        }
        self.note_accepted(env.now);
        // What was learned of the model would tell of other clients' prompts.
        let tokens = self.inference.as_ref().map_or(0, |it| it.scan.size.likely).max(1);
        let (mut head, body) =
            http::Response::new(json!({"input_tokens": tokens}).to_string()).into_parts();
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.output.head(Head::Own(Box::new(head), body.len()), StatusCode::OK);
        self.output.body(body);
        self.exchange.on_own_reply(env);
        true
    }

    fn candidates(&self) -> Option<Candidates> {
        let (inference, backend) = self.inference.as_ref().zip(self.exchange.backend())?;
        let mut repairs = Needs::default();
        if self.may_repair() {
            let open = Needs::REPAIRS.except(self.needs()).and(self.changes.presumed);
            repairs = open.among(inference.scan.changed_by);
        }
        if backend.engine.is_recognised() {
            repairs = repairs.except(Needs::OF_FIELDS).except(Need::NoOpenReasoning);
        }
        if self.lacks_route() {
            // A translation has made these.
            let made = Needs::from_iter([Need::PlainFunctions, Need::NoSealedReasoning]);
            repairs = repairs.except(made);
        } else if self.is_on_agents_route() {
            repairs = repairs.except(Need::NoReasoningEffort);
        }
        Some(Candidates {
            route: self.without_route().filter(|_| self.may_translate(backend)),
            is_chat_better: self.is_chat_better(inference, backend),
            repairs: repairs
                .and(Needs::from_iter(self.sent.asked_usage.then_some(Need::NoStreamOptions)))
                .and(Needs::from_iter(
                    self.may_fit_limit(inference, backend).then_some(Need::FittedLimit),
                )),
            risky: (self.changes.presumed)
                .and(Needs::from_iter(backend.is_paid.then_some(Need::NoSealedReasoning))),
            unlikely: backend.findings.done_without,
            seems_too_long: backend.context_too_small,
        })
    }

    /// Whether a lower output limit could make the request fit.
    fn may_fit_limit(&self, inference: &Inference, backend: &AssignedBackend) -> bool {
        inference.api.is_for_agents()
            && inference.scan.max_tokens.is_some()
            && self.exchange.query().settings.max_tokens_overflow == Overflow::Clamp
            && !backend.engine.quirks().stops_at_context
            && (backend.replica.context.zip(self.sent.clamped_to))
                .is_none_or(|(context, limit)| limit < context)
    }

    /// Whether the backend's own route carries less than a translation would.
    fn is_chat_better(&self, inference: &Inference, backend: &AssignedBackend) -> bool {
        let quirks = backend.engine.quirks();
        // In Messages, the only tools that are no functions are those that a server runs.
        let may_search =
            inference.api == Api::Messages && inference.scan.changed_by.has(Need::PlainFunctions);
        quirks.has_partial_routes
            && !(quirks.searches_the_web && may_search)
            && !inference.api.translated_to().is_empty()
            && self.may_translate(backend)
            && self.may_repair()
    }

    /// Whether a partial route would get the request wrong, and give no error.
    fn needs_full_route(&self, inference: &Inference, backend: &AssignedBackend) -> bool {
        let Inference { api, scan, program, .. } = inference;
        let may_have_image_in_result = scan.tools && self.exchange.query().request.prompt.has_media;
        let needs_indexes = *program == ClientProgram::OfficialSdk && scan.stream;
        // It would call a response that was cut at its limit completed.
        let may_be_cut = *api == Api::Responses && scan.max_tokens.is_some();
        scan.constrains_reply
            || may_be_cut
            || may_have_image_in_result
            || (needs_indexes && !backend.engine.quirks().indexes_response_events)
    }

    fn may_translate(&self, backend: &AssignedBackend) -> bool {
        let (rights, style) = (&self.exchange.query().rights, backend.member.spec.api_style);
        self.is_on_agents_route() && rights.includes_engine(backend.engine, style, false)
    }

    fn depends_on_check(&self, inference: &Inference, backend: &AssignedBackend) -> bool {
        inference.scan.changed_by.has(Need::OneSystemMessage)
            && backend.engine.quirks().system_order == SystemOrder::MayBeHoisted
            && self.is_on_agents_route()
            && self.may_repair()
    }

    /// Whether the backend is asked in Anthropic's API or on Responses.
    fn is_on_agents_route(&self) -> bool {
        self.without_route().is_some() && !self.lacks_route()
    }

    fn without_route(&self) -> Option<Need> {
        Need::without_route(self.inference.as_ref()?.api)
    }

    fn may_repair(&self) -> bool {
        self.exchange.query().settings.repair != Repair::Off
    }
}

/// The needs that would change the request.
fn applicable(inference: &Inference) -> Needs {
    let repairs = inference.scan.changed_by.among(Needs::REPAIRS);
    repairs.and(Needs::from_iter(Need::without_route(inference.api)))
}
