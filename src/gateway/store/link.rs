//! One connection to the store.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ClientTlsConfig, Cmd, IntoConnectionInfo, Pipeline, RedisError,
    TlsCertificates, Value,
};

use crate::config::{Secret, Settings, read_pem};
use crate::disk;

const PATIENCE: Duration = Duration::from_secs(1);
/// Entries read from a stream in one round.
pub(super) const MOST_READ: usize = 500;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("{:.200}", describe(.0))]
    Redis(#[from] RedisError),
    #[error("its answer makes no sense")]
    Nonsense,
}

fn describe(error: &RedisError) -> String {
    match error.to_string() {
        _ if error.kind() == redis::ErrorKind::Parse => "it does not answer as Valkey does".into(),
        text if text.contains("NOAUTH") => "it wants a password, and the URL has none".into(),
        text if text.contains("CertificateRequired") => {
            "it wants a client certificate; set cluster.tls_cert and cluster.tls_key".into()
        }
        text => text.replace(char::is_control, " "),
    }
}

/// Which store, and which fleet in it.
#[derive(Clone, PartialEq)]
pub(super) struct Place {
    pub(super) url: Secret,
    pub(super) name: String,
    tls: TlsFiles,
}

#[derive(Clone, Default, PartialEq)]
struct TlsFiles {
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    ca: Option<PathBuf>,
}

#[derive(Clone)]
pub(super) struct Link {
    connection: MultiplexedConnection,
    prefix: String,
}

/// A stream entry's id: the store's time in milliseconds, and a count.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct EntryId(pub(super) u64, u64);

impl Place {
    pub(super) fn of(settings: &Settings) -> Option<Self> {
        let tls = TlsFiles {
            cert: settings.cluster_tls_cert.clone(),
            key: settings.cluster_tls_key.clone(),
            ca: settings.cluster_tls_ca.clone(),
        };
        Some(Self { url: settings.cluster_url.clone()?, name: settings.cluster_name.clone(), tls })
    }
}

impl TlsFiles {
    fn read(self) -> io::Result<TlsCertificates> {
        let read = |file: Option<PathBuf>| file.map(|it| read_pem(&it).map(Vec::from)).transpose();
        let client_tls = (read(self.cert)?.zip(read(self.key)?))
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        Ok(TlsCertificates { client_tls, root_cert: read(self.ca)? })
    }
}

impl Link {
    pub(super) async fn open(place: &Place) -> Result<Self, StoreError> {
        let _ = crate::config::crypto().install_default();
        let info = place.url.expose().into_connection_info()?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = if place.tls == TlsFiles::default() {
            redis::Client::open(info)?
        } else {
            // Read for each connection, since certificates are renewed in place.
            let files = place.tls.clone();
            let certificates = disk::run(|| files.read()).await.flatten();
            redis::Client::build_with_tls(info, certificates.map_err(RedisError::from)?)?
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Self { connection, prefix: format!("dio:{}:", place.name) })
    }

    /// A command on one of this fleet's keys.
    pub(super) fn command(&self, name: &str, key: &str) -> Cmd {
        let mut command = redis::cmd(name);
        command.arg([&self.prefix, key].concat());
        command
    }

    /// The command for the entries of a stream that come after `cursor`.
    pub(super) fn entries_after(&self, stream: &str, cursor: EntryId) -> Cmd {
        let mut command = self.command("XRANGE", stream);
        command.arg(format!("({}-{}", cursor.0, cursor.1)).arg("+").arg("COUNT").arg(MOST_READ);
        command
    }

    pub(super) async fn run(&mut self, commands: &Pipeline) -> Result<Vec<Value>, StoreError> {
        Ok(commands.query_async(&mut self.connection).await?)
    }
}

impl EntryId {
    pub(super) fn of(value: &Value) -> Result<Self, StoreError> {
        let parts = text(value).and_then(|id| id.split_once('-'));
        let id = parts.and_then(|(ms, count)| Some(Self(ms.parse().ok()?, count.parse().ok()?)));
        id.ok_or(StoreError::Nonsense)
    }
}

/// Each entry's id, and its first value.
pub(super) fn entries(answer: &Value) -> Result<Vec<(EntryId, &[u8])>, StoreError> {
    let entries = answer.as_sequence().ok_or(StoreError::Nonsense)?.iter().map(|entry| {
        let [id, fields] = entry.as_sequence().unwrap_or_default() else {
            return Err(StoreError::Nonsense);
        };
        let value = fields.as_sequence().and_then(|fields| bytes(fields.get(1)?));
        Ok((EntryId::of(id)?, value.unwrap_or_default()))
    });
    entries.collect()
}

pub(super) fn bytes(value: &Value) -> Option<&[u8]> {
    if let Value::BulkString(bytes) = value { Some(bytes) } else { None }
}

pub(super) fn text(value: &Value) -> Option<&str> {
    str::from_utf8(bytes(value)?).ok()
}
