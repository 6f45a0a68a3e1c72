//! Headers that are added to replies, as with nginx's `add_header`.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::config::Template;
use crate::config::mapping::Fields;
use crate::config::node::{Node, NodeKind};
use crate::config::reader::Reader;
use crate::config::template::settable_header;
use crate::config::value::{Shape, Value};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReplyValue {
    pub(crate) text: Template,
    pub(crate) on_errors: bool,
}

/// By the header's name, in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ReplyHeaders(BTreeMap<String, Vec<ReplyValue>>);

impl ReplyHeaders {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &ReplyValue)> {
        self.0.iter().flat_map(|(name, values)| values.iter().map(move |value| (&**name, value)))
    }
}

impl Value for ReplyValue {
    const HINT: &'static str = "TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (mut text, mut on_errors) = (node, true);
        if let NodeKind::Map(_) = node.kind {
            let fields = Fields::of(node, &["value", "on_errors"], reader);
            text = fields.required("value", reader)?;
            on_errors = fields.read("on_errors", reader).unwrap_or(true);
        }
        Some(Self { text: Template::read_header_value(text, reader)?, on_errors })
    }

    fn show(&self) -> Json {
        let text = self.text.show();
        if self.on_errors { text } else { json!({"value": text, "on_errors": false}) }
    }
}

impl Value for ReplyHeaders {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "NAME=TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut headers = BTreeMap::<_, Vec<_>>::new();
        for entry in node.entries(reader) {
            let Some(name) = settable_header(entry, reader) else { continue };
            headers.entry(name).or_default().extend(Vec::read(&entry.value, reader)?);
        }
        Some(Self(headers))
    }

    fn show(&self) -> Json {
        let show = |values: &Vec<ReplyValue>| match values.as_slice() {
            [only] => only.show(),
            _ => values.show(),
        };
        self.0.iter().map(|(name, values)| (name, show(values))).collect()
    }
}
