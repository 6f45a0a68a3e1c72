//! What an engine's hit counters show of its cache, where its replies report no cached tokens.
//!
//! The counters do not say which request hit. So they are compared with a run of long turns, and all
//! other traffic is taken to have hit or missed, whichever surprises less.

use super::size::SizeEvidence;
use crate::engines::Gauges;
use crate::model::Tokens;

/// Enough that a turn on either side of a scrape does not matter.
const TURNS: f64 = 32.0;
/// Our tokens are estimated from bytes, and an engine caches whole blocks.
const ERROR: f64 = 0.03;

/// The long turns that were sent since the counters were last read.
#[derive(Default)]
pub(super) struct Counters {
    /// Queries and hits.
    last_read: Option<(Tokens, Tokens)>,
    turns: f64,
    prompts: Tokens,
    expected: Tokens,
    /// The turns that should find their context.
    residents: f64,
    /// What the others had there, and should have lost.
    evicted: Tokens,
}

impl Counters {
    pub(super) fn sent(
        &mut self,
        prompt: Tokens,
        expected: Tokens,
        is_resident: bool,
        evicted: Tokens,
    ) {
        self.turns += 1.0;
        self.residents += f64::from(is_resident);
        self.prompts += prompt;
        self.expected += expected;
        self.evicted += evicted;
    }

    pub(super) fn read(&mut self, gauges: &Gauges) -> Option<SizeEvidence> {
        let now = gauges.prefix_queries.map(Tokens).zip(gauges.prefix_hits.map(Tokens));
        if self.last_read.is_some() && (1.0..TURNS).contains(&self.turns) {
            return None;
        }
        let run = std::mem::replace(self, Self { last_read: now, ..Self::default() });
        let (now, then) = now.zip(run.last_read).filter(|_| run.turns > 0.0)?;
        run.evidence(now.0 - then.0, now.1 - then.1)
    }

    fn evidence(&self, queries: Tokens, hits: Tokens) -> Option<SizeEvidence> {
        // The engine has yet to look at most of them, or has restarted.
        if queries < self.prompts / 2.0 {
            return None;
        }
        let others = (queries - self.prompts).max(Tokens::ZERO);
        let expected = self.expected * (queries / self.prompts).min(1.0);
        let (error, turn) = (ERROR * self.prompts, self.prompts / self.turns);
        let misses = ((expected - hits - error) / turn).clamp(0.0, self.residents);
        let finds = ((hits - others - expected - error).min(self.evicted) / turn).max(0.0);
        Some(SizeEvidence { hits: self.residents - misses, misses, finds })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 32 turns of 1,000 tokens, of which 24 should hit.
    fn misses_and_finds(queries: f64, hits: f64) -> Option<(u32, u32)> {
        let gauges = |queries, hits| Gauges {
            prefix_queries: Some(500.0 + queries),
            prefix_hits: Some(100.0 + hits),
            ..Gauges::default()
        };
        let mut counters = Counters::default();
        for turn in 0..32 {
            assert!(counters.read(&gauges(0.0, 0.0)).is_none());
            let kept = Tokens(if turn < 24 { 1000.0 } else { 0.0 });
            counters.sent(Tokens(1000.0), kept, turn < 24, Tokens(1000.0) - kept);
        }
        let evidence = counters.read(&gauges(queries, hits))?;
        Some((evidence.misses.round() as u32, evidence.finds.round() as u32))
    }

    #[test]
    fn only_what_nothing_else_explains_is_a_surprise() {
        assert_eq!(misses_and_finds(32e3, 24e3), Some((0, 0)));
        assert_eq!(misses_and_finds(32e3, 13e3), Some((10, 0)));
        assert_eq!(misses_and_finds(32e3, 31e3), Some((0, 6)));
        assert_eq!(misses_and_finds(24e3, 18e3), Some((0, 0)), "our sizes are too large");
        assert_eq!(misses_and_finds(60e3, 50e3), Some((0, 0)), "other traffic may have hit");
        assert_eq!(misses_and_finds(60e3, 24e3), Some((0, 0)), "or have missed");
        assert_eq!(misses_and_finds(-500.0, -100.0), None);
    }
}
