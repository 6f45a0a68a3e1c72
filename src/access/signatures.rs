//! Has the library for tokens check signatures with ring, as TLS does.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::signature::{Error, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature as ring_has;

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::UnsupportedAlgorithm.into()),
    verifier_factory: |algorithm, key| Ok(Box::new(Check(*algorithm, key.clone()))),
    key_utils: KeyUtils::new_unimplemented(),
};

/// A program that embeds dio may have installed its own, which does as well.
pub(super) fn install() {
    let _ = PROVIDER.install_default();
}

struct Check(Algorithm, DecodingKey);

impl JwtVerifier for Check {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl Verifier<Vec<u8>> for Check {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), Error> {
        let checked = match self.1.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                let padding = match self.0 {
                    Algorithm::RS256 => &ring_has::RSA_PKCS1_2048_8192_SHA256,
                    Algorithm::RS384 => &ring_has::RSA_PKCS1_2048_8192_SHA384,
                    Algorithm::RS512 => &ring_has::RSA_PKCS1_2048_8192_SHA512,
                    Algorithm::PS256 => &ring_has::RSA_PSS_2048_8192_SHA256,
                    Algorithm::PS384 => &ring_has::RSA_PSS_2048_8192_SHA384,
                    Algorithm::PS512 => &ring_has::RSA_PSS_2048_8192_SHA512,
                    _ => return Err(Error::new()),
                };
                // Some issuers write the modulus with a sign byte.
                let (n, e) = (n.strip_prefix(&[0]).unwrap_or(n), e.as_slice());
                ring_has::RsaPublicKeyComponents { n, e }.verify(padding, message, signature)
            }
            DecodingKeyKind::SecretOrDer(key) => {
                let curve: &dyn ring_has::VerificationAlgorithm = match self.0 {
                    Algorithm::ES256 => &ring_has::ECDSA_P256_SHA256_FIXED,
                    Algorithm::ES384 => &ring_has::ECDSA_P384_SHA384_FIXED,
                    Algorithm::EdDSA => &ring_has::ED25519,
                    _ => return Err(Error::new()),
                };
                ring_has::UnparsedPublicKey::new(curve, key).verify(message, signature)
            }
        };
        checked.map_err(|_| Error::new())
    }
}
