//! Requests that one gateway has sent, as the others follow them.

use std::sync::Arc;

use super::Peers;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::cache::Via;
use crate::routing::outbox::{PeerEvent, PeerRequest};
use crate::routing::pool::BackendQuery;
use crate::routing::pricing::input::Ahead;
use crate::routing::rights::Rights;
use crate::routing::router::Router;
use crate::routing::tried::Tried;

const MOST_TURNS: usize = 65_536;
/// An older event says what an engine has cached, and no longer what it is doing.
const CURRENT_FOR: Millis = Millis::seconds(2.0);

impl Peers {
    /// `age` is that of the bulletin.
    pub(crate) fn follow(
        &mut self,
        gateway: u64,
        event: PeerEvent,
        age: Millis,
        router: &Router,
        now: Instant,
    ) {
        if let Some(sent) = event.sent {
            let is_current = age + Millis(sent.age_ms.into()) < CURRENT_FOR;
            self.follow_sent(is_current.then_some(gateway), sent, router, now);
        }
        if let Some(((turn, _), peer)) = event.ended.zip(self.all.get_mut(&gateway)) {
            router.caches.conversations.set_time(now);
            peer.turns.remove(&turn);
        }
    }

    /// Without a gateway it is old news. `None` if its backend or model is not known here.
    fn follow_sent(
        &mut self,
        gateway: Option<u64>,
        sent: PeerRequest,
        router: &Router,
        now: Instant,
    ) -> Option<()> {
        let pool = router.fleet.upstreams().with_key(sent.pool)?.clone();
        let replicas = pool.replicas.load_full();
        let index = replicas.all.iter().position(|it| it.backend.key() == sent.backend)?;
        let tried = Tried { was_held: sent.was_held(), ..Tried::default() };
        let (request, settings) = (Arc::new(sent.request()), router.settings());
        let mut query = BackendQuery {
            request,
            settings: settings.pool(pool.upstream.id).unwrap_or(&settings).clone(),
            pool,
            rights: Rights::new(true),
            tried,
        };
        if let Some((gateway, turn)) = gateway.zip(sent.turn)
            && let turns = &mut self.all.entry(gateway).or_default().turns
            && turns.len() < MOST_TURNS
            && router.follows_conversations(&query.settings)
        {
            // A turn whose end was lost is over, and one that is sent again goes on as a new one.
            turns.remove(&turn);
            let arrival = if query.tried.was_held { Via::HeldElsewhere } else { Via::Elsewhere };
            let open = router.caches.conversations.open(
                &query.request,
                query.pool.profile.salt,
                arrival,
                now,
            );
            query.tried.turn = Some(turns.entry(turn).or_insert(open).turn);
        }
        let (ahead, backend) = (Ahead::default(), &replicas.all[index].backend);
        let input = router.pricer().input(&query, &replicas, &ahead, now);
        let uncached = Tokens(sent.uncached.into()).min(input.prompt * 2.0);
        let Some(estimate) = input.estimate(index).ok().filter(|_| gateway.is_some()) else {
            router.caches.record(&input.cache, &backend.cache, uncached + input.expected_output);
            return None;
        };
        router.note_in_cache(&input, &estimate, uncached);
        query.pool.mark_used();
        query.pool.demand.lock().note_size(&input, &estimate);
        if sent.charge.is_some() {
            query.pool.shares.load().charge(query.request.sender, uncached, input.expected_output);
        }
        let speed = estimate.snapshot.speed;
        let work =
            speed.context_cost.prefill_work(uncached, (input.prompt - uncached).max(Tokens::ZERO));
        let mut state = backend.lock();
        state.count_towards_rate_limit(now);
        state.load.prefill.add(uncached, work, speed.rates.prefill, now);
        if query.request.is_batch() {
            state.load.batch.add_hidden(work, speed.rates, estimate.snapshot.load.factor, now);
        }
        self.changed_backends.insert(sent.backend);
        Some(())
    }
}
