//! Answers the commands that arrive on the control socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::net::{UnixListener, UnixStream};

use super::change_error::ChangeError;
use super::control::{AdminCall, Channel, ControlError, ControlRequest, RoundReply};
use super::supervisor::Supervisor;
use super::{recording, reload, replace};
use crate::admin;
use crate::gateway::UsageReader;
use crate::routing::Backend;

const USAGE_PART_BYTES: usize = 64 << 10;

pub(super) async fn serve(supervisor: Arc<Supervisor>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_trusted(&stream) => {
                tokio::spawn(converse(supervisor.clone(), Channel::new(stream)));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

fn is_trusted(stream: &UnixStream) -> bool {
    let own = rustix::process::geteuid().as_raw();
    stream.peer_cred().is_ok_and(|peer| peer.uid() == own || peer.uid() == 0)
}

async fn converse(supervisor: Arc<Supervisor>, mut channel: Channel) -> io::Result<()> {
    let request = match channel.receive().await {
        Ok(request) => request,
        Err(error) => {
            let refusal =
                format!("dio {} cannot read that command: {error}", env!("CARGO_PKG_VERSION"));
            return channel.send(&Err::<(), _>(ControlError(refusal))).await;
        }
    };
    match request {
        ControlRequest::Status => {
            reply(channel, Ok(admin::Status::of(&supervisor.gateway).await)).await
        }
        ControlRequest::Reload => reply(channel, reload::run(&supervisor).await).await,
        ControlRequest::Upgrade => reply(channel, replace::run(&supervisor).await).await,
        ControlRequest::Admin(call) => reply(channel, call_admin(&supervisor, call).await).await,
        ControlRequest::Switch { model, wish, begins } => {
            let gateway = &supervisor.gateway;
            let pool = gateway.listed_model(&model);
            let progress =
                pool.map(|pool| gateway.router.switcher().wish(&pool, wish, begins, gateway.now()));
            let known = || gateway.router.models().iter().map(|it| it.name.to_string()).collect();
            reply(channel, progress.ok_or_else(|| ChangeError::NoModel { model, known: known() }))
                .await
        }
        ControlRequest::Usage(query) => {
            match UsageReader::open(&supervisor.gateway, &query).await {
                Ok(rows) => send_usage(channel, rows).await,
                Err(error) => channel.send(&Err::<(), _>(ControlError(error.to_string()))).await,
            }
        }
        ControlRequest::Events { last } => {
            let last = last.map_or(u64::MAX, |last| (last.as_secs_f64() * 1e3) as u64);
            let since = supervisor.gateway.unix_now().saturating_sub(last);
            reply(channel, Ok(supervisor.gateway.journal.events(since))).await
        }
        ControlRequest::Explain { id: Some(id), .. } => {
            reply(channel, Ok(admin::explain(&supervisor.gateway, &id))).await
        }
        ControlRequest::Explain { id: None, filter } => {
            reply(channel, Ok(admin::list_stories(&supervisor.gateway, &filter))).await
        }
        ControlRequest::Record => recording::feed(&supervisor.gateway, channel).await,
        ControlRequest::Round { pid, bulletins, stories } => {
            let gateway = &supervisor.gateway;
            gateway.hear(bulletins, Some(pid));
            gateway.journal.add_stories(stories);
            let (bulletins, database) = (gateway.news_for(pid), gateway.facts.health().location);
            reply(channel, Ok(RoundReply { bulletins, database })).await
        }
        ControlRequest::Leftovers(leftovers) => {
            supervisor.earlier.receive(&supervisor.gateway, leftovers);
            reply(channel, Ok(())).await
        }
        ControlRequest::Load { pid, in_flight, drained } => {
            let is_drained = |backend: &Backend| drained.contains(&*backend.id);
            let load =
                supervisor.earlier.trade_load(&supervisor.gateway, pid, &in_flight, is_drained);
            reply(channel, Ok(load)).await
        }
    }
}

/// Writes the reply as the rows come. After a failure it stays unfinished, which the command reports.
async fn send_usage(mut channel: Channel, mut rows: UsageReader<'_>) -> io::Result<()> {
    let (mut part, mut separator) = (br#"{"Ok":["#.to_vec(), &b""[..]);
    let failed = |error| {
        log::warn!("`dio usage` was cut short: {error}");
        io::Error::other(error)
    };
    while let Some(sums) = rows.next().await.map_err(failed)? {
        for sum in sums {
            part.extend(std::mem::replace(&mut separator, b","));
            serde_json::to_writer(&mut part, &sum)?;
            if part.len() >= USAGE_PART_BYTES {
                channel.send_part(&part).await?;
                part.clear();
            }
        }
    }
    part.extend(b"]}\n");
    channel.send_part(&part).await
}

async fn reply(
    mut channel: Channel,
    result: Result<impl Serialize, ChangeError>,
) -> io::Result<()> {
    channel.send(&result.map_err(|error| ControlError(error.to_string()))).await
}

/// A change waits for a reload or an upgrade that is under way.
async fn call_admin(
    supervisor: &Supervisor,
    call: AdminCall,
) -> Result<(u16, String), ChangeError> {
    let _turn = if call.method == "GET" { None } else { Some(supervisor.turn().await?) };
    let request =
        http::Request::builder().method(&*call.method).uri(format!("/admin/{}", call.path));
    let (request, ()) = request.body(()).map_err(io::Error::other)?.into_parts();
    let response =
        admin::answer_trusted(&supervisor.gateway, &request, call.body.to_string().into()).await;
    Ok((response.status().as_u16(), String::from_utf8_lossy(response.body()).into()))
}
