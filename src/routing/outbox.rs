//! The requests that this gateway has sent, as the other gateways are told of them.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::{ClientId, Priority};
use crate::model::{Block, ByteCount, Instant, Prompt};
use crate::routing::cache::ConversationId;
use crate::routing::learning::assignment::Assignment;
use crate::routing::pool::BackendQuery;
use crate::routing::request::{Request, Sender};

/// Beyond this many that the store has not taken, the oldest are dropped.
const MOST_UNSENT: usize = 10_000;
/// Of one request. A prompt of a gigabyte has fewer.
const MOST_BLOCKS: usize = 4096;

/// A part of the bulletin. Exactly one field is set, and a later release may add others.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PeerEvent {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sent: Option<PeerRequest>,
    /// The turn, and a place that 0.6.0 fills with its counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ended: Option<(u64, Option<(u32, u32)>)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PeerRequest {
    pub(super) backend: u64,
    pub(super) pool: u64,
    pub(super) age_ms: u32,
    /// Each block's hash, and the prompt's size up to its end.
    blocks: Vec<(u64, u32)>,
    bytes: u32,
    session: u64,
    pub(super) uncached: u32,
    flags: u8,
    /// The sender's number for the conversation, if it is a long one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) turn: Option<u64>,
    /// The client and its share, if the request counts towards that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) charge: Option<(u64, f32)>,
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

    pub(super) fn sent(&self, query: &BackendQuery, assignment: &Assignment, now: Instant) {
        if !self.is_open.load(Relaxed) {
            return;
        }
        let BackendQuery { request, pool, tried, .. } = query;
        let (prompt, sender) = (&request.prompt, request.sender);
        let flags = [
            (request.names_session, NAMES_SESSION),
            (prompt.mid_conversation, MID_CONVERSATION),
            (request.is_batch(), BATCH),
            (tried.was_held, WAS_HELD),
        ];
        let sent = PeerRequest {
            backend: assignment.backend.replica.backend.key(),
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
        self.push(now, PeerEvent { sent: Some(sent), ended: None });
    }

    pub(super) fn turn_ended(&self, turn: ConversationId) {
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

impl PeerRequest {
    pub(super) fn was_held(&self) -> bool {
        self.flags & WAS_HELD != 0
    }

    pub(super) fn request(&self) -> Request {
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
