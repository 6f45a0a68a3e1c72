//! One validated configuration. YAML, variables, flags and nginx files all lower into it.
//!
//! Each source becomes a tree of [`node::Node`]s that know where they were written. A
//! [`draft::Draft`] reads the trees, weakest source first, through the table in [`settings`].
//! Then [`assembly`] makes its sites and pools, and checks the whole.

mod address;
mod aliases;
mod assembly;
mod backend;
mod backend_list;
mod blanks;
mod certificate;
mod client;
mod client_key;
mod consistency;
mod cut_file;
mod devices;
mod discovery;
mod document;
mod draft;
mod errors;
mod field;
mod file_text;
mod flags;
mod guards;
mod inputs;
mod jwt;
mod layers;
mod mapping;
mod memory_size;
mod migration;
mod nginx;
mod node;
mod on_demand;
mod operand;
mod passwords;
mod person;
mod pools;
mod quota;
mod reader;
mod request_defaults;
mod request_variables;
mod rules;
mod secret;
mod sections;
mod settings;
mod site;
mod site_access;
mod site_checks;
mod sites;
mod sources;
mod switchable;
mod template;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod upstream;
mod value;
mod web_origin;

use std::path::Path;

pub(crate) use address::{Address, ApiRoot, Entrance, Listener, Port, Target};
pub(crate) use aliases::{Alias, Aliases, untagged};
pub(crate) use backend::{BackendSpec, valid_backend_id};
pub(crate) use backend_list::from_json as backend_from_json;
pub(crate) use certificate::{plain_tls_error, read_pem};
pub(crate) use client::{ClientId, ClientSpec, Clients, ClientsStamp, EachUser, check_client_name};
pub(crate) use client_key::{KeyHash, new_client_key};
pub(crate) use devices::Devices;
pub(crate) use errors::{BadAddress, BadValue};
pub(crate) use guards::Guards;
pub(crate) use inputs::Inputs;
pub(crate) use jwt::{Jwt, KeySource, safe_url};
pub(crate) use memory_size::MemorySize;
#[cfg(any(test, fuzzing))]
pub(crate) use nginx::lower_text;
pub(crate) use on_demand::{Hook, OnDemand, ShellCommand};
pub(crate) use passwords::{PasswordHash, Passwords};
pub(crate) use person::{Person, check_user_name};
pub(crate) use quota::{NANOS, Prices, Quota, TokenPrice, Unit};
pub(crate) use reader::ConfigErrors;
pub(crate) use request_defaults::{OUTPUT_LIMITS, RequestDefaults};
pub(crate) use request_variables::{
    ClientCertificate, Variables, basic_credentials, host_name, is_of_answer,
};
pub(crate) use secret::{Secret, unguessable, unset_variable};
pub(crate) use settings::{Settings, Site, Sites};
pub(crate) use site::*;
pub(crate) use sources::Sources;
pub(crate) use switchable::{AdminListen, LogTarget, Passthrough, Repair};
pub(crate) use template::{Template, TemplatePiece};
pub(crate) use text::read as read_text;
pub(crate) use types::*;
pub(crate) use upstream::{PoolPlace, PoolRole, Upstream, UpstreamId};
pub(crate) use web_origin::OriginPattern;

#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) settings: Settings,
    /// What the operator should know, though it stops nothing.
    pub(crate) notices: Vec<String>,
    pub(crate) inputs: Inputs,
}

/// Loads the text of a `dio.yaml` called `name`, with no variables and no flags.
pub(crate) fn from_yaml(text: &str, name: &str) -> Result<Loaded, ConfigErrors> {
    let mut draft = draft::Draft::new(reader::Environment::new());
    draft.add_yaml(&text::plain_lines(text), Path::new(name));
    draft.finish()
}

/// The cryptography behind all TLS.
#[expect(deprecated, reason = "Pingora uses ring too, which has no post-quantum key exchange")]
pub(crate) fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
