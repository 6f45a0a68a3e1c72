//! Decides from a request's header what becomes of it.

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::evaluation::{Evaluation, Values};
use super::keys::{identify, unauthorized};
use super::pass::{Pass, header_value};
use super::walk::{End, walk};
use super::web::{WebOrigin, web_origin};
use crate::api::{Problem, Route, encode_path};
use crate::config::{FixedReply, Settings, Variables};

/// nginx's status for closing the connection without a reply.
const NO_REPLY: u16 = 444;
const NEVER_IN_URL: &AsciiSet = &CONTROLS.add(b' ');

const FORWARDED_UNDER_V1: [&str; 2] = ["/chat/completions", "/responses"];

#[derive(Debug)]
pub(crate) enum GateDecision {
    /// It is for the backends, at [`Pass::path`].
    Serve,
    /// It is for one of the gateway's own routes, which has checks of its own.
    OwnRoute,
    Answer(Response<Bytes>),
    Refuse(Problem),
    /// The connection is closed without a reply.
    Close,
}

/// `path` is normalised. `is_own_route` is said of that path alone, so no rewrite leads to one.
pub(crate) fn check(
    settings: &Settings,
    request: &Parts,
    variables: &Variables<'_>,
    path: &str,
    is_own_route: bool,
) -> (GateDecision, Pass) {
    let mut evaluation = Evaluation::new(variables, &settings.variables, Values::at(path));
    let (mut end, scope) = walk(settings, &mut evaluation);
    let by_rule = match end {
        End::Backend(_) | End::NotFound => None,
        End::Redirect if is_own_route => None,
        End::CatchAllReply(reply) if is_own_route && !denies(reply) => None,
        End::Reply(reply) | End::CatchAllReply(reply) => Some(fixed(reply, &mut evaluation)),
        End::Redirect => Some(add_slash(&evaluation.values.path, request)),
        End::Forbidden => Some(forbidden()),
        End::Broken => {
            let message = "the gateway's rules loop, leave no path, or have `<hidden>` for a key";
            Some(GateDecision::Refuse(Problem::new(500, "broken_rules", message)))
        }
    };
    let mut pass = Pass::new(&scope, evaluation);
    if let End::Backend(replaced) = &mut end {
        pass.replaced_path = replaced.take();
    }
    // Where nothing is served, there is nothing to keep from a web page.
    let is_served = is_own_route || !matches!(end, End::NotFound);
    let by_origin = judge_origin(settings, request, &mut pass).filter(|_| is_served);
    let decision = match (by_rule, by_origin) {
        // A preflight carries no key, so a rule that asks for one must not stop a listed origin's.
        (_, Some(preflight @ GateDecision::Answer(_))) if asks_for_key(&end) => preflight,
        (Some(decision), _) | (None, Some(decision)) => decision,
        _ if is_own_route => GateDecision::OwnRoute,
        _ => match identify(settings, variables) {
            Err(problem) => GateDecision::Refuse(problem),
            Ok(_) if !is_served => GateDecision::Refuse(not_found(path)),
            Ok(client) => {
                pass.client = client;
                check_equivalents(settings, variables, path, &mut pass)
            }
        },
    };
    (decision, pass)
}

/// The gateway serves some paths as others, which nginx did not. That must be no way round a rule.
fn check_equivalents(
    settings: &Settings,
    variables: &Variables<'_>,
    path: &str,
    pass: &mut Pass,
) -> GateDecision {
    let denial = |path: &str| {
        let mut evaluation = Evaluation::new(variables, &settings.variables, Values::at(path));
        match walk(settings, &mut evaluation).0 {
            End::Forbidden => Some(forbidden()),
            End::Reply(reply) if reply.status.as_u16() >= 400 => {
                Some(fixed(reply, &mut evaluation))
            }
            _ => None,
        }
    };
    let Route::Inference(api) = Route::of(variables.method, pass.path()) else {
        return GateDecision::Serve;
    };
    // It is forwarded without a `/` at its end, and perhaps under another name.
    let (asked, served) = (path.trim_end_matches('/'), pass.path().trim_end_matches('/'));
    let prefix = asked.strip_suffix(served).filter(|_| FORWARDED_UNDER_V1.contains(&served));
    let renamed = prefix.map(|prefix| format!("{prefix}/v1{served}"));
    let spellings = [Some(asked), renamed.as_deref()].into_iter().flatten();
    if let Some(decision) = spellings.filter(|it| *it != path && !it.is_empty()).find_map(denial) {
        return decision;
    }
    let is_shut = |prefix| {
        api.translated_to()
            .iter()
            .any(|other| denial(&format!("{prefix}{}", other.path())).is_some())
    };
    pass.forbids_translation = asked.strip_suffix(served).is_some_and(is_shut);
    GateDecision::Serve
}

/// A refusal, or the answer to a preflight.
fn judge_origin(settings: &Settings, request: &Parts, pass: &mut Pass) -> Option<GateDecision> {
    match web_origin(request, settings) {
        WebOrigin::Listed(origin) => pass.share_with(origin),
        _ if pass.engine_judges_origin => return None,
        WebOrigin::Own => return None,
        WebOrigin::DesktopApp(origin) => pass.share_with(origin),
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

fn asks_for_key(end: &End<'_>) -> bool {
    matches!(end, End::Reply(reply) if reply.status == StatusCode::UNAUTHORIZED)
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
        (301..=303 | 307 | 308, Some(url)) => {
            // It may hold parts of the decoded path.
            let url = utf8_percent_encode(&url, NEVER_IN_URL).to_string();
            response.headers_mut().extend(header_value(url).map(|url| (header::LOCATION, url)));
        }
        (_, Some(text)) => {
            let content_type = reply.content_type.clone();
            let content_type = content_type.unwrap_or(HeaderValue::from_static("text/plain"));
            response.headers_mut().insert(header::CONTENT_TYPE, content_type);
            *response.body_mut() = text.into();
        }
    }
    GateDecision::Answer(response)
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
