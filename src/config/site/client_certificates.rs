//! `verify_client`: the authorities that clients' certificates must come from.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{DistinguishedName, RootCertStore};
use serde_json::Value as Json;
use x509_parser::certificate::X509Certificate;
use x509_parser::parse_x509_certificate;
use x509_parser::time::ASN1Time;
use x509_parser::x509::X509Version;

use crate::config::mapping::{Fields, shown};
use crate::config::node::Node;
use crate::config::reader::Reader;
use crate::config::value::Value;

#[derive(Clone)]
pub(crate) struct VerifyClient {
    ca: PathBuf,
    crl: Option<PathBuf>,
    /// A client may also come without one.
    pub(crate) optional: bool,
    /// The most certificates between a client's and an authority's.
    depth: usize,
    authorities: Vec<CertificateDer<'static>>,
    revocations: Vec<CertificateRevocationListDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl VerifyClient {
    /// What tells a client which of its certificates to show.
    pub(crate) fn authority_names(&self) -> &[DistinguishedName] {
        self.verifier.root_hint_subjects()
    }

    /// `chain` begins with the client's own. The error is for the log.
    pub(crate) fn check(&self, chain: &[CertificateDer<'_>], now: UnixTime) -> Result<(), String> {
        let (own, rest) = chain.split_first().ok_or("there is none")?;
        let (_, parsed) = parse_x509_certificate(own).map_err(|_| "it cannot be read")?;
        if rest.iter().filter(|it| !self.authorities.iter().any(|known| known == *it)).count()
            > self.depth
        {
            return Err("its chain is too long".into());
        }
        match parsed.version() {
            X509Version::V1 => self.check_first_version(&parsed, now).map_err(Into::into),
            _ => self
                .verifier
                .verify_client_cert(own, rest, now)
                .map(drop)
                .map_err(|it| it.to_string()),
        }
    }

    /// rustls reads no certificate of version 1, which `openssl x509 -req` makes before OpenSSL 3.2.
    /// One has no extensions to judge, and is taken only straight from an authority.
    fn check_first_version(
        &self,
        own: &X509Certificate<'_>,
        now: UnixTime,
    ) -> Result<(), &'static str> {
        let now = ASN1Time::from_timestamp(now.as_secs().cast_signed())
            .map_err(|_| "the clock is wrong")?;
        let algorithms = crate::config::crypto().signature_verification_algorithms.all;
        let has_signed = |(_, authority): (_, X509Certificate<'_>)| {
            let (key, signed) =
                (&authority.public_key().subject_public_key.data, own.tbs_certificate.as_ref());
            authority.subject() == own.issuer()
                && algorithms
                    .iter()
                    .any(|it| it.verify_signature(key, signed, &own.signature_value.data).is_ok())
        };
        let revokes = |list: &CertificateRevocationListDer<'_>| {
            x509_parser::parse_x509_crl(list).map_or(true, |(_, list)| {
                list.issuer() == own.issuer()
                    && list.iter_revoked_certificates().any(|it| *it.serial() == own.serial)
            })
        };
        if !self.authorities.iter().flat_map(|it| parse_x509_certificate(it)).any(has_signed) {
            Err("no authority has signed it")
        } else if !own.validity().is_valid_at(now) {
            Err("it has expired, or is not valid yet")
        } else if self.revocations.iter().any(revokes) {
            Err("it is revoked")
        } else {
            Ok(())
        }
    }
}

fn read_all<T: PemObject>(
    node: &Node,
    what: &str,
    reader: &mut Reader,
) -> Option<(PathBuf, Vec<T>)> {
    let path = PathBuf::read(node, reader)?;
    let text = reader.read_file(&path, &node.origin)?;
    let all = T::pem_slice_iter(text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|it| !it.is_empty());
    let all = reader
        .accept(&node.origin, all.ok_or(format!("{} holds no PEM {what}", path.display())))?;
    Some((path, all))
}

impl Value for VerifyClient {
    const HINT: &'static str = "FILE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (ca, fields) = Fields::led_by("ca", node, &["optional", "crl", "depth"], reader)?;
        let (ca, authorities) = read_all::<CertificateDer<'_>>(ca, "certificate", reader)?;
        let (crl, revocations) = match fields.node("crl") {
            Some(crl) => {
                read_all(crl, "revocation list", reader).map(|(path, all)| (Some(path), all))?
            }
            None => (None, Vec::new()),
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let builder = WebPkiClientVerifier::builder_with_provider(
            roots.into(),
            crate::config::crypto().into(),
        );
        let verifier =
            reader.accept(&node.origin, builder.with_crls(revocations.clone()).build())?;
        let (optional, depth) = (
            fields.read("optional", reader).unwrap_or(false),
            fields.read("depth", reader).unwrap_or(1),
        );
        Some(Self { ca, crl, optional, depth, authorities, revocations, verifier })
    }

    fn show(&self) -> Json {
        shown([
            ("ca", Some(self.ca.show())),
            ("optional", self.optional.then_some(true.into())),
            ("crl", self.crl.as_ref().map(Value::show)),
            ("depth", (self.depth != 1).then(|| self.depth.into())),
        ])
    }
}

impl PartialEq for VerifyClient {
    fn eq(&self, other: &Self) -> bool {
        self.show() == other.show()
    }
}

impl fmt::Debug for VerifyClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show().fmt(f)
    }
}
