//! How a backend spelled its reply's header, which the client gets as it was.
//!
//! Pingora keeps a second map for the case of the names. That makes each edit several times dearer,
//! and stays in memory for as long as the stream. Most engines spell nothing that needs it.

use http::response::Parts;
use pingora::Result;
use pingora::http::ResponseHeader;

/// Without the second map, Pingora writes these names so, and nearly all others in lower case.
const CAPITALISED: [&[u8]; 7] = [
    b"Cache-Control",
    b"Connection",
    b"Content-Length",
    b"Content-Type",
    b"Date",
    b"Server",
    b"Transfer-Encoding",
];

/// What `Parts` does not hold.
#[derive(Default)]
pub(super) struct HeadSpelling {
    names: Vec<String>,
    reason: Option<String>,
}

impl HeadSpelling {
    pub(super) fn split(header: ResponseHeader) -> (Parts, Self) {
        let is_unusual =
            |name: &&[u8]| name.iter().any(u8::is_ascii_uppercase) && !CAPITALISED.contains(name);
        let names = header.case_header_iter().map(|(name, _)| name.as_slice()).filter(is_unusual);
        let names = names.map(|name| String::from_utf8_lossy(name).into()).collect();
        let reason = header.get_reason_phrase();
        let reason = reason.filter(|_| reason != header.status.canonical_reason()).map(Into::into);
        (header.into(), Self { names, reason })
    }

    pub(super) fn join(self, parts: Parts) -> Result<ResponseHeader> {
        let mut header = if self.names.is_empty() { parts.into() } else { self.respell(&parts)? };
        header.set_reason_phrase(self.reason.as_deref())?;
        Ok(header)
    }

    fn respell(&self, parts: &Parts) -> Result<ResponseHeader> {
        let mut header = ResponseHeader::build(parts.status, Some(parts.headers.len()))?;
        header.set_version(parts.version);
        for (name, value) in &parts.headers {
            match self.names.iter().find(|it| it.eq_ignore_ascii_case(name.as_str())) {
                Some(spelled) => header.append_header(spelled.clone(), value)?,
                None => header.append_header(name, value)?,
            };
        }
        Ok(header)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_the_reason_come_back_as_they_were() {
        let usual = CAPITALISED.map(|name| str::from_utf8(name).unwrap());
        for (extra, reason) in [("x-plain", "OK"), ("x-plain", "Fine"), ("X-MiXed", "OK")] {
            let mut header = ResponseHeader::build(200, None).unwrap();
            header.set_reason_phrase(Some(reason)).unwrap();
            for name in usual.into_iter().chain([extra, extra]) {
                header.append_header(name, "1").unwrap();
            }
            let (mut sent, mut passed) = (Vec::new(), Vec::new());
            header.header_to_h1_wire(&mut sent);
            let (parts, spelling) = HeadSpelling::split(header);
            let header = spelling.join(parts).unwrap();
            header.header_to_h1_wire(&mut passed);
            assert_eq!((passed, header.get_reason_phrase()), (sent, Some(reason)));
        }
    }
}
