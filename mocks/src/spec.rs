//! An engine's constants, and the profiles that were fitted to GPUs.
//!
//!
//! `h100-8b` was fitted to 42 server runs, `2xh100-32b` to 26, and `l40s-8b` to kernel timings.
//! Attention is scaled from kernel timings. A mixture-of-experts model fits badly (21%). A context
//! comes back from host memory at 25 GB/s for each GPU, which is an assumption.

use serde::Serialize;

/// An engine's constants.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spec {
    /// Milliseconds that every step takes.
    pub step_ms: f64,
    /// Milliseconds for each prompt token in a step.
    pub prefill_ms: f64,
    /// Milliseconds for each prompt token in a step, times the tokens before it.
    pub attention_ms: f64,
    /// Milliseconds for each decoding sequence in a step.
    pub decode_ms: f64,
    /// Milliseconds for each context token of the decoding sequences.
    pub context_ms: f64,
    /// Prompt tokens that one step takes on.
    pub batch_tokens: usize,
    /// KV memory, in tokens.
    pub kv_tokens: usize,
    /// Host memory that keeps a copy of every computed block, in tokens.
    pub host_tokens: usize,
    /// Milliseconds to bring one token back from there.
    pub restore_ms: f64,
    /// Tokens in a block of the prefix cache.
    pub block_tokens: usize,
    /// Sequences that run at once.
    pub max_seqs: usize,
    /// Multiplies every step.
    pub slowdown: f64,
}

impl Spec {
    /// A guess at an 8B model on one large GPU, with no cost of attention in prefill.
    pub const GPU: Spec = Spec {
        step_ms: 10.0,
        prefill_ms: 0.05,
        attention_ms: 0.0,
        decode_ms: 0.1,
        context_ms: 0.00005,
        batch_tokens: 2048,
        kv_tokens: 450_000,
        host_tokens: 0,
        // An assumption: 25 GB/s, and the 128 KiB that a token of any profile takes on each GPU.
        restore_ms: 0.00524,
        block_tokens: 64,
        max_seqs: 128,
        slowdown: 1.0,
    };

    /// `step_ms` a token, whatever the prompt and the load.
    pub const fn paced(step_ms: f64) -> Spec {
        Spec {
            step_ms,
            prefill_ms: 0.0,
            decode_ms: 0.0,
            context_ms: 0.0,
            batch_tokens: 1 << 30,
            kv_tokens: 16_000_000,
            max_seqs: 100_000,
            ..Spec::GPU
        }
    }
}

/// Timings fitted to NVIDIA's measurements in aiconfigurator-core 0.12.0 (Apache-2.0).
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    /// Llama 3.1 8B on an H100
    #[value(name = "h100-8b")]
    H100With8B,
    /// Qwen3 32B on two H100s
    #[value(name = "2xh100-32b")]
    TwoH100With32B,
    /// Llama 3.1 8B on an L40S
    #[value(name = "l40s-8b")]
    L40SWith8B,
}

impl Profile {
    pub const fn spec(self) -> Spec {
        let (step_ms, prefill_ms, attention_ms, decode_ms, context_ms, kv_tokens) = match self {
            Self::H100With8B => (6.58, 0.0190, 9.5e-7, 0.0004, 4.78e-5, 433_000),
            Self::TwoH100With32B => (14.2, 0.0482, 1.85e-6, 0.0615, 4.92e-5, 302_000),
            Self::L40SWith8B => (20.2, 0.0519, 2.89e-6, 0.0542, 2.30e-4, 175_000),
        };
        Spec { step_ms, prefill_ms, attention_ms, decode_ms, context_ms, kv_tokens, ..Spec::GPU }
    }
}

/// What a command line says of an engine. What it leaves out is the profile's.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args)]
pub struct SpecFlags {
    /// Timings fitted to a GPU; the flags below change them [default: a guess at an 8B model]
    #[arg(long, value_enum, value_name = "NAME")]
    pub profile: Option<Profile>,
    /// Milliseconds that every step takes [the guess: 10]
    #[arg(long, value_parser = non_negative)]
    pub step_ms: Option<f64>,
    /// Milliseconds for each prompt token in a step [0.05]
    #[arg(long, value_parser = non_negative)]
    pub prefill_ms: Option<f64>,
    /// Milliseconds for each prompt token in a step, times the tokens before it [0]
    #[arg(long, value_parser = non_negative)]
    pub attention_ms: Option<f64>,
    /// Milliseconds for each decoding sequence in a step [0.1]
    #[arg(long, value_parser = non_negative)]
    pub decode_ms: Option<f64>,
    /// Milliseconds for each context token of the decoding sequences [0.00005]
    #[arg(long, value_parser = non_negative)]
    pub context_ms: Option<f64>,
    /// Prompt tokens that one step takes on [2048]
    #[arg(long)]
    pub batch_tokens: Option<usize>,
    /// KV memory, in tokens [450000]
    #[arg(long)]
    pub kv_tokens: Option<usize>,
    /// Host memory to which the cache is offloaded, in tokens [0]
    #[arg(long)]
    pub host_tokens: Option<usize>,
    /// Milliseconds to bring a token back from host memory [0.00524]
    #[arg(long, value_parser = non_negative)]
    pub restore_ms: Option<f64>,
    /// Tokens in a block of the prefix cache [64]
    #[arg(long)]
    pub block_tokens: Option<usize>,
    /// Sequences that run at once [128]
    #[arg(long)]
    pub max_seqs: Option<usize>,
    /// Multiplies every step [1]
    #[arg(long, value_parser = non_negative)]
    pub slowdown: Option<f64>,
}

impl SpecFlags {
    /// The engine that is asked for; `usual` stands in for a profile if none is named.
    pub fn over(self, usual: Spec) -> Spec {
        let base = self.profile.map_or(usual, Profile::spec);
        Spec {
            step_ms: self.step_ms.unwrap_or(base.step_ms),
            prefill_ms: self.prefill_ms.unwrap_or(base.prefill_ms),
            attention_ms: self.attention_ms.unwrap_or(base.attention_ms),
            decode_ms: self.decode_ms.unwrap_or(base.decode_ms),
            context_ms: self.context_ms.unwrap_or(base.context_ms),
            batch_tokens: self.batch_tokens.unwrap_or(base.batch_tokens),
            kv_tokens: self.kv_tokens.unwrap_or(base.kv_tokens),
            host_tokens: self.host_tokens.unwrap_or(base.host_tokens),
            restore_ms: self.restore_ms.unwrap_or(base.restore_ms),
            block_tokens: self.block_tokens.unwrap_or(base.block_tokens),
            max_seqs: self.max_seqs.unwrap_or(base.max_seqs),
            slowdown: self.slowdown.unwrap_or(base.slowdown),
        }
    }
}

pub(crate) fn non_negative(text: &str) -> Result<f64, String> {
    let value = text.parse().ok().filter(|value| (0.0..=1e6).contains(value));
    value.ok_or_else(|| format!("{text:?} is not a number from 0 to 1000000"))
}
