//! A request's part of its client's tokens a minute.
//!
//! Its prompt counts at once, and its output as it flows. For what is yet to come, a likely reply is
//! set aside, so that a burst cannot pass the limit before any of it has been seen. A request that
//! lacks room only for that reason waits, since most replies are far shorter.

use super::{Limited, Permit, TOKENS, over, refusal};
use crate::clients::Expectation;
use crate::model::{Bill, Instant, Millis, Tokens};

/// A client may have its reply a moment before another gateway knows that it has ended.
const UNTIL_SETTLED: Millis = Millis(150.0);
/// How long a request waits for tokens that are set aside to come back.
const UNTIL_REPLIES_END: Millis = Millis::seconds(10.0);
/// Set aside for a reply however short the client's last ones were. Most chat replies fit.
const LEAST_SET_ASIDE: u64 = 2048;
/// Set aside before any of its replies has been seen, unless that is over half of the limit.
const FIRST_SET_ASIDE: u64 = 16_384;
const FIRST_USUAL_REPLY: f64 = 128.0;
/// Flowing tokens are counted in steps of this size, so that few events take the lock.
const FLOW_STEP: u64 = 32;

/// What one request has of its client's tokens.
#[derive(Default)]
pub(super) struct Drawn {
    spent: u64,
    /// Where in the window its prompt is.
    prompt_at: Option<Instant>,
    set_aside: u64,
    likely_output: u64,
    /// How many of its replies will be seen, and so teach a length.
    replies: u64,
}

impl Permit {
    /// Lets the request in if its prompt and a usual reply fit.
    pub(in crate::clients) fn reserve(
        &mut self,
        expectation: Expectation,
        now: Instant,
    ) -> Result<(), Limited> {
        let (client, most) = (&self.client, self.client.tokens_per_minute);
        let (prompt, replies, longest, is_background) = match expectation {
            Expectation::Nothing => return Ok(()),
            Expectation::Unknown => (Default::default(), 1, None, false),
            Expectation::Work { prompt, replies, longest_reply, is_background } => {
                (prompt, replies, longest_reply, is_background)
            }
        };
        self.drawn.likely_output = LEAST_SET_ASIDE;
        if most == 0 {
            return Ok(());
        }
        if prompt.least > most {
            let limit =
                format!("{TOKENS}, which this prompt of about {} is over alone", prompt.likely);
            let mut limited = refusal(client, most, &limit, Millis::FOREVER);
            limited.problem.is_hopeless = true;
            return Err(limited);
        }
        let books = &mut *self.limits.0.lock();
        let (account, peers) = (books.accounts.entry(client.id).or_default(), &mut books.peers);
        let all =
            |each: u64| each.min(longest.unwrap_or(u64::MAX)).saturating_mul(replies).min(most);
        let usual = account.replies.map_or(FIRST_USUAL_REPLY, |it| it.usual);
        let needed = prompt.likely.saturating_add(all(usual as u64)).clamp(1, most);
        if now < account.in_debt_until {
            return Err(refusal(client, most, TOKENS, account.in_debt_until - now));
        }
        let may_come_back = account.tokens.fits_but_for_set_aside(needed, most, now);
        let patience = if may_come_back { UNTIL_REPLIES_END } else { UNTIL_SETTLED };
        over(client, most, TOKENS, account.tokens.judge(needed, most, peers, now)).map_err(
            |it| Limited {
                patience: it.patience.max(patience),
                fits_in: account.tokens.fits_in(needed, most, now),
                ..it
            },
        )?;

        let likely_output = all(match (account.replies, longest) {
            (_, longest) if is_background => longest.unwrap_or(most),
            (Some(lengths), _) => LEAST_SET_ASIDE.max(lengths.longest as u64),
            (None, _) => FIRST_SET_ASIDE.min(most.div_ceil(2)),
        });
        let stored = match account.replies {
            _ if !prompt.is_partial => 0,
            Some(lengths) => lengths.longest_context as u64,
            None => FIRST_SET_ASIDE.min(most.div_ceil(2)),
        };
        let (spent, set_aside) =
            (prompt.likely.min(most), likely_output.saturating_add(stored).min(most));
        let prompt_at = Some(account.tokens.add(spent, peers, now));
        account.tokens.change_set_aside(0, set_aside, peers);
        peers.note_change(client);
        let replies = if is_background { 0 } else { replies };
        self.drawn = Drawn { spent, prompt_at, set_aside, likely_output, replies };
        Ok(())
    }

    /// The request has taken this many tokens so far.
    pub(in crate::clients) fn spend(&mut self, so_far: u64, now: Instant) {
        let Drawn { spent, set_aside, prompt_at, .. } = self.drawn;
        if prompt_at.is_none() || so_far < spent.saturating_add(FLOW_STEP) {
            return;
        }
        // A reply that has outgrown what was set aside will go on for a while yet.
        let ahead = self.drawn.likely_output.min(LEAST_SET_ASIDE) / 4;
        let left = set_aside.saturating_sub(so_far - spent).max(ahead);
        self.change(|account, peers| {
            account.tokens.add(so_far - spent, peers, now);
            account.tokens.change_set_aside(set_aside, left, peers);
        });
        (self.drawn.spent, self.drawn.set_aside) = (so_far, left);
    }

    /// Ends the request, with the tokens that it took.
    pub(in crate::clients) fn settle(mut self, bill: Bill, now: Instant) {
        self.release(now);
        let Drawn { spent, prompt_at: Some(prompt_at), set_aside, replies, .. } =
            std::mem::take(&mut self.drawn)
        else {
            return;
        };
        let most = self.client.tokens_per_minute;
        self.change(|account, peers| {
            account.tokens.change_set_aside(set_aside, 0, peers);
            match bill.total().checked_sub(spent) {
                Some(more) => _ = account.tokens.add(more, peers, now),
                None => account.tokens.give_back(spent - bill.total(), prompt_at),
            }
            if let Some(each) = bill.output.checked_div(replies).filter(|_| bill.total() > 0) {
                account.learn_lengths(each as f64, bill.total() as f64);
            }
            account.note_debt(most, now);
        });
    }

    pub(super) fn return_set_aside(&mut self) {
        let set_aside = std::mem::take(&mut self.drawn.set_aside);
        if set_aside > 0 {
            self.change(|account, peers| account.tokens.change_set_aside(set_aside, 0, peers));
        }
    }

    pub(in crate::clients) fn has_reserved(&self) -> bool {
        self.drawn.prompt_at.is_some()
    }

    /// For a request that a later limit has refused.
    pub(in crate::clients) fn return_prompt(&mut self) {
        if let Some(at) = self.drawn.prompt_at.take() {
            let spent = std::mem::take(&mut self.drawn.spent);
            self.change(|account, _| account.tokens.give_back(spent, at));
        }
    }

    pub(in crate::clients) fn likely_output(&self) -> Tokens {
        self.drawn.likely_output.into()
    }

    pub(in crate::clients) fn overdraft(&self, now: Instant) -> Option<Limited> {
        let quota = self.limits.allowance(&self.client, now)?.tokens?;
        (quota.remaining == 0).then(|| refusal(&self.client, quota.limit, TOKENS, quota.full_in))
    }
}
