//! `/metrics`: the telemetry's counters, and gauges that are read from the router on the spot.

use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use super::pools::PoolStatus;
use crate::config::Priority;
use crate::gateway::Gateway;
use crate::journal::TroubleKind;
use crate::routing::{BackendView, HoldReason};

pub(super) fn render(gateway: &Gateway) -> prometheus::Result<String> {
    gateway.drop_stale_series();
    let mut families = gateway.telemetry.gather();
    families.extend(gauges(gateway)?.gather());
    // A lone pool has no name there.
    for metric in families.iter_mut().flat_map(MetricFamily::mut_metric) {
        let labels = metric
            .take_label()
            .into_iter()
            .filter(|it| it.name() != "pool" || !it.value().is_empty());
        metric.set_label(labels.collect());
    }
    TextEncoder::new().encode_to_string(&families)
}

#[rustfmt::skip]
fn gauges(gateway: &Gateway) -> prometheus::Result<Registry> {
    let registry = Registry::new();
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let set = |gauge: &GaugeVec, labels: &[&str], value: f64| gauge.with_label_values(labels).set(value);
    let (router, by_backend, by_model) = (&gateway.router, &["backend"], &["backend", "model"]);

    set(&gauge("dio_build_info", "Always 1.", &["version"])?, &[env!("CARGO_PKG_VERSION")], 1.0);
    for (name, help, value) in [
        ("dio_uptime_seconds", "Age of this process.", gateway.now().since_start().as_seconds()),
        ("dio_open_requests", "Requests that have begun and not ended.", gateway.open_requests() as f64),
        ("dio_queue_depth", "Requests that wait in the gateway.", router.queue_depth() as f64),
        ("dio_buffered_bytes", "Request bodies, replies and resume text that are in memory.", gateway.memory.used() as f64),
        ("dio_prefix_index_entries", "Entries in the prefix index.", router.affinity().entries as f64),
    ] {
        set(&gauge(name, help, &[])?, &[], value);
    }

    gateway.telemetry.by_client.register(&registry)?;
    let waiting = router.queue_depth_of(Priority::Batch) as f64;
    set(&gauge("dio_batch_queue_depth", "The part of the queue that is batch work.", &[])?, &[], waiting);

    let settings = gateway.settings();
    let label = |pool| settings.of_pool(pool).upstream.label().unwrap_or_default();
    let needed = gauge("dio_engines_needed", "Engines that the model's present demand needs.", &["model", "pool"])?;
    router.engines_needed(gateway.now()).iter().for_each(|(model, count)| set(&needed, &[&model.name, label(model.upstream.id)], *count));
    let serving = gauge("dio_model_backends", "Backends that may get the model's requests.", &["model", "pool"])?;
    router.backends_by_model(gateway.now()).iter().for_each(|(model, count)| set(&serving, &[&model.name, label(model.upstream.id)], *count as f64));
    let in_pool = gauge("dio_pool_backends", "Backends that may get the pool's requests.", &["pool", "kind"])?;
    PoolStatus::all(gateway).iter().for_each(|pool| set(&in_pool, &[&pool.name, &pool.kind], pool.serving as f64));
    let shared = gauge("dio_cluster_shared", "1 while the store answers. 0 while it is away, or if there is none.", &[])?;
    let gateways = gauge("dio_cluster_gateways", "Gateways that act as one, with this one. 0 with no store.", &[])?;
    let cluster = gateway.store.status().unwrap_or_default();
    set(&shared, &[], f64::from(cluster.shared));
    set(&gateways, &[], cluster.gateways.len() as f64);

    let up = gauge("dio_backend_up", "1 when the backend may get new requests, or rests and can be woken.", by_backend)?;
    let state = gauge("dio_backend_state", "1 for the state that the backend is in.", &["backend", "state"])?;
    let in_flight = gauge("dio_in_flight", "Requests that the backend is serving for this gateway.", by_backend)?;
    let kv_usage = gauge("dio_engine_kv_usage_ratio", "KV cache in use, while the engine's report is fresh.", by_backend)?;
    let waiting = gauge("dio_engine_waiting", "Requests that wait inside the engine, while its report is fresh.", by_backend)?;
    let fixed = gauge("dio_learned_fixed_seconds", "Learned time per request.", by_model)?;
    let prefill = gauge("dio_learned_prefill_seconds", "Learned time per uncached prompt token, with no context.", by_model)?;
    let decode = gauge("dio_learned_decode_seconds", "Learned time per output token, with no context.", by_model)?;
    let error = gauge("dio_prediction_error_ratio", "Mean relative error of the predictions.", by_model)?;

    let (overlap, views) = (gateway.overlap(), BackendView::measured(router, gateway.now()));
    let (trouble, troubles) = (gauge("dio_trouble", "What is wrong now: how many things of each kind.", &["kind", "level"])?, gateway.troubles(&views));
    for &kind in TroubleKind::ALL {
        let level = log::Level::from(kind.level()).as_str().to_ascii_lowercase();
        set(&trouble, &[kind.name(), &level], troubles.iter().filter(|it| it.kind == kind).count() as f64);
    }
    for view in views {
        let id = &*view.id;
        set(&up, &[id], f64::from(view.can_serve));
        set(&state, &[id, view.state()], 1.0);
        set(&in_flight, &[id], (view.in_flight + overlap.requests_on(&view)) as f64);
        if let Some(scrape) = view.scrape.as_ref().filter(|scrape| scrape.fresh) {
            scrape.gauges.kv_usage.inspect(|&value| set(&kv_usage, &[id], value));
            scrape.gauges.waiting.inspect(|&value| set(&waiting, &[id], value));
        }
        for model in view.models.iter().filter(|model| model.samples > 0) {
            let labels = [id, &model.name];
            set(&fixed, &labels, model.rates.fixed.0 / 1e3);
            set(&prefill, &labels, model.rates.prefill.0 / 1e3);
            set(&decode, &labels, model.rates.decode.0 / 1e3);
            set(&error, &labels, model.mape_pct / 100.0);
        }
    }

    let switching = router.switcher().switching_view(gateway.now());
    let used = gauge("dio_device_used_ratio", "The part of the device that its backends take.", &["device"])?;
    switching.devices.iter().for_each(|it| it.name.iter().for_each(|name| set(&used, &[name], it.used_share)));
    let awaiting = gauge("dio_wake_queue_depth", "The part of the queue that waits for a model to wake.", &[])?;
    set(&awaiting, &[], switching.waits.iter().map(|it| it.requests).sum::<usize>() as f64);

    let turns = router.held_turns(gateway.now());
    let residents = gauge("dio_residents", "Long conversations that the engine has in KV memory.", by_backend)?;
    let used = gauge("dio_resident_tokens", "KV memory that long conversations take.", by_backend)?;
    let size = gauge("dio_resident_capacity_tokens", "KV memory that long conversations may take.", by_backend)?;
    for backend in router.backends().iter() {
        let (id, Some(memory)) = (&backend.id, backend.cache_use(gateway.now())) else { continue };
        set(&residents, &[id], memory.live.count as f64);
        set(&used, &[id], memory.used.0.round());
        set(&size, &[id], memory.size.0.round());
    }
    let held = gauge("dio_held_requests", "Requests that wait for KV memory: `memory_full`, `residents_busy` or `behind_others`.", &["reason"])?;
    for reason in HoldReason::ALL {
        set(&held, &[reason.name()], turns.iter().filter(|one| one.reason == reason).count() as f64);
    }
    let longest = turns.iter().map(|one| one.waited.as_seconds()).fold(0.0, f64::max);
    set(&gauge("dio_longest_hold_seconds", "The longest present wait for KV memory.", &[])?, &[], longest);
    let shortfall = gauge("dio_kv_shortfall_tokens", "The further KV memory in which no request would wait.", &[])?;
    set(&shortfall, &[], turns.iter().fold(0.0, |sum, one| sum + one.memory.0).round());
    Ok(registry)
}
