//! Certificates, their keys and authorities, from PEM files.

use std::io;
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::{Settings, text};

/// The parser's own errors are left out, since they can quote a line of the key.
#[derive(Debug, thiserror::Error)]
pub(super) enum BadPair {
    #[error("`tls_cert` holds no PEM certificate")]
    NoCertificate,
    #[error("`tls_key` holds no unencrypted PEM key")]
    NoKey,
    #[error("`tls_cert` and `tls_key` are not a usable pair: {0}")]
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

/// The error names the file.
pub(crate) fn read_pem(path: &Path) -> io::Result<String> {
    text::read(path)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display())))
}

/// Loading has checked the pair, so this fails only if a file has changed since.
pub(crate) fn read_certificate(settings: &Settings) -> io::Result<Option<CertifiedKey>> {
    let (Some(chain), Some(key)) = (&settings.tls_cert, &settings.tls_key) else { return Ok(None) };
    parse_pair(&read_pem(chain)?, &read_pem(key)?).map(Some).map_err(io::Error::other)
}
