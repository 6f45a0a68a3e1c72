//! Each site's side of a TLS handshake. A reload swaps them for new connections.

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use pingora::listeners::tls::{Acceptor, TlsSettings};
use pingora::protocols::Peek;
use pingora::protocols::l4::stream::Stream;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};

use crate::config::{Entrance, Settings, Site, Sites, VerifyClient, crypto, host_name};
use crate::proxy::HandshakeKeeper;

const RECORD_HEADER: usize = 5;
/// rustls takes no larger hello.
const LARGEST_HELLO: usize = 64 << 10;

pub(in crate::server) struct Tls(ArcSwap<Acceptors>);

pub(in crate::server) struct Acceptors {
    sites: Arc<Sites>,
    /// For each site that has a certificate or borrows one.
    by_site: Vec<Option<Arc<Acceptor>>>,
}

impl Acceptors {
    pub(in crate::server) fn of(settings: &Settings) -> io::Result<Self> {
        let sites = &settings.sites;
        let acceptor = |site: &Arc<Site>| {
            let default = |at: Option<usize>| sites.all().get(at?)?.certificate.pair.clone();
            let borrowed = || {
                settings
                    .listeners_of(site)
                    .iter()
                    .find_map(|it| default(sites.find(&it.entrance(), None)))
            };
            let pair = site.certificate.pair.clone().or_else(borrowed).filter(|_| !site.tls_reject);
            pair.map(|pair| acceptor(pair, site.verify_client.get())).transpose()
        };
        Ok(Self {
            sites: sites.clone(),
            by_site: sites.all().iter().map(acceptor).collect::<Result<_, _>>()?,
        })
    }
}

impl Tls {
    pub(in crate::server) fn new(settings: &Settings) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(ArcSwap::from_pointee(Acceptors::of(settings)?))))
    }

    /// Settings with no certificate leave the old ones, since a TLS listener stays one until the
    /// next upgrade.
    pub(in crate::server) fn replace(&self, acceptors: Acceptors) {
        if acceptors.by_site.iter().any(Option::is_some) {
            self.0.store(acceptors.into());
        }
    }

    /// That of the site whose name the client's hello asks for.
    pub(in crate::server) async fn acceptor(
        &self,
        stream: &mut Stream,
        entrance: &Entrance<'_>,
    ) -> Option<Arc<Acceptor>> {
        let has_several = self.0.load().sites.only().is_none();
        let name = if has_several { server_name(stream).await } else { None };
        let all = self.0.load();
        all.by_site
            .get(all.sites.find(entrance, name.as_deref().map(host_name).as_deref())?)?
            .clone()
    }
}

fn acceptor(
    pair: Arc<CertifiedKey>,
    rule: Option<&Arc<VerifyClient>>,
) -> io::Result<Arc<Acceptor>> {
    let mut settings =
        TlsSettings::with_callbacks(Box::new(HandshakeKeeper)).map_err(io::Error::other)?;
    settings.set_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
    if let Some(rule) = rule {
        let algorithms = crypto().signature_verification_algorithms;
        settings.set_client_cert_verifier(Arc::new(KeyHolder { rule: rule.clone(), algorithms }));
    }
    settings.enable_h2();
    Ok(Arc::new(settings.build()))
}

/// Reads the hello and puts it back. rustls asks for a client's certificate before it knows the
/// name, so it would ask on every site, and browsers would ask their users.
async fn server_name(stream: &mut Stream) -> Option<String> {
    let (mut reader, mut start) = (rustls::server::Acceptor::default(), Vec::new());
    while start.len() < LARGEST_HELLO {
        let at = start.len();
        start.resize(at + RECORD_HEADER, 0);
        stream.try_peek(&mut start).await.ok()?;
        let [22, _, _, high, low] = start[at..] else { return None };
        start.resize(start.len() + usize::from(u16::from_be_bytes([high, low])), 0);
        stream.try_peek(&mut start).await.ok()?;
        let mut record = &start[at..];
        while !record.is_empty() {
            reader.read_tls(&mut record).ok()?;
            if let Some(accepted) = reader.accept().ok()? {
                return accepted.client_hello().server_name().map(Into::into);
            }
        }
    }
    None
}

/// Checks only that the client holds its certificate's key. Each request's site judges the rest.
#[derive(Debug)]
struct KeyHolder {
    rule: Arc<VerifyClient>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl KeyHolder {
    /// By the bare key, since rustls reads no certificate of version 1. Before TLS 1.3 a scheme
    /// stands for several algorithms, and from then on for its first.
    fn check(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
        most: usize,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate)
            .map_err(|_| CertificateError::BadEncoding)?;
        let key = &parsed.public_key().subject_public_key.data;
        let of_scheme =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, all)| all.iter().take(most));
        match algorithms.any(|it| it.verify_signature(key, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }
}

impl ClientCertVerifier for KeyHolder {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.rule.authority_names()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check(message, certificate, signed, usize::MAX)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check(message, certificate, signed, 1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
