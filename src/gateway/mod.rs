//! The state that every part of a running gateway shares.

mod added;
mod chronicle;
mod clerk;
mod diagnosis;
mod issuer;
mod listeners;
mod notifier;
mod off_thread;
mod owners;
mod passwords;
mod register;
mod sealing;
mod storage;
mod store;
mod tap;
mod ticker;
mod treasurer;
mod usage;
mod watched;

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

pub(crate) use added::AddedBackend;
pub(crate) use chronicle::Chronicle;
pub(crate) use clerk::Clerk;
use diagnosis::Complaints;
pub(crate) use listeners::BoundListener;
use notifier::Notifier;
pub(crate) use off_thread::off_thread_if_large;
pub(crate) use owners::OldClaim;
use passwords::PasswordChecker;
pub(crate) use register::BACKEND;
use register::Register;
use storage::Storage;
pub(crate) use storage::StorageStatus;
use store::Store;
pub(crate) use store::{ClusterStatus, StoreService};
use tap::Tap;
pub(crate) use ticker::Ticker;
use tokio::sync::Notify;
pub(crate) use treasurer::until_saved;
pub(crate) use usage::{UsageError, UsageReader};
use watched::Watched;
pub(crate) use watched::{WatchKey, Watchable};

use crate::access::{Credentials, Throttle};
use crate::clients::{Accounts, UNNAMED};
use crate::clock::Clock;
use crate::config::{Settings, UpstreamId};
use crate::facts::Database;
use crate::fleet::Fleet;
use crate::journal::Journal;
use crate::memory::MemoryBudget;
use crate::model::{Instant, Millis};
use crate::routing::{BackendView, OTHER, Policy, Pool, Router};
use crate::telemetry::Telemetry;

pub(crate) struct Gateway {
    pub(crate) router: Arc<Router>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) clients: Accounts,
    pub(crate) credentials: Credentials,
    last_fetch: tokio::sync::Mutex<Option<issuer::Fetch>>,
    /// Locked during a trade of stakes.
    heard_stakes: tokio::sync::Mutex<treasurer::Heard>,
    /// Clients that ask for their usage take turns, since the store is slow to give it.
    pub(crate) usage_turn: tokio::sync::Mutex<()>,
    pub(crate) register: Register,
    pub(crate) complaints: Complaints,
    notifier: Notifier,
    pub(crate) watched: Watched,
    pub(crate) throttle: Throttle,
    pub(crate) passwords: PasswordChecker,
    pub(crate) listeners: OnceLock<Vec<BoundListener>>,
    pub(crate) facts: Database,
    pub(crate) storage: Storage,
    pub(crate) store: Store,
    pub(crate) telemetry: Telemetry,
    pub(crate) journal: Journal,
    pub(crate) tap: Tap,
    pub(crate) memory: Arc<MemoryBudget>,
    pub(crate) clock: Clock,
    /// What `/readyz` answers.
    pub(crate) ready: AtomicBool,
    /// Once set, replies close their connections, so that clients move to the next process.
    pub(crate) closing: AtomicBool,
    /// Set once an upgrade has begun to pass on the state, which must then stay as it is.
    pub(crate) handing_over: AtomicBool,
    /// Wakes the requests that wait, whose clients may have lost their rights.
    pub(crate) rights_changed: Notify,
    /// How often that has happened.
    pub(crate) rights_changes: AtomicU64,
    open_requests: AtomicUsize,
}

impl Gateway {
    pub(crate) fn new(settings: Arc<Settings>, policy: Policy) -> std::io::Result<Arc<Self>> {
        let (telemetry, clock) = (Telemetry::new(&settings)?, Clock::start());
        let router =
            Arc::new(Router::new(settings, policy, fastrand::u64(..)).on_host(store::this_host()));
        Ok(Arc::new(Self {
            telemetry,
            fleet: Arc::new(Fleet::new(router.clone(), clock)),
            router,
            clients: Accounts::default(),
            credentials: Credentials::default(),
            last_fetch: Default::default(),
            heard_stakes: Default::default(),
            usage_turn: Default::default(),
            register: Register::default(),
            complaints: Complaints::default(),
            notifier: Notifier::default(),
            watched: Watched::default(),
            throttle: Throttle::default(),
            passwords: PasswordChecker::default(),
            listeners: OnceLock::new(),
            storage: Storage::default(),
            facts: Database::start()?,
            store: Store::new(),
            journal: Journal::default(),
            tap: Tap::default(),
            memory: Arc::default(),
            ready: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            handing_over: AtomicBool::new(false),
            rights_changed: Notify::new(),
            rights_changes: AtomicU64::new(0),
            open_requests: AtomicUsize::new(0),
            clock,
        }))
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.router.settings()
    }

    pub(crate) fn set_settings(&self, settings: Arc<Settings>) {
        self.router.reconfigure(settings);
        self.review_rights();
        self.register.backends_changed.notify_one();
    }

    fn review_rights(&self) {
        self.rights_changes.fetch_add(1, SeqCst);
        self.rights_changed.notify_waiters();
    }

    /// What a model's name means in any of the pools, under the settings now in force.
    pub(crate) fn listed_model(&self, model: &str) -> Option<Arc<Pool>> {
        let settings = self.settings();
        let found = settings.pools().iter().filter_map(|pool| self.router.find(Some(model), pool));
        // One pool may have its engines on demand, and another not.
        found.filter(|it| it.is_listed).min_by_key(|it| !it.has_on_demand())
    }

    /// Drops the metric series of backends, models, pools and clients that are gone.
    pub(crate) fn drop_stale_series(&self) {
        let (pools, settings) = (self.router.models(), self.settings());
        let models: HashSet<&str> = pools.iter().map(|pool| &*pool.name).chain([OTHER]).collect();
        self.telemetry.retain(&[
            ("backend", &|id| self.router.backend(id).is_some()),
            ("model", &|name| models.contains(name)),
            ("pool", &|name| settings.pool(UpstreamId::of(name)).is_some()),
        ]);
        self.throttle.forget_idle(self.now());
        let is_client = |name: &str| name == UNNAMED || settings.clients.named(name).is_some();
        self.telemetry.by_client.retain(is_client, |name| models.contains(name));
        self.clients.limits.retain(|id| settings.clients.has(id), self.now());
    }

    pub(crate) fn backend_views(&self) -> Vec<BackendView> {
        BackendView::all(&self.router, self.now())
    }

    /// The same, with only the models that have served a request.
    pub(crate) fn measured_views(&self) -> Vec<BackendView> {
        BackendView::measured(&self.router, self.now())
    }

    /// The router's clock.
    pub(crate) fn now(&self) -> Instant {
        self.clock.now()
    }

    /// A moment on the router's clock, in milliseconds since 1970.
    pub(crate) fn unix_ms(&self, at: Instant) -> f64 {
        (SystemTime::UNIX_EPOCH.elapsed().map_or(Millis::ZERO, Millis::from) - (self.now() - at)).0
    }

    /// A past moment on the router's clock, on the system's.
    pub(crate) fn system_time(&self, at: Instant) -> SystemTime {
        SystemTime::now() - (self.now() - at).as_duration()
    }

    pub(crate) fn open_requests(&self) -> usize {
        self.open_requests.load(SeqCst)
    }
}

/// Counts a request as open for as long as it lives.
pub(crate) struct OpenRequest(Arc<Gateway>);

impl OpenRequest {
    pub(crate) fn new(gateway: &Arc<Gateway>) -> Self {
        gateway.open_requests.fetch_add(1, SeqCst);
        Self(gateway.clone())
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.open_requests.fetch_sub(1, SeqCst);
    }
}
