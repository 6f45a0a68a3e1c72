//! Telling from a reply which engine wrote it.

use super::prometheus::MetricsPage;
use super::text::text;
use super::{Engine, EngineReply, Gauges, ModelFacts, Nature};

/// The engine that a reply to `/v1/models` gives away.
pub(crate) fn by_model_list(reply: &EngineReply, models: Option<&[ModelFacts]>) -> Option<Engine> {
    let owner = models.and_then(<[_]>::first).and_then(|model| model.listing["owned_by"].as_str());
    // Another gateway, which also answers as Ollama does.
    if owner.is_some_and(|owner| owner.starts_with("dio/")) {
        return Some(Engine::OpenAi);
    }
    let server = reply.headers().get("server").and_then(|server| server.to_str().ok());
    let engines = || Engine::ALL.iter().copied();
    let by_owner = engines().find(|engine| owner.is_some() && engine.profile().owner == owner);
    by_owner.or_else(|| engines().find(|e| server.is_some() && e.profile().server == server))
}

pub(crate) fn by_metrics(reply: &EngineReply) -> Option<Engine> {
    let page = MetricsPage::parse(text(reply));
    Engine::ALL.iter().copied().find(|engine| {
        engine.profile().open_metrics_prefix.is_some_and(|prefix| page.has_prefix(prefix))
    })
}

/// An engine that lists no models still has one of these, and refuses a GET there.
pub(crate) const INFERENCE_PATHS: [&str; 3] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"];

/// What a reply to a GET of the model list, or of one of [`INFERENCE_PATHS`], says of a server that
/// is no known engine. Taken for plain, an engine would be open to all, so doubt counts against that.
pub(crate) fn nature(reply: &EngineReply) -> Nature {
    let is_page = reply
        .headers()
        .get("content-type")
        .is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
    match reply.status().as_u16() {
        405 if !is_page => Nature::Engine,
        // A page to sign in on.
        403 if is_page => Nature::Plain,
        401 | 403 | 407 | 429 | 500.. => Nature::Unknown,
        _ => Nature::Plain,
    }
}

/// Bounds the backends that one server becomes.
const MOST_RANKS: usize = 256;

/// The gauges on a metrics page, by whichever engine's names it uses.
#[cfg(any(test, fuzzing))]
pub(crate) fn gauges(reply: &EngineReply) -> Option<Gauges> {
    gauges_by_rank(reply, false).pop()
}

/// The gauges on a metrics page, by whichever engine's names it uses: with `splits`, those of each
/// data-parallel rank, and otherwise those of the whole server. Empty if it has none.
pub(crate) fn gauges_by_rank(reply: &EngineReply, splits: bool) -> Vec<Gauges> {
    let page = MetricsPage::parse(text(reply));
    let mut readings = Engine::ALL.iter().map(|e| (e.profile(), (e.profile().gauges)(&page)));
    let Some((profile, whole)) = readings.find(|(_, gauges)| *gauges != Gauges::default()) else {
        return Vec::new();
    };
    let ranks =
        profile.rank_label.and_then(|it| Some((it.label, page.ranks(it.series, it.label)?)));
    let mut all = match ranks.filter(|_| splits) {
        Some((label, count @ 2..=MOST_RANKS)) => {
            let kv_capacity_tokens = whole.kv_capacity_tokens.map(|all| all / count as f64);
            let of_rank = |rank| (profile.gauges)(&page.of_rank(label, rank));
            (0..count).map(|rank| Gauges { kv_capacity_tokens, ..of_rank(rank) }).collect()
        }
        _ => vec![whole],
    };
    let started = page.series("process_start_time_seconds").next().map(|sample| sample.value);
    for gauges in &mut all {
        for share in [&mut gauges.kv_usage, &mut gauges.prefix_hit_rate] {
            *share = share.map(|share| share.min(1.0));
        }
        gauges.started_at = started.or_else(|| (profile.started_at)(reply));
    }
    all
}
