//! Certificates, their keys and authorities, from PEM files.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::text;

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

/// A site's chain and key. It is no part of what settings mean, which name the files.
#[derive(Clone, Default)]
pub(crate) struct Certificate(pub(crate) Option<Arc<CertifiedKey>>);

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
