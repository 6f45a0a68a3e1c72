//! Reads nested values of checked JSON in one pass, where views would take one for each level.

use std::borrow::Cow;

use super::{Cursor, Json};

/// Bounds the elements that are kept at once, and so the memory, to a few MiB. It is far more than
/// the parts of any real message, or the tools of any real request.
pub(crate) const MOST_ELEMENTS: usize = 16_384;

#[derive(Debug, thiserror::Error)]
#[error("has over {MOST_ELEMENTS} fields, tools, or parts in one turn")]
pub(crate) struct TooMany;

pub(crate) struct JsonWalk<'a> {
    cursor: Cursor<'a>,
    room: usize,
    any_case: bool,
}

impl<'a> JsonWalk<'a> {
    pub(crate) fn over(json: Json<'a>) -> Self {
        Self { cursor: Cursor::over(json.raw()), room: MOST_ELEMENTS, any_case: false }
    }

    /// As Go reads an object.
    pub(crate) fn in_any_case(self) -> Self {
        Self { any_case: true, ..self }
    }

    pub(crate) fn value(&mut self) -> Json<'a> {
        self.cursor.value().map(|span| self.cursor.json(&span)).unwrap_or_default()
    }

    pub(crate) fn is_at_list(&mut self) -> bool {
        self.cursor.peek() == Some(b'[')
    }

    /// The elements of a list, one at a time. `element` must read one value.
    pub(crate) fn each<T>(
        mut self,
        mut element: impl FnMut(&mut Self) -> T,
    ) -> impl Iterator<Item = T> {
        let mut has_more = self.enter_list();
        std::iter::from_fn(move || {
            self.room = MOST_ELEMENTS;
            let read = has_more.then(|| element(&mut self))?;
            has_more = self.cursor.eat(b',');
            Some(read)
        })
    }

    /// Reads a list, and anything else as an empty one. `element` must read one value.
    pub(crate) fn list<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T, TooMany>,
    ) -> Result<Vec<T>, TooMany> {
        let mut elements = Vec::new();
        if !self.is_at_list() {
            self.value();
        } else if self.enter_list() {
            while elements.is_empty() || self.cursor.eat(b',') {
                self.room = self.room.checked_sub(1).ok_or(TooMany)?;
                elements.push(element(self)?);
            }
            self.cursor.eat(b']');
        }
        Ok(elements)
    }

    /// Reads any value, and gives its members of these names.
    pub(crate) fn pick<const N: usize>(&mut self, names: [&str; N]) -> (Json<'a>, [Json<'a>; N]) {
        self.object(names, |_, _| Ok(())).unwrap_or((Json::default(), [Json::default(); N]))
    }

    /// Like [`Self::pick`]. `other` gets the name of each other member, and may read its value.
    pub(crate) fn object<const N: usize>(
        &mut self,
        names: [&str; N],
        mut other: impl FnMut(&mut Self, &str) -> Result<(), TooMany>,
    ) -> Result<(Json<'a>, [Json<'a>; N]), TooMany> {
        let mut found = [Json::default(); N];
        let start = self.next_position();
        if !self.cursor.eat(b'{') {
            return Ok((self.value(), found));
        }
        while self.cursor.peek() == Some(b'"') {
            let name = self.name();
            let before = self.next_position();
            match names.iter().position(|wanted| *wanted == name) {
                Some(index) => found[index] = self.value(),
                None => other(self, &name)?,
            }
            if self.cursor.position() == before {
                self.value();
            }
            self.cursor.eat(b',');
        }
        self.cursor.eat(b'}');
        Ok((self.cursor.json(&(start..self.cursor.position())), found))
    }

    fn name(&mut self) -> Cow<'a, str> {
        let name = self.cursor.name();
        self.cursor.eat(b':');
        let is_folded = self.any_case && name.bytes().any(|byte| byte.is_ascii_uppercase());
        if is_folded { name.to_ascii_lowercase().into() } else { name }
    }

    /// Returns whether an element follows.
    fn enter_list(&mut self) -> bool {
        self.cursor.eat(b'[') && !self.cursor.eat(b']')
    }

    fn next_position(&mut self) -> usize {
        self.cursor.peek();
        self.cursor.position()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::api::seeded(512))]

        #[test]
        fn a_walk_reads_what_views_read(text in crate::api::scan::tests::json_text()) {
            if let Ok(json) = Json::parse(text.as_bytes()) {
                prop_assert_eq!(JsonWalk::over(json).pick(["k"]), (json, json.pick(["k"])));
                let expected: Vec<_> = json.items().map(|it| (it, it.pick(["k"]))).collect();
                let listed = JsonWalk::over(json).list(|walk| Ok(walk.pick(["k"]))).unwrap();
                let each: Vec<_> = JsonWalk::over(json).each(|walk| walk.pick(["k"])).collect();
                prop_assert_eq!((&listed, &each), (&expected, &expected));
            }
        }
    }
}
