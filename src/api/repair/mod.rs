//! Changes to a request that its backend needs. Each is made on the neutral form, whether the
//! request is translated or stays in its own API.
//!
//! A turn is repaired by what it and earlier turns hold, never later ones. So a conversation that
//! grows keeps the bytes that the engine has cached.

mod billing_line;
mod call_ids;
mod fields;
mod functions;
mod own_api;
mod reasoning;
mod roles;
#[cfg(test)]
mod tests;

pub(super) use self::fields::{changed_with_field, limit_field};
use self::functions::Functions;
pub(super) use self::own_api::{ConversationCodec, in_own_api, write_content};
use super::neutral::{Item, LoweredTools, NeutralRequest};
use super::translate::{Destination, Untranslatable};
use super::{Api, Need, Needs};

/// The repairs of one request, which are made as its turns are read.
pub(super) struct Repairs<'a> {
    needs: Needs,
    speaks_ollama: bool,
    functions: Option<Functions<'a>>,
    is_first_turn: bool,
    calls_renamed: u64,
    has_changed_items: bool,
    /// The conversation ends in a round of calls whose reasoning was removed.
    is_in_round_without_reasoning: bool,
}

impl<'a> Repairs<'a> {
    /// Chat has plain functions alone, and reasoning only as text.
    pub(super) fn for_translation(
        request: &mut NeutralRequest<'a>,
        to: &Destination<'_>,
    ) -> Result<Self, Untranslatable> {
        if to.needs.has(Need::StandardFields) {
            fields::keep_standard_options(request);
        }
        if to.needs.has(Need::NoReasoningEffort) {
            request.keep_options(|name| name != "reasoning_effort");
        }
        let needs = to.needs.with(Need::PlainFunctions).with(Need::NoSealedReasoning);
        Self::begin(request, needs, None, to)
    }

    /// `own_api` is `None` for a translation.
    fn begin(
        request: &mut NeutralRequest<'a>,
        needs: Needs,
        own_api: Option<Api>,
        to: &Destination<'_>,
    ) -> Result<Self, Untranslatable> {
        let searches = own_api == Some(Api::Messages) && to.quirks().searches_the_web;
        let functions = needs.has(Need::PlainFunctions).then(|| Functions::of(request, searches));
        if needs.has(Need::AlternatingRoles) {
            request.turns.keep_users_together();
        }
        Ok(Self {
            needs,
            speaks_ollama: own_api.is_some() && to.quirks().speaks_ollama,
            functions: functions.transpose()?,
            is_first_turn: true,
            calls_renamed: 0,
            has_changed_items: false,
            is_in_round_without_reasoning: false,
        })
    }

    /// `None` after the last. A repair may leave a turn empty.
    pub(super) fn next_turn(
        &mut self,
        request: &mut NeutralRequest<'a>,
    ) -> Result<Option<Vec<Item<'a>>>, Untranslatable> {
        if request.turns.are_over() {
            return Ok(None);
        }
        let mut turn = request.turns.next_turn()?;
        let (items, is_first) = (turn.len(), std::mem::take(&mut self.is_first_turn));
        if self.needs.has(Need::NoBillingLine) {
            billing_line::remove(&mut turn);
        }
        if self.needs.has(Need::NoSealedReasoning) {
            reasoning::unseal(&mut turn, self.speaks_ollama);
        }
        if self.needs.has(Need::NoOpenReasoning) {
            let had_reasoning = has_reasoning(&turn);
            reasoning::remove_open(&mut turn);
            self.is_in_round_without_reasoning = turn.iter().any(Item::has_calls)
                && !has_reasoning(&turn)
                && (had_reasoning || self.is_in_round_without_reasoning);
        }
        if let Some(functions) = &mut self.functions {
            functions.lower_turn(&mut turn, request)?;
        }
        if self.needs.has(Need::OneSystemMessage) {
            turn = roles::fold_system(turn, is_first, request.follows_stored);
        }
        if self.needs.has(Need::AlternatingRoles) {
            turn = roles::join_users(turn);
        }
        if self.needs.has(Need::PlainCallIds) {
            call_ids::make_plain(&mut turn, &mut self.calls_renamed);
        }
        self.has_changed_items |= turn.len() != items || turn.iter().any(|item| item.is_changed);
        Ok(Some(turn))
    }

    /// Once the turns are read, which may bring tools of their own.
    pub(super) fn finish(
        self,
        request: &mut NeutralRequest<'a>,
    ) -> Result<LoweredTools, Untranslatable> {
        self.functions.map_or_else(|| Ok(LoweredTools::default()), |it| it.finish(request))
    }
}

fn has_reasoning(turn: &[Item<'_>]) -> bool {
    turn.iter().flat_map(Item::reasonings).next().is_some()
}

/// Keeps the parts for which `keep` is true, and the items that this does not leave empty.
fn retain_parts<'a>(
    turn: &mut Vec<Item<'a>>,
    mut keep: impl FnMut(&mut super::neutral::Part<'a>) -> bool,
) {
    turn.retain_mut(|item| {
        let parts = item.parts.len();
        item.parts.retain_mut(&mut keep);
        item.is_changed |= item.parts.len() != parts || item.parts.iter().any(|it| it.is_changed);
        parts == 0 || !item.parts.is_empty()
    });
}
