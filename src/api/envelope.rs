//! Tells a client of errors and limits in the shape of the API that it called.

use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;

use super::allowance::{Allowance, QuotaHeaders};
use super::problem::Problem;

/// The shape in which a client expects errors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(super) write: fn(&Problem) -> Value,
    /// Whether an engine's error already has this shape.
    pub(super) fits: fn(&Value) -> bool,
    pub(super) quota_headers: QuotaHeaders,
}

impl Envelope {
    /// Whether the client can read this error of an engine as it is.
    pub(crate) fn fits(self, error: &[u8]) -> bool {
        (self.fits)(&serde_json::from_slice(error).unwrap_or_default())
    }
}

impl Problem {
    pub(crate) fn response(&self, envelope: Envelope) -> Response<Bytes> {
        let mut response = Response::new(Bytes::from((envelope.write)(self).to_string()));
        *response.status_mut() =
            StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(seconds) = self.retry_after {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if self.is_hopeless {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.status == 401 {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl Allowance {
    pub(crate) fn headers(self, envelope: Envelope, now: SystemTime) -> Vec<(String, String)> {
        let quotas = [("requests", self.requests), ("tokens", self.tokens)].into_iter();
        let headers = |(of, quota)| Some((envelope.quota_headers)(of, Option::clone(&quota)?, now));
        quotas.filter_map(headers).flatten().collect()
    }
}
