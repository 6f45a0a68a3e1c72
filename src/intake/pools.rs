//! The model that a request asks for, and those that it may fall back to.

use std::sync::Arc;

use super::Permissions;
use crate::api::Problem;
use crate::model::{Instant, Millis};
use crate::routing::{Backend, Fitness, ModelError, Pool};

/// Whether it is worth finding out more before a model's name is judged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ModelLookup {
    Settled,
    /// An engine may have gained it since it last listed its models.
    Unknown,
    /// An engine that costs nothing is about to list its models, and it may have this one.
    Listing,
}

pub(super) struct Pools {
    pub(super) first: Arc<Pool>,
    pub(super) fallbacks: Vec<Arc<Pool>>,
    /// No backend lists the one that was asked for.
    pub(super) is_fallback: bool,
}

pub(crate) fn look_up(
    permissions: Permissions<'_>,
    model: Option<&str>,
    now: Instant,
) -> ModelLookup {
    let is_any_listing = || permissions.backends().iter().any(|backend| is_listing(backend, now));
    match permissions.router.resolve(model, permissions.settings) {
        Ok(pool) if is_too_early_for(permissions, model, &pool, now) => ModelLookup::Listing,
        Ok(_) => ModelLookup::Settled,
        Err(ModelError::Undiscovered) if is_any_listing() => ModelLookup::Listing,
        Err(ModelError::Undiscovered) => {
            // A backend's list is in a moment before the pools that are made of it.
            permissions.router.await_change();
            ModelLookup::Settled
        }
        Err(ModelError::Unknown { .. }) => ModelLookup::Unknown,
        Err(_) => ModelLookup::Settled,
    }
}

/// Whether a backend that is about to list its models may have a better claim to the name than
/// this pool: a paid API's, or a pattern's.
fn is_too_early_for(
    permissions: Permissions<'_>,
    model: Option<&str>,
    pool: &Pool,
    now: Instant,
) -> bool {
    let is_any = |holds: &dyn Fn(&Backend) -> bool| {
        permissions.backends().iter().any(|backend| is_listing(backend, now) && holds(backend))
    };
    (is_stand_in(permissions, pool) && is_any(&|_| true))
        || (model.is_some_and(|name| permissions.is_caught_by_pattern(name))
            && is_any(&|backend| backend.member().spec.models.is_empty()))
}

pub(crate) fn is_listing(backend: &Backend, now: Instant) -> bool {
    let is_alive = matches!(backend.condition(now), Fitness::Up | Fitness::Starting);
    let is_for_use = !backend.is_drained() && !backend.member().spec.down;
    backend.facts().is_none() && is_alive && is_for_use && !backend.member().spec.is_marked_paid()
}

/// Whether only paid backends have the model, and are there to stand in for engines of one's own.
/// One that is a chain's fallback was never expected on those.
fn is_stand_in(permissions: Permissions<'_>, pool: &Pool) -> bool {
    let mut fallbacks = permissions.settings.model_fallbacks.values().flatten();
    pool.is_all_paid() && !fallbacks.any(|name| **name == *pool.name)
}

impl Pools {
    pub(super) fn of(
        permissions: Permissions<'_>,
        model: Option<&str>,
        may_fall_back: bool,
        now: Instant,
    ) -> Result<Self, Problem> {
        permissions.check_model(model)?;
        let found = permissions.router.resolve(model, permissions.settings);
        let mut fallbacks = if may_fall_back {
            permissions.fallbacks(model, found.as_ref().ok())
        } else {
            Vec::new()
        };
        // Another model or a paid API is a last resort, and not one for a moment's ignorance.
        let is_early = || look_up(permissions, model, now) == ModelLookup::Listing;
        match found {
            Ok(pool) if !is_too_early_for(permissions, model, &pool, now) => {
                Ok(Self { first: pool, fallbacks, is_fallback: false })
            }
            Ok(_) => Err(refusal(permissions, model, ModelError::Undiscovered)),
            Err(error) if fallbacks.is_empty() || is_early() => {
                Err(refusal(permissions, model, error))
            }
            Err(_) => Ok(Self { first: fallbacks.remove(0), fallbacks, is_fallback: true }),
        }
    }
}

fn refusal(permissions: Permissions<'_>, model: Option<&str>, error: ModelError) -> Problem {
    let Permissions { router, settings, .. } = permissions;
    let name = model.unwrap_or("default");
    let listed = |mut names: Vec<String>| {
        let pool = |name: &str| router.find(Some(name), settings);
        names.retain(|name| pool(name).is_some_and(|pool| permissions.sees(name, &pool)));
        names.join(", ")
    };
    match error {
        ModelError::Undiscovered => Problem::unavailable(
            format!(
                "no backend has listed the model `{name:.200}` yet, and some have not answered"
            ),
            Millis::seconds(2.0),
        ),
        ModelError::Unknown { .. } if permissions.backends().is_empty() => {
            Problem::unavailable("the gateway has no backends", Millis::seconds(5.0))
        }
        ModelError::Unknown { on_offer } => Problem::new(
            404,
            "model_not_found",
            format!(
                "model `{name:.200}` not found{}; on offer: {}",
                why_not_found(permissions, model),
                listed(on_offer)
            ),
        ),
        ModelError::Ambiguous { on_offer } => Problem::new(
            400,
            "model_required",
            format!("name a model, as no default is set; on offer: {}", listed(on_offer)),
        ),
    }
}

/// What follows "not found" for a name that no backend serves.
pub(crate) fn why_not_found(permissions: Permissions<'_>, model: Option<&str>) -> String {
    let alias = permissions
        .router
        .alias(model, permissions.settings)
        .filter(|_| permissions.may_use(model, None));
    alias.map_or_else(String::new, |it| {
        format!(": {}", permissions.settings.model_aliases.complaint(it))
    })
}
