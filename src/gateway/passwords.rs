//! Checking passwords, away from the threads that serve requests.
//!
//! Hashes are worked out on at most half of the cores. Right and wrong passwords are remembered by
//! a digest.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use tokio::sync::Semaphore;

use crate::config::{PasswordHash, Passwords};
use crate::disk;

/// nginx reads the file for each request, so people expect a change to need no reload.
const FRESH_FOR: Duration = Duration::from_secs(1);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const REMEMBERED: usize = 10_000;

type Fingerprint = [u8; 32];

pub(crate) struct PasswordChecker {
    files: Mutex<HashMap<PathBuf, (Instant, Arc<Passwords>)>>,
    /// A client sends its password with each request. The wrong ones are apart, so that guessing
    /// pushes out no right one.
    known: Mutex<[LruCache<Fingerprint, ()>; 2]>,
    /// However many guess, half of the cores stay free.
    turns: Arc<Semaphore>,
}

impl Default for PasswordChecker {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            files: Mutex::default(),
            known: Mutex::new([(); 2].map(|()| LruCache::new(REMEMBERED))),
            turns: Arc::new(Semaphore::new((cores / 2).max(1))),
        }
    }
}

impl PasswordChecker {
    pub(crate) async fn check(
        &self,
        file: &Path,
        user: &str,
        password: Vec<u8>,
    ) -> io::Result<bool> {
        let Some(hash) = self.users(file).await?.of(user).cloned() else { return Ok(false) };
        let fingerprint = fingerprint(&hash, &password);
        if let Some(is_right) = self.recall(&fingerprint) {
            return Ok(is_right);
        }
        let turn = self.turns.clone().acquire_owned().await.map_err(io::Error::other)?;
        if let Some(is_right) = self.recall(&fingerprint) {
            return Ok(is_right);
        }
        // The turn goes along, since the work goes on if the client leaves.
        let (is_right, _turn) =
            tokio::task::spawn_blocking(move || (hash.verify(&password), turn)).await?;
        self.known.lock()[usize::from(is_right)].insert(fingerprint, ());
        Ok(is_right)
    }

    fn recall(&self, fingerprint: &Fingerprint) -> Option<bool> {
        self.known.lock().iter_mut().position(|it| it.get(fingerprint).is_some()).map(|at| at == 1)
    }

    async fn users(&self, file: &Path) -> io::Result<Arc<Passwords>> {
        if let Some((read_at, users)) = self.files.lock().get(file)
            && read_at.elapsed() < FRESH_FOR
        {
            return Ok(users.clone());
        }
        let (began, path) = (Instant::now(), file.to_owned());
        let users = Arc::new(disk::run(move || Passwords::read(&path)).await??);
        let mut files = self.files.lock();
        files.retain(|_, (read_at, _)| read_at.elapsed() < FORGOTTEN_AFTER);
        // A file that is being written is empty for a moment, which must not last.
        if !users.is_empty() {
            files.insert(file.into(), (began, users.clone()));
        }
        Ok(users)
    }
}

fn fingerprint(hash: &PasswordHash, password: &[u8]) -> Fingerprint {
    let mut digest = Context::new(&SHA256);
    [hash.as_bytes(), b"\n", password].iter().for_each(|part| digest.update(part));
    digest.finish().as_ref().try_into().unwrap_or_default()
}
