//! Why a call to a backend failed.

use pingora::{Error, ErrorType};
use rustix::io::Errno;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum CallError {
    #[error("{0}")]
    Unreachable(String),
    /// No call can work until the operator changes something.
    #[error("{0}")]
    Misconfigured(String),
    #[error("connected, but gave no answer in time")]
    TimedOut,
    #[error("its reply is over 8 MiB")]
    TooLarge,
    /// The gateway itself lacks descriptors or memory, which says nothing about the backend.
    #[error("the gateway cannot make the call: {0}")]
    Shortage(String),
}

impl From<Box<Error>> for CallError {
    fn from(error: Box<Error>) -> Self {
        let unreachable = |reason: &str| Self::Unreachable(reason.into());
        let cause = error.root_cause().downcast_ref::<std::io::Error>();
        if let Some(cause) = cause.filter(|cause| is_shortage(cause)) {
            return Self::Shortage(cause.to_string());
        }
        match error.root_etype() {
            ErrorType::ConnectRefused => unreachable("connection refused"),
            ErrorType::ConnectTimedout => unreachable("connecting timed out"),
            ErrorType::ConnectionClosed => unreachable("it closed the connection"),
            ErrorType::InvalidHTTPHeader => Self::Misconfigured("its reply is not HTTP".into()),
            ErrorType::TLSHandshakeFailure => {
                // Pingora keeps rustls's error only as text.
                let text = error.to_string();
                let cause =
                    text.split_once("tls connect error cause: ").map_or("", |parts| parts.1);
                let cause = cause.split_once(", SNI: ").map_or(cause, |parts| parts.0);
                let words = crate::config::plain_tls_error(cause).replace(char::is_control, " ");
                let reason = format!("TLS handshake failed: {words}");
                if cause.contains("certificate") {
                    Self::Misconfigured(reason)
                } else {
                    Self::Unreachable(reason)
                }
            }
            kind => match cause {
                Some(cause) => unreachable(&cause.to_string()),
                None => unreachable(kind.as_str()),
            },
        }
    }
}

fn is_shortage(error: &std::io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
}

#[test]
fn the_gateways_own_shortage_is_not_the_backends_failure() {
    let failed = |errno: Errno| {
        CallError::from(Error::because(ErrorType::SocketError, "", std::io::Error::from(errno)))
    };
    assert!(matches!(failed(Errno::MFILE), CallError::Shortage(_)));
    assert!(matches!(failed(Errno::NOMEM), CallError::Shortage(_)));
    assert!(matches!(failed(Errno::HOSTUNREACH), CallError::Unreachable(_)));
}
