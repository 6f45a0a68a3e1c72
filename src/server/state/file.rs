//! The form of the caches' files, of what an upgrade hands over, and of dio 0.6.0's files.
//!
//! The first line is `KIND VERSION CRC32`, and the rest is the JSON that the checksum covers. New
//! fields with defaults keep the version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: &str = "1";

/// Why such a file cannot be read.
#[derive(Debug, thiserror::Error)]
pub(in crate::server) enum Damage {
    #[error("it is not a state file")]
    NoHeader,
    #[error("it has version {0:?}, and this dio reads {VERSION}")]
    Version(String),
    #[error("its checksum is wrong")]
    Checksum,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(in crate::server) trait FileFormat: DeserializeOwned {
    const KIND: &str;

    fn encode(&self) -> io::Result<String>
    where
        Self: Serialize,
    {
        let body = serde_json::to_string(self)? + "\n";
        Ok(format!("{} {VERSION} {}\n{body}", Self::KIND, checksum(&body)))
    }

    fn decode(bytes: &[u8]) -> Result<Self, Damage> {
        let text = std::str::from_utf8(bytes).unwrap_or_default();
        let (header, body) = text.split_once('\n').unwrap_or_default();
        match header.split(' ').collect::<Vec<_>>()[..] {
            [kind, version, ..] if kind == Self::KIND && version != VERSION => {
                Err(Damage::Version(version.into()))
            }
            [kind, _, sum] if kind == Self::KIND && sum == checksum(body) => {
                Ok(serde_json::from_str(body)?)
            }
            [kind, _, ..] if kind == Self::KIND => Err(Damage::Checksum),
            _ => Err(Damage::NoHeader),
        }
    }

    /// `None` when there is no file.
    fn read(path: &Path) -> Result<Option<Self>, Damage> {
        match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => Self::decode(&read?).map(Some),
        }
    }

    /// In place, so that a kill leaves no temporary file. The checksum shows one that was cut.
    fn write(&self, path: &Path) -> io::Result<()>
    where
        Self: Serialize,
    {
        let text = self.encode()?;
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(path)?.write_all(text.as_bytes())
    }
}

fn checksum(body: &str) -> String {
    format!("{:08x}", crc32fast::hash(body.as_bytes()))
}
