//! Holds a reply's header back until its first token, and keeps track of what really went out.
//!
//! vLLM and TGI answer 200 before they begin. Were that passed on, a retry could change neither the
//! status nor `X-DIO-Backend`. Pingora writes every header as it comes, so the held one is disguised
//! as a 1xx, which it can be told to skip, and the real one is written from the body filter.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::FutureExt;
use pingora::http::ResponseHeader;
use pingora::{Error, ErrorType, Result};
use pingora_proxy::Session;

/// Returns the real header, and leaves one in its place that Pingora will not write.
pub(super) fn hold(session: &mut Session, response: &mut ResponseHeader) -> Result<ResponseHeader> {
    session.set_ignore_info_resp(true);
    Ok(std::mem::replace(response, ResponseHeader::build_no_case(102, Some(0))?))
}

/// The body filter cannot wait. It need not: nothing else has been written for this request, so the
/// socket's buffer has room.
pub(super) fn release(session: &mut Session, header: ResponseHeader) -> Result<()> {
    let writing = session.downstream_session.write_response_header(Box::new(header));
    let written = tokio::task::unconstrained(writing).now_or_never();
    written
        .unwrap_or_else(|| Err(Error::new(ErrorType::WriteTimedout)))
        .map_err(|error| error.into_down())
}

pub(super) fn is_released(session: &Session) -> bool {
    session
        .response_written()
        .is_some_and(|header| header.status == 101 || !header.status.is_informational())
}

/// When an attempt fails, Pingora drops the chunks that it has filtered and not yet written. They
/// are kept here until it has counted them as sent.
#[derive(Default)]
pub(super) struct Outbox {
    unconfirmed: VecDeque<Bytes>,
    confirmed: usize,
    owed: Vec<u8>,
}

impl Outbox {
    /// Puts what an earlier attempt left unsent before `bytes`.
    pub(super) fn send(&mut self, session: &Session, bytes: Vec<u8>) -> Option<Bytes> {
        self.confirm(session);
        let bytes = Bytes::from(if self.owed.is_empty() {
            bytes
        } else {
            [std::mem::take(&mut self.owed), bytes].concat()
        });
        if bytes.is_empty() {
            return None;
        }
        self.unconfirmed.push_back(bytes.clone());
        Some(bytes)
    }

    /// An attempt is over: what is unconfirmed now was dropped.
    pub(super) fn recover(&mut self, session: &Session) {
        self.confirm(session);
        self.owed.extend(self.unconfirmed.drain(..).flatten());
    }

    fn confirm(&mut self, session: &Session) {
        while let Some(next) = self.unconfirmed.front()
            && self.confirmed + next.len() <= session.body_bytes_sent()
        {
            self.confirmed += next.len();
            self.unconfirmed.pop_front();
        }
    }
}
