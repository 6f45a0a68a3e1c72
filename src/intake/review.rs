//! A request that has waited through a reload keeps only the rights that its client still has.

use super::Permissions;
use crate::api::Problem;
use crate::exchange::{Env, HttpExchange};
use crate::routing::Sender;

/// `permissions` are those of the request's credentials under the settings now in force.
pub(crate) fn review(
    http: &mut HttpExchange,
    permissions: Result<Permissions<'_>, Problem>,
    env: &mut Env<'_>,
) {
    let kept = permissions.and_then(|permissions| {
        let query = http.exchange().query();
        let Sender { client, owner, .. } = query.request.sender;
        if (Sender::of(permissions.client).client, permissions.owner()) != (client, owner) {
            return Err(Problem::new(
                401,
                "unauthorized",
                "the API key is no longer this client's",
            ));
        }
        match http.inference() {
            _ if query.pool.is_listed => permissions.check_model(Some(&query.pool.name)),
            Some(inference) => permissions.check_model(inference.scan.model.as_deref()),
            None => Ok(()),
        }?;
        if http.inference().is_none() {
            permissions.check_backends(&query.pool, &query.rights)?;
        }
        Ok(permissions)
    });
    match kept {
        Ok(permissions) => http.narrow(
            permissions.allows_paid(),
            |pool| permissions.may_use(Some(&pool.name), Some(pool)),
            env,
        ),
        Err(problem) => http.on_refused(problem, env),
    }
}
