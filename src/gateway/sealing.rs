//! A backend's key as it is stored: AES-256-GCM, under a key derived from a secret of the config.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

use crate::config::{Secret, Settings, crypto};

const SALT_LEN: usize = 16;

/// `None` with no secret. It opens only for the same `address`, so that whoever can write to the
/// store cannot have it sent elsewhere.
pub(super) fn seal(key: &str, address: &str, settings: &Settings) -> Option<String> {
    let (mut salt, mut sealed) = ([0; SALT_LEN], Vec::from(key));
    crypto().secure_random.fill(&mut salt).ok()?;
    let (cipher, nonce) = cipher(secrets(settings).next()?, &salt)?;
    cipher.seal_in_place_append_tag(nonce, Aad::from(address), &mut sealed).ok()?;
    Some(BASE64_STANDARD.encode([&salt[..], &sealed].concat()))
}

pub(super) fn open(sealed: &str, address: &str, settings: &Settings) -> Option<Secret> {
    let bytes = BASE64_STANDARD.decode(sealed).ok()?;
    let (salt, sealed) = bytes.split_at_checked(SALT_LEN)?;
    secrets(settings).find_map(|secret| {
        let ((cipher, nonce), mut text) = (cipher(secret, salt)?, sealed.to_vec());
        Some(Secret::new(
            str::from_utf8(cipher.open_in_place(nonce, Aad::from(address), &mut text).ok()?)
                .ok()?,
        ))
    })
}

fn secrets(settings: &Settings) -> impl Iterator<Item = &Secret> {
    settings.storage_key.iter().chain(&settings.admin_key)
}

/// Each salt gives a key that is used once, so the nonce need not vary.
fn cipher(secret: &Secret, salt: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let material = Salt::new(HKDF_SHA256, salt).extract(secret.expose().as_bytes());
    let key = UnboundKey::from(material.expand(&[b"dio backend key"], &AES_256_GCM).ok()?);
    Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN])))
}

#[test]
fn a_key_opens_only_with_its_secret_and_for_its_address() {
    let with = |admin: &str, storage: Option<&str>| Settings {
        admin_key: Some(Secret::new(admin)),
        storage_key: storage.map(Secret::new),
        ..Settings::default()
    };
    let sealed = seal("sk-1", "https://a", &with("one", None)).unwrap();
    let opens = |address, settings| open(&sealed, address, &settings) == Some(Secret::new("sk-1"));
    assert!(
        opens("https://a", with("one", Some("new")))
            && opens("https://a", with("two", Some("one")))
    );
    assert!(!opens("https://b", with("one", None)) && !opens("https://a", with("two", None)));
    assert_eq!(seal("sk-1", "https://a", &Settings::default()), None);
}
