//! The calls that find out a backend's kind and models. `engines` reads the replies.

use http::StatusCode;
use serde_json::{Value, json};

use super::call_error::CallError;
use super::client::{EngineCall, EngineClient};
use crate::config::PoolKind;
use crate::engines::{
    self, Build, DetailsPage, Engine, EngineFacts, EngineReply, KEY_REJECTED, MODELS_PATH,
    ModelFacts, Nature, OwnList, SelfLoading,
};

/// Finds the engine and its models. `before` saves asking again what kind of engine it is.
pub(super) async fn discover(
    client: &EngineClient,
    before: Option<&EngineFacts>,
) -> Result<EngineFacts, CallError> {
    let configured = client.spec().engine;
    // It has hundreds of models, of which only the configured ones are wanted.
    if client.spec().is_marked_paid() {
        return Ok(EngineFacts {
            engine: configured.unwrap_or_default(),
            ..EngineFacts::default()
        });
    }
    let known = configured.or(before.map(|facts| facts.engine));
    if let Some(engine) = known
        && let Some(facts) = by_own_list(client, engine).await?
    {
        return Ok(facts);
    }
    let reply = client.get(MODELS_PATH).await?;
    let models = engines::models(&engines::json(&reply));
    check_key(client, &reply)?;
    let had_list = before.is_some_and(|facts| facts.models.is_some());
    let was_plain = before.is_some_and(|facts| facts.nature == Nature::Plain);
    let status = reply.status();
    if matches!(status.as_u16(), 429 | 502..=504)
        || status.is_server_error() && (had_list || was_plain)
    {
        return Err(unreachable(MODELS_PATH, &reply));
    }
    // One that has just failed to give its own list is no longer that engine.
    let known = known.filter(|engine| engine.profile().own_list.is_none());
    let engine = match configured.or(engines::by_model_list(&reply, models.as_deref())).or(known) {
        Some(engine) => engine,
        None => recognise(client, models.is_some()).await?,
    };
    let wants_key = status == StatusCode::UNAUTHORIZED;
    let mut facts = EngineFacts { engine, models, wants_key, ..EngineFacts::default() };
    if client.spec().kind == PoolKind::Auto && client.spec().nature(Some(&facts)) == Nature::Unknown
    {
        facts.nature = nature(client, &reply).await?;
    }
    if engine.profile().own_list.is_some() {
        return Ok(by_own_list(client, engine).await?.unwrap_or(facts));
    }
    (engine.profile().add_names)(facts.models.as_deref_mut().unwrap_or_default());
    add_details(client, &mut facts).await?;
    rehearse(client, &mut facts, before).await?;
    Ok(facts)
}

/// It takes one request, where discovery takes ten.
pub(super) async fn seems_no_longer_plain(client: &EngineClient) -> bool {
    client.get(MODELS_PATH).await.is_ok_and(|list| {
        engines::models(&engines::json(&list)).is_some() || engines::nature(&list) != Nature::Plain
    })
}

/// Of a server that is no known engine, and gave `list` for its models.
async fn nature(client: &EngineClient, list: &EngineReply) -> Result<Nature, CallError> {
    let mut found = vec![engines::nature(list)];
    for path in engines::INFERENCE_PATHS {
        found.push(engines::nature(&client.get(path).await?));
    }
    let first_of = [Nature::Engine, Nature::Unknown].into_iter().find(|it| found.contains(it));
    Ok(first_of.unwrap_or(Nature::Plain))
}

/// Finds out whether a server of one model would go on with a partial reply. It is asked once for
/// each time that it comes up, since asking keeps it awake.
async fn rehearse(
    client: &EngineClient,
    facts: &mut EngineFacts,
    before: Option<&EngineFacts>,
) -> Result<(), CallError> {
    let Some(rehearsal) = &facts.engine.profile().rehearsal else { return Ok(()) };
    // Asking about a model that loads on demand would load it.
    let Some([model @ ModelFacts { loaded: None, .. }]) = facts.models.as_deref_mut() else {
        return Ok(());
    };
    model.cannot_continue = match before.and_then(|before| before.models.as_deref()) {
        Some([known]) if known.name == model.name => known.cannot_continue,
        _ => {
            let reply =
                client.call(&EngineCall::post(rehearsal.path, rehearsal.body.as_bytes())).await?;
            !(rehearsal.continues)(&engines::json(&reply))
        }
    };
    Ok(())
}

/// `None` when the engine has no list of its own, or the backend does not give it.
async fn by_own_list(
    client: &EngineClient,
    engine: Engine,
) -> Result<Option<EngineFacts>, CallError> {
    let Some(OwnList { path, read }) = engine.profile().own_list else { return Ok(None) };
    let reply = client.get(path).await?;
    if reply.status().is_server_error() {
        return Err(unreachable(path, &reply));
    }
    let Some(mut models) = read(&engines::json(&reply)) else { return Ok(None) };
    if let Some(self_loading) = &engine.profile().self_loading {
        (self_loading.mark_loaded)(&mut models, &fetch(client, self_loading.loaded_path).await?);
    }
    let mut facts = EngineFacts { engine, models: Some(models), ..EngineFacts::default() };
    add_details(client, &mut facts).await?;
    Ok(Some(facts))
}

async fn add_details(client: &EngineClient, facts: &mut EngineFacts) -> Result<(), CallError> {
    let Some(DetailsPage { path, checks_key, read }) = facts.engine.profile().details else {
        return Ok(());
    };
    let reply = client.get(path).await?;
    if checks_key {
        check_key(client, &reply)?;
    }
    read(facts, &engines::json(&reply));
    Ok(())
}

async fn recognise(client: &EngineClient, lists_models: bool) -> Result<Engine, CallError> {
    for &engine in Engine::ALL {
        if let Some(telltale) = &engine.profile().telltale
            && (telltale.matches)(&client.get(telltale.path).await?)
        {
            return Ok(engine);
        }
    }
    if lists_models {
        return Ok(Engine::default());
    }
    match client.get("/metrics").await {
        Ok(reply) => Ok(engines::by_metrics(&reply).unwrap_or_default()),
        Err(shortage @ CallError::Shortage(_)) => Err(shortage),
        Err(_) => Ok(Engine::default()),
    }
}

pub(super) async fn build_of(
    client: &EngineClient,
    self_loading: &SelfLoading,
    model: &str,
) -> Result<Build, CallError> {
    let body = json!({"model": model}).to_string();
    let reply = client.call(&EngineCall::post(self_loading.build_path, body.as_bytes())).await?;
    if reply.status().is_server_error() {
        return Err(unreachable(self_loading.build_path, &reply));
    }
    Ok((self_loading.read_build)(&engines::json(&reply)))
}

pub(super) async fn fetch(client: &EngineClient, path: &str) -> Result<Value, CallError> {
    let reply = client.get(path).await?;
    check_key(client, &reply).map(|()| engines::json(&reply))
}

fn check_key(client: &EngineClient, reply: &EngineReply) -> Result<(), CallError> {
    if reply.status() == StatusCode::UNAUTHORIZED && client.has_key() {
        return Err(CallError::Misconfigured(KEY_REJECTED.into()));
    }
    Ok(())
}

fn unreachable(path: &str, reply: &EngineReply) -> CallError {
    CallError::Unreachable(format!("{path} answers {}", reply.status()))
}
