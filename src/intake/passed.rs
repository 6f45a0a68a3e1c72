//! Where a request that is passed through goes: to the backend that holds what it follows up on, or
//! to one that has the model that it names.

use fastrand::Rng;
use http::Method;
use http::header::UPGRADE;

use super::content::Passed;
use super::{Admitted, Asker, Case};
use crate::api::{
    BatchInput, NamedModel, Patch, Problem, Route, is_inference_on_no_object, runs_no_model,
};
use crate::clients::Expectation;
use crate::config::{BackendSpec, Settings};
use crate::engines::Engine;
use crate::exchange::{Fallbacks, Subject};
use crate::model::{Instant, PromptSize, Work};
use crate::routing::{Replica, Request, is_default};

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

impl Case<'_> {
    /// `model` is the one that it names, and `begun` is the input of the batch that it begins.
    pub(super) fn passed(
        mut self,
        mut passed: Passed,
        model: Option<&NamedModel>,
        begun: Option<BatchInput>,
        now: Instant,
        rng: &mut Rng,
    ) -> Result<Admitted, Problem> {
        let Self { asker, head, passage, .. } = self;
        let Asker { router, settings, .. } = asker;
        let is_listing =
            passed.is_collection && !matches!(head.method, Method::POST | Method::OPTIONS);
        if is_listing
            && asker.is_guarded()
            && !matches!(passage.route, Route::Management | Route::Settings)
        {
            let message = "this route could show any client's things, so ask for one by its id";
            return Err(Problem::new(404, "not_found", message));
        }
        let batch = passed.batch_input.as_ref().or(begun.as_ref());
        let in_batch = batch.into_iter().flat_map(|batch| &batch.models);
        in_batch.clone().try_for_each(|name| asker.check_model(Some(name)))?;
        let name = model.map(|model| &model.name).or(in_batch.clone().next()).cloned();
        let name = name.as_deref();
        // An engine may know names that it does not list, so it judges an unknown one itself.
        let model_pool = name.and_then(|name| router.find(Some(name), settings)).filter(|pool| {
            passage
                .only
                .as_ref()
                .is_none_or(|only| pool.replicas().iter().any(|it| it.backend.is(only)))
        });
        let is_listed = model_pool.is_some();
        let listed = model.filter(|_| is_listed);
        let pool = model_pool.unwrap_or_else(|| router.everyone());
        self.objects.narrow(&mut self.rights, &pool)?;
        let in_address = &self.objects.mentioned[..passed.mentions_in_address];
        let subject = in_address.iter().rfind(|it| it.is_own() || it.is_certain);
        let in_path =
            in_address[..passed.mentions_in_path].iter().find(|it| it.is_own() || it.is_certain);
        let is_follow_up = in_path.is_some_and(|it| it.is_own()) && self.rights.is_pinned();
        let key_use = self.key_use(listed, is_follow_up);
        let expectation = match passed.input_file {
            Some(_) => Expectation::of_batch(begun.as_ref()),
            None => self.expectation(&passed, model.is_some(), subject.is_some()),
        };
        // Nothing can be made with an id that was not the client's to name, but for a session.
        let echoes = self.objects.mentioned.iter().filter(|_| passage.path != "/open_session");
        let is_described = !passage.path.trim_end_matches('/').ends_with("/content");
        let subject = Subject {
            key: subject.map(|it| it.key),
            is_described,
            echoes: echoes.map(|it| it.key).collect(),
            batch_input: passed.batch_input.take().map(Box::new),
        };

        let mut replicas = pool.replicas();
        replicas.retain(|it| self.rights.includes(&it.backend));
        let all = replicas.len();
        let runs_model = matches!(expectation, Expectation::Work { .. });
        // A WebSocket can change its model, and an engine answers with its own if none is named.
        let may_run_any = head.headers.contains_key(UPGRADE) || (runs_model && !is_listed);
        if may_run_any || (!is_listed && !self.rights.is_pinned()) {
            let reach = asker.reach();
            replicas.retain(|it| {
                if may_run_any {
                    reach.has_all_of(&it.backend)
                } else {
                    reach.has_any_of(&it.backend)
                }
            });
            if replicas.is_empty() && all > 0 {
                let message = "this request could run any model of an engine, and no engine has only models that this client may use";
                return Err(Problem::new(403, "model_not_allowed", message));
            }
        }
        if name.is_some() && !is_listed {
            // A paid API serves only its own models.
            replicas.retain(|it| !it.backend.member().spec.is_marked_paid());
        }
        keep_those_with_key(&mut replicas, key_use);
        keep_one_name(&mut replicas, now, rng);
        if replicas.len() < all || (asker.allowed_models().is_some() && !is_listed) {
            self.rights.narrow_to_backends(replicas.iter().map(|it| it.backend.clone()).collect());
        }

        // To a route that pulls or deletes, a like name is another model.
        let renaming = listed.filter(|_| passage.route != Route::Management).and_then(|model| {
            let name = name_on(&replicas, &model.name, settings);
            (name != model.name).then_some((model, name))
        });
        let mut edits = match passed.scan.as_ref().filter(|_| passage.route != Route::Management) {
            Some(scan) => {
                let name = renaming.as_ref().filter(|(model, _)| model.is_in_json());
                scan.patch_passed(
                    name.map(|(_, name)| &**name),
                    passed.output_cap.filter(|_| runs_model),
                )
            }
            None => Patch::default(),
        };
        let (mut path, mut query) = (passage.path.clone(), None);
        if let Some((model, name)) = &renaming {
            model.rename_in_form(&mut edits, name);
            query = model.renamed_query(head.uri.query().unwrap_or_default(), name);
            path = model.renamed_path(&path, name).unwrap_or(path);
        }
        let (sender, session) = (asker.sender(&head.headers)?, rng.u64(..));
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

    fn expectation(&self, passed: &Passed, names_model: bool, has_subject: bool) -> Expectation {
        let (method, route) = (&self.head.method, self.passage.route);
        let is_session = self.head.headers.contains_key(UPGRADE);
        let orders_nothing = method.is_safe() || method == Method::DELETE;
        let has_prompt = passed.scan.as_ref().is_some_and(|scan| scan.has_prompt);
        let is_inference = names_model
            || passed.scan.as_ref().is_some_and(|scan| scan.max_tokens.is_some())
            || (route == Route::OtherInference && (has_prompt || !has_subject));
        match &passed.scan {
            _ if route == Route::Management || runs_no_model(&self.passage.path) => {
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

    /// `is_follow_up` says that its path has the id of something that its client has made.
    fn key_use(&self, model: Option<&NamedModel>, is_follow_up: bool) -> KeyUse {
        let (head, path) = (self.head, &self.passage.path);
        // A `?model=` can be added to any request, and only a WebSocket is known to go by it.
        let runs = |model: &NamedModel| match head.method {
            Method::POST => !model.is_in_query(),
            Method::GET => head.headers.contains_key(UPGRADE) && path.contains("realtime"),
            _ => false,
        };
        match self.passage.route {
            _ if self.passage.is_allowed(self.asker.settings) => KeyUse::Always,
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

/// The request is renamed once for all its attempts, so where `model_names` gives the model several
/// names, only the backends with one of them stay: that of a working backend that costs nothing.
fn keep_one_name(replicas: &mut Vec<Replica>, now: Instant, rng: &mut Rng) {
    if replicas.iter().any(|it| it.is_renamed) {
        let drawback =
            |it: &&Replica| (!it.backend.can_serve(now), it.backend.is_paid(), rng.u32(..));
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
