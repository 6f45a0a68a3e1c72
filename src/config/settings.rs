//! Every setting, declared once: its meaning, type, default, YAML key and rule.
//!
//! A field's name also gives its variable and its flag: `slo_ms` is `DIO_SLO_MS` and `--slo-ms`.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::address::url_path;
use super::certificate::Certificate;
use super::field::{Field, field};
use super::file_text::FileText;
use super::rules::*;
use super::site::Hosts;
use super::switchable::Switched;
use super::value::Value;
use super::*;

/// Where a setting may be written, beside the top of the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Process,
    Site,
    Pool,
}

macro_rules! settings {
    (
        process { $($(#[doc = $doc:literal])* $name:ident: $ty:ty = $default:expr, $key:literal $(, $rule:expr)?;)* }
        site { $($(#[doc = $site_doc:literal])* $site:ident: $site_ty:ty = $site_default:expr, $site_key:literal $(, $site_rule:expr)?;)* }
        pool { $($(#[doc = $pool_doc:literal])* $pool:ident: $pool_ty:ty = $pool_default:expr, $pool_key:literal $(, $pool_rule:expr)?;)* }
    ) => {
        /// Those of the process, and of one pool.
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Settings {
            /// The pool's own. Beside `upstreams`, those of all pools, each once.
            pub(crate) backends: Vec<BackendSpec>,
            pub(crate) upstream: Upstream,
            pub(crate) upstreams: Upstreams,
            /// What the top of the file says, which each of `sites` starts from.
            pub(crate) site: Arc<Site>,
            pub(crate) sites: Arc<Sites>,
            pub(crate) file_text: FileText,
            $($(#[doc = $doc])* pub(crate) $name: $ty,)*
            $($(#[doc = $pool_doc])* pub(crate) $pool: $pool_ty,)*
        }

        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Site {
            pub(crate) names: Vec<HostName>,
            /// No TLS handshake is made for its names.
            pub(crate) tls_reject: bool,
            /// What `tls_cert` and `tls_key` contained when they were read.
            pub(crate) certificate: Certificate,
            $($(#[doc = $site_doc])* pub(crate) $site: $site_ty,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                let (backends, upstream, upstreams, site, sites, file_text) = Default::default();
                Self { backends, upstream, upstreams, site, sites, file_text, $($name: $default,)* $($pool: $pool_default,)* }
            }
        }

        impl Default for Site {
            fn default() -> Self {
                let (names, tls_reject, certificate) = Default::default();
                Self { names, tls_reject, certificate, $($site: $site_default,)* }
            }
        }

        impl Scope {
            pub(super) fn of(name: &str) -> Self {
                match name {
                    $(stringify!($site))|* => Self::Site,
                    $(stringify!($pool))|* => Self::Pool,
                    _ => Self::Process,
                }
            }
        }

        pub(super) static FIELDS: &[Field<Settings>] = &[
            $(field!($name, $ty, [$($doc)*], $key $(, $rule)?),)*
            $(field!(@in top_site_mut, top_site, $site, $site_ty, [$($site_doc)*], $site_key $(, $site_rule)?),)*
            $(field!($pool, $pool_ty, [$($pool_doc)*], $pool_key $(, $pool_rule)?),)*
        ];
    };
}

/// Empty where the only pool is the default one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Upstreams {
    pub(super) all: Vec<Arc<Settings>>,
    pub(super) by_id: HashMap<UpstreamId, usize>,
}

impl PartialEq for Upstreams {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}

/// Every site, and those on each listener.
#[derive(Clone, Debug)]
pub(crate) struct Sites {
    pub(super) all: Vec<Arc<Site>>,
    /// The settings have `sites`.
    pub(crate) are_listed: bool,
    /// There is one, which gets every request.
    pub(super) is_lone: bool,
    pub(super) by_address: HashMap<SocketAddr, Hosts>,
    /// For a unix socket, a host name or port 0.
    pub(super) by_text: HashMap<String, Hosts>,
}

impl Default for Sites {
    fn default() -> Self {
        let (by_address, by_text) = Default::default();
        Self { all: vec![Arc::default()], are_listed: false, is_lone: true, by_address, by_text }
    }
}

impl PartialEq for Sites {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}

fn top_site(settings: &Settings) -> &Site {
    &settings.site
}

fn top_site_mut(settings: &mut Settings) -> &mut Site {
    Arc::make_mut(&mut settings.site)
}

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

settings! {
    process {
        /// Address to listen on.
        host: String = "127.0.0.1".into(), "server.host", host;
        /// Port to listen on.
        port: u16 = 8085, "server.port";
        /// Accept HTTP/2 without TLS.
        h2c: bool = false, "server.h2c";
        /// Address of the dashboard, metrics and debug routes, or `off`. Unset: loopback, the port after the data port.
        admin_listen: Option<AdminListen> = None, "server.admin_listen";
        /// An address that serves `/metrics` alone, without a key. Clients' names and usage need `admin_key`.
        metrics_listen: Option<String> = None, "server.metrics_listen", if_set(address);
        /// Worker threads; 0 is one per core.
        threads: usize = 0, "server.threads", within(0..=1024);
        /// Folder for the control socket.
        runtime_dir: Option<PathBuf> = None, "server.runtime_dir";
        /// Where state is stored: facts in `NAME.db`, caches in `NAME.cache` and `NAME.charts`. With named clients, a quota or an admin key the default is a name made of the listening address, in `$STATE_DIRECTORY`, `$XDG_STATE_HOME/dio` or `~/.local/state/dio`.
        state_file: Option<PathBuf> = None, "server.state_file";
        /// Reload when the config file changes.
        watch: bool = false, "server.watch";
        /// How long to keep accepting after TERM, with `/readyz` failing.
        shutdown_delay: Duration = Duration::ZERO, "server.shutdown_delay";
        /// The longest that a stop or an upgrade waits for open requests.
        shutdown_grace: Duration = secs(900), "server.shutdown_grace";
        /// `stderr`, `off` or a file.
        access_log: LogTarget = LogTarget::Stderr, "server.access_log";
        /// Format of the access log.
        access_log_format: LogFormat = LogFormat::Text, "server.access_log_format";
        /// Memory for all request bodies, their copies, buffered replies and resume text together.
        buffered_bytes_cap: usize = 1 << 30, "server.buffered_bytes_cap", within(1024..=1 << 40);
        /// Longest that a client may stall while it sends or reads.
        client_timeout: Duration = secs(60), "server.client_timeout", timeout;
        /// A webhook that is [told of trouble](trouble.md#the-webhook). It is a key, since such URLs are secret.
        notify: Option<Secret> = None, "server.notify", if_set(web_url);
        /// Whether the learner keeps a slow copy beside the fast one.
        nlms_mode: NlmsMode = NlmsMode::Dual, "scheduler.nlms_mode";
        /// A part of the cost to leave out.
        ablation: Ablation = Ablation::Full, "scheduler.ablation";
        /// Under `phased`, while KV caches thrash, let long conversations take turns in memory.
        hold: bool = true, "scheduler.hold";
        /// Size of the prefix index, for all backends together.
        prefix_index_blocks: usize = 500_000, "scheduler.prefix_index_blocks", within(16..=100_000_000);
        /// Scrape the engines' metrics.
        engine_metrics: bool = true, "scheduler.engine_metrics";
        /// Pause between scrapes of one backend.
        metrics_interval_s: Duration = secs(1), "scheduler.metrics_interval_s", interval;
        /// Pause between probes of a healthy backend.
        health_interval_s: Duration = secs(5), "scheduler.health_interval_s", interval;
        /// Cost of a full KV cache.
        kv_cache_cost_ms: f64 = 800.0, "scheduler.kv_cache_cost_ms", amount;
        /// Cost of each request that waits in an engine.
        engine_queue_cost_ms: f64 = 50.0, "scheduler.engine_queue_cost_ms", amount;
        /// Cost of a small request on a large backend.
        tier_mismatch_ms: f64 = 500.0, "scheduler.tier_mismatch_ms", amount;
        /// Free VRAM below which a backend costs more.
        vram_soft_limit_mb: f64 = 4096.0, "scheduler.vram_soft_limit_mb", amount;
        /// Free VRAM below which a backend gets no long request.
        vram_hard_limit_mb: f64 = 2400.0, "scheduler.vram_hard_limit_mb", amount;
        /// Paper's score: bonus for the backend that last saw the prompt's opening.
        cache_bonus_ms: f64 = 200.0, "scheduler.cache_bonus_ms", amount;
        /// Paper's score: openings to remember.
        affinity_cache_size: usize = 2048, "scheduler.affinity_cache_size", |size| within(0..=10_000_000)(size).map(|size: usize| size.max(16));
        /// Paper's score: bonus at a prefix hit rate of 1.
        engine_prefix_hit_bonus_ms: f64 = 150.0, "scheduler.engine_prefix_hit_bonus_ms", amount;
        /// Paper's score: divisor of the wait term.
        batch_size: f64 = 8.0, "scheduler.batch_size", scale;
        /// Paper's score: step of the fast slope.
        mu_fast: f64 = 0.1, "scheduler.mu_fast", share;
        /// Paper's score: step of the slow slope.
        mu_slow: f64 = 0.01, "scheduler.mu_slow", share;
        /// Paper's score: step of the intercept.
        mu_bias: f64 = 0.005, "scheduler.mu_bias", share;
        /// Share of the fast copy in a prediction.
        fast_slow_blend: f64 = 0.8, "scheduler.fast_slow_blend", share;
        /// Paper's score: prior ms per token.
        initial_slope: f64 = 2.0, "scheduler.initial_slope", amount;
        /// Paper's score: prior ms per request.
        initial_intercept: f64 = 150.0, "scheduler.initial_intercept", amount;
        /// The `static` strategy's ms per token.
        static_slope: f64 = 1.0, "scheduler.static_slope", amount;
        /// The `static` strategy's ms per request.
        static_intercept: f64 = 50.0, "scheduler.static_intercept", amount;
        /// Paper's score: guard against outliers among contended samples.
        learner_robust: bool = true, "scheduler.learner_robust";
        /// Paper's score: largest error, in units of typical latency.
        learner_err_clip: f64 = 2.0, "scheduler.learner_err_clip", amount;
        /// Paper's score: largest step, as a share of the prediction.
        learner_step_frac: f64 = 0.05, "scheduler.learner_step_frac", amount;
        /// Paper's score: largest slope.
        learner_slope_max: f64 = 200.0, "scheduler.learner_slope_max", scale;
        /// Paper's score: largest intercept.
        learner_intercept_max: f64 = 1e6, "scheduler.learner_intercept_max", scale;
        /// Paper's score: largest token feature; 0 is no limit.
        token_feature_cap: u64 = 32_768, "scheduler.token_feature_cap";
        /// Decisions kept for `/debug/metrics` and the dashboard.
        decision_log_size: usize = 200, "scheduler.decision_log_size", within(0..=1_000_000);
        /// Predictions kept for `/debug/predictions`.
        pred_history_size: usize = 5000, "scheduler.pred_history_size", within(0..=1_000_000);
        /// Multiplies the predictions that admission sees, for experiments.
        prediction_scale: f64 = 1.0, "scheduler.prediction_scale", within(0.001..=1000.0);
        /// Samples in each model's window.
        recent_latency_window: usize = 64, "admission.recent_latency_window", within(8..=100_000);
        /// A Valkey or Redis through which gateways act as one: `redis://HOST:PORT`, or `rediss://` for TLS. It is a key, as it may hold a password.
        cluster_url: Option<Secret> = None, "cluster.url", if_set(store_url);
        /// Keeps fleets apart that use one store.
        cluster_name: String = "default".into(), "cluster.name";
        /// PEM certificate chain to show to the store, which Valkey asks for by default.
        cluster_tls_cert: Option<PathBuf> = None, "cluster.tls_cert";
        /// Its PEM private key.
        cluster_tls_key: Option<PathBuf> = None, "cluster.tls_key";
        /// PEM file of the authorities to trust for the store, in place of the system's.
        cluster_tls_ca: Option<PathBuf> = None, "cluster.tls_ca";
        /// The size of each device that backends share, such as `gpu-a/0: 80GiB`.
        devices: Devices = Devices::default(), "devices";
        /// Named clients, each with its keys, priority, share and limits.
        clients: Clients = Clients::default(), "clients";
        /// Keys of the unnamed client, which has no limits.
        client_keys: Vec<Secret> = Vec::new(), "security.client_keys";
        /// Let named clients share cached prompts. One can then tell, by its speed, what another has sent.
        share_caches: bool = false, "security.share_caches";
        /// Let the unnamed client's requests go to paid backends.
        allow_paid: bool = false, "security.allow_paid";
        /// A request header in which a trusted proxy names the client, in place of a key.
        client_header: Option<String> = None, "security.client_header", if_set(header_name);
        /// A request header in which a trusted proxy names the [person](teams.md#people).
        user_header: Option<String> = None, "security.user_header", if_set(header_name);
        /// The same for that person's groups, with commas between them.
        groups_header: Option<String> = None, "security.groups_header", if_set(header_name);
        /// The issuer whose [signed tokens](teams.md#signed-tokens) name people.
        jwt: Option<Arc<Jwt>> = None, "security.jwt";
        /// The secret under which the keys of [added backends](operations.md#backends) are stored. Unset, `admin_key`.
        storage_key: Option<Secret> = None, "security.storage_key";
        /// Key for the dashboard, `/metrics`, the admin API and the debug routes, on `admin_listen` too.
        admin_key: Option<Secret> = None, "security.admin_key";
        /// Serving without keys is meant: a reload may remove the last one, and beyond loopback the backends' keys are lent to anyone.
        allow_anonymous: bool = false, "security.allow_anonymous";
        /// Web origins that may call the gateway. `*` stands for all, or for a host, its subdomains or a port.
        allowed_origins: Vec<OriginPattern> = Vec::new(), "security.allowed_origins";
    }

    site {
        /// Listeners that replace `host` and `port`: `HOST:PORT`, `HOST:PORT tls` or `unix:PATH`. `default` after one gives this site the hosts that no other names.
        listen: Vec<Listener> = Vec::new(), "server.listen";
        /// PEM certificate chain. With `tls_key`, `host` and `port` speak TLS and HTTP/2.
        tls_cert: Option<PathBuf> = None, "server.tls_cert";
        /// PEM private key.
        tls_key: Option<PathBuf> = None, "server.tls_key";
        /// Paths to serve, as nginx locations; empty serves all.
        locations: Locations = Locations::default(), "server.locations";
        /// Headers to set on forwarded requests; an empty value removes one.
        set_headers: BTreeMap<String, Template> = BTreeMap::new(), "server.set_headers";
        /// Headers to add to replies.
        reply_headers: ReplyHeaders = ReplyHeaders::default(), "server.reply_headers";
        /// Checks, fixed replies and rewrites for every request, before its location is found.
        rules: Vec<Rule> = Vec::new(), "server.rules";
        /// Variables for rules and headers, each looked up from another.
        variables: Lookups = Lookups::default(), "server.variables";
        /// The pool for the locations that name none. It may be a variable.
        pool: Option<PoolName> = None, "server.pool";
        /// For the status of a refusal, the location or the URL that answers in its place.
        error_pages: ErrorPages = ErrorPages::default(), "server.error_pages";
        /// Proxies in front, whose `address_header` and `client_header` are believed.
        trusted_proxies: Vec<Addresses> = Vec::new(), "security.trusted_proxies";
        /// The header in which those proxies tell the client's address.
        address_header: String = "x-forwarded-for".into(), "security.address_header", header_name;
        /// Look further back in that header while the address is a trusted proxy's too.
        address_recursive: bool = true, "security.address_recursive";
        /// Which client addresses may ask, as `allow NETWORK` and `deny NETWORK`; the first match decides.
        address_rules: AddressRules = AddressRules::default(), "security.address_rules";
        /// Ask for a password from this `htpasswd` file.
        auth_basic: Switched<AuthBasic> = Switched::default(), "security.auth_basic";
        /// Ask the location at this path whether a request may pass.
        auth_request: Switched<AuthRequest> = Switched::default(), "security.auth_request";
        /// How many of `address_rules`, `auth_basic` and `auth_request` must let a request in.
        satisfy: Satisfy = Satisfy::All, "security.satisfy";
        /// Limits on the rate of requests, for each address or another key.
        limit_req: Vec<Arc<RateLimit>> = Vec::new(), "security.limit_req";
        /// Limits on the requests that are open at once, likewise.
        limit_conn: Vec<Arc<ConnectionLimit>> = Vec::new(), "security.limit_conn";
        /// Ask clients for a certificate from the authorities in this PEM file.
        verify_client: Switched<VerifyClient> = Switched::default(), "security.verify_client";
    }

    pool {
        /// Largest request body; 0 is no limit but `buffered_bytes_cap`.
        body_size_cap_bytes: usize = 64 << 20, "server.body_size_cap_bytes", within(0..=1 << 40);
        /// Longest prompt, in bytes; 0 is no limit.
        prompt_chars_cap: usize = 0, "server.prompt_chars_cap";
        /// Largest output limit that is forwarded; 0 leaves only the model's context.
        max_tokens_cap: u64 = 131_072, "server.max_tokens_cap";
        /// What happens to a larger output limit.
        max_tokens_overflow: Overflow = Overflow::Clamp, "server.max_tokens_overflow";
        /// Time to connect to a backend.
        connect_timeout: Duration = secs(2), "server.connect_timeout", timeout;
        /// Time until a stream's first token.
        first_token_timeout: Duration = secs(300), "server.first_token_timeout", timeout;
        /// Longest silence within a stream.
        stall_timeout: Duration = secs(60), "server.stall_timeout", timeout;
        /// Longest silence within a stream whose request has tools.
        tool_stall_timeout: Duration = secs(300), "server.tool_stall_timeout", timeout;
        /// Silence after which a stream gets filler, so that no proxy in front cuts it; 0 is never.
        stream_keep_alive: Duration = secs(20), "server.stream_keep_alive";
        /// Send filler to a stream that waits in the gateway's queue too, which then cannot get a 503.
        keep_alive_in_queue: bool = false, "server.keep_alive_in_queue";
        /// Total time for a reply that is not streamed.
        request_timeout_s: Duration = secs(900), "server.timeout", timeout;
        /// Try another backend when one fails.
        retries: bool = true, "server.retries";
        /// Continue a text stream on another backend when its engine dies.
        resume: bool = true, "server.resume";
        /// Save turns with tools, reasoning or a format too, by holding all but the reasoning until it is whole. The answer then arrives in one burst.
        resume_agents: bool = false, "server.resume_agents";
        /// Whether requests are changed to suit an engine or its template. `auto` does so where dio finds that it is needed.
        repair: Repair = Repair::Auto, "server.repair";
        /// Send other routes to a backend; `known` sends only reads and known inference. Unset, `known` for a named client and `true` for the unnamed one.
        passthrough: Option<Passthrough> = None, "server.passthrough";
        /// Paths that always pass, with the backend's key, even if they manage an engine.
        passthrough_allow: Vec<String> = Vec::new(), "server.passthrough_allow", each(url_path);
        /// Let `/backends/ID/...` reach one named backend.
        backend_routes: bool = false, "server.backend_routes";
        /// The model meant by `default`, or by no name.
        default_model: Option<String> = None, "models.default";
        /// Other names for models, or patterns such as `claude-*`. Each is a model, or a `model` with request `defaults`.
        model_aliases: Aliases = Aliases::default(), "models.aliases";
        /// What happens to a name that no backend lists.
        unknown_model: UnknownModel = UnknownModel::Reject, "models.unknown";
        /// For a model, the others to try in order when it has no backend or would shed the request.
        model_fallbacks: BTreeMap<String, Vec<String>> = BTreeMap::new(), "models.fallbacks";
        /// For a model, what a million tokens [cost](teams.md#budgets): `input`, `output`, and `cached` if that is not `input`.
        prices: Prices = Prices::default(), "models.prices";
        /// How a backend is chosen.
        strategy: StrategyName = StrategyName::Phased, "scheduler.strategy";
        /// How a backend of a plain pool is chosen. Unset, `strategy` if that is one of these, or else `round_robin`.
        plain_method: Option<PlainMethod> = None, "scheduler.plain_method";
        /// How much more `phased` weighs time before the first token than after it.
        first_token_weight: f64 = 4.0, "scheduler.first_token_weight", within(0.01..=1000.0);
        /// A request header that names the conversation.
        session_header: Option<String> = None, "scheduler.session_header", if_set(header_name);
        /// The longest that a conversation waits for its turn. Agents give up after five minutes.
        max_hold: Duration = secs(240), "scheduler.max_hold", timeout;
        /// The key of the `sticky` and `hash` strategies, in nginx variables.
        hash_key: Option<Template> = None, "scheduler.hash_key";
        /// Latency budget. Setting it, or a mode, turns shedding on; unset, 5000 is only reported.
        slo_ms: Option<Duration> = None, "admission.slo_ms", if_set(timeout);
        /// Budgets of single models.
        model_slo_ms: BTreeMap<String, Duration> = BTreeMap::new(), "admission.model_slo_ms", budgets;
        /// What the budget covers.
        slo_target: SloTarget = SloTarget::FirstToken, "admission.slo_target";
        /// The rule that sheds; unset, `empirical`.
        admission_mode: Option<AdmissionMode> = None, "admission.mode";
        /// Shed nothing, whatever else is set.
        admission_off: bool = false, "admission.disabled";
        /// The tail that must meet the budget.
        admission_percentile: f64 = 95.0, "admission.percentile", within(1.0..=100.0);
        /// Requests of each priority that may wait in the gateway.
        queue_size: usize = 10_000, "admission.queue_size", within(0..=10_000_000);
        /// The longest that a request waits in the gateway.
        queue_timeout: Duration = secs(300), "admission.queue_timeout", timeout;
        /// The same for batch work.
        batch_queue_timeout: Duration = secs(3600), "admission.batch_queue_timeout", timeout;
    }
}

impl Settings {
    /// Whether they speak of a model of this name: as the default, an alias's, or in a fallback.
    pub(crate) fn mentions_model(&self, name: &str) -> bool {
        let in_chains = self.model_fallbacks.iter().flat_map(|(it, next)| next.iter().chain([it]));
        let of_aliases = self.model_aliases.iter().map(|alias| &alias.model);
        let mut all = self.default_model.iter().chain(of_aliases).chain(in_chains);
        all.any(|model| untagged(model) == untagged(name))
    }

    /// The most that a request for the model can be charged, wherever it falls back to.
    pub(crate) fn highest_price(&self, model: &str) -> TokenPrice {
        let chains = self.model_fallbacks.iter().filter(|(it, _)| untagged(it) == untagged(model));
        let others = chains.flat_map(|(_, next)| next).map(|it| self.prices.of(it));
        others.fold(self.prices.of(model), TokenPrice::max)
    }

    /// Whether there may be facts that must outlast a restart.
    pub(crate) fn keeps_books(&self) -> bool {
        !self.clients.is_empty()
            || self.admin_key.is_some()
            || self.backends.iter().any(|it| it.quota.is_some())
    }

    pub(crate) fn queue_timeout_of(&self, priority: Priority) -> Duration {
        match priority {
            Priority::Interactive => self.queue_timeout,
            Priority::Batch => self.batch_queue_timeout,
        }
    }

    /// How a backend is chosen if the pool is a plain one.
    pub(crate) fn method_if_plain(&self) -> PlainMethod {
        let by_strategy =
            || PlainMethod::parse(self.strategy.name()).unwrap_or(PlainMethod::RoundRobin);
        self.plain_method.unwrap_or_else(by_strategy)
    }

    /// What differs in `new` and is fixed for the life of a process.
    pub(crate) fn needs_upgrade(&self, new: &Self) -> Vec<&'static str> {
        let changes = [
            ("listen", self.listeners() != new.listeners()),
            ("h2c", self.h2c != new.h2c),
            ("admin_listen", self.admin_listen != new.admin_listen),
            ("metrics_listen", self.metrics_listen != new.metrics_listen),
            ("threads", self.threads != new.threads),
            ("runtime_dir", self.runtime_dir != new.runtime_dir),
        ];
        changes.into_iter().filter_map(|(name, changed)| changed.then_some(name)).collect()
    }
}
