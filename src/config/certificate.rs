//! Certificates, their keys and authorities, from PEM files.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::time::ASN1Time;

use super::text;

/// The parser's own errors are left out, since they can quote a line of the key.
#[derive(Debug, thiserror::Error)]
pub(super) enum BadPair {
    #[error("`tls_cert` holds no PEM certificate")]
    NoCertificate,
    #[error("`tls_key` holds no unencrypted PEM key")]
    NoKey,
    #[error("`tls_cert` and `tls_key` are not a usable pair: {}", plain_tls_error(&.0.to_string()))]
    Mismatch(rustls::Error),
}

pub(super) fn parse_pair(chain: &str, key: &str) -> Result<CertifiedKey, BadPair> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(BadPair::NoCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| BadPair::NoKey)?;
    CertifiedKey::from_der(chain, key, &super::crypto()).map_err(BadPair::Mismatch)
}

pub(super) fn check_authorities(pem: &str) -> Result<(), &'static str> {
    let first = CertificateDer::from_pem_slice(pem.as_bytes());
    first.map(drop).map_err(|_| "`tls_ca` holds no PEM certificate")
}

/// rustls gives some causes only by their name in its source.
pub(crate) fn plain_tls_error(text: &str) -> &str {
    const CAUSES: [(&str, &str); 4] = [
        ("UnsupportedCertVersion", "the certificate is X.509 v1; make one with a subjectAltName"),
        ("CaUsedAsEndEntity", "the certificate is an authority's; make one with CA:FALSE"),
        ("UnknownIssuer", "the certificate is from an authority that is not trusted"),
        ("InvalidContentType", "it does not speak TLS; try http://"),
    ];
    CAUSES.iter().find(|(name, _)| text.contains(name)).map_or(text, |(_, words)| words)
}

/// The error names the file.
pub(crate) fn read_pem(path: &Path) -> io::Result<String> {
    text::read(path)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display())))
}

/// A site's chain and key. It is no part of what settings mean, which name the files.
#[derive(Clone, Default)]
pub(crate) struct Certificate {
    pub(crate) pair: Option<Arc<CertifiedKey>>,
    /// When the first of the chain is valid, in Unix time.
    pub(crate) valid_ms: Option<Range<u64>>,
}

impl Certificate {
    pub(super) fn of(pair: CertifiedKey) -> Self {
        let first = pair.cert.first().and_then(|it| x509_parser::parse_x509_certificate(it).ok());
        let ms = |time: ASN1Time| u64::try_from(time.timestamp()).unwrap_or(0) * 1000;
        let valid_ms =
            first.map(|(_, it)| ms(it.validity().not_before)..ms(it.validity().not_after));
        Self { pair: Some(Arc::new(pair)), valid_ms }
    }
}

impl PartialEq for Certificate {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificate")
    }
}
