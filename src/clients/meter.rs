//! The one place where a request's tokens are reserved, counted as they flow, and booked.
//!
//! What an engine reports is taken as it is. The rest is estimated from the request and the reply
//! alone, so that no other client's traffic bears on a bill.
//!
//! A client that hangs up on a JSON reply pays for what the engine should have made by then. A
//! background response or a batch is booked as an estimate, which the engine's counts replace if
//! the client fetches the result through the same gateway within two days.

use super::{Debt, Draw, Expectation, Limited, Permit};
use crate::api::Problem;
use crate::config::TokenPrice;
use crate::model::{Bill, Instant, Millis, Tokens, Usage};

/// With the time until the next commit, this is what a crash loses of a stream.
const TOLD_EVERY: Millis = Millis(500.0);
/// No request takes so many, so an engine that says so is wrong.
const MOST_TOKENS: Tokens = Tokens(1e10);

/// A stream's tokens are taken from its quotas this far ahead, so that few events take their locks.
const DRAWN_AHEAD: u64 = 32;

#[derive(Default)]
pub(crate) struct Meter {
    /// A named client's, and its person's.
    permits: Vec<Permit>,
    draws: Vec<Draw>,
    /// That of the attempt's backend, with the bill before it.
    backend_draw: Option<Box<(Draw, Bill)>>,
    /// Of the model that serves it.
    price: TokenPrice,
    /// The tokens that the draws have been told of.
    drawn: u64,
    debts: Vec<Debt>,
    expectation: Expectation,
    /// Of the attempts that have ended.
    bill: Bill,
    is_closed: bool,
    told_at: Instant,
    untold: Option<Bill>,
}

impl Meter {
    pub(crate) fn new(permits: Vec<Permit>, expectation: Expectation) -> Self {
        Self { permits, expectation, ..Self::default() }
    }

    pub(crate) fn expectation(&self) -> Expectation {
        self.expectation
    }

    /// Sets aside what the request is likely to take, if its limits have room.
    pub(crate) fn reserve(&mut self, now: Instant) -> Result<(), Limited> {
        self.told_at = now;
        let mut unreserved = self.permits.iter_mut().filter(|permit| !permit.has_reserved());
        unreserved.try_for_each(|permit| permit.reserve(self.expectation, now))
    }

    pub(crate) fn add_draw(&mut self, draw: Draw) {
        self.draws.push(draw);
    }

    /// A request that is refused for its tokens does not count as one.
    pub(crate) fn withdraw(self) {
        for mut permit in self.permits {
            permit.return_prompt();
            permit.withdraw();
        }
    }

    pub(crate) fn begin_attempt(&mut self, price: TokenPrice) {
        (self.price, self.backend_draw) = (price, None);
    }

    /// The attempt's backend has a quota of its own.
    pub(crate) fn draw_for_backend(&mut self, draw: Draw) {
        self.backend_draw = Some(Box::new((draw, Bill { prompt: 0, cached: 0, ..self.bill })));
    }

    /// The attempt under way has come this far. `output` stands in for what `usage` lacks.
    pub(crate) fn flow(&mut self, usage: Usage, output: Tokens, now: Instant) {
        let is_due = now - self.told_at >= TOLD_EVERY;
        if !self.permits.is_empty() || self.backend_draw.is_some() || is_due {
            let so_far = self.with_attempt(self.current(usage, output), output);
            self.permits.iter_mut().for_each(|permit| permit.spend(so_far.total(), now));
            if so_far.output > 0 && so_far.total() > self.drawn {
                self.draw(Bill { output: so_far.output.saturating_add(DRAWN_AHEAD), ..so_far });
            }
            if is_due && so_far.output > 0 {
                (self.untold, self.told_at) = (Some(so_far), now);
            }
        }
    }

    /// What must be saved before the client gets more of its reply.
    pub(crate) fn take_debt(&mut self) -> Option<Debt> {
        self.debts.pop()
    }

    fn draw(&mut self, so_far: Bill) {
        self.drawn = so_far.total();
        self.debts.extend(self.draws.iter_mut().filter_map(|draw| draw.spend(so_far, self.price)));
        if let Some((draw, before)) = self.backend_draw.as_deref_mut() {
            let own = Bill { output: so_far.output.saturating_sub(before.output), ..so_far };
            self.debts.extend(draw.spend(own, self.price));
        }
    }

    /// What a long reply has taken so far, every now and then.
    pub(crate) fn take_running(&mut self) -> Option<Bill> {
        self.untold.take().filter(|_| !self.is_closed)
    }

    /// An attempt has given its whole reply. One that `continues` another reports that one's too.
    pub(crate) fn finish_attempt(&mut self, usage: Usage, output: Tokens, continues: bool) {
        self.bill = self.with_attempt(usage, output);
        if let Some(whole) = usage.output_tokens.filter(|&it| continues && it < MOST_TOKENS) {
            self.bill.output = whole.whole();
            self.bill.estimated_output = self.bill.estimated_output.min(self.bill.output);
        }
        self.draw(self.bill);
    }

    /// An attempt was cut short, and the client pays for it all the same.
    pub(crate) fn cut_attempt(&mut self, usage: Usage, output: Tokens) {
        self.bill = self.with_attempt(self.current(usage, output), output);
        self.draw(self.bill);
    }

    /// The engine goes on after the request has ended, so the output is taken to be what was set
    /// aside for it, until a later request shows what it was.
    pub(crate) fn expect_more(&mut self) {
        let likely = match self.expectation {
            Expectation::Work { longest_reply: Some(_), is_background: true, .. } => MOST_TOKENS,
            _ => self.permits.first().map_or(Tokens::ZERO, Permit::likely_output),
        };
        let more = self.expectation.bounded(likely) - self.bill.output.into();
        self.bill.add_output(None, more.max(Tokens::ZERO));
    }

    /// The engines have done their work. The client's place is freed before it has the reply's end,
    /// on which it may send its next request at once.
    pub(crate) fn release(&mut self, now: Instant) {
        self.permits.iter_mut().for_each(|permit| permit.release(now));
    }

    /// Gives what is to be booked, the first time only.
    pub(crate) fn close(&mut self, now: Instant) -> Option<Bill> {
        if std::mem::replace(&mut self.is_closed, true) {
            return None;
        }
        self.permits.drain(..).for_each(|permit| permit.settle(self.bill, now));
        self.draw(self.bill);
        (self.draws, self.backend_draw) = (Vec::new(), None);
        Some(self.bill)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn bill(&self) -> Bill {
        self.bill
    }

    /// Why a session that has no end of its own must end now.
    pub(crate) fn overdraft(&self, now: Instant) -> Option<Problem> {
        let mut draws = self.draws.iter().chain(self.backend_draw.iter().map(|it| &it.0));
        let limited = self.permits.iter().find_map(|permit| permit.overdraft(now));
        limited.map(|it| it.problem).or_else(|| draws.find_map(Draw::overdraft))
    }

    pub(crate) fn is_background(&self) -> bool {
        matches!(self.expectation, Expectation::Work { is_background: true, .. })
    }

    pub(crate) fn counts_tokens(&self) -> bool {
        self.expectation != Expectation::Nothing
    }

    /// An opening event may report one token, long before the last reports them all.
    fn current(&self, usage: Usage, output: Tokens) -> Usage {
        let is_current = |reported: &Tokens| *reported >= self.expectation.bounded(output);
        Usage { output_tokens: usage.output_tokens.filter(is_current), ..usage }
    }

    fn with_attempt(&self, usage: Usage, output: Tokens) -> Bill {
        let mut bill = self.bill;
        if self.counts_tokens() {
            let believed = |tokens: Option<Tokens>| tokens.filter(|&tokens| tokens < MOST_TOKENS);
            bill.set_prompt(believed(usage.prompt_tokens), self.expectation.prompt());
            bill.cached = usage.cached_tokens.map_or(0, Tokens::whole).min(bill.prompt);
            bill.add_output(believed(usage.output_tokens), self.expectation.bounded(output));
        }
        bill
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::clients::Limits;
    use crate::config::ClientSpec;
    use crate::model::PromptSize;

    struct Rig(Arc<Limits>, Arc<ClientSpec>);

    fn at(seconds: f64) -> Instant {
        Instant::START + Millis::seconds(seconds)
    }

    impl Rig {
        fn new(tokens_per_minute: u64) -> Self {
            let client =
                ClientSpec { tokens_per_minute, requests_per_minute: 10, ..ClientSpec::new("a") };
            Self(Arc::default(), Arc::new(client))
        }

        fn ask(
            &self,
            prompt: u64,
            longest_reply: Option<u64>,
            now: Instant,
        ) -> Result<Meter, Limited> {
            let prompt = PromptSize { likely: prompt, least: prompt, is_partial: false };
            let expectation =
                Expectation::Work { prompt, replies: 1, longest_reply, is_background: false };
            let mut meter = Meter::new(vec![self.0.admit(&self.1, now).unwrap()], expectation);
            match meter.reserve(now) {
                Ok(()) => Ok(meter),
                Err(limited) => {
                    meter.withdraw();
                    Err(limited)
                }
            }
        }

        fn wait(&self, prompt: u64, now: Instant) -> Option<u64> {
            self.ask(prompt, Some(100), now).err()?.problem.retry_after
        }
    }

    fn end(mut meter: Meter, prompt: u64, output: u64, now: Instant) {
        let usage = Usage {
            prompt_tokens: Some(prompt.into()),
            output_tokens: Some(output.into()),
            ..Usage::default()
        };
        meter.finish_attempt(usage, Tokens::ZERO, false);
        assert_eq!(
            (meter.close(now).map(Bill::total), meter.close(now)),
            (Some(prompt + output), None)
        );
    }

    #[test]
    fn tokens_are_reserved_by_estimate_and_settled_by_use() {
        let rig = Rig::new(1000);
        let first = rig.ask(700, Some(100), at(0.0)).unwrap();
        assert_eq!(rig.wait(300, at(10.0)), Some(50));
        end(first, 450, 50, at(11.0));
        end(rig.ask(300, Some(100), at(12.0)).unwrap(), 1300, 100, at(30.0));
        assert_eq!(rig.wait(1, at(80.0)), Some(10));
        assert!(rig.ask(1001, None, at(90.0)).err().unwrap().problem.is_hopeless);
        assert!(rig.ask(1000, None, at(90.0)).is_ok());
        assert_eq!(rig.0.allowance(&rig.1, at(90.0)).unwrap().requests.unwrap().remaining, 9);
    }

    #[test]
    fn what_is_set_aside_outlasts_the_minute_and_comes_back_however_the_request_ends() {
        let rig = Rig::new(1000);
        let open = [0, 1].map(|_| rig.ask(1, None, at(0.0)).unwrap());
        assert!(rig.ask(1, None, at(100.0)).err().unwrap().patience > Millis::seconds(1.0));
        drop(open);
        assert!(rig.ask(1, None, at(100.0)).is_ok());
    }

    #[test]
    fn a_reply_far_over_the_limit_is_paid_off_at_its_pace() {
        let rig = Rig::new(1000);
        end(rig.ask(1, None, at(0.0)).unwrap(), 1, 4999, at(0.0));
        assert_eq!([rig.wait(1, at(230.0)), rig.wait(1, at(240.0))], [Some(10), None]);
    }
}
