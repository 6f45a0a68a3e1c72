//! Makes a request that has been let in and read ready for a backend.

use bytes::Bytes;
use http::request::Parts;

use super::body::Room;
use super::encoding::{Undecoded, decode};
use super::redirect::Prefixes;
use crate::api::{Api, Problem, Route, without_engine_controls};
use crate::intake::Passage;
use crate::intake::{Asker, KeyUse, Passed, PassedPlan, Prepared, off_thread_if_large};

/// How the request that a backend gets differs from the client's.
#[derive(Default)]
pub(super) struct Alterations {
    /// The body no longer has the client's `Content-Encoding`.
    pub(super) is_decoded: bool,
    /// Takes the place of the client's.
    pub(super) query: Option<String>,
    pub(super) key_use: KeyUse,
    pub(super) prefixes: Prefixes,
}

pub(super) struct Ready {
    pub(super) prepared: Prepared,
    /// Normalised.
    pub(super) path: String,
    pub(super) body: Bytes,
    pub(super) alterations: Alterations,
}

#[derive(Clone, Copy)]
pub(super) struct Preparation<'a> {
    pub(super) asker: Asker<'a>,
    pub(super) room: Room<'a>,
    pub(super) head: &'a Parts,
    pub(super) passage: &'a Passage,
}

impl Preparation<'_> {
    /// Engines read no compressed bodies, so this one goes on decoded.
    pub(super) async fn inference(self, api: Api, body: Bytes) -> Result<Ready, Problem> {
        let Self { asker, room, head, passage } = self;
        let decoded = decode(&head.headers, &body, room).await?;
        let key_use =
            if passage.is_allowed(asker.settings) { KeyUse::Always } else { KeyUse::ForOwnModels };
        let alterations =
            Alterations { is_decoded: decoded.is_some(), key_use, ..Alterations::default() };
        let mut body = decoded.unwrap_or(body);
        let mut prepared = Prepared::inference(asker, api, &head.headers, &body).await?;
        if prepared.inference.as_ref().is_some_and(|it| it.scan.has_engine_controls)
            && let Some(without) =
                Box::pin(self.without_controls(&body, api == Api::Responses)).await?
        {
            body = without;
            prepared = Box::pin(Prepared::inference(asker, api, &head.headers, &body)).await?;
        }
        Ok(Ready { prepared, path: passage.path.clone(), body, alterations })
    }

    /// It goes on as it came, unless its model has another name on the backends.
    pub(super) async fn passed(self, route: Route, mut body: Bytes) -> Result<Ready, Problem> {
        let Self { asker, room, head, passage } = self;
        let Asker { gateway, settings, .. } = asker;
        let mut decoded = match decode(&head.headers, &body, room).await {
            Ok(decoded) => decoded,
            // The engine may make more of it.
            Err(Undecoded::Unknown(_) | Undecoded::Damaged(_)) => None,
            Err(Undecoded::OverLimit(problem)) => return Err(problem),
        };
        let mut is_decoded = false;
        if let Some(without) =
            self.without_controls(decoded.as_ref().unwrap_or(&body), false).await?
        {
            (body, is_decoded) = (without, decoded.take().is_some());
        }
        let (path, only) = (&passage.path, passage.only.as_deref());
        let (plain, is_allowed) = (decoded.as_ref().unwrap_or(&body), passage.is_allowed(settings));
        let passed = Passed { head, path, route, body: plain, only, is_allowed };
        let PassedPlan { prepared, renaming, key_use } = passed.plan(asker).await?;
        let alterations = Alterations { is_decoded, key_use, ..Alterations::default() };
        let mut ready = Ready { prepared, path: path.clone(), body, alterations };
        let Some((model, name)) = renaming else { return Ok(ready) };

        ready.alterations.query = model.renamed_query(head.uri.query().unwrap_or_default(), &name);
        ready.path = model.renamed_path(path, &name).unwrap_or(ready.path);
        if model.is_in_body() {
            ready.alterations.is_decoded |= decoded.is_some();
            let plain = decoded.unwrap_or(std::mem::take(&mut ready.body));
            let mut charge = gateway.memory.empty_charge();
            // It does not wait for room, since it frees as much at once.
            charge.set(plain.len() + name.len(), settings.buffered_bytes_cap);
            ready.body = off_thread_if_large(plain.len(), move || {
                Ok(model.renamed_body(&plain, &name).map_or(plain, |it| charge.attach(it.into())))
            })
            .await?;
        }
        Ok(ready)
    }

    /// `None` if the body may go on as it is.
    async fn without_controls(self, body: &Bytes, stores: bool) -> Result<Option<Bytes>, Problem> {
        if self.asker.controls_engines() {
            return Ok(None);
        }
        let (body, mut charge, cap) =
            (body.clone(), self.room.memory.empty_charge(), self.room.cap);
        off_thread_if_large(body.len(), move || {
            Ok(without_engine_controls(&body, stores).map(|without| {
                // It does not wait for room, since it frees as much at once.
                charge.set(without.len(), cap);
                charge.attach(without.into())
            }))
        })
        .await
    }
}
