//! Where a request that is passed through goes: to the backend that holds what it follows up on, or
//! to one that has the model that it names.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::request::Parts;

use super::Asker;
use super::prepare::{Prepared, find_pool, off_thread_if_large};
use crate::api::{
    NamedModel, Problem, Route, is_inference_on_no_object, mentioned_ids, named_model,
    response_in_path,
};
use crate::config::{BackendSpec, Settings};
use crate::engines::Engine;
use crate::exchange::Fallbacks;
use crate::model::{Instant, Work};
use crate::routing::{Backend, Pool, Replica, Request, Rights, Tried, is_default};

/// A request that the gateway does not read as inference.
pub(crate) struct Passed<'a> {
    pub(crate) head: &'a Parts,
    /// Normalised.
    pub(crate) path: &'a str,
    pub(crate) route: Route,
    /// Decoded.
    pub(crate) body: &'a Bytes,
    /// The backend that `/backends/ID` named.
    pub(crate) only: Option<&'a str>,
    /// Whether `passthrough_allow` lists it.
    pub(crate) is_allowed: bool,
}

pub(crate) struct PassedPlan {
    pub(crate) prepared: Prepared,
    /// The model as the request names it, and the other name by which its backends know it.
    pub(crate) renaming: Option<(NamedModel, String)>,
    pub(crate) key_use: KeyUse,
}

/// Whether a request may carry the key of a server that is not recognised. That may be a paid API,
/// where the key also opens the operator's files and jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum KeyUse {
    #[default]
    Never,
    /// It is inference.
    ForOwnModels,
    Always,
}

impl KeyUse {
    /// Whether the request goes to this backend without the key that the backend has.
    pub(crate) fn withholds(self, engine: Engine, spec: &BackendSpec, replica: &Replica) -> bool {
        let is_own_model = replica.model.is_some() || spec.models.is_empty();
        let is_entitled = self == Self::Always || (self == Self::ForOwnModels && is_own_model);
        spec.api_key.is_some() && !engine.is_recognised() && !is_entitled
    }
}

impl Passed<'_> {
    pub(crate) async fn plan(self, asker: Asker<'_>) -> Result<PassedPlan, Problem> {
        let Asker { gateway, settings, .. } = asker;
        let (model, ids) = self.read().await?;
        asker.check_attachments(self.body).await?;
        if let Some(id) = response_in_path(self.path) {
            asker.check_own_response(id).await?;
        }
        if !is_inference_on_no_object(self.path) || self.path.contains("/responses/") {
            ids.iter().try_for_each(|id| asker.check_not_anothers(id))?;
        }
        let model_pool = match &model {
            // An engine may know names that it does not list, so it judges an unknown one itself.
            Some(model) => find_pool(asker, Some(&model.name)).await.ok(),
            None => None,
        };
        let name = model.as_ref().map(|model| model.name.as_str());
        if name.is_some() && !asker.may_use(name, model_pool.as_ref()) {
            return Err(asker.forbidden_model(name));
        }
        let has = |pool: &Pool, id: &str| pool.replicas().iter().any(|it| &*it.backend.id == id);
        let model_pool = model_pool.filter(|pool| self.only.is_none_or(|id| has(pool, id)));
        let model = model.filter(|_| model_pool.is_some());
        let pool = model_pool.unwrap_or_else(|| gateway.router.everyone());
        let holder_of = |ids: &[String]| {
            let mut holders = ids.iter().filter_map(|id| gateway.router.holder_of(id));
            holders.find(|holder| has(&pool, &holder.id)).map(|holder| holder.id.clone())
        };
        let only = self.only.map(Arc::from).or_else(|| holder_of(&ids));
        let is_follow_up =
            only.is_some() && only == holder_of(&mentioned_ids(self.path, None, b""));
        let key_use = self.key_use(model.as_ref(), is_follow_up);

        let mut replicas = pool.replicas();
        replicas.retain(|it| only.as_ref().is_none_or(|id| it.backend.id == *id));
        let mut never = left_without_key(&replicas, key_use);
        if only.is_none() {
            never.extend(without_allowed_model(&replicas, asker).filter(|_| model.is_none()));
            never.extend(take_otherwise_named(&mut replicas, gateway.now()));
        }
        // To a route that pulls or deletes, a like name is another model.
        let renaming = model.filter(|_| self.route != Route::Management).and_then(|model| {
            let name = name_on(&replicas, &model.name, settings);
            (name != model.name).then_some((model, name))
        });
        let mut rights = Rights::new(asker.allows_paid());
        if let Some(id) = only {
            rights.pin_to(Vec::from_iter(gateway.router.backend(&id)));
        }
        let tried = Tried { never, ..Default::default() };
        let (sender, session) = (asker.sender(&self.head.headers)?, fastrand::u64(..));
        let request = Request { sender, work: Work::Opaque, session, ..Request::default() };
        let fallbacks = Fallbacks::default();
        let prepared = Prepared { request, pool, fallbacks, rights, tried, inference: None };
        Ok(PassedPlan { prepared, renaming, key_use })
    }

    /// The model that it names, and the ids that it mentions.
    async fn read(&self) -> Result<(Option<NamedModel>, Vec<String>), Problem> {
        let (path, uri, body) = (self.path.to_owned(), self.head.uri.clone(), self.body.clone());
        let kind = self.head.headers.get(CONTENT_TYPE).cloned();
        off_thread_if_large(body.len(), move || {
            let kind = kind.as_ref().and_then(|kind| kind.to_str().ok());
            let query = uri.query();
            Ok((named_model(&path, query, kind, &body), mentioned_ids(&path, query, &body)))
        })
        .await
    }

    /// `is_follow_up` says that its path has the id of something that was made through the gateway.
    fn key_use(&self, model: Option<&NamedModel>, is_follow_up: bool) -> KeyUse {
        // A `?model=` can be added to any request, and only a WebSocket is known to go by it.
        let runs = |model: &NamedModel| match self.head.method {
            Method::POST => !model.is_in_query(),
            Method::GET => {
                self.head.headers.contains_key(UPGRADE) && self.path.contains("realtime")
            }
            _ => false,
        };
        match self.route {
            _ if self.is_allowed => KeyUse::Always,
            Route::OtherInference if is_follow_up => KeyUse::Always,
            Route::OtherInference
                if model.is_some_and(runs) && is_inference_on_no_object(self.path) =>
            {
                KeyUse::ForOwnModels
            }
            _ => KeyUse::Never,
        }
    }
}

/// The name by which these replicas know the model that the client calls `named`. Their names
/// differ by `:latest` at most, which an engine that lists it adds by itself.
fn name_on(replicas: &[Replica], named: &str, settings: &Settings) -> String {
    let adds_tag = |replica: &&Replica| replica.backend.engine().quirks().adds_latest_tag;
    let as_listed = replicas.iter().filter(|it| !adds_tag(it)).find_map(|it| it.model.as_deref());
    let with_optional_tag = || {
        let listed = replicas.iter().find_map(|it| it.model.as_deref())?;
        Some(if listed.strip_suffix(":latest") == Some(named) { named } else { listed })
    };
    let unlisted = || {
        let default = settings.default_model.as_deref().filter(|_| is_default(named));
        let named = default.unwrap_or(named);
        settings.model_aliases.get(named).map_or(named, String::as_str)
    };
    as_listed.or_else(with_optional_tag).unwrap_or_else(unlisted).into()
}

/// An engine answers a request that names no model with its own.
fn without_allowed_model(
    replicas: &[Replica],
    asker: Asker<'_>,
) -> impl Iterator<Item = Arc<Backend>> {
    let pool = |name: &String| asker.gateway.router.resolve(Some(name), asker.settings).ok();
    let allowed: Option<Vec<_>> = (asker.allowed_models())
        .map(|names| names.iter().filter_map(pool).flat_map(|pool| pool.replicas()).collect());
    let is_barred = move |backend: &Arc<Backend>| {
        allowed.as_ref().is_some_and(|allowed| !allowed.iter().any(|it| it.backend.is(backend)))
    };
    replicas.iter().map(|it| it.backend.clone()).filter(is_barred)
}

/// The request is renamed once for all its attempts, so where `model_names` gives the model several
/// names, only the backends with one of them stay: that of a working backend that costs nothing.
fn take_otherwise_named(replicas: &mut Vec<Replica>, now: Instant) -> Vec<Arc<Backend>> {
    if !replicas.iter().any(|it| it.is_renamed) {
        return Vec::new();
    }
    let drawback =
        |it: &&Replica| (!it.backend.can_serve(now), it.backend.is_paid(), fastrand::u32(..));
    let name = replicas.iter().min_by_key(drawback).and_then(|it| it.model.clone());
    replicas.extract_if(.., |it| it.model != name).map(|it| it.backend).collect()
}

/// The backends that could only answer 401, unless there is no other.
fn left_without_key(replicas: &[Replica], key_use: KeyUse) -> Vec<Arc<Backend>> {
    let lacks_key =
        |it: &&Replica| key_use.withholds(it.backend.engine(), &it.backend.member().spec, it);
    let lacking: Vec<_> = replicas.iter().filter(lacks_key).map(|it| it.backend.clone()).collect();
    if lacking.len() < replicas.len() { lacking } else { Vec::new() }
}
