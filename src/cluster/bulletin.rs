//! The message that a gateway leaves for the others.
//!
//! It is a version byte, a CRC-32 of the rest, and MessagePack with named fields. A new field needs
//! a default and keeps the version, so that two releases can share a store. It has hashes and
//! counts, and no prompt and no key.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::clients::ClientUse;
use crate::routing::{Backend, PeerEvent, PeerState, Router, SwitchNews};

const VERSION: u8 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Bulletin {
    /// The process's id, and that of the gateway, which a successor inherits.
    pub(super) from: u64,
    pub(super) lineage: u64,
    /// Stands for the seed of its prefix hashes.
    pub(super) seed: u32,
    pub(super) standing: Option<PeerState>,
    pub(super) events: Vec<PeerEvent>,
    pub(super) clients: Vec<ClientUse>,
    /// Only with a whole standing.
    pub(super) about: Option<About>,
    /// Only where there are engines on demand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) switching: Option<SwitchNews>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct About {
    pub(super) name: String,
    pub(super) version: String,
    pub(super) queued: u32,
    /// It is being stopped, so its silence will be no loss.
    pub(super) is_stopping: bool,
    /// By the backend's key: when the mark was set, in Unix milliseconds, and whether it is drained.
    pub(super) marks: Vec<(u64, u64, bool)>,
    /// For the other processes of its gateway.
    pub(super) backends: Vec<BackendUse>,
}

/// The backend's key, the process's requests there, and whether it may send more.
pub(super) type BackendUse = (u64, usize, bool);

/// As they go over the control socket, whose messages are text.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub(crate) struct Bulletins(pub(crate) Vec<Vec<u8>>);

impl From<Vec<String>> for Bulletins {
    /// What is not Base64 shows as a damaged message.
    fn from(all: Vec<String>) -> Self {
        Self(all.iter().map(|it| BASE64_STANDARD.decode(it).unwrap_or_default()).collect())
    }
}

impl From<Bulletins> for Vec<String> {
    fn from(all: Bulletins) -> Self {
        all.0.iter().map(|it| BASE64_STANDARD.encode(it)).collect()
    }
}

impl Bulletins {
    /// In the name of a dio 0.6.0 that drains, which tells only of requests and marks, by id.
    pub(crate) fn of_0_6_0(
        pid: u32,
        lineage: u64,
        router: &Router,
        requests: &BTreeMap<String, usize>,
        is_drained: impl Fn(&Backend) -> bool,
    ) -> Self {
        let mut about = About { version: "0.6.0".into(), ..About::default() };
        for backend in router.backends().iter() {
            let (key, count) = (backend.key(), requests.get(&*backend.id).copied().unwrap_or(0));
            about.marks.extend(is_drained(backend).then_some((key, 0, true)));
            about.backends.push((key, count, !is_drained(backend)));
        }
        let loads = about.backends.iter().map(|&(key, count, _)| (key, count));
        let (standing, about) = (Some(PeerState::of_requests(loads)), Some(about));
        Self(vec![encode(&Bulletin {
            from: pid.into(),
            lineage,
            standing,
            about,
            ..Bulletin::default()
        })])
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("a message has version {0}, and this dio reads {VERSION}")]
    Version(u8),
    #[error("a message is damaged")]
    Damaged,
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    // Plain data cannot fail, and an empty body would only be skipped.
    let body = rmp_serde::to_vec_named(message).unwrap_or_default();
    [&[VERSION][..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    let (&[version, a, b, c, d], body) = bytes.split_first_chunk().ok_or(Unreadable::Damaged)?;
    if crc32fast::hash(body) != u32::from_le_bytes([a, b, c, d]) {
        return Err(Unreadable::Damaged);
    } else if version != VERSION {
        return Err(Unreadable::Version(version));
    }
    rmp_serde::from_slice(body).map_err(|_| Unreadable::Damaged)
}
