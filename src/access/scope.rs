//! What a location has set, or takes from those around it and from its site.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderName;

use super::hurdles::Hurdles;
use crate::config::{InForce, Location, PoolName, ReplyHeaders, Site, Template};

/// The settings in force where the walk ended.
pub(super) struct WalkScope<'a> {
    pub(super) checks: InForce<'a>,
    pub(super) hurdles: Option<Box<Hurdles>>,
    pub(super) pool: Option<&'a PoolName>,
    pub(super) set_headers: Option<&'a Arc<BTreeMap<String, Template>>>,
    pub(super) reply_headers: &'a ReplyHeaders,
    pub(super) hide_headers: &'a [HeaderName],
    pub(super) check_origin: bool,
}

impl<'a> WalkScope<'a> {
    pub(super) fn of(site: &'a Site, chain: &[&'a Location]) -> Self {
        let inner_first = || chain.iter().rev();
        let reply_headers = inner_first().find_map(|it| it.reply_headers.as_ref());
        Self {
            checks: site.checks_at(chain),
            hurdles: None,
            pool: site.pool_at(chain),
            set_headers: inner_first().find_map(|it| it.set_headers.as_ref()),
            reply_headers: reply_headers.unwrap_or(&site.reply_headers),
            hide_headers: inner_first().find_map(|it| it.hide_headers.as_deref()).unwrap_or(&[]),
            check_origin: inner_first().find_map(|it| it.check_origin).unwrap_or(true),
        }
    }
}
