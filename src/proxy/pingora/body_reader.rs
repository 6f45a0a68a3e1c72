//! Reads a request's body from the socket straight into the buffer that keeps it.
//!
//! Pingora reads each part into a buffer of 64 KiB, copies it out, and keeps that buffer until the
//! reply ends. It decides how long the body is only when it is first asked about it. So a body of
//! known length is read behind its back, and it is then asked while the header says zero.

use std::future::poll_fn;

use bytes::BufMut;
use http::HeaderValue;
use http::header::{CONTENT_LENGTH, EXPECT};
use pingora::{Error, ErrorType, OrErr, Result};
use pingora_proxy::Session;

use super::client_stream::ClientStream;

pub(crate) struct BodyReader<'a> {
    session: &'a mut Session,
    /// The bytes that are still to be read directly. `None` if the session reads the body.
    left: Option<usize>,
}

impl<'a> BodyReader<'a> {
    /// The most that one read adds. A long prompt takes one or two.
    pub(crate) const LARGEST_READ: usize = 128 << 10;

    /// `length` is the header's `Content-Length`. Unless the request has `Expect`, the session must
    /// not have been asked about its body yet.
    pub(crate) fn new(session: &'a mut Session, length: Option<usize>) -> Self {
        let is_direct = client_stream(session).is_some_and(ClientStream::is_at_body)
            && session.get_header(EXPECT).is_none();
        Self { left: length.filter(|&length| is_direct && length > 0), session }
    }

    /// Appends the next part to `body`. Returns false once there is no more.
    pub(crate) async fn read_into(&mut self, body: &mut Vec<u8>) -> Result<bool> {
        let Some((left, stream)) = self.left.zip(client_stream(self.session)) else {
            let Some(part) = self.session.read_request_body().await? else { return Ok(false) };
            body.extend_from_slice(&part);
            return Ok(!self.session.is_body_done());
        };
        let mut room = body.limit(left.min(Self::LARGEST_READ));
        let read = poll_fn(|context| stream.poll_read_into(context, &mut room)).await;
        match read.or_err(ErrorType::ReadError, "reading the body")? {
            0 => Err(Error::new(ErrorType::ConnectionClosed)),
            size if size == left => self.finish().map(|()| false),
            size => {
                self.left = Some(left - size);
                Ok(true)
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        let length = self.session.get_header(CONTENT_LENGTH).cloned();
        self.set_length(Some(HeaderValue::from_static("0")))?;
        let is_done = self.session.is_body_done();
        self.set_length(length)?;
        if !is_done {
            return Error::e_explain(ErrorType::InternalError, "the session expects a body");
        }
        self.left = None;
        Ok(())
    }

    fn set_length(&mut self, length: Option<HeaderValue>) -> Result<()> {
        let header = self.session.req_header_mut();
        length.map_or(Ok(()), |length| header.insert_header(CONTENT_LENGTH, length))
    }
}

impl Drop for BodyReader<'_> {
    /// After a part of a body, the session cannot know where the next request begins.
    fn drop(&mut self) {
        if self.left.is_some() {
            self.session.set_keepalive(None);
        }
    }
}

fn client_stream(session: &Session) -> Option<&ClientStream> {
    ClientStream::of(session.stream()?)
}
