//! A request's body, with the places of its members if a pass over it has noted them.

use super::{Json, Span};

/// Of one member of an object.
#[derive(Clone, Debug)]
pub(crate) struct MemberSpans {
    pub(crate) key: Span,
    pub(crate) value: Span,
}

#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    body: &'a [u8],
    /// Empty if they are not known.
    members: &'a [MemberSpans],
}

impl<'a> Object<'a> {
    /// `body` has been parsed, scanned or written here.
    pub(crate) fn new(body: &'a [u8], members: &'a [MemberSpans]) -> Self {
        Self { body, members }
    }

    pub(crate) fn members(self) -> impl Iterator<Item = (Json<'a>, Json<'a>)> {
        let at =
            move |span: &Span| Json::checked_body(self.body.get(span.clone()).unwrap_or(b"null"));
        let unknown = if self.members.is_empty() { self.body } else { b"null" };
        let known = self.members.iter().map(move |it| (at(&it.key), at(&it.value)));
        known.chain(Json::checked_body(unknown).members())
    }
}
