//! Which paths may reach a backend.

use std::sync::Arc;

use http::Method;

use super::Permissions;
use crate::api::{Problem, Route, is_inference_on_no_object};
use crate::config::{Passthrough, Settings};
use crate::routing::Backend;

/// A normalised path, with any `/backends/ID` taken off its front.
pub(crate) struct RequestPath {
    /// The backend that it named.
    pub(crate) only: Option<Arc<Backend>>,
    pub(crate) path: String,
    pub(crate) route: Route,
}

impl RequestPath {
    pub(crate) fn of(
        permissions: Permissions<'_>,
        method: &Method,
        path: &str,
    ) -> Result<Self, Problem> {
        let to =
            |only, path: &str| Self { only, path: path.into(), route: Route::of(method, path) };
        let Some(rest) = path.strip_prefix("/backends/") else { return Ok(to(None, path)) };
        if !permissions.settings.backend_routes {
            return Err(not_found("/backends/ID/ is off; turn it on with backend_routes".into()));
        }
        if !permissions.controls_engines() {
            let message = "/backends/ID/ is for clients with allow_engine_control";
            return Err(Problem::new(403, "engine_control_not_allowed", message));
        }
        let (id, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
        let missing = || not_found(format!("there is no backend `{id}`"));
        Ok(to(
            Some(permissions.backends().into_iter().find(|it| &*it.id == id).ok_or_else(missing)?),
            path,
        ))
    }

    /// Whether `passthrough_allow` lists it.
    pub(super) fn is_allowed(&self, settings: &Settings) -> bool {
        self.allowed_length(settings).is_some()
    }

    /// How much of the path's front is known to name a route, and so no stored thing.
    pub(super) fn route_length(&self, settings: &Settings) -> usize {
        match is_inference_on_no_object(&self.path) {
            true => self.path.len(),
            false => self.allowed_length(settings).unwrap_or(0),
        }
    }

    /// Refuses a route that may not reach a backend.
    pub(crate) fn check(
        &self,
        permissions: Permissions<'_>,
        method: &Method,
    ) -> Result<(), Problem> {
        let (path, settings) = (&self.path, permissions.settings);
        // The gateway would add a backend's key, which the page is there to be kept behind.
        let keeps_secrets = || {
            let mut backends = permissions.backends().into_iter();
            permissions.is_guarded() || backends.any(|it| it.member().spec.api_key.is_some())
        };
        let for_one_engine = |what: &str| {
            let message = format!(
                "{path} {what}, and this is a fleet: turn on backend_routes and call \
                 /backends/ID{path}, or list it in passthrough_allow"
            );
            Err(Problem::new(403, "management_route", message))
        };
        match (self.route, permissions.passthrough()) {
            (Route::Inference(_), _) => Ok(()),
            _ if permissions.allowed_models().is_some_and(<[_]>::is_empty) => {
                permissions.check_model(None)
            }
            _ if self.only.is_some() || self.is_allowed(settings) => Ok(()),
            (Route::Management, _) => for_one_engine("manages one engine"),
            (Route::UnknownWrite, Passthrough::Known) => {
                let message = format!(
                    "{method} {path} is no known inference: list it in passthrough_allow, or set \
                     passthrough to true"
                );
                Err(Problem::new(403, "unknown_route", message))
            }
            (_, Passthrough::Off) if !path.starts_with("/v1/responses/") => {
                Err(not_found(format!("there is no route {path}")))
            }
            (Route::Settings, _) if keeps_secrets() => {
                for_one_engine("shows one engine's settings")
            }
            _ => Ok(()),
        }
    }

    fn allowed_length(&self, settings: &Settings) -> Option<usize> {
        let fronts = settings.passthrough_allow.iter().map(|front| front.trim_end_matches('/'));
        let covers = |front: &&str| {
            let rest = self.path.strip_prefix(front);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        fronts.filter(covers).map(str::len).max()
    }
}

fn not_found(message: String) -> Problem {
    Problem::new(404, "not_found", message)
}
