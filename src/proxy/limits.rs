//! Takes a request through the limits and quotas of its client, its person and its backend.

use std::ops::ControlFlow::{Break, Continue};

use crate::access::Identity;
use crate::api::Problem;
use crate::clients::{Draw, Expectation, Limited, Meter, Payer, Permit};
use crate::config::TokenPrice;
use crate::gateway::Gateway;
use crate::model::{Instant, Millis};

/// Counts the request, before its body is read. One that a later limit refuses counts for none.
pub(super) async fn admit(gateway: &Gateway, who: &Identity) -> Result<Vec<Permit>, Problem> {
    let mut permits = Vec::new();
    for account in who.accounts() {
        match within_limits(gateway, |now| gateway.clients.limits.admit(account, now)).await {
            Ok(permit) => permits.push(permit),
            Err(problem) => {
                permits.into_iter().for_each(Permit::withdraw);
                return Err(problem);
            }
        }
    }
    Ok(permits)
}

/// The quotas come first: a client whose quota is spent must not be told to try again.
pub(super) async fn reserve(
    gateway: &Gateway,
    who: &Identity,
    meter: &mut Meter,
    price: impl Fn() -> TokenPrice,
) -> Result<(), Problem> {
    for account in who.accounts().filter(|it| it.quota.is_some()) {
        let drawn =
            Box::pin(draw(gateway, Payer::Client(account), meter.expectation(), price())).await?;
        drawn.into_iter().for_each(|it| meter.add_draw(it));
    }
    within_limits(gateway, |now| meter.reserve(now)).await
}

/// `None` with no quota, or for a request that runs no model.
pub(super) async fn draw(
    gateway: &Gateway,
    payer: Payer<'_>,
    expectation: Expectation,
    price: TokenPrice,
) -> Result<Option<Draw>, Problem> {
    let Some((purse, most)) = gateway.purse(payer).zip(expectation.at_most()) else {
        return Ok(None);
    };
    let draw =
        within_limits(gateway, |now| gateway.clients.quotas.draw(&purse, most, price, now)).await?;
    if let Expectation::Work { prompt, .. } = expectation {
        purse.check_prompt(prompt.least, price)?;
    }
    Ok(Some(draw))
}

/// Asks again for as long as a refusal may change.
async fn within_limits<T>(
    gateway: &Gateway,
    mut ask: impl FnMut(Instant) -> Result<T, Limited>,
) -> Result<T, Problem> {
    let began = gateway.now();
    let waiters = match ask(began) {
        Err(it) if it.patience > Millis::ZERO => gateway.clients.limits.waiters(it.line),
        answer => return answer.map_err(|limited| limited.problem),
    };
    let look = || {
        let now = gateway.now();
        match ask(now) {
            Err(it) if now - began < it.patience => {
                Continue((began + it.patience - now).min(it.fits_in).as_duration())
            }
            answer => Break(answer.map_err(|limited| limited.problem)),
        }
    };
    Box::pin(waiters.wait(look)).await
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;

    use super::*;
    use crate::config::{ClientSpec, Settings};
    use crate::model::PromptSize;
    use crate::routing::Policy;
    use crate::waiters::ended;

    fn gateway() -> Arc<Gateway> {
        Gateway::new(Arc::new(Settings::default()), Policy::default()).unwrap()
    }

    /// Of a client with 10,000 tokens a minute, half of which are set aside for each reply.
    fn meter(gateway: &Gateway) -> Meter {
        let client = Arc::new(ClientSpec { tokens_per_minute: 10_000, ..ClientSpec::new("a") });
        let work = Expectation::Work {
            prompt: PromptSize::default(),
            replies: 1,
            longest_reply: None,
            is_background: false,
        };
        Meter::new(gateway.clients.limits.admit(&client, gateway.now()).into_iter().collect(), work)
    }

    #[tokio::test]
    async fn tokens_that_come_back_go_to_the_request_that_has_waited_longest() {
        let gateway = gateway();
        let [mut first, mut second] = [(); 2].map(|()| meter(&gateway));
        assert!(first.reserve(gateway.now()).is_ok() && second.reserve(gateway.now()).is_ok());
        let mut meters = [(); 3].map(|()| meter(&gateway));
        let mut waiting = meters.each_mut().map(|meter| {
            let mut wait = Box::pin(within_limits(&gateway, |now| meter.reserve(now)));
            assert!((&mut wait).now_or_never().is_none());
            Some(wait)
        });
        drop(second);
        assert_eq!(ended(&mut waiting), [0]);
        drop(first);
        assert_eq!(ended(&mut waiting), [1]);
    }

    #[tokio::test]
    async fn a_burst_goes_on_once_the_other_gateways_have_heard_of_it() {
        let gateway = gateway();
        let client = Arc::new(ClientSpec { requests_per_minute: 3, ..ClientSpec::new("a") });
        let limits = &gateway.clients.limits;
        // The last round stays recent, however slowly this runs.
        let end_round = || limits.note_round(2, gateway.now() + Millis::seconds(60.0));
        end_round();
        let _first = limits.admit(&client, gateway.now()).unwrap();
        let second = within_limits(&gateway, |now| limits.admit(&client, now));
        let mut waiting = [Some(Box::pin(second))];
        assert!(ended(&mut waiting).is_empty());
        (0..4).for_each(|_| end_round());
        assert_eq!(ended(&mut waiting), [0]);
    }
}
