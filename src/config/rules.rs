//! What a setting's value must satisfy beyond its type. A rule may also tidy the value.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::address::{is_host, listen_address};
use super::value::Value;
use super::{BadAddress, BadValue, Secret};

type ValueResult<T> = Result<T, BadValue>;

pub(super) fn within<T: Value + PartialOrd>(
    range: RangeInclusive<T>,
) -> impl Fn(T) -> ValueResult<T> {
    move |value| {
        if range.contains(&value) {
            return Ok(value);
        }
        let [value, least, most] = [&value, range.start(), range.end()].map(|it| it.show().into());
        Err(BadValue::OutOfRange { value, least, most })
    }
}

pub(super) fn if_set<T, E>(
    rule: impl Fn(T) -> Result<T, E>,
) -> impl Fn(Option<T>) -> Result<Option<T>, E> {
    move |value| value.map(&rule).transpose()
}

pub(super) fn each<T>(
    rule: impl Fn(T) -> ValueResult<T>,
) -> impl Fn(Vec<T>) -> ValueResult<Vec<T>> {
    move |values| values.into_iter().map(&rule).collect()
}

/// A cost, a size or a coefficient: small enough that products of them stay finite.
pub(super) fn amount(value: f64) -> ValueResult<f64> {
    within(0.0..=1e9)(value)
}

/// An amount that something is divided by, or clamped to from 0.1.
pub(super) fn scale(value: f64) -> ValueResult<f64> {
    within(0.1..=1e9)(value)
}

pub(super) fn share(value: f64) -> ValueResult<f64> {
    within(0.0..=1.0)(value)
}

pub(super) fn timeout(value: Duration) -> ValueResult<Duration> {
    at_least(1, value)
}

/// The pause of a polling loop.
pub(super) fn interval(value: Duration) -> ValueResult<Duration> {
    at_least(10, value)
}

fn at_least(ms: u64, value: Duration) -> ValueResult<Duration> {
    if value < Duration::from_millis(ms) {
        return Err(BadValue::TooShort { ms });
    }
    Ok(value)
}

pub(super) fn budgets(
    budgets: BTreeMap<String, Duration>,
) -> ValueResult<BTreeMap<String, Duration>> {
    budgets.into_iter().map(|(model, budget)| Ok((model, timeout(budget)?))).collect()
}

pub(super) fn host(text: String) -> ValueResult<String> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    if bare.parse::<IpAddr>().is_ok() || is_host(bare) {
        return Ok(bare.into());
    }
    Err(BadValue::NotHost(text))
}

pub(super) fn address(text: String) -> Result<String, BadAddress> {
    listen_address(&text)
}

/// The error never repeats the URL, which may hold a password.
pub(super) fn store_url(url: Secret) -> Result<Secret, &'static str> {
    match redis::IntoConnectionInfo::into_connection_info(url.expose()) {
        Ok(_) => Ok(url),
        Err(_) => Err(
            "expected redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], or rediss://, with the password percent-encoded",
        ),
    }
}

/// The same.
pub(super) fn web_url(url: Secret) -> Result<Secret, &'static str> {
    match url::Url::parse(url.expose()) {
        Ok(parsed) if matches!(parsed.scheme(), "http" | "https") => Ok(url),
        _ => Err("expected a URL that starts with https:// or http://"),
    }
}

pub(super) fn header_name(text: String) -> ValueResult<String> {
    match http::HeaderName::try_from(&text) {
        Ok(name) => Ok(name.as_str().into()),
        Err(_) => Err(BadValue::NotHeaderName(text)),
    }
}
