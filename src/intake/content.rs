//! What a request's body and address say. It takes time that grows with the body, so a [`ContentReader`]
//! is a value that may be taken to another thread.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use ring::digest::{Context, SHA256};
use xxhash_rust::xxh3::xxh3_64;

use super::{Permissions, RequestPath, defaults};
use crate::api::{
    self, Api, BatchInput, CacheSalt, Form, Json, Mention, NamedModel, Problem, Route, Scan,
};
use crate::clients::{ObjectKey, Ownership, UNNAMED};
use crate::config::{Alias, Overflow};
use crate::memory::Charge;

pub(crate) struct ContentReader {
    route: Route,
    path: String,
    /// How much of the path's front is known to be no id.
    route_length: usize,
    query: String,
    content_type: String,
    seed: u64,
    is_guarded: bool,
    controls_engines: bool,

    /// Whose cache the prompt belongs to. `None` if all share one.
    cache_owner: Option<Arc<str>>,
    output_cap: Option<u64>,
    /// A limit over this is refused, and not lowered.
    rejected_over: Option<u64>,
    memory_cap: usize,
}

pub(crate) struct RequestContent {
    /// What goes on, which lacks any field that the client may not set.
    pub(crate) body: Bytes,
    pub(crate) is_changed: bool,
    pub(super) kind: ContentKind,
    /// Every place where it names a model. The first is the one that counts.
    pub(super) models: Vec<NamedModel>,
    pub(super) mentions: Vec<Mention>,
}

pub(super) enum ContentKind {
    Inference(Box<Scanned>),
    Passed(Box<PassedRequest>),
}

pub(super) struct Scanned {
    pub(super) api: Api,
    pub(super) scan: Scan,
    pub(super) cache_salt: Option<CacheSalt>,
    pub(super) output_cap: Option<u64>,
}

pub(super) struct PassedRequest {
    /// Of a body that is a JSON object.
    pub(super) scan: Option<Scan>,
    pub(super) body_bytes: usize,
    pub(super) output_cap: Option<u64>,
    /// The path's mentions come first, and then the query's.
    pub(super) mentions_in_path: usize,
    pub(super) mentions_in_address: usize,
    pub(super) is_collection: bool,
    /// What the file that it uploads asks for.
    pub(super) batch_input: Option<BatchInput>,
    /// The file of the batch that it begins.
    pub(super) input_file: Option<ObjectKey>,
}

impl ContentReader {
    pub(crate) fn new(
        permissions: Permissions<'_>,
        head: &Parts,
        request_path: &RequestPath,
    ) -> Self {
        let Permissions { router, settings, client, .. } = permissions;
        // Inference has one form of body, and no id in its path.
        let is_passed = !matches!(request_path.route, Route::Inference(_));
        let kind = head.headers.get_all(CONTENT_TYPE).iter().filter(|_| is_passed);
        let kinds = Vec::from_iter(kind.map(|kind| String::from_utf8_lossy(kind.as_bytes())));
        let is_apart = permissions.is_guarded() && !settings.share_caches;
        let cap = Some(settings.max_tokens_cap).filter(|&cap| cap > 0);
        // No reply may be longer than all that its client has in a minute.
        let limit = client.map(|client| client.tokens_per_minute).filter(|&limit| limit > 0);
        Self {
            route: request_path.route,
            path: request_path.path.clone(),
            route_length: if is_passed { request_path.route_length(settings) } else { 0 },
            query: head.uri.query().unwrap_or_default().into(),
            content_type: kinds.join(";"),
            seed: router.seed(),
            is_guarded: permissions.is_guarded(),
            controls_engines: permissions.controls_engines(),

            cache_owner: is_apart.then(|| client.map_or(UNNAMED.into(), |it| it.name.clone())),
            output_cap: cap.into_iter().chain(limit).min(),
            rejected_over: cap.filter(|_| settings.max_tokens_overflow == Overflow::Reject),
            memory_cap: settings.buffered_bytes_cap,
        }
    }

    /// `body` is decoded. `charge` is for a copy of it, which frees as much at once.
    pub(crate) fn read(self, body: Bytes, charge: Charge) -> Result<RequestContent, Problem> {
        match self.route {
            Route::Inference(api) => self.inference(api, body, charge),
            _ => self.passed(body, charge),
        }
    }

    /// Fills in what the request leaves unset, and scans it again. The defaults are the operator's,
    /// so they may hold what a client may not set. `charge` is for the new body.
    pub(crate) fn add_defaults(
        self,
        mut content: RequestContent,
        alias: &Alias,
        mut charge: Charge,
    ) -> Result<RequestContent, Problem> {
        let ContentKind::Inference(scanned) = &mut content.kind else { return Ok(content) };
        let patch = defaults::patch(&alias.defaults, scanned.api, &content.body);
        if !patch.is_empty() {
            let body = patch.applied_to(&content.body);
            let salt = scanned.scan.salt;
            scanned.scan = api::scan_salted(scanned.api, &body, self.prompt_seed(), salt)?;
            charge.set(body.len(), self.memory_cap);
            (content.body, content.is_changed) = (charge.attach(body.into()), true);
        }
        Ok(content)
    }

    fn prompt_seed(&self) -> u64 {
        self.cache_owner.as_ref().map_or(0, |name| xxh3_64(name.as_bytes())) ^ self.seed
    }

    fn inference(&self, api: Api, body: Bytes, charge: Charge) -> Result<RequestContent, Problem> {
        let seed = self.prompt_seed();
        let mut scan = api::scan(api, &body, seed)?;
        let own_salt = scan.salt;
        let cleaned = self.cleaned(api, &scan, &body, charge);
        if let Some(cleaned) = &cleaned {
            scan = api::scan_salted(api, cleaned, seed, own_salt)?;
        }
        self.rejected_over.map_or(Ok(()), |cap| scan.reject_limit_over(cap))?;
        let (is_changed, body) = (cleaned.is_some(), cleaned.unwrap_or(body));
        let (mut models, query) = (api::models_in_json(&scan), Form::of_query(&self.query));
        query.check_size()?;
        models.extend(query.models());
        let has_items = self.is_guarded && api == Api::Responses;
        let mentions = match has_items || scan.may_name_objects {
            true => api::objects_in_prompt(&body)?,
            false => Vec::new(),
        };
        let inference = Scanned {
            api,
            scan,
            cache_salt: self.cache_salt(own_salt),
            output_cap: self.output_cap,
        };
        let kind = ContentKind::Inference(Box::new(inference));
        Ok(RequestContent { body, is_changed, kind, models, mentions })
    }

    fn passed(&self, body: Bytes, charge: Charge) -> Result<RequestContent, Problem> {
        let in_path = api::model_in_path(&self.path);
        // A model's name is no id, whatever it looks like.
        let path = in_path.as_ref().and_then(|model| model.renamed_path(&self.path, "_"));
        let query = Form::of_query(&self.query);
        let api::PathObjects { mut mentions, is_collection } =
            api::objects_in_path(path.as_ref().unwrap_or(&self.path), self.route_length);
        query.check_size()?;
        let mentions_in_path = mentions.len();
        // On a route that is known to its end, a query names nothing.
        let is_certain = !api::is_inference_on_no_object(&self.path);
        mentions.extend(
            query.mentions().map(|it| Mention { is_certain: it.is_certain && is_certain, ..it }),
        );
        let mentions_in_address = mentions.len();

        // Servers read JSON whatever its label says, and `curl -d` labels it as a form.
        let mut scan = match api::scan(Api::Native, &body, 0) {
            Err(problem) if self.is_guarded && api::may_be_object(&body) => return Err(problem),
            scan => scan.ok(),
        };
        let cleaned = scan.as_ref().and_then(|scan| self.cleaned(Api::Native, scan, &body, charge));
        if let Some(cleaned) = &cleaned {
            scan = Some(api::scan(Api::Native, cleaned, 0)?);
        }
        let (is_changed, body) = (cleaned.is_some(), cleaned.unwrap_or(body));
        let mut models = scan.as_ref().map(api::models_in_json).unwrap_or_default();
        if scan.is_some() {
            mentions.extend(api::objects_in_body(&body)?);
        }
        let mut batch_input = None;
        match Form::of_body(&self.content_type, &body) {
            Ok(form) => {
                form.check_size()?;
                models.extend(form.models());
                batch_input = form.batch_input(&mut mentions);
                mentions.extend(form.mentions());
            }
            Err(_) if self.is_guarded && scan.is_none() && !body.is_empty() => {
                return Err(Problem::invalid("the multipart form can be read in several ways"));
            }
            Err(_) => {}
        }
        models.extend(query.models().into_iter().chain(in_path));
        // These routes name no client's things, or make one under an id of the client's choice.
        if matches!(self.route, Route::Management | Route::Settings) || self.path == "/open_session"
        {
            mentions.iter_mut().for_each(|mention| mention.is_certain = false);
        }
        api::check_count(&mentions)?;
        if let Some((scan, cap)) = scan.as_ref().zip(self.rejected_over) {
            scan.reject_limit_over(cap)?;
        }
        if !self.controls_engines && batch_input.as_ref().is_some_and(|it| it.steers_engine) {
            return Err(Problem::invalid(
                "a batch's requests may have no engine controls and no salt",
            ));
        }
        let input_file =
            scan.as_ref().and_then(|_| Json::checked_body(&body).get("input_file_id").text());
        let input_file = input_file.map(|id| ObjectKey::of(&id));
        let (body_bytes, output_cap) = (body.len(), self.output_cap);
        let passed = PassedRequest {
            scan,
            body_bytes,
            output_cap,
            mentions_in_path,
            mentions_in_address,
            is_collection,
            batch_input,
            input_file,
        };
        Ok(RequestContent {
            body,
            is_changed,
            kind: ContentKind::Passed(Box::new(passed)),
            models,
            mentions,
        })
    }

    /// The body without the fields that are the gateway's to set, if it has any.
    fn cleaned(&self, api: Api, scan: &Scan, body: &[u8], mut charge: Charge) -> Option<Bytes> {
        let removal = api::Removal {
            controls: !self.controls_engines && scan.has_engine_controls,
            salts: self.cache_owner.is_some() && scan.has_salt_field,
            stores_responses: api == Api::Responses || self.path.contains("/responses"),
        };
        let cleaned = removal.applied_to(body)?;
        charge.set(cleaned.len(), self.memory_cap);
        Some(charge.attach(cleaned.into()))
    }

    /// It is the same on every gateway. No client can present another's, since its own is replaced.
    fn cache_salt(&self, own: Option<u64>) -> Option<CacheSalt> {
        let owner =
            self.cache_owner.as_ref().filter(|name| &***name != UNNAMED || own.is_some())?;
        let mut hash = Context::new(&SHA256);
        hash.update(&own.unwrap_or_default().to_le_bytes());
        hash.update(owner.as_bytes());
        let value = hex::encode(&hash.finish().as_ref()[..16]).into();
        Some(CacheSalt { value, was_asked_for: own.is_some() })
    }
}

impl RequestContent {
    /// Those whose owners [`super::take_in`] needs to know.
    pub(crate) fn object_keys(&self) -> Vec<ObjectKey> {
        let mut keys = Vec::from_iter(self.mentions.iter().map(|it| ObjectKey::of(&it.id)));
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// The file of the batch that it begins, of those in `owners`.
    pub(crate) fn input_file<'a>(
        &self,
        permissions: Permissions<'_>,
        owners: &'a [Ownership],
    ) -> Option<&'a Ownership> {
        let ContentKind::Passed(passed) = &self.kind else { return None };
        let mut own = owners
            .iter()
            .filter(|it| Some(it.key) == passed.input_file && it.owner == permissions.owner());
        own.next().filter(|_| own.next().is_none())
    }

    /// Whether it cannot be judged without them.
    pub(crate) fn needs_owners(&self, permissions: Permissions<'_>) -> bool {
        permissions.is_guarded() && self.mentions.iter().any(|mention| mention.is_certain)
    }

    /// The one for [`ContentReader::add_defaults`], if it goes by an alias that has any.
    pub(crate) fn alias_with_defaults(&self, permissions: Permissions<'_>) -> Option<Arc<Alias>> {
        let ContentKind::Inference(scanned) = &self.kind else { return None };
        let alias = permissions.router.alias(scanned.scan.model.as_deref(), permissions.settings);
        alias.filter(|alias| !alias.defaults.is_empty()).cloned()
    }

    /// The model that it is routed by. The inner `None` is the default one.
    pub(crate) fn model(&self) -> Option<Option<&str>> {
        match &self.kind {
            ContentKind::Inference(inference) => Some(inference.scan.model.as_deref()),
            ContentKind::Passed(_) => {
                self.models.iter().find(|it| it.routes()).map(|model| Some(&*model.name))
            }
        }
    }
}
