//! The I/O around intake: decoding a body, looking up owners, and waiting for models and limits.

use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;

use super::body::BodyRoom;
use super::encoding::{Undecoded, decode};
use super::redirect::Prefixes;
use crate::api::{Problem, Route};
use crate::clients::Ownership;
use crate::gateway::{Gateway, off_thread_if_large};
use crate::intake::{
    self, Admitted, Arrival, ContentReader, KeyUse, ModelLookup, Permissions, RequestPath,
};
use crate::model::Millis;
use crate::routing::Backend;

/// How long a request waits for a backend that has yet to list its models.
const DISCOVERY_WAIT: Duration = Duration::from_secs(2);
/// Backends are asked together, and all that waited must not go to the first that answers.
const WAIT_FOR_THE_REST: Duration = Duration::from_millis(50);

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

pub(super) struct AdmittedBody {
    pub(super) admitted: Admitted,
    pub(super) body: Bytes,
    pub(super) is_decoded: bool,
}

pub(super) struct BodyIntake<'a> {
    pub(super) gateway: &'a Gateway,
    pub(super) permissions: Permissions<'a>,
    pub(super) room: BodyRoom<'a>,
    pub(super) head: &'a Parts,
    pub(super) request_path: &'a RequestPath,
    pub(super) forbids_translation: bool,
}

impl BodyIntake<'_> {
    pub(super) async fn take_in(self, body: Bytes) -> Result<AdmittedBody, Problem> {
        let Self { gateway, permissions, room, head, request_path, forbids_translation } = self;
        // Engines read no compressed bodies, and no client may hide what it asks for.
        let must_decode =
            matches!(request_path.route, Route::Inference(_)) || permissions.is_guarded();
        let decoded = match decode(&head.headers, &body, room).await {
            Err(Undecoded::Unknown(_) | Undecoded::Damaged(_)) if !must_decode => None,
            decoded => decoded?,
        };
        let was_encoded = decoded.is_some();
        let (plain, encoded) = match decoded {
            Some(plain) => (plain, Some(body).filter(|_| !must_decode)),
            None => (body, None),
        };
        let (reader, charge) =
            (ContentReader::new(permissions, head, request_path), gateway.memory.empty_charge());
        // Only among named clients are fields taken out, which takes a copy for a moment.
        let room_for_copy =
            room.for_copy(if permissions.is_guarded() { plain.len() } else { 0 }).await?;
        let mut content =
            off_thread_if_large(plain.len(), move || reader.read(plain, charge)).await?;
        drop(room_for_copy);

        let keys = content.object_keys();
        let owners = match keys.is_empty() {
            true => Ok(Vec::new()),
            false => Box::pin(gateway.owners_of(&keys)).await,
        };
        let owners = match owners {
            Err(why) if content.needs_owners(permissions) => {
                let message = format!("the gateway cannot tell whose stored things are: {why}");
                return Err(Problem::unavailable(message, Millis::seconds(5.0)));
            }
            owners => owners.unwrap_or_default(),
        };
        if let Some(model) = content.model() {
            await_model(gateway, permissions, model, &owners).await;
        }
        // Which alias applies is known only once the models are.
        if let Some(alias) = content.alias_with_defaults(permissions) {
            let (reader, size) =
                (ContentReader::new(permissions, head, request_path), content.body.len());
            let (_room, charge) = (room.for_copy(size).await?, gateway.memory.empty_charge());
            let add = move || reader.add_defaults(content, &alias, charge);
            content = Box::pin(off_thread_if_large(size, add)).await?;
        }
        let batch_input = content
            .input_file(permissions, &owners)
            .and_then(|file| gateway.clients.batch_inputs.of(file));
        let (plain, is_changed) = (content.body.clone(), content.is_changed);
        let arrival = Arrival {
            head,
            request_path,
            forbids_translation,
            content,
            owners: &owners,
            batch_input,
        };
        let admitted =
            intake::take_in(permissions, arrival, gateway.now(), &mut fastrand::Rng::new())?;
        // What is passed through goes on as it came, unless it must be changed.
        Ok(match encoded.filter(|_| !is_changed && admitted.edits.is_empty()) {
            Some(body) => AdmittedBody { admitted, body, is_decoded: false },
            None => AdmittedBody { admitted, body: plain, is_decoded: was_encoded },
        })
    }
}

async fn await_model(
    gateway: &Gateway,
    permissions: Permissions<'_>,
    model: Option<&str>,
    owners: &[Ownership],
) {
    let look_up = || intake::look_up(permissions, model, gateway.now());
    let undescribed = || gateway.router.undescribed(permissions.settings);
    // Until it has listed the model, the backend that holds a stored thing seems to lack it.
    let is_holder = |backend: &Backend| owners.iter().any(|it| it.holder == backend.holder());
    let is_early = |lookup| {
        lookup == ModelLookup::Listing
            || (!owners.is_empty() && undescribed().listing(gateway.now()).any(|it| is_holder(it)))
    };
    let mut lookup = look_up();
    if lookup == ModelLookup::Unknown {
        Box::pin(gateway.fleet.refresh_models()).await;
        lookup = look_up();
    }
    if is_early(lookup) {
        let waiters = &gateway.fleet.waiters;
        Box::pin(waiters.until(DISCOVERY_WAIT, || !is_early(look_up()))).await;
        let have_all_listed = || !undescribed().is_any_listing(gateway.now());
        Box::pin(waiters.until(WAIT_FOR_THE_REST, have_all_listed)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;

    use super::*;
    use crate::clients::ObjectKey;
    use crate::config::{Address, BackendSpec, ClientId, Settings};
    use crate::routing::Policy;
    use crate::waiters::ended;

    fn gateway() -> Arc<Gateway> {
        Gateway::new(Arc::new(Settings::default()), Policy::default()).unwrap()
    }

    #[tokio::test]
    async fn a_request_goes_on_as_soon_as_the_backend_that_it_needs_has_listed_its_models() {
        let (gateway, mock) =
            (gateway(), dio_mock::Mock::start(dio_mock::Config::instant()).unwrap());
        let silent = BackendSpec::new("a".to_owned(), Address::parse(&mock.url()).unwrap());
        let known = BackendSpec { id: "b".into(), models: vec!["known".into()], ..silent.clone() };
        let settings = Arc::new(Settings { backends: vec![silent, known], ..Settings::default() });
        gateway.fleet.apply(&settings).await;
        let permissions = Permissions {
            router: &gateway.router,
            settings: &settings,
            client: None,
            person: None,
        };
        let holder = gateway.router.backends()[0].holder();
        let stored = [Ownership {
            key: ObjectKey(1),
            holder,
            owner: ClientId::UNNAMED,
            is_response: true,
            is_fresh: true,
        }];
        let wait =
            |model, owners| Box::pin(await_model(&gateway, permissions, Some(model), owners));
        assert!(wait("known", &[]).now_or_never().is_some());
        let mut waiting = [wait("mock-model", &[]), wait("known", &stored)].map(|mut wait| {
            assert!((&mut wait).now_or_never().is_none());
            Some(wait)
        });
        gateway.fleet.refresh_models().await;
        assert_eq!(ended(&mut waiting), [0, 1]);
    }
}
