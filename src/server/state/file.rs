//! A file that outlives the process.
//!
//! The first line is `KIND VERSION CRC32`, and the rest is the JSON that the checksum covers. New
//! fields with defaults keep the version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Why such a file cannot be read.
#[derive(Debug, thiserror::Error)]
pub(in crate::server) enum Damage {
    #[error("it is not a state file")]
    NoHeader,
    #[error("it has version {found:?}, and this dio reads {known}")]
    Version { found: String, known: &'static str },
    #[error("its checksum is wrong")]
    Checksum,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

pub(in crate::server) trait Format: Serialize + DeserializeOwned {
    const KIND: &str;
    const VERSION: &str;

    fn encode(&self) -> io::Result<String> {
        let body = serde_json::to_string(self)? + "\n";
        Ok(format!("{} {} {}\n{body}", Self::KIND, Self::VERSION, checksum(&body)))
    }

    fn decode(bytes: &[u8]) -> Result<Self, Damage> {
        let text = std::str::from_utf8(bytes).unwrap_or_default();
        let (header, body) = text.split_once('\n').unwrap_or_default();
        match header.split(' ').collect::<Vec<_>>()[..] {
            [kind, version, ..] if kind == Self::KIND && version != Self::VERSION => {
                Err(Damage::Version { found: version.into(), known: Self::VERSION })
            }
            [kind, _, sum] if kind == Self::KIND && sum == checksum(body) => {
                Ok(serde_json::from_str(body)?)
            }
            [kind, _, ..] if kind == Self::KIND => Err(Damage::Checksum),
            _ => Err(Damage::NoHeader),
        }
    }

    /// `None` when there is no file yet, or when a damaged one was set aside.
    fn read(path: &Path) -> io::Result<Option<Self>> {
        let failed =
            |error: io::Error| io::Error::other(format!("state_file {}: {error}", path.display()));
        // Better now than at the end, when what was learned would be lost.
        create_temporary(path)
            .and_then(|(_, temporary)| fs::remove_file(temporary))
            .map_err(failed)?;
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed)?,
        };
        let reason = match Self::decode(&bytes) {
            Ok(state) => return Ok(Some(state)),
            Err(reason) => reason,
        };
        let mut names = (1_u32..).map(|n| with_suffix(path, &format!("damaged.{n}")));
        let aside = names.find(|name| !name.exists()).unwrap_or_default();
        fs::rename(path, &aside).map_err(failed)?;
        log::warn!(
            "starting afresh: {} was set aside as {}, because {reason}",
            path.display(),
            aside.display()
        );
        Ok(None)
    }

    /// A failure leaves the old file.
    fn write(&self, path: &Path) -> io::Result<()> {
        let text = self.encode()?;
        let (mut file, temporary) = create_temporary(path)?;
        let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
        written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| {
            let _ = fs::remove_file(&temporary);
        })
    }
}

fn checksum(body: &str) -> String {
    format!("{:08x}", crc32fast::hash(body.as_bytes()))
}

fn create_temporary(path: &Path) -> io::Result<(File, PathBuf)> {
    let temporary = with_suffix(path, &format!("{:08x}.tmp", fastrand::u32(..)));
    Ok((File::options().write(true).create_new(true).mode(0o600).open(&temporary)?, temporary))
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{suffix}"));
    name.into()
}
