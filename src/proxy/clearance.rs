//! Takes a request through its site's gate: the I/O of its checks, and its error page.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Response, StatusCode};
use pingora_proxy::Session;

use super::body::{BodyError, BodyRoom, read_body};
use super::client_request::ClientRequest;
use super::encoding::decode;
use super::{handshake, inner_request};
use crate::access::{self, ErrorPageTarget, GateDecision, Hurdles, WalkStart, Way};
use crate::api::Problem;
use crate::config::{AuthBasic, AuthRequest, Priority, basic_credentials, host_name};
use crate::engines::Nature;
use crate::gateway::Gateway;
use crate::model::Millis;

/// How long a request waits for a pool's first answer, which shows what it is made of.
const FIRST_LOOK: Duration = Duration::from_secs(2);

struct Clearance<'a> {
    gateway: &'a Gateway,
    session: &'a mut Session,
    client_request: &'a mut ClientRequest,
    /// What outside checks have set.
    granted: Vec<(String, String)>,
    /// The `WWW-Authenticate` of each check that refused.
    challenges: Vec<HeaderValue>,
}

/// Leaves the caller with its pass. `path` is normalised.
pub(super) async fn decide(
    gateway: &Gateway,
    session: &mut Session,
    client_request: &mut ClientRequest,
    path: &str,
    is_own_route: bool,
) -> Result<GateDecision, BodyError> {
    if let Some(rule) = client_request.site.verify_client.get() {
        let host = host_name(access::authority(session.req_header()).unwrap_or_default());
        client_request.certificate = handshake::certificate(session, &host, rule)?;
    }
    let entry = WalkStart { path, way: Way::FromOutside { is_own_route }, earlier: None };
    let mut decision;
    (decision, client_request.pass) = client_request.check(gateway, session, entry, &[]);
    if matches!(&decision, GateDecision::Refuse(problem) if problem.code == access::UNKNOWN_SIGNER)
    {
        Box::pin(gateway.refresh_signing_keys()).await;
        (decision, client_request.pass) = client_request.check(gateway, session, entry, &[]);
    }
    if !client_request.pass.is_settled() {
        let mut clearance = Clearance {
            gateway,
            session,
            client_request,
            granted: Vec::new(),
            challenges: Vec::new(),
        };
        decision = Box::pin(clearance.finish(entry, decision)).await?;
    }
    // Without TLS it can still be redirected to where it can show one.
    let is_let_in = matches!(decision, GateDecision::Serve | GateDecision::OwnRoute);
    if is_let_in && client_request.certificate.is_none() && client_request.site.needs_certificate()
    {
        return Err(handshake::no_certificate().into());
    }
    Ok(decision)
}

impl Clearance<'_> {
    async fn finish(
        &mut self,
        entry: WalkStart<'_>,
        decision: GateDecision,
    ) -> Result<GateDecision, BodyError> {
        let mut decision = self.clear(entry, decision).await?;
        let variables = self.client_request.variables(self.session, "");
        if let Some(page) =
            self.client_request.pass.page_for(&decision, &self.client_request.site, &variables)
        {
            decision = self.turn_to(&page, decision).await?;
        }
        if decision.status() == Some(401) {
            self.client_request.pass.challenge_with(std::mem::take(&mut self.challenges));
        }
        Ok(decision)
    }

    fn check_again(&mut self, entry: WalkStart<'_>) -> GateDecision {
        let decision;
        (decision, self.client_request.pass) =
            self.client_request.check(self.gateway, self.session, entry, &self.granted);
        decision
    }

    /// `decision` is what becomes of the request if it clears the hurdles of its pass.
    async fn clear(
        &mut self,
        entry: WalkStart<'_>,
        mut decision: GateDecision,
    ) -> Result<GateDecision, BodyError> {
        if self.await_look().await {
            decision = self.check_again(entry);
        }
        let (mut cleared, known) = (Vec::new(), self.granted.len());
        let mut refusal = self.clear_new(&mut cleared, &decision, entry.way).await?;
        if self.granted.len() > known {
            decision = self.check_again(entry);
            if refusal.is_none() && self.await_look().await {
                decision = self.check_again(entry);
            }
            // The answer may have chosen the pool, and with it the paths whose checks hold too.
            if refusal.is_none() {
                refusal = self.clear_new(&mut cleared, &decision, entry.way).await?;
            }
        }
        self.client_request.pass.is_by_site |= refusal.is_some();
        Ok(match refusal {
            Some(problem) if problem.status == access::NO_REPLY => GateDecision::Close,
            Some(problem) => GateDecision::Refuse(problem),
            None => decision,
        })
    }

    async fn clear_new(
        &mut self,
        cleared: &mut Vec<Hurdles>,
        decision: &GateDecision,
        way: Way,
    ) -> Result<Option<Problem>, BodyError> {
        for hurdles in std::mem::take(&mut self.client_request.pass.hurdles) {
            if cleared.contains(&hurdles) {
                continue;
            }
            // A request is counted once.
            if matches!(way, Way::FromOutside { .. })
                && let Err(problem) = self.keep_to_limits(&hurdles).await
            {
                return Ok(Some(problem));
            }
            // The check might judge one, and the backend believe the other.
            let credentials = self.session.req_header().headers.get_all(header::AUTHORIZATION);
            if hurdles.asks_who() && credentials.iter().nth(1).is_some() {
                return Ok(Some(Problem::new(
                    400,
                    "invalid_request",
                    "`Authorization` is sent twice",
                )));
            }
            let mut verdict = hurdles.verdict();
            if let Some((rule, realm)) = &hurdles.password {
                verdict.hear(self.check_password(rule, realm).await);
            }
            if let Some(rule) = hurdles.outside.as_ref().filter(|_| !verdict.is_final) {
                let body = self.body_for(rule, decision).await?;
                verdict.hear(self.ask(rule, body).await);
            }
            if verdict.refusal.is_some() {
                return Ok(verdict.refusal);
            }
            cleared.push(hurdles);
        }
        Ok(None)
    }

    /// Returns whether more is known of the pool now.
    async fn await_look(&mut self) -> bool {
        let (router, pass) = (&self.gateway.router, &self.client_request.pass);
        if let Some(pool) = pass.pool.as_ref().filter(|_| pass.needs_second_look) {
            let _ = tokio::time::timeout(FIRST_LOOK, self.gateway.fleet.look_again(pool)).await;
            return router.nature_of(pool) != Nature::Plain;
        }
        let Some(pool) = pass.pool.as_ref().filter(|_| pass.nature == Nature::Unknown) else {
            return false;
        };
        let is_over = || {
            router.nature_of(pool) != Nature::Unknown
                || !router.undescribed(pool).is_any_listing(self.gateway.now())
        };
        self.gateway.fleet.waiters.until(FIRST_LOOK, is_over).await;
        router.nature_of(pool) != Nature::Unknown
    }

    async fn keep_to_limits(&mut self, hurdles: &Hurdles) -> Result<(), Problem> {
        let throttle = &self.gateway.throttle;
        let wait = throttle.pace(&hurdles.rates, self.gateway.now())?;
        if wait > Millis::ZERO {
            tokio::time::sleep(wait.as_duration()).await;
        }
        for (limit, key) in &hurdles.connections {
            self.client_request.places.push(throttle.enter(limit, key)?);
        }
        Ok(())
    }

    async fn check_password(&mut self, rule: &AuthBasic, realm: &str) -> Result<(), Problem> {
        let checked = match basic_credentials(&self.session.req_header().headers) {
            Some((user, password)) => {
                self.gateway.passwords.check(&rule.file, &user, password).await
            }
            None => Ok(false),
        };
        let unreadable = |error| {
            log::error!("nobody gets in by {}, which cannot be read: {error}", rule.file.display());
            Problem::new(500, "check_failed", "the gateway cannot read its passwords")
        };
        if checked.map_err(unreadable)? {
            return Ok(());
        }
        let realm = realm.replace('\\', "\\\\").replace('"', "\\\"");
        self.challenges
            .extend(HeaderValue::try_from(format!("Basic realm=\"{realm}\"").into_bytes()).ok());
        Err(Problem::new(401, "unauthorized", "the user or the password is missing or wrong"))
    }

    /// Decoded, so that no client can hide it from the check. A plain pool's is never read.
    async fn body_for(
        &mut self,
        rule: &AuthRequest,
        decision: &GateDecision,
    ) -> Result<Option<Bytes>, BodyError> {
        let ClientRequest { pass, settings, body, .. } = &mut *self.client_request;
        if !rule.body || pass.nature == Nature::Plain || matches!(decision, GateDecision::OwnRoute)
        {
            return Ok(None);
        }
        let room = BodyRoom::new(
            &self.gateway.memory,
            pass.pool.as_ref().unwrap_or(settings),
            Priority::Interactive,
        );
        let raw = match body {
            Some(raw) => raw.clone(),
            None => body.insert(read_body(self.session, room).await?).clone(),
        };
        let decoded = decode(&self.session.req_header().headers, &raw, room).await;
        Ok(Some(decoded.map_err(Problem::from)?.unwrap_or(raw)))
    }

    /// Only a 2xx lets the request in.
    async fn ask(&mut self, rule: &AuthRequest, body: Option<Bytes>) -> Result<(), Problem> {
        let failed = |why: String| {
            log::warn!(
                "request {}: auth_request {} failed: {why}",
                self.client_request.request_id,
                rule.path
            );
            Problem::new(500, "check_failed", "the check of this request has failed")
        };
        let entry = WalkStart {
            path: &rule.path,
            way: Way::ToAsk,
            earlier: Some(&self.client_request.pass),
        };
        let answer = match self.client_request.check(self.gateway, self.session, entry, &[]) {
            (GateDecision::Serve, pass) => {
                let sent = inner_request::send(
                    self.gateway,
                    self.session,
                    self.client_request,
                    &pass,
                    body,
                );
                sent.await.map_err(|error| failed(error.to_string()))?
            }
            (GateDecision::Answer(response), _) => response,
            (GateDecision::Refuse(problem), _) => problem.response(self.client_request.envelope),
            _ => return Err(failed("its location gives no answer".into())),
        };
        let variables = self.client_request.variables(self.session, "");
        self.granted.extend(self.client_request.pass.granted_by(
            rule,
            &answer,
            &self.client_request.site,
            &variables,
        ));
        match answer.status() {
            status if status.is_success() => Ok(()),
            StatusCode::UNAUTHORIZED => {
                self.challenges.extend(answer.headers().get(header::WWW_AUTHENTICATE).cloned());
                Err(Problem::new(401, "unauthorized", "this request needs a sign-in"))
            }
            StatusCode::FORBIDDEN => {
                Err(Problem::new(403, "forbidden", "this request is not allowed"))
            }
            status => Err(failed(format!("it answered {status}"))),
        }
    }

    /// The refusal stands if the page leads to engines, which are for what clients ask of them.
    async fn turn_to(
        &mut self,
        page: &ErrorPageTarget,
        refusal: GateDecision,
    ) -> Result<GateDecision, BodyError> {
        if let Some(redirect) = page.redirect() {
            return Ok(GateDecision::Answer(redirect));
        }
        let earlier = std::mem::take(&mut self.client_request.pass);
        let entry = WalkStart { path: &page.target, way: page.way(), earlier: Some(&earlier) };
        let decision = self.check_again(entry);
        let response = match self.clear(entry, decision).await? {
            decision if entry.way == Way::Onwards => return Ok(decision),
            GateDecision::Answer(response) => response,
            GateDecision::Serve if self.client_request.pass.nature != Nature::Engine => {
                let sent = inner_request::send(
                    self.gateway,
                    self.session,
                    self.client_request,
                    &self.client_request.pass,
                    None,
                );
                let failed = |error| {
                    Problem::new(
                        502,
                        "bad_gateway",
                        format!("the error page cannot be had: {error}"),
                    )
                };
                inner_request::for_client(sent.await.map_err(failed)?)
            }
            decision @ (GateDecision::Refuse(_) | GateDecision::Close) => return Ok(decision),
            _ => {
                self.client_request.pass = earlier;
                return Ok(refusal);
            }
        };
        Ok(GateDecision::Answer(page.finish(response)))
    }
}

/// A token's file in the folder of a certificate authority's challenges.
pub(super) async fn challenge(file: std::path::PathBuf) -> Result<Response<Bytes>, Problem> {
    /// A key authorisation has under a hundred bytes.
    const LARGEST: u64 = 64 << 10;
    let read = move || {
        file.metadata().ok().filter(|it| it.is_file() && it.len() <= LARGEST)?;
        std::fs::read(file).ok()
    };
    let text = crate::disk::run(read).await.ok().flatten();
    let mut response = Response::new(
        text.ok_or_else(|| Problem::new(404, "not_found", "there is no such challenge"))?.into(),
    );
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    Ok(response)
}
