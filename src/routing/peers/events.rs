//! Requests that one gateway has sent, as the others follow them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Peers;
use crate::config::{ClientId, Priority};
use crate::model::{Block, ByteCount, Instant, Millis, Prompt, Tokens};
use crate::routing::cache::{ConversationId, Via};
use crate::routing::learning::assignment::{Assignment, NewAssignment};
use crate::routing::pricing::estimate::Ahead;
use crate::routing::{BackendQuery, Request, Rights, Router, Sender, Tried};

/// Beyond this many that the store has not taken, the oldest are dropped.
const MOST_UNSENT: usize = 10_000;
/// Of one request. A prompt of a gigabyte has fewer.
const MOST_BLOCKS: usize = 4096;
const MOST_TURNS: usize = 65_536;
/// An older event says what an engine has cached, and no longer what it is doing.
const CURRENT_FOR: Millis = Millis::seconds(2.0);

/// A part of the bulletin. Exactly one field is set, and a later release may add others.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PeerEvent {
    #[serde(skip_serializing_if = "Option::is_none")]
    sent: Option<PeerRequest>,
    /// The turn, and a place that 0.6.0 fills with its counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<(u64, Option<(u32, u32)>)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct PeerRequest {
    backend: u64,
    pool: u64,
    age_ms: u32,
    /// Each block's hash, and the prompt's size up to its end.
    blocks: Vec<(u64, u32)>,
    bytes: u32,
    session: u64,
    uncached: u32,
    flags: u8,
    /// The sender's number for the conversation, if it is a long one.
    #[serde(skip_serializing_if = "Option::is_none")]
    turn: Option<u64>,
    /// The client and its share, if the request counts towards that.
    #[serde(skip_serializing_if = "Option::is_none")]
    charge: Option<(u64, f32)>,
}

const NAMES_SESSION: u8 = 1;
const MID_CONVERSATION: u8 = 2;
const BATCH: u8 = 4;
const WAS_HELD: u8 = 8;

/// What this gateway has yet to tell. It stays empty while no store is configured. Nothing is taken
/// under its locks.
#[derive(Default)]
pub(crate) struct Outbox {
    is_open: AtomicBool,
    events: Mutex<VecDeque<(Instant, PeerEvent)>>,
}

impl Outbox {
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub(crate) fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Relaxed);
        if !is_open {
            self.events.lock().clear();
        }
    }

    pub(in crate::routing) fn sent(&self, order: &NewAssignment<'_>, assignment: &Assignment) {
        if !self.is_open.load(Relaxed) {
            return;
        }
        let BackendQuery { request, pool, tried, .. } = order.query;
        let (prompt, sender) = (&request.prompt, request.sender);
        let flags = [
            (request.names_session, NAMES_SESSION),
            (prompt.mid_conversation, MID_CONVERSATION),
            (request.is_batch(), BATCH),
            (tried.was_held, WAS_HELD),
        ];
        let sent = PeerRequest {
            backend: order.winner.replica.backend.key(),
            pool: pool.key,
            age_ms: 0,
            blocks: prompt
                .blocks
                .iter()
                .take(MOST_BLOCKS)
                .map(|it| (it.hash, it.end.0 as u32))
                .collect(),
            bytes: prompt.bytes.0 as u32,
            session: request.session,
            uncached: assignment.uncached().0 as u32,
            flags: flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum(),
            turn: tried.turn.map(|turn| turn.conversation.0),
            charge: assignment.is_charged().then_some((sender.client.0, sender.share as f32)),
        };
        self.push(order.input.now, PeerEvent { sent: Some(sent), ended: None });
    }

    pub(in crate::routing) fn turn_ended(&self, turn: ConversationId) {
        if self.is_open.load(Relaxed) {
            self.push(Instant::START, PeerEvent { sent: None, ended: Some((turn.0, None)) });
        }
    }

    /// Takes the oldest events, up to about `most` blocks.
    pub(crate) fn take_events(&self, most: usize, now: Instant) -> Vec<PeerEvent> {
        let (mut events, mut taken, mut size) = (self.events.lock(), Vec::new(), 0);
        while let Some((at, mut event)) = events.pop_front_if(|_| size < most) {
            size += 8 + event.sent.as_ref().map_or(0, |sent| sent.blocks.len());
            event.sent.iter_mut().for_each(|sent| sent.age_ms = (now - at).0 as u32);
            taken.push(event);
        }
        taken
    }

    fn push(&self, at: Instant, event: PeerEvent) {
        let mut events = self.events.lock();
        if events.len() == MOST_UNSENT {
            events.pop_front();
        }
        events.push_back((at, event));
    }
}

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
        let tried = Tried { was_held: sent.flags & WAS_HELD != 0, ..Tried::default() };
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
            let open =
                router.caches.conversations.open(&query.request, query.pool.salt, arrival, now);
            query.tried.turn = Some(turns.entry(turn).or_insert(open).turn);
        }
        let (ahead, backend) = (Ahead::default(), &replicas.all[index].backend);
        let input = router.input(&query, &replicas, &ahead, now);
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

impl PeerRequest {
    fn request(&self) -> Request {
        let mut end = 0;
        // Sizes are subtracted from each other, so they must rise whatever was sent.
        let block = |&(hash, own): &(u64, u32)| {
            end = own.clamp(end, self.bytes);
            Block { hash, end: ByteCount(end.into()) }
        };
        let (client, share) = self.charge.unwrap_or((0, 1.0));
        Request {
            sender: Sender {
                client: ClientId(client),
                owner: ClientId(client),
                priority: if self.flags & BATCH == 0 {
                    Priority::Interactive
                } else {
                    Priority::Batch
                },
                share: f64::from(share).max(0.001),
            },
            prompt: Prompt {
                blocks: self.blocks.iter().take(MOST_BLOCKS).map(block).collect(),
                bytes: ByteCount(self.bytes.into()),
                mid_conversation: self.flags & MID_CONVERSATION != 0,
                ..Prompt::default()
            },
            session: self.session,
            names_session: self.flags & NAMES_SESSION != 0,
            ..Request::default()
        }
    }
}
