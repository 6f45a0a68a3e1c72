//! A continuously batching engine, with no clock: the caller lets each step's time pass.
//!
//! A step makes one token for every decoding sequence and spends up to `batch_tokens` on
//! prefill, first come first served:
//!
//! ```text
//! step = step_ms + prefill_ms × prefill tokens + attention_ms × Σ new × (before + new / 2)
//!        + decode_ms × sequences + context_ms × their tokens
//! ```
//!
//! A sequence reserves memory for its prompt and whole reply when it starts, so none is preempted.
//! What only host memory has is copied back first, one sequence at a time, beside the steps.

use std::collections::VecDeque;

use crate::Spec;
use crate::cache::BlockCache;

/// One request.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    /// Chained hashes of the prompt's whole blocks.
    pub blocks: Vec<u64>,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
}

/// A token that a step made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    pub job: u64,
    /// Tokens of this reply so far, this one included.
    pub count: usize,
    pub last: bool,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: usize,
}

/// What `/metrics` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub kv_usage: f64,
    pub prompt_tokens: u64,
    /// From either memory.
    pub cached_tokens: u64,
    /// Those of them that came from host memory.
    pub restored_tokens: u64,
}

struct Sequence {
    job: Job,
    cached: usize,
    /// What is left of its copy from host memory, in milliseconds.
    restoring: f64,
    prefilled: usize,
    generated: usize,
}

pub struct Engine {
    spec: Spec,
    waiting: VecDeque<Job>,
    running: Vec<Sequence>,
    cache: BlockCache,
    host: Option<BlockCache>,
    /// Memory outside the shared blocks: the ends of prompts, and replies.
    private_tokens: usize,
    prompt_tokens: u64,
    cached_tokens: u64,
    restored_tokens: u64,
}

impl Engine {
    pub fn new(spec: Spec) -> Engine {
        let spec = Spec {
            batch_tokens: spec.batch_tokens.max(1),
            kv_tokens: spec.kv_tokens.max(1),
            block_tokens: spec.block_tokens.clamp(1, 1 << 20),
            max_seqs: spec.max_seqs.max(1),
            ..spec
        };
        Engine {
            spec,
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache: BlockCache::default(),
            host: (spec.host_tokens > 0).then(BlockCache::default),
            private_tokens: 0,
            prompt_tokens: 0,
            cached_tokens: 0,
            restored_tokens: 0,
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn set_slowdown(&mut self, slowdown: f64) {
        self.spec.slowdown = slowdown;
    }

    pub fn submit(&mut self, mut job: Job) {
        job.prompt_tokens = job.prompt_tokens.max(1);
        job.output_tokens = job.output_tokens.max(1);
        job.blocks.truncate(job.prompt_tokens / self.spec.block_tokens);
        self.waiting.push_back(job);
    }

    /// Puts the first blocks of a prompt in the cache, as if they had just been computed.
    pub fn preload(&mut self, blocks: &[u64]) {
        self.cache.acquire(blocks);
        self.cache.release(blocks, blocks.len());
    }

    /// As a sleep does. Call it while nothing runs.
    pub fn drop_cache(&mut self, keeps_host: bool) {
        self.cache.shrink_to(0);
        self.host.iter_mut().filter(|_| !keeps_host).for_each(|host| host.shrink_to(0));
    }

    pub fn abort(&mut self, id: u64) {
        match self.running.iter().position(|sequence| sequence.job.id == id) {
            Some(index) => self.retire(index),
            None => self.waiting.retain(|job| job.id != id),
        }
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_usage: (self.used_tokens() as f64 / self.spec.kv_tokens as f64).min(1.0),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            restored_tokens: self.restored_tokens,
        }
    }

    /// Schedules a step and returns its milliseconds, or `None` when there is no work.
    pub fn begin_step(&mut self) -> Option<f64> {
        let (mut budget, mut decoding, mut context) = (self.spec.batch_tokens, 0, 0);
        let (mut index, mut attended, mut first_copy) = (0, 0.0, None);
        while index < self.running.len() || (budget > 0 && self.start_next()) {
            let sequence = &mut self.running[index];
            let left = sequence.job.prompt_tokens - sequence.prefilled;
            if sequence.restoring > 0.0 {
                first_copy.get_or_insert(sequence.restoring);
            } else if left == 0 {
                decoding += 1;
                context += sequence.prefilled + sequence.generated;
            } else {
                let new = left.min(budget);
                attended += new as f64 * (sequence.prefilled as f64 + new as f64 / 2.0);
                sequence.prefilled += new;
                budget -= new;
            }
            index += 1;
        }
        let spec = &self.spec;
        let ms = spec.step_ms
            + spec.prefill_ms * (spec.batch_tokens - budget) as f64
            + spec.attention_ms * attended
            + spec.decode_ms * f64::from(decoding)
            + spec.context_ms * context as f64;
        let is_only_copying = decoding == 0 && budget == spec.batch_tokens;
        let ms = first_copy.filter(|_| is_only_copying).map_or(ms, |copy| copy.min(ms));
        self.copy_back(ms);
        (index > 0).then_some(ms * self.spec.slowdown)
    }

    fn copy_back(&mut self, mut ms: f64) {
        for sequence in &mut self.running {
            let spent = sequence.restoring.min(ms);
            (sequence.restoring, ms) = (sequence.restoring - spent, ms - spent);
        }
    }

    /// Ends the step that [`Engine::begin_step`] began.
    pub fn finish_step(&mut self, mut emit: impl FnMut(Token)) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.prefilled == sequence.job.prompt_tokens {
                sequence.generated += 1;
                let (count, cached_tokens) = (sequence.generated, sequence.cached);
                let last = count == sequence.job.output_tokens;
                emit(Token { job: sequence.job.id, count, last, cached_tokens });
                if last {
                    self.retire(index);
                    continue;
                }
            }
            index += 1;
        }
    }

    fn start_next(&mut self) -> bool {
        let Some(job) = self.waiting.front() else { return false };
        if self.running.len() >= self.spec.max_seqs {
            return false;
        }
        let block = self.spec.block_tokens;
        let (hits, shared) = self.cache.lookup(&job.blocks);
        let needed = job.prompt_tokens + job.output_tokens - shared * block;
        // A job larger than all memory runs alone, so that the queue never locks.
        if self.used_tokens() + needed > self.spec.kv_tokens && !self.running.is_empty() {
            return false;
        }
        let Some(job) = self.waiting.pop_front() else { return false };
        self.cache.acquire(&job.blocks);
        let on_host = self.host.as_mut().map_or(0, |host| {
            let (hits, _) = host.lookup(&job.blocks);
            host.acquire(&job.blocks);
            host.shrink_to(self.spec.host_tokens / block);
            hits
        });
        self.private_tokens += self.private_part(&job);
        self.cache.shrink_to(self.spec.kv_tokens.saturating_sub(self.private_tokens) / block);
        // The last prompt token is always computed: it yields the first output.
        let [on_gpu, cached] =
            [hits, hits.max(on_host)].map(|hits| hits.min((job.prompt_tokens - 1) / block) * block);
        let restoring = self.spec.restore_ms * (cached - on_gpu) as f64;
        self.restored_tokens += (cached - on_gpu) as u64;
        self.prompt_tokens += job.prompt_tokens as u64;
        self.cached_tokens += cached as u64;
        self.running.push(Sequence { job, cached, restoring, prefilled: cached, generated: 0 });
        true
    }

    fn retire(&mut self, index: usize) {
        let Sequence { job, prefilled, .. } = self.running.remove(index);
        for cache in self.host.iter_mut().chain([&mut self.cache]) {
            cache.release(&job.blocks, prefilled / self.spec.block_tokens);
        }
        self.private_tokens -= self.private_part(&job);
    }

    fn private_part(&self, job: &Job) -> usize {
        job.prompt_tokens + job.output_tokens - job.blocks.len() * self.spec.block_tokens
    }

    fn used_tokens(&self) -> usize {
        self.cache.in_use() * self.spec.block_tokens + self.private_tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(id: u64, prompt: u64, prompt_tokens: usize, output_tokens: usize) -> Job {
        let blocks = (0..prompt_tokens as u64 / 64).map(|n| prompt << 32 | n).collect();
        Job { id, blocks, prompt_tokens, output_tokens }
    }

    fn drain(engine: &mut Engine) -> Vec<(f64, Token)> {
        let (mut now, mut tokens) = (0.0, Vec::new());
        while let Some(ms) = engine.begin_step() {
            now += ms;
            engine.finish_step(|token| tokens.push((now, token)));
        }
        tokens
    }

    #[test]
    fn steps_follow_the_formula() {
        let mut engine = Engine::new(Spec { slowdown: 2.0, ..Spec::GPU });
        engine.submit(job(1, 1, 3000, 2));
        let tokens = drain(&mut engine);
        assert!((tokens[0].0 - 2.0 * (20.0 + 150.0)).abs() < 1e-9);
        assert!((tokens[1].0 - tokens[0].0 - 2.0 * (10.1 + 3001.0 * 0.00005)).abs() < 1e-9);
        assert!(tokens[1].1.last);
    }

    #[test]
    fn new_tokens_cost_more_on_top_of_a_long_context() {
        let first_token = |cached: usize| {
            let spec = Spec { step_ms: 0.0, ..crate::Profile::H100With8B.spec() };
            let mut engine = Engine::new(spec);
            engine.submit(job(1, 1, cached, 1));
            drain(&mut engine);
            engine.submit(job(2, 1, cached + 1400, 1));
            drain(&mut engine)[0].0.round()
        };
        assert_eq!([0, 9984, 99_968].map(first_token), [28.0, 41.0, 160.0]);
    }

    #[test]
    fn the_cache_drops_the_oldest_tail_first() {
        let mut engine = Engine::new(Spec { kv_tokens: 64 * 26, ..Spec::GPU });
        let mut cached = |prompt| {
            engine.submit(job(0, prompt, 641, 1));
            drain(&mut engine)[0].1.cached_tokens
        };
        assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 640, 0, 640, 320]);
    }

    #[test]
    fn host_memory_gives_back_what_the_gpu_has_dropped_one_copy_at_a_time() {
        let spec = Spec { kv_tokens: 1400, host_tokens: 2600, restore_ms: 1.0, ..Spec::paced(1.0) };
        let mut engine = Engine::new(spec);
        let mut first_tokens = |prompts: [u64; 2]| {
            prompts.into_iter().for_each(|prompt| engine.submit(job(prompt, prompt, 641, 1)));
            Vec::from_iter(drain(&mut engine).iter().map(|(ms, it)| (*ms, it.cached_tokens)))
        };
        first_tokens([1, 2]);
        first_tokens([3, 4]);
        let back = first_tokens([1, 2]);
        assert_eq!((back[0].1, back[1].1), (640, 640));
        assert!((570.0..650.0).contains(&back[0].0) && back[1].0 > 1200.0, "{back:?}");
        first_tokens([5, 6]);
        assert_eq!(first_tokens([3, 4])[0].1, 0);
    }

    #[test]
    fn work_waits_for_memory_and_for_sequences() {
        for spec in [Spec { kv_tokens: 1000, ..Spec::GPU }, Spec { max_seqs: 1, ..Spec::GPU }] {
            let mut engine = Engine::new(spec);
            engine.submit(job(1, 1, 600, 3));
            engine.submit(job(2, 2, 1600, 1));
            let order: Vec<u64> = drain(&mut engine).iter().map(|(_, token)| token.job).collect();
            assert_eq!(order, [1, 1, 1, 2]);
        }
    }

    #[test]
    fn an_abort_frees_memory_and_caches_only_what_was_computed() {
        let mut engine = Engine::new(Spec::GPU);
        engine.submit(job(1, 1, 6000, 5));
        engine.begin_step();
        engine.abort(1);
        assert_eq!((engine.load().running, engine.load().kv_usage), (0, 0.0));
        engine.submit(job(2, 1, 6000, 1));
        assert_eq!(drain(&mut engine)[0].1.cached_tokens, 2048);
    }
}
