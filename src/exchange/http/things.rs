//! What a reply says of stored things, as facts to keep: who owns a new one, and what one that was
//! made in the background has cost.

use memchr::memmem;

use super::HttpExchange;
use crate::api::BatchInput;
use crate::clients::{Counts, Debt, Meter, ObjectKey, Ownership};
use crate::exchange::Env;
use crate::model::{Bill, Tokens, Usage};

/// What an exchange has for the database.
#[derive(Debug, PartialEq)]
pub(crate) enum Fact {
    /// No later write may go to the client before this is safe.
    Owned(Ownership),
    /// Nor before this is saved.
    Indebted(Debt),
    /// What it has taken so far, which stands only if no [`Fact::Used`] follows.
    Running(Counts),
    Used(Counts),
    /// An estimate for work that goes on, which stands until [`Fact::Reported`].
    Owed(StoredThing, Counts),
    Reported(StoredThing, Counts),
    /// A new file, and what it asks for if it is the input of a batch.
    Uploaded(StoredThing, Option<Box<BatchInput>>),
    /// What is owed for a batch will be reported in its output file.
    Moved(StoredThing, ObjectKey),
}

/// One stored thing.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct StoredThing {
    pub(crate) key: ObjectKey,
    pub(crate) holder: u64,
}

/// The stored things that a request names.
#[derive(Default)]
pub(crate) struct Subject {
    /// The one that its address names.
    pub(crate) key: Option<ObjectKey>,
    /// The reply describes that thing, and is not its content.
    pub(crate) is_described: bool,
    /// Ids that the reply may echo, which gives the client no claim to them.
    pub(crate) echoes: Vec<ObjectKey>,
    /// What the file that it uploads asks for.
    pub(crate) batch_input: Option<Box<BatchInput>>,
}

#[derive(Default)]
pub(super) struct Things {
    pub(super) subject: Subject,
    /// The reply may have new ids.
    pub(super) may_be_made: bool,
    /// Those that were told as [`Fact::Owned`].
    told: Vec<StoredThing>,
    made: Option<StoredThing>,
    /// The reply has the id of the subject.
    pub(super) echoes_subject: bool,
    /// The work on it goes on.
    pub(super) is_unfinished: bool,
}

impl Things {
    pub(super) fn new(subject: Subject, may_be_made: bool) -> Self {
        Self { subject, may_be_made, ..Self::default() }
    }
}

impl HttpExchange {
    /// The next thing to keep. Take them all before [`HttpExchange::next_write`].
    pub(crate) fn next_fact(&mut self, env: &Env<'_>) -> Option<Fact> {
        if self.exchange.end().is_some() && !self.exchange.meter.is_closed() {
            self.book(env);
        }
        let meter = &mut self.exchange.meter;
        (self.facts.pop_front().or_else(|| meter.take_debt().map(Fact::Indebted)))
            .or_else(|| meter.take_running().map(Counts::of_request).map(Fact::Running))
    }

    pub(crate) fn meter(&mut self) -> &mut Meter {
        &mut self.exchange.meter
    }

    /// Notes that the reply is about the thing with this id, which is new if a write returned it.
    pub(super) fn note_made(&mut self, id: &str) {
        let key = ObjectKey::of(id);
        let is_stored = self.inference.as_ref().is_none_or(|it| it.scan.asks_to_store(it.api));
        if is_stored && !self.things.subject.echoes.contains(&key) {
            let Some(place) = self.own(id, self.things.subject.key.is_none()) else { return };
            self.things.made = Some(place);
            if self.inference.is_none() {
                self.facts.push_back(Fact::Uploaded(place, self.things.subject.batch_input.take()));
            }
        }
    }

    /// Makes the thing the client's. `None` if that has been done. Only one that `is_new` can
    /// take the place of an earlier thing with its id.
    pub(super) fn own(&mut self, id: &str, is_new: bool) -> Option<StoredThing> {
        let place = self.place(ObjectKey::of(id)).filter(|it| !self.things.told.contains(it))?;
        self.things.told.push(place);
        let request = &self.exchange.query().request;
        let is_in = |body: &[u8]| memmem::find(body, id.as_bytes()).is_some();
        // Some engines let a client choose the id, which must be no way to take a thing over.
        let may_be_chosen =
            id.contains(&*request.id) || self.charges.body().is_none_or(|it| is_in(&it));
        self.facts.push_back(Fact::Owned(Ownership {
            key: place.key,
            holder: place.holder,
            owner: request.sender.owner,
            is_response: self.inference.is_some(),
            is_fresh: is_new && !may_be_chosen,
        }));
        Some(place)
    }

    /// Whether the reply tells of work that an earlier request has ordered.
    pub(super) fn is_follow_up(&self) -> bool {
        self.things.subject.key.is_some()
            && (!self.things.may_be_made || self.things.echoes_subject)
    }

    /// A follow-up has been read to its end.
    pub(super) fn settle(&mut self, usage: Usage, output_file: Option<&str>) {
        let Some(place) = self.things.subject.key.and_then(|key| self.place(key)) else { return };
        if usage.output_tokens.is_some() && !self.things.is_unfinished {
            let mut bill = Bill::default();
            bill.set_prompt(usage.prompt_tokens, Tokens::ZERO);
            bill.cached = usage.cached_tokens.map_or(0, Tokens::whole).min(bill.prompt);
            bill.add_output(usage.output_tokens, Tokens::ZERO);
            self.facts.push_back(Fact::Reported(
                place,
                Counts { requests: 0, ..Counts::of_request(bill) },
            ));
        } else if let Some(file) = output_file {
            self.facts.push_back(Fact::Moved(place, ObjectKey::of(file)));
        }
    }

    fn book(&mut self, env: &Env<'_>) {
        let was_reported = self.exchange.bill().output > self.exchange.bill().estimated_output;
        let is_unfinished = self.exchange.meter.is_background()
            || (self.inference.is_none() && self.things.is_unfinished);
        let goes_on = self.things.made.filter(|_| is_unfinished && !was_reported);
        let Some(bill) = self.exchange.close_meter(goes_on.is_some(), env.now) else { return };
        let counts = Counts::of_request(bill);
        match goes_on {
            Some(place) => self.facts.extend([
                Fact::Used(Counts { requests: 1, ..Counts::default() }),
                Fact::Owed(place, Counts { requests: 0, ..counts }),
            ]),
            None => self.facts.push_back(Fact::Used(counts)),
        }
    }

    fn place(&self, key: ObjectKey) -> Option<StoredThing> {
        let attempt = self.exchange.report().attempts.last()?;
        Some(StoredThing { key, holder: attempt.backend.replica.backend.holder() })
    }
}
