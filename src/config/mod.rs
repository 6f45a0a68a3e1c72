//! One validated configuration. YAML, variables, flags and nginx files all lower into it.

mod backend;
mod settings;
mod types;

pub(crate) use backend::*;
pub(crate) use settings::Settings;
pub(crate) use types::*;
