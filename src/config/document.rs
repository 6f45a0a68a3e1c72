//! The settings, written back as a `dio.yaml`.

use std::sync::Arc;

use serde_json::Value as Json;

use super::field::Field;
use super::layers::{fields_of, site_key};
use super::settings::{FIELDS, Scope};
use super::value::Value;
use super::{Settings, Site, backend_list, pools};

impl Settings {
    /// The settings as a `dio.yaml` holds them, with keys hidden.
    pub(crate) fn document(&self, with_defaults: bool) -> Json {
        let mut document = serde_json::json!({});
        if self.upstreams.listed().is_empty() {
            document["backends"] = self.backends.iter().map(backend_list::show).collect();
        }
        let defaults = Self::default();
        self.write(
            FIELDS.iter(),
            (!with_defaults).then_some(&defaults),
            |it| it.key,
            &mut document,
        );
        for pool in self.upstreams.listed() {
            let shown = &mut document["pools"][&*pool.upstream.name];
            shown["backends"] = pool.backends.iter().map(backend_list::show).collect();
            if pool.upstream.kind != pools::usual_kind(&pool.backends, !self.has_several_pools()) {
                shown["kind"] = pool.upstream.kind.show();
            }
            pool.write(fields_of(Scope::Pool), Some(self), |it| it.key, shown);
        }
        let site = |site: &Arc<Site>| {
            let mut shown = serde_json::json!({});
            if !site.names.is_empty() {
                shown["names"] = site.names.show();
            }
            if site.tls_reject {
                shown["tls_reject"] = true.into();
            }
            Self { site: site.clone(), ..Self::default() }.write(
                fields_of(Scope::Site),
                Some(self),
                site_key,
                &mut shown,
            );
            shown
        };
        if self.sites.are_listed {
            document["sites"] = self.sites.all().iter().map(site).collect();
        }
        document
    }

    /// Writes those of `fields` that are not as in `base`.
    fn write<'a>(
        &self,
        fields: impl Iterator<Item = &'a Field<Self>>,
        base: Option<&Self>,
        key: fn(&Field<Self>) -> &'static str,
        document: &mut Json,
    ) {
        for field in fields.filter(|field| base.is_none_or(|base| !(field.is_same)(self, base))) {
            *key(field).split('.').fold(&mut *document, |at, part| &mut at[part]) =
                (field.show)(self);
        }
    }
}
