//! A request that has waited through a reload keeps only the rights that its client still has.

use super::Asker;
use crate::api::Problem;
use crate::exchange::{Env, HttpExchange};
use crate::routing::Sender;

/// `asker` is who the request's credentials stand for under the settings now in force.
pub(crate) fn review(
    http: &mut HttpExchange,
    asker: Result<Asker<'_>, Problem>,
    env: &mut Env<'_>,
) {
    let kept = asker.and_then(|asker| {
        let inquiry = http.exchange().inquiry();
        let Sender { client, owner, .. } = inquiry.request.sender;
        if (Sender::of(asker.client).client, asker.owner()) != (client, owner) {
            return Err(Problem::new(
                401,
                "unauthorized",
                "the API key is no longer this client's",
            ));
        }
        match http.inference() {
            _ if inquiry.pool.is_listed => asker.check_model(Some(&inquiry.pool.name)),
            Some(inference) => asker.check_model(inference.scan.model.as_deref()),
            None => Ok(()),
        }?;
        if http.inference().is_none() {
            asker.check_backends(&inquiry.pool, &inquiry.rights)?;
        }
        Ok(asker)
    });
    match kept {
        Ok(asker) => http.narrow(
            asker.allows_paid(),
            |pool| asker.may_use(Some(&pool.name), Some(pool)),
            env,
        ),
        Err(problem) => http.on_refused(problem, env),
    }
}
