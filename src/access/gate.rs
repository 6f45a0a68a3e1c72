//! Decides from a request's header what becomes of it.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::evaluation::Evaluation;
use super::hurdles::Hurdles;
use super::keys::{Credentials, unauthorized};
use super::scope::WalkScope;
use super::verdict::{SiteVerdict, header_value};
use super::walk::{WalkEnd, WalkStart, Way, walk};
use super::web::{WebOrigin, web_origin};
use crate::api::{Problem, Route, encode_path};
use crate::config::{
    CHALLENGES, FixedReply, PoolKind, PoolName, Settings, Site, UpstreamId, Variables,
};
use crate::engines::Nature;

/// nginx's status for closing the connection without a reply.
pub(crate) const NO_REPLY: u16 = 444;
const NEVER_IN_URL: &AsciiSet = &CONTROLS.add(b' ');

const FORWARDED_UNDER_V1: [&str; 2] = ["/chat/completions", "/responses"];

#[derive(Debug)]
pub(crate) enum GateDecision {
    /// It is for the backends, at [`SiteVerdict::path`].
    Serve,
    /// It is for one of the gateway's own routes, which has checks of its own.
    OwnRoute,
    /// It is for this file, which holds a certificate authority's challenge if it exists.
    Challenge(PathBuf),
    Answer(Response<Bytes>),
    Refuse(Problem),
    /// The connection is closed without a reply.
    Close,
}

impl GateDecision {
    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Answer(response) => Some(response.status().as_u16()),
            Self::Refuse(problem) => Some(problem.status),
            _ => None,
        }
    }
}

/// One request at its site.
#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    pub(crate) settings: &'a Arc<Settings>,
    pub(crate) site: &'a Site,
    pub(crate) request: &'a Parts,
    pub(crate) variables: &'a Variables<'a>,
    pub(crate) nature_of: &'a dyn Fn(&Settings) -> Nature,
    pub(crate) credentials: &'a Credentials,
    /// When it arrived, in seconds since 1970.
    pub(crate) unix_s: f64,
}

impl<'a> Gate<'a> {
    /// The decision holds once the request has cleared the verdict's hurdles. `granted` are the
    /// variables that those have set, which the rules do not see, since they come first.
    pub(crate) fn check(
        self,
        start: WalkStart<'_>,
        granted: &[(String, String)],
    ) -> (GateDecision, SiteVerdict) {
        let mut evaluation = Evaluation::new(self.variables, &self.site.variables, start.values());
        let (mut end, scope) = walk(self.site, start, &mut evaluation);
        granted.iter().for_each(|(name, value)| evaluation.set(name, value.clone()));
        let has_pool = matches!(end, WalkEnd::Backend(_) | WalkEnd::Redirect);
        let pool = has_pool.then(|| self.pool(scope.pool, &mut evaluation));
        if matches!(end, WalkEnd::Backend(_)) && self.is_unsure(&scope, &mut evaluation) {
            end = WalkEnd::Broken;
        }
        let found = pool.as_ref().and_then(|it| it.as_ref().ok().copied());
        let nature = found.map(|pool| (self.nature_of)(pool)).unwrap_or_default();
        let is_own_route =
            start.way == Way::FromOutside { is_own_route: true } && nature != Nature::Plain;
        let by_rule = self.by_rule(&end, is_own_route, &mut evaluation);
        let mut verdict = SiteVerdict::new(scope, evaluation);
        (verdict.pool, verdict.nature, verdict.is_by_site) = (found.cloned(), nature, true);
        if let WalkEnd::Backend(replaced) = &mut end {
            verdict.replaced_path = replaced.take();
        }
        verdict.needs_second_look = nature == Nature::Plain
            && found.is_some_and(|pool| pool.upstream.kind == PoolKind::Auto)
            && is_for_an_engine(&self.request.method, verdict.path());
        let unserved = match (&end, pool) {
            (WalkEnd::NotFound | WalkEnd::Internal, _) => Some(not_found(start.path)),
            (_, pool) => pool.and_then(Result::err),
        };
        // Origins and keys are for the engines. Any other server has its own.
        if nature == Nature::Plain || matches!(start.way, Way::ToAsk | Way::ToPage) {
            verdict.engine_judges_origin = true;
            return (
                by_rule.or(unserved.map(GateDecision::Refuse)).unwrap_or(GateDecision::Serve),
                verdict,
            );
        }
        // Where nothing is served, there is nothing to keep from a web page.
        let is_served = is_own_route || !matches!(end, WalkEnd::NotFound | WalkEnd::Internal);
        let by_origin =
            judge_origin(self.settings, self.request, &mut verdict).filter(|_| is_served);
        let by_gateway = match (by_rule, by_origin) {
            // A preflight carries no key, so a rule that asks for one must not stop a listed origin's.
            (_, Some(preflight @ GateDecision::Answer(_))) if asks_for_key(&end) => preflight,
            (Some(decision), _) => return (decision, verdict),
            (None, Some(decision)) => decision,
            _ if is_own_route => return (GateDecision::OwnRoute, verdict),
            _ => match (
                self.credentials.identify(self.settings, self.variables, self.unix_s),
                unserved,
            ) {
                (Err(problem), _) => GateDecision::Refuse(problem),
                (Ok(_), Some(problem)) => return (GateDecision::Refuse(problem), verdict),
                (Ok(identity), None) => {
                    verdict.identity = identity;
                    return (self.check_equivalents(start.client_path(), &mut verdict), verdict);
                }
            },
        };
        verdict.hurdles.iter_mut().for_each(Hurdles::keep_limits);
        verdict.is_by_site = false;
        (by_gateway, verdict)
    }

    fn by_rule(
        self,
        end: &WalkEnd<'_>,
        is_own_route: bool,
        evaluation: &mut Evaluation<'_>,
    ) -> Option<GateDecision> {
        match end {
            WalkEnd::Backend(_) | WalkEnd::NotFound | WalkEnd::Internal => None,
            WalkEnd::Redirect if is_own_route => None,
            WalkEnd::CatchAllReply(reply) if is_own_route && !denies(reply) => None,
            WalkEnd::Reply(reply) | WalkEnd::CatchAllReply(reply) => Some(fixed(reply, evaluation)),
            WalkEnd::Challenge(folder) => Some(challenge(folder, &evaluation.values.path)),
            WalkEnd::Redirect => Some(add_slash(&evaluation.values.path, self.request)),
            WalkEnd::Forbidden => Some(forbidden()),
            WalkEnd::Broken => {
                let message =
                    "the gateway's rules loop, leave no path, or have `<hidden>` for a key";
                Some(GateDecision::Refuse(Problem::new(500, "broken_rules", message)))
            }
        }
    }

    /// Whether the pool or a header depends on a test that lacks its key.
    fn is_unsure(self, scope: &WalkScope<'_>, evaluation: &mut Evaluation<'_>) -> bool {
        if self.site.variables.has_placeholder() {
            let own = scope.set_headers.into_iter().flat_map(|it| it.values());
            self.site.set_headers.values().chain(own).for_each(|it| drop(evaluation.render(it)));
        }
        evaluation.met_placeholder || evaluation.overflowed
    }

    /// A variable can choose among the pools, and name no other server.
    fn pool(
        self,
        name: Option<&PoolName>,
        evaluation: &mut Evaluation<'_>,
    ) -> Result<&'a Arc<Settings>, Problem> {
        let no_pool = |status| {
            Problem::new(status, "no_pool", "the gateway's rules choose no pool for this request")
        };
        let Some(PoolName(name)) = name else {
            return self.settings.usual_pool().ok_or_else(|| no_pool(500));
        };
        let text =
            name.as_text().map_or_else(|| Cow::Owned(evaluation.render(name)), Cow::Borrowed);
        let name = ["http://", "https://"]
            .iter()
            .find_map(|scheme| text.strip_prefix(scheme))
            .unwrap_or(&text);
        let pool = self
            .settings
            .pool(UpstreamId::of(name))
            .filter(|it| it.upstream.name.eq_ignore_ascii_case(name));
        pool.ok_or_else(|| no_pool(if name.is_empty() { 500 } else { 502 }))
    }

    /// The gateway serves some paths as others, which nginx did not. That must be no way round a rule.
    fn check_equivalents(self, path: Option<&str>, verdict: &mut SiteVerdict) -> GateDecision {
        let Route::Inference(api) = Route::of(self.variables.method, verdict.path()) else {
            return GateDecision::Serve;
        };
        // It is forwarded without a `/` at its end, and perhaps under another name.
        let path = path.unwrap_or(&verdict.values.path);
        let (asked, served) = (path.trim_end_matches('/'), verdict.path().trim_end_matches('/'));
        let prefix = asked.strip_suffix(served).filter(|_| FORWARDED_UNDER_V1.contains(&served));
        let renamed = prefix.map(|prefix| format!("{prefix}/v1{served}"));
        let spellings = [Some(asked), renamed.as_deref()].into_iter().flatten();
        let mut further = Vec::new();
        for spelling in spellings.filter(|it| *it != path && !it.is_empty()) {
            match self.in_the_way_at(spelling, verdict) {
                Ok(hurdles) => further.extend(hurdles),
                Err(decision) => return *decision,
            }
        }
        let is_shut = |prefix| {
            let mut others =
                api.translated_to().iter().map(|other| format!("{prefix}{}", other.path()));
            others.any(|other| !matches!(self.in_the_way_at(&other, verdict), Ok(None)))
        };
        verdict.forbids_translation = asked.strip_suffix(served).is_some_and(is_shut);
        verdict.hurdles.extend(further);
        GateDecision::Serve
    }

    /// What would refuse the request at another path, or be left for it to clear there.
    fn in_the_way_at(
        self,
        path: &str,
        verdict: &SiteVerdict,
    ) -> Result<Option<Hurdles>, Box<GateDecision>> {
        let start =
            WalkStart { path, way: Way::FromOutside { is_own_route: false }, earlier: None };
        let mut evaluation = Evaluation::new(self.variables, &self.site.variables, start.values());
        let (end, scope) = walk(self.site, start, &mut evaluation);
        let fixed_pool = scope
            .pool
            .and_then(|pool| pool.0.as_text())
            .filter(|_| matches!(end, WalkEnd::Backend(_)));
        let own = verdict.pool.as_ref().map(|pool| pool.upstream.id);
        match end {
            WalkEnd::Forbidden => Err(forbidden().into()),
            WalkEnd::Internal => Err(GateDecision::Refuse(not_found(path)).into()),
            WalkEnd::Reply(reply) if reply.status.as_u16() >= 400 => {
                Err(fixed(reply, &mut evaluation).into())
            }
            // Another pool's checks keep nobody from this one's engines.
            _ if fixed_pool.is_some_and(|name| Some(UpstreamId::of(name)) != own) => Ok(None),
            _ => Ok(scope.hurdles.and_then(|it| it.beyond(verdict.hurdles.first()))),
        }
    }
}

fn is_for_an_engine(method: &Method, path: &str) -> bool {
    !method.is_safe() && Route::of(method, path) != Route::UnknownWrite
}

fn challenge(folder: &Path, path: &str) -> GateDecision {
    let is_token = |it: &&str| {
        !it.is_empty()
            && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    match path.strip_prefix(CHALLENGES).filter(is_token).filter(|it| !it.starts_with('.')) {
        Some(token) => GateDecision::Challenge(folder.join(token)),
        None => GateDecision::Refuse(not_found(path)),
    }
}

/// A refusal, or the answer to a preflight.
fn judge_origin(
    settings: &Settings,
    request: &Parts,
    verdict: &mut SiteVerdict,
) -> Option<GateDecision> {
    match web_origin(request, settings) {
        WebOrigin::Listed(origin) => verdict.share_with(origin),
        _ if verdict.engine_judges_origin => return None,
        WebOrigin::Own => return None,
        WebOrigin::DesktopApp(origin) => verdict.share_with(origin),
        WebOrigin::Foreign => {
            let message = "this web origin is not in allowed_origins";
            return Some(GateDecision::Refuse(Problem::new(403, "forbidden_origin", message)));
        }
    }
    (request.method == Method::OPTIONS).then(|| {
        let mut response = empty(StatusCode::NO_CONTENT);
        let headers = response.headers_mut();
        let methods = HeaderValue::from_static("GET, HEAD, POST, PUT, DELETE");
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, methods);
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from(600));
        let asked = request.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())));
        GateDecision::Answer(response)
    })
}

fn denies(reply: &FixedReply) -> bool {
    matches!(reply.status.as_u16(), 401 | 403 | NO_REPLY)
}

fn asks_for_key(end: &WalkEnd<'_>) -> bool {
    matches!(end, WalkEnd::Reply(reply) if reply.status == StatusCode::UNAUTHORIZED)
}

fn fixed(reply: &FixedReply, evaluation: &mut Evaluation<'_>) -> GateDecision {
    let text = reply.text.as_ref().map(|text| evaluation.render(text));
    let mut response = empty(reply.status);
    match (reply.status.as_u16(), text) {
        (NO_REPLY, None) => return GateDecision::Close,
        (401, None) => return GateDecision::Refuse(unauthorized()),
        (status @ 400.., None) => {
            let message = reply.status.canonical_reason().unwrap_or("refused").to_lowercase();
            return GateDecision::Refuse(Problem::new(status, "refused_by_rule", message));
        }
        (204 | 304, _) | (_, None) => {}
        (301..=303 | 307 | 308, Some(url)) => response = redirect(reply.status, &url),
        (_, Some(text)) => {
            let content_type = reply.content_type.clone();
            let content_type = content_type.unwrap_or(HeaderValue::from_static("text/plain"));
            response.headers_mut().insert(header::CONTENT_TYPE, content_type);
            *response.body_mut() = text.into();
        }
    }
    GateDecision::Answer(response)
}

pub(super) fn redirect(status: StatusCode, url: &str) -> Response<Bytes> {
    let mut response = empty(status);
    // It may hold parts of the decoded path.
    let url = utf8_percent_encode(url, NEVER_IN_URL).to_string();
    response.headers_mut().extend(header_value(url).map(|url| (header::LOCATION, url)));
    response
}

fn add_slash(path: &str, request: &Parts) -> GateDecision {
    let query = request.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let url = header_value(format!("{}/{query}", encode_path(path)));
    let mut response = empty(StatusCode::MOVED_PERMANENTLY);
    response.headers_mut().extend(url.map(|url| (header::LOCATION, url)));
    GateDecision::Answer(response)
}

fn empty(status: StatusCode) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    response
}

fn forbidden() -> GateDecision {
    let message = "this request is not allowed from this address";
    GateDecision::Refuse(Problem::new(403, "forbidden_address", message))
}

fn not_found(path: &str) -> Problem {
    Problem::new(404, "not_found", format!("there is no route {path}"))
}
