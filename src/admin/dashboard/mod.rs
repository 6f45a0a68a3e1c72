//! The live page. Its policy lets it run its own script and ask its own origin, and nothing else.

use bytes::Bytes;
use http::header::CONTENT_SECURITY_POLICY;
use http::{HeaderValue, Response, StatusCode};

pub(super) fn page() -> Response<Bytes> {
    let nonce = format!("{:032x}", fastrand::u128(..));
    let html = include_str!("page.html")
        .replace("NONCE", &nonce)
        .replace("STYLE", include_str!("page.css"))
        .replace("SCRIPT", include_str!("page.js"));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    );
    let mut response = super::respond(StatusCode::OK, "text/html; charset=utf-8", html);
    response
        .headers_mut()
        .extend(HeaderValue::try_from(policy).map(|p| (CONTENT_SECURITY_POLICY, p)));
    response
}
