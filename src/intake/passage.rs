//! Which paths may reach a backend.

use std::sync::Arc;

use http::Method;

use super::Asker;
use crate::api::{Problem, Route};
use crate::config::{Passthrough, Settings};
use crate::routing::Router;

/// A normalised path, with any `/backends/ID` taken off its front.
pub(crate) struct Passage {
    /// The backend that it named.
    pub(crate) only: Option<Arc<str>>,
    pub(crate) path: String,
}

impl Passage {
    pub(crate) fn of(path: &str, router: &Router, settings: &Settings) -> Result<Self, Problem> {
        let Some(rest) = path.strip_prefix("/backends/") else {
            return Ok(Self { only: None, path: path.into() });
        };
        if !settings.backend_routes {
            return Err(not_found("/backends/ID/ is off; turn it on with backend_routes".into()));
        }
        let (id, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
        let backend =
            router.backend(id).ok_or_else(|| not_found(format!("there is no backend `{id}`")))?;
        Ok(Self { only: Some(backend.id.clone()), path: path.into() })
    }

    /// Whether `passthrough_allow` lists it.
    pub(crate) fn is_allowed(&self, settings: &Settings) -> bool {
        settings.passthrough_allow.iter().any(|allowed| {
            let rest = self.path.strip_prefix(allowed.trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }

    /// The kind of route, if it may reach a backend.
    pub(crate) fn permit(&self, method: &Method, asker: Asker<'_>) -> Result<Route, Problem> {
        let (path, settings) = (&self.path, asker.settings);
        if self.only.is_some() && !asker.controls_engines() {
            let message = "/backends/ID/ is for clients with allow_engine_control";
            return Err(Problem::new(403, "engine_control_not_allowed", message));
        }
        let route = Route::of(method, path);
        match (route, settings.passthrough) {
            (Route::Inference(_), _) => Ok(route),
            _ if self.only.is_some() || self.is_allowed(settings) => Ok(route),
            (Route::Management, _) => {
                let message = format!(
                    "{path} manages one engine, and this is a fleet: turn on backend_routes and \
                     call /backends/ID{path}, or list it in passthrough_allow"
                );
                Err(Problem::new(403, "management_route", message))
            }
            (Route::UnknownWrite, Passthrough::Known) => {
                let message = format!(
                    "{method} {path} is no known inference, and passthrough is `known`: list it \
                     in passthrough_allow"
                );
                Err(Problem::new(403, "unknown_route", message))
            }
            (_, Passthrough::Off) if !path.starts_with("/v1/responses/") => {
                Err(not_found(format!("there is no route {path}")))
            }
            _ => Ok(route),
        }
    }
}

fn not_found(message: String) -> Problem {
    Problem::new(404, "not_found", message)
}
