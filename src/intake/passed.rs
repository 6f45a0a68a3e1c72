//! Where a request that is passed through goes: to the backend that holds what it follows up on, or
//! to one that has the model that it names.

use std::sync::Arc;

use fastrand::Rng;
use http::Method;
use http::header::UPGRADE;

use super::content::PassedRequest;
use super::{Admitted, Case, Permissions};
use crate::api::{
    BatchInput, NamedModel, Patch, Problem, Route, is_inference_on_no_object, runs_no_model,
};
use crate::clients::Expectation;
use crate::config::BackendSpec;
use crate::engines::Engine;
use crate::exchange::{Fallbacks, Subject};
use crate::model::{Instant, PromptSize, Work};
use crate::routing::{Backend, Pool, Replica, Request};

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

/// The model that a request names.
#[derive(Clone, Copy, PartialEq)]
enum Naming {
    Listed,
    Unlisted,
    Nothing,
}

impl Case<'_> {
    /// `model` is the one that it names, and `begun` is the input of the batch that it begins.
    pub(super) fn passed(
        mut self,
        mut passed: PassedRequest,
        model: Option<&NamedModel>,
        begun: Option<BatchInput>,
        now: Instant,
        rng: &mut Rng,
    ) -> Result<Admitted, Problem> {
        let Self { permissions, head, request_path, .. } = self;
        self.check_listing(&passed)?;
        let batch = passed.batch_input.as_ref().or(begun.as_ref());
        let in_batch = batch.into_iter().flat_map(|batch| &batch.models);
        in_batch.clone().try_for_each(|name| permissions.check_model_as_written(name))?;
        let name = model.map(|model| &model.name).or(in_batch.clone().next());
        // An engine may know names that it does not list, so it judges an unknown one itself.
        // A pattern is no reason to pull or delete its model, and a batch's lines are not renamed.
        let follows_patterns = model.is_some()
            && request_path.route != Route::Management
            && head.method != Method::DELETE;
        let model_pool = name.and_then(|name| self.pool_of(name, follows_patterns));
        if let Some(name) = name.filter(|_| model_pool.is_none()) {
            permissions.check_model_as_written(name)?;
        }
        let naming = match (&model_pool, name) {
            (Some(_), _) => Naming::Listed,
            (None, Some(_)) => Naming::Unlisted,
            (None, None) => Naming::Nothing,
        };
        let listed = model.filter(|_| naming == Naming::Listed);
        let pool = model_pool.unwrap_or_else(|| permissions.router.everyone(permissions.settings));
        self.objects.narrow(&mut self.rights, &pool)?;

        let (key_use, subject) = (self.key_use(listed, &passed), self.subject(&mut passed));
        let expectation = match passed.input_file {
            Some(_) => Expectation::of_batch(begun.as_ref()),
            None => self.expectation(&passed, model.is_some(), subject.key.is_some()),
        };
        let runs_model = matches!(expectation, Expectation::Work { .. });
        let is_the_engines = matches!(request_path.route, Route::Management | Route::Settings);
        if is_the_engines || (!runs_model && naming != Naming::Listed) {
            self.rights.forbid_waking();
        }
        let mut replicas = pool.replicas();
        replicas.retain(|it| self.rights.includes(&it.backend));
        let all = replicas.len();
        // A WebSocket can change its model, and an engine answers with its own if none is named.
        if head.headers.contains_key(UPGRADE) || (runs_model && naming != Naming::Listed) {
            self.rights.require_all_models();
        }
        self.keep_those_allowed(&mut replicas, naming)?;
        keep_those_with_key(&mut replicas, key_use);
        keep_one_name(&mut replicas, now, rng);
        // A backend that joins later may have other models.
        if replicas.len() < all
            || (permissions.allowed_models().is_some() && naming != Naming::Listed)
        {
            self.rights.narrow_to_backends(replicas.iter().map(|it| it.backend.clone()).collect());
        }

        let (mut path, mut query, mut edits) = (request_path.path.clone(), None, Patch::default());
        // To a route that pulls or deletes, a like name is another model.
        if request_path.route != Route::Management {
            let renaming =
                listed.map(|model| (model, name_on(&replicas, &model.name, permissions)));
            let renaming = renaming.filter(|(model, name)| model.name != *name);
            if let Some(scan) = &passed.scan {
                let in_json = renaming.as_ref().filter(|(model, _)| model.is_in_json());
                let cap = passed.output_cap.filter(|_| runs_model);
                edits = scan.patch_passed(in_json.map(|(_, name)| &**name), cap);
            }
            if let Some((model, name)) = &renaming {
                model.rename_in_form(&mut edits, name);
                query = model.renamed_query(head.uri.query().unwrap_or_default(), name);
                path = model.renamed_path(&path, name).unwrap_or(path);
            }
        }
        let (sender, session) = (permissions.sender(&head.headers)?, rng.u64(..));
        Ok(Admitted {
            request: Request { sender, work: Work::Opaque, session, ..Request::default() },
            pool,
            is_fallback: false,
            fallbacks: Fallbacks::default(),
            rights: self.rights,
            expectation,
            subject,
            inference: None,
            edits,
            path,
            query,
            key_use,
        })
    }

    fn check_listing(&self, passed: &PassedRequest) -> Result<(), Problem> {
        let lists =
            passed.is_collection && !matches!(self.head.method, Method::POST | Method::OPTIONS);
        let is_the_engines = matches!(self.request_path.route, Route::Management | Route::Settings);
        if lists && self.permissions.is_guarded() && !is_the_engines {
            let message = "this route could show any client's things, so ask for one by its id";
            return Err(Problem::new(404, "not_found", message));
        }
        Ok(())
    }

    fn pool_of(&self, name: &str, follows_patterns: bool) -> Option<Arc<Pool>> {
        let pool = match follows_patterns {
            true => self.permissions.router.find(Some(name), self.permissions.settings),
            false => self.permissions.pool_as_written(name),
        }?;
        let is_in_it = |only: &Arc<Backend>| pool.replicas().iter().any(|it| it.backend.is(only));
        self.request_path.only.as_ref().is_none_or(is_in_it).then_some(pool)
    }

    fn subject(&self, passed: &mut PassedRequest) -> Subject {
        let (mentioned, path) = (&self.objects.mentioned, &self.request_path.path);
        let last = mentioned[..passed.mentions_in_address].iter().rfind(|it| it.is_id());
        // Only a session is made under an id that its client has chosen.
        let echoes = mentioned.iter().filter(|_| path != "/open_session");
        Subject {
            key: last.map(|it| it.key),
            is_described: !path.trim_end_matches('/').ends_with("/content"),
            echoes: echoes.map(|it| it.key).collect(),
            batch_input: passed.batch_input.take().map(Box::new),
        }
    }

    fn keep_those_allowed(
        &self,
        replicas: &mut Vec<Replica>,
        naming: Naming,
    ) -> Result<(), Problem> {
        let had_any = !replicas.is_empty();
        self.permissions.keep_reachable(replicas, &self.rights, naming == Naming::Listed);
        if had_any && replicas.is_empty() {
            let message = "this request could run any model of an engine, and no engine has only \
                models that this client may use";
            return Err(Problem::new(403, "model_not_allowed", message));
        }
        // A paid API serves only its own models.
        replicas
            .retain(|it| naming != Naming::Unlisted || !it.backend.member().spec.is_marked_paid());
        Ok(())
    }

    fn expectation(
        &self,
        passed: &PassedRequest,
        names_model: bool,
        has_subject: bool,
    ) -> Expectation {
        let (method, route) = (&self.head.method, self.request_path.route);
        let is_session = self.head.headers.contains_key(UPGRADE);
        let orders_nothing = method.is_safe() || method == Method::DELETE;
        let has_prompt = passed.scan.as_ref().is_some_and(|scan| scan.has_prompt);
        let is_inference = names_model
            || passed.scan.as_ref().is_some_and(|scan| scan.max_tokens.is_some())
            || (route == Route::OtherInference && (has_prompt || !has_subject));
        match &passed.scan {
            _ if route == Route::Management || runs_no_model(&self.request_path.path) => {
                Expectation::Nothing
            }
            _ if orders_nothing && !is_session && (has_subject || !names_model) => {
                Expectation::Nothing
            }
            _ if !is_session && (orders_nothing || !is_inference) => Expectation::Unknown,
            Some(scan) if has_prompt => Expectation::of(scan, scan.size, passed.output_cap),
            Some(scan) => {
                let size =
                    PromptSize { likely: passed.body_bytes as u64 / 4, ..PromptSize::default() };
                Expectation::of(scan, size, passed.output_cap)
            }
            None => Expectation::Work {
                prompt: PromptSize::default(),
                replies: 1,
                longest_reply: None,
                is_background: false,
            },
        }
    }

    fn key_use(&self, model: Option<&NamedModel>, passed: &PassedRequest) -> KeyUse {
        let in_path =
            self.objects.mentioned[..passed.mentions_in_path].iter().find(|it| it.is_id());
        let is_follow_up = in_path.is_some_and(|it| it.is_own()) && self.rights.is_pinned();
        let (head, path) = (self.head, &self.request_path.path);
        // A `?model=` can be added to any request, and only a WebSocket is known to go by it.
        let runs = |model: &NamedModel| match head.method {
            Method::POST => !model.is_in_query(),
            Method::GET => head.headers.contains_key(UPGRADE) && path.contains("realtime"),
            _ => false,
        };
        match self.request_path.route {
            _ if self.request_path.is_allowed(self.permissions.settings) => KeyUse::Always,
            Route::OtherInference if is_follow_up => KeyUse::Always,
            Route::OtherInference if model.is_some_and(runs) && is_inference_on_no_object(path) => {
                KeyUse::ForOwnModels
            }
            _ => KeyUse::Never,
        }
    }
}

/// The name by which these replicas know the model that the client calls `named`. Their names
/// differ by `:latest` at most, which an engine that lists it adds by itself.
fn name_on(replicas: &[Replica], named: &str, permissions: Permissions<'_>) -> String {
    let adds_tag = |replica: &&Replica| replica.backend.engine().quirks().adds_latest_tag;
    let as_listed = replicas.iter().filter(|it| !adds_tag(it)).find_map(|it| it.model.as_deref());
    let with_optional_tag = || {
        let listed = replicas.iter().find_map(|it| it.model.as_deref())?;
        Some(if listed.strip_suffix(":latest") == Some(named) { named } else { listed })
    };
    let unlisted =
        || permissions.router.unaliased(Some(named), permissions.settings).unwrap_or(named);
    as_listed.or_else(with_optional_tag).unwrap_or_else(unlisted).into()
}

/// The request is renamed once for all its attempts, so where `model_names` gives the model several
/// names, only the backends with one of them stay: that of a working backend that costs nothing.
fn keep_one_name(replicas: &mut Vec<Replica>, now: Instant, rng: &mut Rng) {
    if replicas.iter().any(|it| it.is_renamed) {
        let drawback =
            |it: &&Replica| (!it.backend.is_available(now), it.backend.is_paid(), rng.u32(..));
        let name = replicas.iter().min_by_key(drawback).and_then(|it| it.model.clone());
        replicas.retain(|it| it.model == name);
    }
}

/// The others could only answer 401, but they stay if there is no other.
fn keep_those_with_key(replicas: &mut Vec<Replica>, key_use: KeyUse) {
    let has_key =
        |it: &Replica| !key_use.withholds(it.backend.engine(), &it.backend.member().spec, it);
    if replicas.iter().any(has_key) {
        replicas.retain(has_key);
    }
}
