//! An error that the catalog answers with.

use bytes::Bytes;
use http::{Response, StatusCode};
use serde_json::json;

use crate::wire::Envelope;

pub(super) struct Problem(StatusCode, &'static str, String);

impl Problem {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self(status, code, message.into())
    }

    pub(super) fn response(self, envelope: Envelope) -> Response<Bytes> {
        let mut response = super::json_response(&match envelope {
            Envelope::Ollama => json!({"error": self.2}),
            _ => json!({"error": {"message": self.2, "code": self.1}}),
        });
        *response.status_mut() = self.0;
        response
    }
}
