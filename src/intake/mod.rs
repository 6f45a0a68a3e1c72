//! What a request may reach, and on what terms. Nothing here does I/O.
//!
//! [`RequestPath`] judges the route from the header alone, and [`ContentReader`] turns the body into
//! [`RequestContent`]. The caller then looks up who owns the things that it mentions, and [`take_in`]
//! fixes the request's [`Rights`], which nothing after it can widen.

mod content;
mod defaults;
mod inference;
mod objects;
mod passed;
mod permissions;
mod pools;
mod request_path;
mod review;

use std::sync::Arc;

use fastrand::Rng;
use http::Method;
use http::request::Parts;

use self::content::ContentKind;
pub(crate) use self::content::{ContentReader, RequestContent};
use self::objects::Objects;
pub(crate) use self::passed::KeyUse;
pub(crate) use self::permissions::Permissions;
pub(crate) use self::pools::{ModelLookup, look_up, why_not_found};
pub(crate) use self::request_path::RequestPath;
pub(crate) use self::review::review;
use crate::api::{BatchInput, Envelope, Need, Patch, Problem, Route};
use crate::clients::{Expectation, Meter, Ownership};
use crate::config::Settings;
use crate::exchange::{AdmittedRequest, Fallbacks, Inference, Subject};
use crate::memory::KeptBody;
use crate::model::Instant;
use crate::routing::{BackendQuery, EngineSet, Pool, Request, Rights, Tried};

/// A request that has been read.
pub(crate) struct Arrival<'a> {
    pub(crate) head: &'a Parts,
    pub(crate) request_path: &'a RequestPath,
    /// A rule shuts the route that the request would be translated to.
    pub(crate) forbids_translation: bool,
    pub(crate) content: RequestContent,
    /// All that is known of [`RequestContent::object_keys`].
    pub(crate) owners: &'a [Ownership],
    /// What is known of [`RequestContent::input_file`].
    pub(crate) batch_input: Option<BatchInput>,
}

/// A request that may go on.
pub(crate) struct Admitted {
    pub(crate) request: Request,
    pub(crate) pool: Arc<Pool>,
    /// No backend lists the model that was asked for.
    pub(crate) is_fallback: bool,
    pub(crate) fallbacks: Fallbacks,
    pub(crate) rights: Rights,
    pub(crate) expectation: Expectation,
    pub(crate) subject: Subject,
    /// `None` for a request that is passed through.
    pub(crate) inference: Option<Inference>,
    /// To the body of a request that is passed through.
    pub(crate) edits: Patch,
    /// Normalised.
    pub(crate) path: String,
    /// Takes the place of the client's.
    pub(crate) query: Option<String>,
    pub(crate) key_use: KeyUse,
}

impl Admitted {
    /// `meter` has reserved its [`Admitted::expectation`].
    pub(crate) fn into_request(
        self,
        settings: Arc<Settings>,
        method: Method,
        body: KeptBody,
        meter: Meter,
    ) -> AdmittedRequest {
        let Self { request, pool, rights, fallbacks, inference, edits, subject, .. } = self;
        let tried = Tried { is_fallback: self.is_fallback, ..Tried::default() };
        let query = BackendQuery { request: Arc::new(request), pool, settings, rights, tried };
        AdmittedRequest {
            query,
            fallbacks,
            method,
            body,
            envelope: Envelope::of_path(&self.path),
            inference,
            edits,
            subject,
            meter,
        }
    }
}

pub(crate) fn take_in(
    permissions: Permissions<'_>,
    arrival: Arrival<'_>,
    now: Instant,
    rng: &mut Rng,
) -> Result<Admitted, Problem> {
    let Arrival { head, request_path, forbids_translation, content, owners, batch_input } = arrival;
    let RequestContent { kind, models, mentions, .. } = content;
    let routed_by = match kind {
        ContentKind::Inference(_) => models.iter().find(|it| it.is_in_json()),
        ContentKind::Passed(_) => models.iter().find(|it| it.routes()),
    };
    // Only that one is replaced by its alias's model.
    models.iter().try_for_each(|model| match Some(model) == routed_by {
        true => permissions.check_model(Some(&model.name)),
        false => permissions.check_model_as_written(&model.name),
    })?;
    let objects = Objects::check(permissions, &mentions, owners)?;
    let without_route = match request_path.route {
        Route::Inference(api) => Need::without_route(api),
        _ => None,
    };
    let mut rights = Rights::new(permissions.allows_paid()).on_route(without_route);
    if let Some(backend) = &request_path.only {
        rights.pin_to(vec![backend.clone()]);
    }
    if forbids_translation && without_route.is_some() {
        rights.require_route();
    } else if forbids_translation {
        rights.narrow_to_engines(EngineSet::matching(|engine, _| engine.quirks().speaks_ollama));
    }
    let case = Case { permissions, head, request_path, objects, rights };
    match kind {
        ContentKind::Inference(inference) => case.inference(*inference, now),
        ContentKind::Passed(passed) => case.passed(*passed, routed_by, batch_input, now, rng),
    }
}

/// What has been settled before it matters whether the request is inference.
struct Case<'a> {
    permissions: Permissions<'a>,
    head: &'a Parts,
    request_path: &'a RequestPath,
    objects: Objects<'a>,
    rights: Rights,
}
