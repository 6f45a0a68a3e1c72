//! What a request may reach, and on what terms. Nothing here does I/O.
//!
//! [`Passage`] judges the route from the header alone, and [`Reader`] turns the body into
//! [`Content`]. The caller then looks up who owns the things that it mentions, and [`take_in`]
//! fixes the request's [`Rights`], which nothing after it can widen.

mod asker;
mod content;
mod defaults;
mod inference;
mod objects;
mod passage;
mod passed;
mod pools;
mod review;

use std::sync::Arc;

use fastrand::Rng;
use http::Method;
use http::request::Parts;

pub(crate) use self::asker::Asker;
use self::content::Kind;
pub(crate) use self::content::{Content, Reader};
use self::objects::Objects;
pub(crate) use self::passage::Passage;
pub(crate) use self::passed::KeyUse;
pub(crate) use self::pools::{Lookup, is_listing, look_up, why_not_found};
pub(crate) use self::review::review;
use crate::api::{BatchInput, Envelope, Need, Patch, Problem, Route};
use crate::clients::{Expectation, Meter, Ownership};
use crate::config::Settings;
use crate::exchange::{Fallbacks, Incoming, Inference, Subject};
use crate::memory::KeptBody;
use crate::model::Instant;
use crate::routing::{EngineSet, Inquiry, Pool, Request, Rights, Tried};

/// A request that has been read.
pub(crate) struct Arrival<'a> {
    pub(crate) head: &'a Parts,
    pub(crate) passage: &'a Passage,
    /// A rule shuts the route that the request would be translated to.
    pub(crate) forbids_translation: bool,
    pub(crate) content: Content,
    /// All that is known of [`Content::object_keys`].
    pub(crate) owners: &'a [Ownership],
    /// What is known of [`Content::input_file`].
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
    pub(crate) fn into_incoming(
        self,
        settings: Arc<Settings>,
        method: Method,
        body: KeptBody,
        meter: Meter,
    ) -> Incoming {
        let Self { request, pool, rights, fallbacks, inference, edits, subject, .. } = self;
        let tried = Tried { is_fallback: self.is_fallback, ..Tried::default() };
        let inquiry = Inquiry { request: Arc::new(request), pool, settings, rights, tried };
        Incoming {
            inquiry,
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
    asker: Asker<'_>,
    arrival: Arrival<'_>,
    now: Instant,
    rng: &mut Rng,
) -> Result<Admitted, Problem> {
    let Arrival { head, passage, forbids_translation, content, owners, batch_input } = arrival;
    let Content { kind, models, mentions, .. } = content;
    let routed_by = match kind {
        Kind::Inference(_) => models.iter().find(|it| it.is_in_json()),
        Kind::Passed(_) => models.iter().find(|it| it.routes()),
    };
    // Only that one is replaced by its alias's model.
    models.iter().try_for_each(|model| match Some(model) == routed_by {
        true => asker.check_model(Some(&model.name)),
        false => asker.check_model_as_written(&model.name),
    })?;
    let objects = Objects::check(asker, &mentions, owners)?;
    let without_route = match passage.route {
        Route::Inference(api) => Need::without_route(api),
        _ => None,
    };
    let mut rights = Rights::new(asker.allows_paid()).on_route(without_route);
    if let Some(backend) = &passage.only {
        rights.pin_to(vec![backend.clone()]);
    }
    if forbids_translation && without_route.is_some() {
        rights.require_route();
    } else if forbids_translation {
        rights.narrow_to_engines(EngineSet::matching(|engine, _| engine.quirks().speaks_ollama));
    }
    let case = Case { asker, head, passage, objects, rights };
    match kind {
        Kind::Inference(inference) => case.inference(*inference, now),
        Kind::Passed(passed) => case.passed(*passed, routed_by, batch_input, now, rng),
    }
}

/// What has been settled before it matters whether the request is inference.
struct Case<'a> {
    asker: Asker<'a>,
    head: &'a Parts,
    passage: &'a Passage,
    objects: Objects<'a>,
    rights: Rights,
}
