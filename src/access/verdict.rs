//! What the check of a request leaves for later: the changes to its headers and to its reply's.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use http::header::{self, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::evaluation::{Evaluation, Values};
use super::hurdles::Hurdles;
use super::identity::Identity;
use super::scope::WalkScope;
use crate::config::{AuthRequest, BackendSpec, ErrorPages, Settings, Site, Template, Variables};
use crate::engines::{EngineReply, Nature};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HeaderEdit {
    Remove(HeaderName),
    Set(HeaderName, HeaderValue),
    Add(HeaderName, HeaderValue),
}

#[derive(Default)]
pub(crate) struct SiteVerdict {
    pub(crate) identity: Identity,
    /// The settings of the pool that it is for, and what that is made of.
    pub(crate) pool: Option<Arc<Settings>>,
    pub(crate) nature: Nature,
    /// The pool was found plain, and is asked for what an engine does.
    pub(crate) needs_second_look: bool,
    /// Its own, and those of the paths that it is served as.
    pub(crate) hurdles: Vec<Hurdles>,
    pub(super) error_pages: Option<ErrorPages>,
    /// If it is refused, that is by its site, and not for its key or its origin.
    pub(crate) is_by_site: bool,
    pub(super) values: Values,
    /// By a location's `to`, which leaves `$uri` as it was.
    pub(super) replaced_path: Option<String>,
    set_headers: Option<Arc<BTreeMap<String, Template>>>,
    /// Each with whether an error reply gets it too.
    reply_edits: Vec<(HeaderEdit, bool)>,
    /// The location leaves web origins to its own rules and to the engine.
    pub(super) engine_judges_origin: bool,
    /// The rules shut a route that this request would be translated to, so only a backend that has
    /// its own route may serve it.
    pub(crate) forbids_translation: bool,
}

impl SiteVerdict {
    pub(super) fn new(scope: WalkScope<'_>, mut evaluation: Evaluation<'_>) -> Self {
        let hidden = scope.hide_headers.iter().map(|name| (HeaderEdit::Remove(name.clone()), true));
        let added = scope.reply_headers.iter().filter_map(|(name, value)| {
            let text = header_value(evaluation.render(&value.text))?;
            let header = HeaderName::try_from(name).ok()?;
            // nginx would send these twice, and a browser then refuses the reply.
            let edit = if name.starts_with("access-control-") || header == header::CONTENT_TYPE {
                HeaderEdit::Set(header, text)
            } else {
                HeaderEdit::Add(header, text)
            };
            Some((edit, value.on_errors))
        });
        Self {
            reply_edits: hidden.chain(added).collect(),
            values: evaluation.values,
            hurdles: Vec::from_iter(scope.hurdles.map(|it| *it)),
            error_pages: Some(scope.checks.error_pages).filter(|it| !it.is_empty()).cloned(),
            set_headers: scope.set_headers.cloned(),
            engine_judges_origin: !scope.check_origin,
            ..Self::default()
        }
    }

    /// Whether nothing is left that could change the gate's decision.
    pub(crate) fn is_settled(&self) -> bool {
        self.hurdles.is_empty()
            && self.error_pages.is_none()
            && !self.needs_second_look
            && (self.nature != Nature::Unknown || self.pool.is_none())
    }

    /// The variables that the answer of an outside check sets.
    pub(crate) fn granted_by(
        &self,
        rule: &AuthRequest,
        answer: &EngineReply,
        site: &Site,
        request: &Variables<'_>,
    ) -> Vec<(String, String)> {
        let mut evaluation = Evaluation::new(request, &site.variables, self.values.clone());
        evaluation.answer = Some(answer);
        let set = |(name, template): &(String, Template)| {
            let value = evaluation.render(template);
            evaluation.set(name, value.clone());
            (name.clone(), value)
        };
        rule.set.iter().map(set).collect()
    }

    /// In place of the gateway's own.
    pub(crate) fn challenge_with(&mut self, values: Vec<HeaderValue>) {
        let removal = (!values.is_empty()).then_some(HeaderEdit::Remove(header::WWW_AUTHENTICATE));
        let added = values.into_iter().map(|it| HeaderEdit::Add(header::WWW_AUTHENTICATE, it));
        self.reply_edits.splice(..0, removal.into_iter().chain(added).map(|edit| (edit, true)));
    }

    /// What takes the place of the client's query string, if the rules have set one.
    pub(crate) fn query(&self) -> Option<Cow<'_, str>> {
        const NEVER_IN_QUERY: &AsciiSet =
            &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>');
        Some(utf8_percent_encode(self.values.query.as_ref()?, NEVER_IN_QUERY).into())
    }

    pub(crate) fn sets_headers(&self, site: &Site) -> bool {
        self.set_headers.is_some() || !site.set_headers.is_empty()
    }

    /// Lets the page of this origin read the reply.
    pub(super) fn share_with(&mut self, origin: &HeaderValue) {
        self.engine_judges_origin = false;
        let edits = [
            HeaderEdit::Set(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone()),
            HeaderEdit::Set(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*")),
            HeaderEdit::Add(header::VARY, HeaderValue::from_static("Origin")),
        ];
        self.reply_edits.extend(edits.map(|edit| (edit, true)));
    }

    /// The normalised path that the backend is asked for.
    pub(crate) fn path(&self) -> &str {
        self.replaced_path.as_deref().unwrap_or(&self.values.path)
    }

    /// To apply to the forwarded request, after the gateway's own headers.
    pub(crate) fn request_edits(&self, site: &Site, request: &Variables<'_>) -> Vec<HeaderEdit> {
        let mut edits = Vec::new();
        // Ollama refuses a foreign `Origin`, and the gateway has judged it already.
        if !self.engine_judges_origin && request.headers.contains_key(header::ORIGIN) {
            edits.push(HeaderEdit::Remove(header::ORIGIN));
        }
        let own = self.set_headers.as_deref().into_iter().flatten();
        let mut evaluation = None;
        for (name, template) in site.set_headers.iter().chain(own) {
            let evaluation = evaluation.get_or_insert_with(|| {
                Evaluation::new(request, &site.variables, self.values.clone())
            });
            let Ok(name) = HeaderName::try_from(name) else { continue };
            let twins = request.headers.keys().filter(|sent| is_underscore_twin(sent, &name));
            edits.extend(twins.cloned().map(HeaderEdit::Remove));
            match header_value(evaluation.render(template)) {
                Some(value) => edits.push(HeaderEdit::Set(name, value)),
                None if name == header::HOST => {}
                None => edits.push(HeaderEdit::Remove(name)),
            }
        }
        edits
    }

    /// To apply to any reply, the gateway's own too.
    pub(crate) fn reply_edits(&self, status: StatusCode) -> impl Iterator<Item = &HeaderEdit> {
        static UNSHARE: HeaderEdit = HeaderEdit::Remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
        // The statuses to which nginx's `add_header` applies without `always`.
        let is_error = !matches!(status.as_u16(), 200 | 201 | 204 | 206 | 301..=304 | 307 | 308);
        let edits = self.reply_edits.iter().filter(move |(_, on_errors)| *on_errors || !is_error);
        let unshare = (!self.engine_judges_origin).then_some(&UNSHARE);
        unshare.into_iter().chain(edits.map(|(edit, _)| edit))
    }
}

/// A backend's own `set_headers`, which come last.
pub(crate) fn backend_edits(
    backend: &BackendSpec,
    request: &Variables<'_>,
) -> impl Iterator<Item = HeaderEdit> {
    backend.set_headers.iter().filter_map(|(name, template)| {
        let name = HeaderName::try_from(name).ok()?;
        Some(match header_value(template.render(request)) {
            Some(value) => HeaderEdit::Set(name, value),
            None => HeaderEdit::Remove(name),
        })
    })
}

/// A CGI or WSGI server takes `X_User` for `X-User`, so a client could use it to get round an edit.
fn is_underscore_twin(sent: &HeaderName, name: &HeaderName) -> bool {
    sent.as_str().contains('_') && sent.as_str().replace('_', "-") == name.as_str()
}

/// `None` if it is empty, or cannot be one.
pub(super) fn header_value(text: String) -> Option<HeaderValue> {
    HeaderValue::try_from(text.into_bytes()).ok().filter(|value| !value.is_empty())
}
