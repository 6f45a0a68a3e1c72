//! Settings that can be `off`, and are more than a switch.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value as Json;

use super::BadValue;
use super::address::listen_address;
use super::node::Node;
use super::reader::Reader;
use super::value::{Shape, Value, parsed, switch};

/// Where the access log goes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LogTarget {
    Stderr,
    Off,
    File(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum AdminListen {
    Off,
    /// Spelled as a listener's address is.
    At(String),
}

/// Which routes go to a backend, beside the inference that the gateway reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Passthrough {
    /// All that do not manage an engine.
    On,
    /// Reads, and other known inference.
    Known,
    Off,
}

/// When requests are changed to suit an engine or its template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Repair {
    /// For the backends that were found to need it.
    Auto,
    Off,
    Always,
}

/// A check that can be `off`, also where the top of the file or an enclosing location has it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Switched<T>(Option<Arc<T>>);

impl<T> Switched<T> {
    pub(crate) fn get(&self) -> Option<&Arc<T>> {
        self.0.as_ref()
    }
}

impl<T> Default for Switched<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Value> Value for Switched<T> {
    const HINT: &'static str = T::HINT;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match node.as_text().is_some_and(means_off) {
            true => Some(Self(None)),
            false => T::read(node, reader).map(|it| Self(Some(it.into()))),
        }
    }

    fn show(&self) -> Json {
        self.0.as_deref().map_or("off".into(), T::show)
    }
}

/// Tools that rewrite YAML turn `off` into `false`.
fn means_off(text: &str) -> bool {
    text.eq_ignore_ascii_case("off") || text.eq_ignore_ascii_case("false")
}

impl Value for LogTarget {
    const HINT: &'static str = "TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = String::read(node, reader)?;
        match text.to_ascii_lowercase().as_str() {
            "stdout" | "on" | "true" => {
                reader.accept(&node.origin, Err("expected stderr, off or the path of a file"))
            }
            _ if text == "stderr" => Some(Self::Stderr),
            _ if means_off(&text) => Some(Self::Off),
            _ => Some(Self::File(node.origin.resolve(text))),
        }
    }

    fn show(&self) -> Json {
        match self {
            Self::Stderr => "stderr".into(),
            Self::Off => "off".into(),
            Self::File(path) => path.show(),
        }
    }
}

impl Value for AdminListen {
    const HINT: &'static str = "TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match String::read(node, reader)? {
            text if means_off(&text) => Some(Self::Off),
            text => reader.accept(&node.origin, listen_address(&text)).map(Self::At),
        }
    }

    fn show(&self) -> Json {
        match self {
            Self::Off => "off".into(),
            Self::At(address) => address.show(),
        }
    }
}

impl Value for Passthrough {
    const SHAPE: Shape = Shape::Switch;
    const HINT: &'static str = "NAME";
    const CHOICES: &'static [&'static str] = &["true", "known", "false"];

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| match switch(text) {
            Ok(true) => Ok(Self::On),
            Ok(false) => Ok(Self::Off),
            Err(_) if text.eq_ignore_ascii_case("known") => Ok(Self::Known),
            Err(_) => Err(BadValue::NotChoice(text.into(), Self::CHOICES)),
        })
    }

    fn show(&self) -> Json {
        match self {
            Self::On => true.into(),
            Self::Known => "known".into(),
            Self::Off => false.into(),
        }
    }
}

impl Value for Repair {
    const SHAPE: Shape = Shape::Switch;
    const HINT: &'static str = "NAME";
    const CHOICES: &'static [&'static str] = &["auto", "always", "off"];

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| match switch(text) {
            Ok(true) => Ok(Self::Always),
            Ok(false) => Ok(Self::Off),
            Err(_) if text.eq_ignore_ascii_case("always") => Ok(Self::Always),
            Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Err(_) => Err(BadValue::NotChoice(text.into(), Self::CHOICES)),
        })
    }

    fn show(&self) -> Json {
        match self {
            Self::Auto => "auto".into(),
            Self::Off => "off".into(),
            Self::Always => "always".into(),
        }
    }
}
