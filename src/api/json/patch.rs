//! Changes to a JSON object that leave its other bytes as they are, and cost one copy.

use super::{Json, JsonWriter, Span};

#[derive(Clone, Default)]
pub(crate) struct Patch {
    changes: Vec<(Span, String)>,
    /// Members for the head of the object.
    added: Vec<String>,
}

impl Patch {
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.added.is_empty()
    }

    /// A later change of the same span takes the place of an earlier one.
    pub(crate) fn replace(&mut self, span: Span, text: impl ToString) {
        self.changes.push((span, text.to_string()));
    }

    /// `name` needs no escapes, and `value` is JSON.
    pub(crate) fn add(&mut self, name: &str, value: impl std::fmt::Display) {
        self.added.push(format!(r#""{name}":{value}"#));
    }

    /// Gives a member of `body` a new value. `old` is what reading that member gave.
    pub(crate) fn set(
        &mut self,
        body: &[u8],
        name: &str,
        old: Json<'_>,
        new: impl std::fmt::Display,
    ) {
        match old.span_in(body) {
            Some(span) => self.replace(span, new),
            None => self.add(name, new),
        }
    }

    pub(crate) fn applied_to(self, body: &[u8]) -> Vec<u8> {
        let changes = self.in_order(body);
        let growth: usize = changes.iter().map(|(_, text)| text.len()).sum();
        let mut patched = Vec::with_capacity(body.len() + growth);
        let mut copied = 0;
        for (span, text) in changes {
            patched.extend_from_slice(body.get(copied..span.start).unwrap_or_default());
            patched.extend_from_slice(text.as_bytes());
            copied = span.end.max(copied);
        }
        patched.extend_from_slice(body.get(copied..).unwrap_or_default());
        patched
    }

    /// For a few changes to a body that has room to grow.
    pub(crate) fn apply_in_place(self, body: &mut Vec<u8>) {
        for (span, text) in self.in_order(body).into_iter().rev() {
            body.splice(span, text.into_bytes());
        }
    }

    fn in_order(mut self, body: &[u8]) -> Vec<(Span, String)> {
        if let Some(brace) = memchr::memchr(b'{', body).filter(|_| !self.added.is_empty()) {
            let is_empty = body[brace + 1..].trim_ascii_start().starts_with(b"}");
            let members = self.added.join(",") + if is_empty { "" } else { "," };
            self.changes.push((brace + 1..brace + 1, members));
        }
        self.settled().0.changes
    }

    /// For a body that is written anew.
    pub(in crate::api) fn settled(mut self) -> Settled {
        self.changes.reverse();
        self.changes.sort_by_key(|(span, _)| (span.start, span.end));
        self.changes.dedup_by(|later, kept| later.0 == kept.0);
        Settled(self)
    }
}

/// A patch whose changes are in order, one for each span.
pub(in crate::api) struct Settled(Patch);

impl Settled {
    pub(in crate::api) fn write_added(&self, out: &mut JsonWriter) {
        self.0.added.iter().for_each(|member| _ = out.item().raw(member));
    }

    /// Writes a value of `body`, with the changes that lie in it.
    pub(in crate::api) fn write_value(&self, out: &mut JsonWriter, body: &[u8], value: Json<'_>) {
        let Span { start, end } = value.span_in(body).unwrap_or_default();
        let changes = &self.0.changes[self.0.changes.partition_point(|(at, _)| at.start < start)..];
        let mut copied = 0;
        for (span, text) in changes.iter().take_while(|(span, _)| span.end <= end) {
            out.raw(value.raw().get(copied..span.start - start).unwrap_or_default()).raw(text);
            copied = span.end - start;
        }
        out.raw(value.raw().get(copied..).unwrap_or_default());
    }
}
