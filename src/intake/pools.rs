//! The model that a request asks for, and those that it may fall back to.

use std::sync::Arc;

use super::Permissions;
use crate::api::Problem;
use crate::model::{Instant, Millis};
use crate::routing::{ModelError, Pool, Undescribed};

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
    resolve(permissions, model, now).1
}

fn resolve(
    permissions: Permissions<'_>,
    model: Option<&str>,
    now: Instant,
) -> (Result<Arc<Pool>, ModelError>, ModelLookup) {
    let undescribed = permissions.router.undescribed(permissions.settings);
    let found = permissions.router.resolve(model, permissions.settings);
    let lookup = match &found {
        Ok(pool) if is_too_early_for(permissions, model, pool, &undescribed, now) => {
            ModelLookup::Listing
        }
        Err(ModelError::Undiscovered) if undescribed.is_any_listing(now) => ModelLookup::Listing,
        Err(ModelError::Unknown { .. }) => ModelLookup::Unknown,
        _ => ModelLookup::Settled,
    };
    (found, lookup)
}

/// Whether a backend that is about to list its models may have a better claim to the name than
/// this pool: a paid API's, or a pattern's.
fn is_too_early_for(
    permissions: Permissions<'_>,
    model: Option<&str>,
    pool: &Pool,
    undescribed: &Undescribed,
    now: Instant,
) -> bool {
    (is_stand_in(permissions, pool) && undescribed.is_any_listing(now))
        || (model.is_some_and(|name| permissions.is_caught_by_pattern(name))
            && undescribed.listing(now).any(|backend| backend.member().spec.models.is_empty()))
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
        let (found, lookup) = resolve(permissions, model, now);
        let mut fallbacks = if may_fall_back {
            permissions.fallbacks(model, found.as_ref().ok())
        } else {
            Vec::new()
        };
        // Another model or a paid API is a last resort, and not one for a moment's ignorance.
        let is_early = lookup == ModelLookup::Listing;
        match found {
            Ok(_) if is_early => Err(refusal(permissions, model, ModelError::Undiscovered)),
            Ok(pool) => Ok(Self { first: pool, fallbacks, is_fallback: false }),
            Err(error) if fallbacks.is_empty() || is_early => {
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
