//! A conversation, decoded a turn at a time, so that its length costs no memory.

use std::iter::Peekable;

use super::{Item, Part, Role};
use crate::api::json::{MOST_ELEMENTS, TooMany};
use crate::api::neutral::Untranslatable;

type Items<'a> = Box<dyn Iterator<Item = Result<Item<'a>, Untranslatable>> + 'a>;

/// A turn is the items that must be seen together: a message with the system messages after it,
/// or the assistant's items with all that follows their calls before it speaks again.
pub(crate) struct Turns<'a> {
    items: Peekable<Items<'a>>,
    keeps_users_together: bool,
}

impl<'a> Turns<'a> {
    /// `system` stands before the `items`.
    pub(crate) fn new<E: Into<Untranslatable>>(
        system: Option<Item<'a>>,
        items: impl Iterator<Item = Result<Item<'a>, E>> + 'a,
    ) -> Self {
        let items = system.map(Ok).into_iter().chain(items.map(|item| item.map_err(Into::into)));
        Self { items: (Box::new(items) as Items<'a>).peekable(), keeps_users_together: false }
    }

    /// From here on, every turn lasts until the assistant speaks again.
    pub(crate) fn keep_users_together(&mut self) {
        self.keeps_users_together = true;
    }

    /// Empty after the last.
    pub(crate) fn next_turn(&mut self) -> Result<Vec<Item<'a>>, Untranslatable> {
        let (mut turn, mut weight) = (Vec::new(), 0);
        let (mut last_speaker, mut has_calls) = (None, false);
        while let Some(item) = self.items.next_if(|next| {
            let belongs = |next: &Item<'_>| match next.role {
                role if role.instructs() => true,
                Role::Assistant => {
                    last_speaker == Some(Role::Assistant)
                        && (has_calls
                            || turn.last().is_some_and(|last: &Item<'_>| !last.role.instructs()))
                }
                _ => has_calls || self.keeps_users_together,
            };
            turn.is_empty() || next.as_ref().is_ok_and(belongs)
        }) {
            let item = item?;
            weight += item.parts.iter().map(Part::weight).sum::<usize>().max(1);
            if weight > MOST_ELEMENTS {
                return Err(TooMany.into());
            }
            has_calls |= item.has_calls();
            last_speaker = Some(item.role).filter(|role| !role.instructs()).or(last_speaker);
            turn.push(item);
        }
        Ok(turn)
    }

    pub(crate) fn are_over(&mut self) -> bool {
        self.items.peek().is_none()
    }
}

impl Default for Turns<'_> {
    fn default() -> Self {
        Self::new::<Untranslatable>(None, std::iter::empty())
    }
}
