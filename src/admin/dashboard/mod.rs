//! The live page. Its policy lets it run its own script and ask its own origin, and nothing else.

use bytes::Bytes;
use http::header::CONTENT_SECURITY_POLICY;
use http::{HeaderValue, Response, StatusCode};

pub(crate) const STYLE: &str = include_str!("page.css");
pub(crate) const CHART_MODULES: [&str; 2] = [include_str!("dom.js"), include_str!("chart.js")];
/// Each comes after those that it imports.
const PAGE_MODULES: [&str; 6] = [
    include_str!("devices.js"),
    include_str!("history.js"),
    include_str!("requests.js"),
    include_str!("fleet.js"),
    include_str!("still.js"),
    include_str!("page.js"),
];

/// Makes one script of several modules, whose top-level names must differ.
pub(crate) fn joined<'a>(modules: impl IntoIterator<Item = &'a str>) -> String {
    let lines = modules.into_iter().flat_map(|module| module.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("import ")).collect()
}

pub(super) fn page(status: StatusCode) -> Response<Bytes> {
    let nonce = format!("{:032x}", fastrand::u128(..));
    let html = include_str!("page.html")
        .replace("NONCE", &nonce)
        .replace("STYLE", STYLE)
        .replace("SCRIPT", &joined(CHART_MODULES.into_iter().chain(PAGE_MODULES)));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    );
    let mut response = super::respond(status, "text/html; charset=utf-8", html);
    response
        .headers_mut()
        .extend(HeaderValue::try_from(policy).map(|p| (CONTENT_SECURITY_POLICY, p)));
    response
}
