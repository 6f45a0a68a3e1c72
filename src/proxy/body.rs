//! Reads a request's whole body, which routing needs before a backend is chosen.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Version;
use http::header::{CONTENT_LENGTH, EXPECT};
use pingora_proxy::Session;
use tokio::time::{Instant, timeout};

use super::pingora::BodyReader;
use crate::api::{Encoding, Problem, largest_copy};
use crate::config::{Priority, Settings};
use crate::memory::{Charge, MemoryBudget};
use crate::model::Millis;

/// On top of `client_timeout`, an upload earns a second for this many bytes.
const SLOWEST_BYTES_PER_SECOND: u32 = 8 << 10;
/// How long reading pauses for memory before the request is refused. The shortest idle limit that
/// is common in a proxy in front.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOST_RESERVED_ON_TRUST: usize = 1 << 20;
/// A smaller copy costs less than its connection's buffers, and does not wait for room.
const SMALLEST_AWAITED_COPY: usize = 64 << 10;

pub(super) enum BodyError {
    Refused(Problem),
    ClientLeft,
}

impl From<Problem> for BodyError {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

/// The memory that one request's body may take.
#[derive(Clone, Copy)]
pub(super) struct BodyRoom<'a> {
    pub(super) memory: &'a Arc<MemoryBudget>,
    /// It grows only while all that is charged stays under this.
    pub(super) cap: usize,
    settings: &'a Settings,
}

/// The bytes count in the memory budget for as long as they live.
pub(super) async fn read_body(
    session: &mut Session,
    room: BodyRoom<'_>,
) -> Result<Bytes, BodyError> {
    let (BodyRoom { memory, settings, .. }, limit) = (room, room.size_limit());
    // Compressed bodies must leave room for one of them to be decoded.
    let is_compressed = matches!(Encoding::of(&session.req_header().headers), Ok(Some(_)));
    let room = if is_compressed { BodyRoom { cap: room.cap / 4 * 3, ..room } } else { room };
    let limit = limit.min(room.cap);
    let declared = invite(session, limit).await?;
    let (mut began, mut body, mut charge) =
        (Instant::now(), Vec::new(), memory.charge_for(declared));
    let (mut reader, mut has_more) = (BodyReader::new(session, declared), true);
    while has_more {
        let (before, largest) = (body.len(), declared.unwrap_or(limit));
        let needed = largest.min(before + BodyReader::LARGEST_READ);
        if needed > body.capacity() && (declared.is_some() || needed > MOST_RESERVED_ON_TRUST) {
            body.reserve_exact(room_for(needed, largest) - before);
        }
        let earned = Duration::from_secs_f64(before as f64 / f64::from(SLOWEST_BYTES_PER_SECOND));
        let patience = (settings.client_timeout + earned)
            .saturating_sub(began.elapsed())
            .min(settings.client_timeout);
        let too_slow = |_| Problem::new(408, "request_timeout", "the body arrived too slowly");
        let read = timeout(patience, reader.read_into(&mut body)).await.map_err(too_slow)?;
        has_more = read.map_err(|error| unread(&error))?;
        if body.len() > limit {
            return Err(too_large(limit).into());
        }
        // Uploads that go on for long as if they were small could together leave none room to end.
        if declared.is_none() && body.len() > MOST_RESERVED_ON_TRUST {
            charge.expect_at_most(limit, room.cap);
        }
        if body.len() > before {
            began += room.reserve(&mut charge, body.len() - before).await?;
        }
    }
    body.shrink_to_fit();
    Ok(charge.attach(body.into()))
}

/// Refuses a body that says it is over `limit`, and tells a client that waits to send its own.
/// Gives the length that it says.
pub(super) async fn invite(
    session: &mut Session,
    limit: usize,
) -> Result<Option<usize>, BodyError> {
    let declared = session
        .get_header(CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large(limit).into());
    }
    let knows_100 = session.req_header().version > Version::HTTP_10;
    if knows_100 && session.get_header(EXPECT).is_some() && !session.is_body_done() {
        Box::pin(write_continue(session)).await.map_err(|_| BodyError::ClientLeft)?;
    }
    Ok(declared)
}

/// The capacity for a body that must hold `needed` bytes. It stays near what has arrived, since only
/// that is in the budget. The steps end at `largest`.
fn room_for(needed: usize, largest: usize) -> usize {
    (needed + needed / 2).max(MOST_RESERVED_ON_TRUST).min(largest)
}

pub(super) fn too_large(limit: usize) -> Problem {
    let message = format!("the body is larger than the limit of {limit} bytes");
    Problem::new(413, "request_too_large", message)
}

async fn write_continue(session: &mut Session) -> pingora::Result<()> {
    // Writing a 100 switches keep-alive off.
    let keepalive = session.get_keepalive();
    session.write_continue_response().await?;
    session.set_keepalive(keepalive);
    Ok(())
}

fn unread(error: &pingora::Error) -> BodyError {
    match error.etype() {
        pingora::ErrorType::Custom("InvalidChunk") => {
            Problem::invalid("the body's chunked encoding is broken").into()
        }
        _ => BodyError::ClientLeft,
    }
}

impl<'a> BodyRoom<'a> {
    /// Batch work may wait for an hour, so it leaves half of the budget to the rest.
    pub(super) fn new(
        memory: &'a Arc<MemoryBudget>,
        settings: &'a Settings,
        priority: Priority,
    ) -> Self {
        let cap = settings.buffered_bytes_cap / if priority == Priority::Batch { 2 } else { 1 };
        Self { memory, cap, settings }
    }

    pub(super) fn size_limit(self) -> usize {
        match self.settings.body_size_cap_bytes {
            0 => self.cap,
            limit => limit.min(self.cap),
        }
    }

    /// Returns how long it had to wait.
    pub(super) async fn reserve(
        self,
        charge: &mut Charge,
        bytes: usize,
    ) -> Result<Duration, Problem> {
        self.wait_for(|| charge.grow(bytes, self.cap)).await
    }

    /// Room to write an edited or translated copy of a body of this size. Set the charge to the
    /// copy's size once it is written.
    pub(super) async fn for_copy(self, body: usize) -> Result<Charge, Problem> {
        let mut charge = None;
        if body >= SMALLEST_AWAITED_COPY {
            self.wait_for(|| {
                charge =
                    self.memory.charge_copy(largest_copy(body), self.settings.buffered_bytes_cap);
                charge.is_some()
            })
            .await?;
        }
        Ok(charge.unwrap_or_else(|| self.memory.empty_charge()))
    }

    async fn wait_for(self, mut has_room: impl FnMut() -> bool) -> Result<Duration, Problem> {
        if has_room() {
            return Ok(Duration::ZERO);
        }
        let (began, longest) = (Instant::now(), LONGEST_PAUSE.min(self.settings.client_timeout));
        if Box::pin(self.memory.waiters.until(longest, has_room)).await {
            return Ok(began.elapsed());
        }
        let message = "the gateway's memory for request bodies (buffered_bytes_cap) is full";
        Err(Problem::unavailable(message, Millis::seconds(1.0)))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::waiters::ended;

    const MB: usize = 1 << 20;

    fn budget() -> (Arc<MemoryBudget>, Settings) {
        (Arc::default(), Settings { buffered_bytes_cap: 8 * MB, ..Settings::default() })
    }

    #[tokio::test]
    async fn bodies_that_wait_get_memory_in_their_order_as_it_is_given_back_or_may_be_dropped() {
        let (memory, settings) = budget();
        let room = BodyRoom::new(&memory, &settings, Priority::Interactive);
        let [mut shrinks, ends, sent] = [(); 3].map(|()| {
            let mut charge = memory.empty_charge();
            assert!(charge.grow(2 * MB, room.cap));
            charge
        });
        let mut sent = memory.keep(sent.attach(vec![0; 2 * MB].into()));
        let mut charges = [(); 4].map(|()| memory.empty_charge());
        let mut waiting = charges.each_mut().map(|charge| {
            let mut wait = Box::pin(room.reserve(charge, 2 * MB));
            assert!((&mut wait).now_or_never().is_none());
            Some(wait)
        });
        drop(ends);
        assert_eq!(ended(&mut waiting), [0]);
        shrinks.set(0, room.cap);
        assert_eq!(ended(&mut waiting), [1]);
        sent.allow_dropping();
        assert_eq!(ended(&mut waiting), [2]);
    }

    #[tokio::test]
    async fn a_copy_beyond_the_room_is_let_in_when_the_one_before_it_ends() {
        let (memory, settings) = budget();
        let (room, mut bodies) =
            (BodyRoom::new(&memory, &settings, Priority::Interactive), memory.empty_charge());
        bodies.set(8 * MB, room.cap);
        let first = room.for_copy(MB).await.unwrap();
        let mut waiting = [Some(Box::pin(room.for_copy(MB)))];
        assert!(ended(&mut waiting).is_empty());
        drop(first);
        assert_eq!(ended(&mut waiting), [0]);
    }

    #[tokio::test]
    async fn a_pause_for_memory_ends_in_503() {
        let (memory, settings) = budget();
        let settings = Settings { client_timeout: Duration::from_millis(5), ..settings };
        let (room, mut bodies) =
            (BodyRoom::new(&memory, &settings, Priority::Interactive), memory.empty_charge());
        bodies.set(8 * MB, room.cap);
        assert_eq!(room.reserve(&mut memory.empty_charge(), 1).await.unwrap_err().status, 503);
    }

    #[test]
    fn a_buffer_is_never_much_larger_than_what_has_arrived() {
        for declared in [1, 100_000, 1 << 20, (1 << 20) + 1, 59 << 20, 1 << 30] {
            let mut room = 0;
            while room < declared {
                let needed = room + 1;
                room = room_for(needed, declared);
                assert!((needed..=MOST_RESERVED_ON_TRUST.max(needed * 3 / 2)).contains(&room));
            }
            assert_eq!(room, declared);
        }
    }
}
