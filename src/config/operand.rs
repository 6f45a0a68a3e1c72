//! Text that a rule compares or stores. It may be a key, which is then never shown.
//!
//! It is a key if it is compared with an argument, a cookie or a header that is not well known,
//! if it is the value of a header named like a credential, or if it is written `{key: TEXT}`.
//! A request that gets past a test of `<hidden>` gets 500, as the real key might have stopped it.

use serde_json::{Value as Json, json};

use super::node::{Node, NodeKind};
use super::reader::Reader;
use super::secret::HIDDEN;
use super::value::Value;
use super::{Secret, Template};

const BEARER: &str = "Bearer ";

#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub(crate) text: Template,
    /// Written as `{key: ...}`, where nothing else says that it is one.
    is_marked: bool,
    /// Written as `<hidden>`, so the real key is not known.
    pub(super) is_placeholder: bool,
}

impl Operand {
    /// Text with variables. `is_key` says that it is compared with a client's credential.
    pub(super) fn read(node: &Node, is_key: bool, reader: &mut Reader) -> Option<Self> {
        let (inner, is_marked) = unmark(node);
        if !inner.verbatim(reader)?.contains('$') {
            return Self::read_literal(node, is_key, reader);
        }
        let text = Template::read_in_rule(inner, is_key || is_marked, reader)?;
        Some(Self { is_marked: is_marked && text.holds_key(), is_placeholder: false, text })
    }

    /// Text in which `$` means itself.
    pub(super) fn read_literal(node: &Node, is_key: bool, reader: &mut Reader) -> Option<Self> {
        let (inner, is_marked) = unmark(node);
        let written = inner.verbatim(reader)?;
        let (scheme, key) = match written.split_at_checked(BEARER.len()) {
            Some((scheme, key)) if scheme.eq_ignore_ascii_case(BEARER) => (scheme, key),
            _ => ("", written),
        };
        let text = if key.is_empty() || !(is_key || is_marked || key == HIDDEN) {
            Template::literal(written.into(), None)
        } else if key != key.trim() || !key.is_ascii() {
            // `Secret` would trim or refuse it, and the comparison is exact.
            Template::literal(written.into(), Some(HIDDEN.into()))
        } else {
            let key = Secret::read(&Node::text(&inner.origin, key), reader)?;
            let [whole, shown] = [key.expose(), key.shown()].map(|key| format!("{scheme}{key}"));
            Template::literal(whole, Some(shown))
        };
        Some(Self { is_marked: is_marked && text.holds_key(), is_placeholder: key == HIDDEN, text })
    }

    pub(super) fn show(&self) -> Json {
        if self.is_marked { json!({"key": self.text.show()}) } else { self.text.show() }
    }
}

impl PartialEq for Operand {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// What is inside `{key: ...}` and true, or else the node itself.
pub(super) fn unmark(node: &Node) -> (&Node, bool) {
    match &node.kind {
        NodeKind::Map(entries) if entries.len() == 1 && entries[0].key == "key" => {
            (&entries[0].value, true)
        }
        _ => (node, false),
    }
}
