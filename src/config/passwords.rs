//! A file of users and their passwords' hashes, as `htpasswd` and `openssl passwd` write it.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use subtle::ConstantTimeEq;

/// The time that SHA-crypt takes grows with the square of a password's length.
const LONGEST_PASSWORD: usize = 512;

#[derive(Default)]
pub(crate) struct Passwords(HashMap<String, PasswordHash>);

#[derive(Clone)]
pub(crate) struct PasswordHash(String);

impl Passwords {
    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        Ok(Self::parse(&super::text::read(path)?).0)
    }

    /// Also gives the numbers of the lines that no password can match.
    pub(super) fn parse(text: &str) -> (Self, Vec<usize>) {
        let (mut users, mut unusable) = (HashMap::new(), Vec::new());
        let lines = text.lines().map(str::trim).zip(1..);
        for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
            let mut parts = line.split(':');
            let (user, hash) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            let hash = PasswordHash(hash.into());
            unusable.extend((!hash.is_known()).then_some(number));
            // As in nginx, a user's first line counts.
            users.entry(user.into()).or_insert(hash);
        }
        (Self(users), unusable)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn of(&self, user: &str) -> Option<&PasswordHash> {
        self.0.get(user).filter(|hash| hash.is_known())
    }
}

impl PasswordHash {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// It may take a second.
    pub(crate) fn verify(&self, password: &[u8]) -> bool {
        if password.len() > LONGEST_PASSWORD {
            return false;
        }
        if let Some(plain) = self.0.strip_prefix("{PLAIN}") {
            return plain.as_bytes().ct_eq(password).into();
        }
        let Some(encoded) = self.sha1() else { return crypt3_rs::unix::verify(password, &self.0) };
        let decoded = BASE64_STANDARD.decode(encoded).unwrap_or_default();
        decoded.split_at_checked(SHA1.output_len()).is_some_and(|(expected, salt)| {
            digest(&SHA1, &[password, salt].concat()).as_ref().ct_eq(expected).into()
        })
    }

    fn sha1(&self) -> Option<&str> {
        self.0.strip_prefix("{SHA}").or(self.0.strip_prefix("{SSHA}"))
    }

    fn is_known(&self) -> bool {
        self.0.starts_with("{PLAIN}")
            || self.sha1().is_some()
            || (self.0.is_ascii() && crypt3_rs::Hash::try_from(self.0.as_str()).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::tests::seeded;

    const FILE: &str = include_str!("../../tests/nginx/sites/htpasswd");

    #[test]
    fn each_kind_of_hash_takes_its_password_alone() {
        let (users, unusable) = Passwords::parse(&FILE.replace('\n', " \r\n"));
        assert_eq!((users.0.len(), unusable), (10, vec![]));
        for (user, hash) in &users.0 {
            assert!(
                hash.verify(b"sesame") && !hash.verify(b"sesamf") && !hash.verify(b""),
                "{user}"
            );
        }
        let (users, unusable) = Passwords::parse("a:\nb\nc:!\nd:$argon2id$v=19$a$b");
        assert_eq!(unusable, [1, 2, 3, 4]);
        assert!(users.of("a").is_none());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_hash_lets_no_stranger_in(line in 1..11_usize, at in 0..110_usize, cut in 0..110_usize, junk in "[$:{}=é.]{0,2}") {
            let mut text = FILE.lines().nth(line).unwrap().to_owned();
            let at = at % text.len();
            text.replace_range(at..(at + cut).min(text.len()), &junk);
            let (users, _) = Passwords::parse(&text);
            prop_assert!(users.0.keys().filter_map(|it| users.of(it)).all(|it| !it.verify(b"guess")), "{}", text);
        }
    }
}
