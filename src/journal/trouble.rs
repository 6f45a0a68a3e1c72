//! What is wrong now. The dashboard, `dio status`, the alerts and the webhook all go by this.
//!
//! What is intended is no trouble: a backend that is drained, disabled, full or at rest while its
//! models have another, a request that waits for KV memory or for its model to wake, and a pause
//! in a stream with tools, since engines hold a call back until it is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::words::{self, one_line, span, time};
use super::{Level, UnixMs};
use crate::config::{Site, Sites};
use crate::exchange::{Glance, RequestPhase};
use crate::model::Millis;

/// A certificate is trouble for this long before its end, or for the last tenth of a short life.
/// Tools renew one when a third is left.
const CERTIFICATE_NOTICE_MS: UnixMs = 14 * 24 * 3_600_000;

macro_rules! kinds {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $level:ident;)*) => {
        /// The worst first.
        #[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
        pub(crate) enum TroubleKind { $($(#[$doc])* #[serde(rename = $name)] $variant,)* }

        impl TroubleKind {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub(crate) fn level(self) -> Level {
                match self { $(Self::$variant => Level::$level),* }
            }
        }
    };
}

kinds! {
    NoBackend = "no_backend", Error;
    Failing = "failing", Error;
    GivingUp = "giving_up", Error;
    Storage = "storage", Error;
    CertificateExpired = "certificate_expired", Error;
    Stuck = "stuck", Warn;
    Late = "late", Warn;
    Refused = "refused", Warn;
    Shedding = "shedding", Warn;
    Waiting = "waiting", Warn;
    BackendOut = "backend_out", Warn;
    BackendSlow = "backend_slow", Warn;
    Change = "change", Warn;
    Store = "store", Warn;
    GatewayLost = "gateway_lost", Warn;
    Issuer = "issuer", Warn;
    Certificate = "certificate", Warn;
    Config = "config", Warn;
    Log = "log", Warn;
    Webhook = "webhook", Warn;
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Trouble {
    pub(crate) kind: TroubleKind,
    pub(crate) level: Level,
    /// The backend, model or gateway that it is about, if any.
    pub(crate) subject: String,
    /// One sentence, with no full stop.
    pub(crate) text: String,
}

/// A request that has not ended.
pub(crate) struct RequestUnderWay {
    pub(crate) id: Arc<str>,
    pub(crate) arrived: UnixMs,
    pub(crate) model: Arc<str>,
    pub(crate) backend: Option<Arc<str>>,
    pub(crate) glance: Glance,
}

impl Trouble {
    pub(crate) fn new(kind: TroubleKind, subject: &str, text: &str) -> Self {
        Self { kind, level: kind.level(), subject: one_line(subject), text: one_line(text) }
    }

    /// One for each file of a certificate that has ended, or soon will.
    pub(crate) fn of_certificates(sites: &Sites, now: UnixMs) -> Vec<Self> {
        let mut told = BTreeSet::new();
        let trouble = |site: &Arc<Site>| {
            let (file, valid) = (site.tls_cert.as_ref()?, site.certificate.valid_ms.as_ref()?);
            let notice = CERTIFICATE_NOTICE_MS.min(valid.end.saturating_sub(valid.start) / 10);
            let (kind, verb) = match valid.end.checked_sub(now) {
                None => (TroubleKind::CertificateExpired, "expired"),
                Some(left) if left < notice => (TroubleKind::Certificate, "expires"),
                Some(_) => return None,
            };
            let (file, end) = (file.display().to_string(), time(valid.end));
            let text = format!("the certificate {file} {verb} at {end}; renew it, and reload");
            told.insert(file.clone()).then(|| Self::new(kind, &file, &text))
        };
        sites.all().iter().filter_map(trouble).collect()
    }

    /// One for each backend on which requests hang, and each model for which they wait.
    pub(crate) fn of_open<'a>(open: impl Iterator<Item = &'a RequestUnderWay>) -> Vec<Self> {
        let mut groups = BTreeMap::<_, (usize, Millis, &str)>::new();
        for it in open.filter(|it| it.glance.is_overdue) {
            let key = match it.glance.phase {
                RequestPhase::Queued => (TroubleKind::Waiting, &it.model),
                _ => (TroubleKind::Stuck, it.backend.as_ref().unwrap_or(&it.model)),
            };
            let (count, longest, id) = groups.entry(key).or_default();
            *count += 1;
            if it.glance.silence > *longest {
                (*longest, *id) = (it.glance.silence, &it.id);
            }
        }
        let trouble = |((kind, subject), (count, longest, id)): ((_, &Arc<str>), _)| {
            let (requests, longest) = (words::count(count as u64, "request"), span(longest));
            let text = match kind {
                TroubleKind::Waiting => format!(
                    "{requests} for {subject} found no backend with room; {id} has waited {longest}"
                ),
                _ => format!("backend {subject} is silent on {requests}; on {id} for {longest}"),
            };
            Self::new(kind, subject, &text)
        };
        groups.into_iter().map(trouble).collect()
    }
}

impl TroubleKind {
    /// Whether each gateway has its own, where several share a store.
    pub(crate) fn is_of_one_gateway(self) -> bool {
        matches!(
            self,
            Self::Storage | Self::Change | Self::Log | Self::Certificate | Self::CertificateExpired
        )
    }
}
