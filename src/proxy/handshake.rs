//! What a TLS handshake leaves for the requests on its connection: a client's certificate.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pingora::listeners::TlsAccept;
use pingora::protocols::tls::TlsRef;
use pingora_proxy::Session;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::objects::{oid_registry, oid2abbrev};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use crate::api::Problem;
use crate::config::{ClientCertificate, VerifyClient};

/// A connection can outlive its certificate.
const JUDGED_FOR: Duration = Duration::from_secs(60);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Keeps each handshake with its connection.
pub(crate) struct HandshakeKeeper;

/// The client has only shown that it holds the chain's key. Each request's own site judges the
/// chain, since one connection can carry requests for several, and outlive a reload.
struct Handshake {
    server_name: Option<String>,
    chain: Vec<CertificateDer<'static>>,
    last: Mutex<Option<JudgedChain>>,
}

/// A chain that a rule has accepted.
struct JudgedChain {
    by: Weak<VerifyClient>,
    at: Instant,
    certificate: Arc<ClientCertificate>,
}

#[async_trait]
impl TlsAccept for HandshakeKeeper {
    async fn handshake_complete_callback(
        &self,
        tls: &TlsRef,
    ) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(Arc::new(Handshake {
            server_name: tls.server_name().map(Into::into),
            chain: tls.peer_cert_chain_der().unwrap_or_default().into(),
            last: Mutex::default(),
        }))
    }
}

/// The statuses are nginx's. `None` where the client has shown no certificate.
pub(super) fn certificate(
    session: &Session,
    host: &str,
    rule: &Arc<VerifyClient>,
) -> Result<Option<Arc<ClientCertificate>>, Problem> {
    let tls = session.digest().and_then(|digest| digest.ssl_digest.as_ref());
    let Some(Handshake { server_name, chain, last }) = tls.and_then(|it| it.extension.get()) else {
        return Ok(None);
    };
    if server_name.as_ref().is_some_and(|name| !name.eq_ignore_ascii_case(host)) {
        return Err(Problem::new(
            421,
            "misdirected_request",
            "this host needs a connection of its own",
        ));
    }
    let Some(own) = chain.first() else {
        return if rule.optional { Ok(None) } else { Err(no_certificate()) };
    };
    let mut last = last.lock();
    if let Some(JudgedChain { by, at, certificate }) = &*last
        && by.as_ptr() == Arc::as_ptr(rule)
        && at.elapsed() < JUDGED_FOR
    {
        return Ok(Some(certificate.clone()));
    }
    let described = rule
        .check(chain, UnixTime::now())
        .and_then(|()| describe(own).ok_or_else(|| "it cannot be read".into()));
    let refused = |why| {
        Problem::new(400, "bad_certificate", format!("the client's certificate is refused: {why}"))
    };
    let certificate = Arc::new(described.map_err(refused)?);
    *last = Some(JudgedChain {
        by: Arc::downgrade(rule),
        at: Instant::now(),
        certificate: certificate.clone(),
    });
    Ok(Some(certificate))
}

pub(super) fn no_certificate() -> Problem {
    Problem::new(400, "no_certificate", "this site needs a client's certificate")
}

fn describe(der: &CertificateDer<'_>) -> Option<ClientCertificate> {
    let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
    let encoded = BASE64_STANDARD.encode(der);
    let lines = Vec::from_iter(encoded.as_bytes().chunks(64).map(String::from_utf8_lossy));
    let pem =
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"));
    Some(ClientCertificate {
        subject: distinguished(parsed.subject()),
        issuer: distinguished(parsed.issuer()),
        serial: hex::encode_upper(parsed.serial.to_bytes_be()),
        fingerprint: hex::encode(digest(&SHA1, der)),
        escaped_pem: utf8_percent_encode(&pem, ESCAPED).to_string(),
    })
}

/// As RFC 2253 and OpenSSL write a name. Rules compare it, so no value may pass for two.
fn distinguished(name: &X509Name<'_>) -> String {
    let escaped = |&byte: &u8| match byte {
        b',' | b'+' | b'"' | b'\\' | b'<' | b'>' | b';' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:02X}"),
    };
    let attribute = |it: &AttributeTypeAndValue<'_>| {
        let kind = oid2abbrev(it.attr_type(), oid_registry())
            .map_or_else(|_| it.attr_type().to_id_string(), Into::into);
        let kind = if kind == "Email" { "emailAddress" } else { &kind };
        format!("{kind}={}", String::from_iter(it.as_slice().iter().map(escaped)))
    };
    let mut parts = Vec::from_iter(
        name.iter().map(|part| Vec::from_iter(part.iter().map(attribute)).join("+")),
    );
    parts.reverse();
    parts.join(",")
}
