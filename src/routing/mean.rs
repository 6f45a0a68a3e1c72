//! A running mean that starts as a guess and trusts its first samples.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mean {
    pub(crate) value: f64,
    pub(crate) samples: u32,
}

impl Mean {
    /// A `memory` that forgets nothing.
    pub(crate) const ALL: u32 = u32::MAX;

    pub(crate) const fn guess(value: f64) -> Self {
        Self { value, samples: 0 }
    }

    /// Weighs roughly the last `memory` samples.
    pub(crate) fn add(&mut self, sample: f64, memory: u32) {
        self.samples = self.samples.saturating_add(1);
        self.value += (sample - self.value) / f64::from(self.samples.min(memory));
    }
}
