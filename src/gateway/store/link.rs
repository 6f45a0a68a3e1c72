//! One connection to the store.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::streams::StreamRangeReply;
use redis::{
    AsyncConnectionConfig, ClientTlsConfig, Cmd, FromRedisValue, IntoConnectionInfo, Pipeline,
    RedisError, TlsCertificates, Value,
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
pub(super) struct StoreAddress {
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

impl StoreAddress {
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
    pub(super) async fn open(address: &StoreAddress) -> Result<Self, StoreError> {
        let _ = crate::config::crypto().install_default();
        let info = address.url.expose().into_connection_info()?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = if address.tls == TlsFiles::default() {
            redis::Client::open(info)?
        } else {
            // Read for each connection, since certificates are renewed in place.
            let files = address.tls.clone();
            let certificates = disk::run(|| files.read()).await.flatten();
            redis::Client::build_with_tls(info, certificates.map_err(RedisError::from)?)?
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Self { connection, prefix: format!("dio:{}:", address.name) })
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
    fn parse(id: &str) -> Option<Self> {
        let (ms, count) = id.split_once('-')?;
        Some(Self(ms.parse().ok()?, count.parse().ok()?))
    }
}

/// Each entry's id, and the value of its one field.
pub(super) fn entries(answer: &Value) -> Result<Vec<(EntryId, Vec<u8>)>, StoreError> {
    let reply = StreamRangeReply::from_redis_value_ref(answer).map_err(|_| StoreError::Nonsense)?;
    let entries = reply.ids.into_iter().map(|entry| {
        let value = entry.map.into_values().next().and_then(|it| Vec::from_redis_value(it).ok());
        Ok((EntryId::parse(&entry.id).ok_or(StoreError::Nonsense)?, value.unwrap_or_default()))
    });
    entries.collect()
}

pub(super) fn bytes(value: &Value) -> Option<&[u8]> {
    if let Value::BulkString(bytes) = value { Some(bytes) } else { None }
}

pub(super) fn text(value: &Value) -> Option<&str> {
    str::from_utf8(bytes(value)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streams_entries_keep_their_order_and_any_bytes() {
        let read = |wire: &[u8]| entries(&redis::parse_redis_value(wire).unwrap());
        let two = b"*2\r\n*2\r\n$3\r\n9-0\r\n*2\r\n$1\r\nb\r\n$2\r\n\xff\0\r\n\
            *2\r\n$4\r\n10-1\r\n*2\r\n$1\r\nb\r\n$1\r\n7\r\n";
        let expected = [(EntryId(9, 0), b"\xff\0".to_vec()), (EntryId(10, 1), b"7".to_vec())];
        assert!(read(two).unwrap() == expected);
        assert!(read(b"*0\r\n").unwrap().is_empty());
        assert!(read(b"*1\r\n*2\r\n$1\r\nx\r\n*0\r\n").is_err() && read(b":1\r\n").is_err());
    }
}
