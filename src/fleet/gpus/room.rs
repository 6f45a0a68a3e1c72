//! How much of a GPU's memory is left, once the engine's own is set aside.
//!
//! vLLM reserves nearly all of it at its start, and is then at ease. NVML does not say which
//! processes are the engine, so they are taken to be those that were there when it came up.
//!
//! A backend's `free_vram_mb` becomes its `total_vram_mb` times the part of the engine's spare room
//! that is still free. With the default limits, the backend costs more once that part is under
//! 17%, and gets no long request under 10%.

use std::collections::HashSet;

/// In bytes.
pub(super) struct Memory {
    pub(super) free: u64,
    pub(super) processes: Vec<(u32, u64)>,
}

#[derive(Default)]
pub(super) struct GpuRoom {
    life: Option<String>,
    engine: HashSet<u32>,
}

impl GpuRoom {
    /// Returns the bytes that later processes have, and the part of the room which the engine left
    /// that is still free. `life` changes when the engine may have new processes, and is `None`
    /// while it does not run.
    pub(super) fn measure(&mut self, memory: &Memory, life: Option<&str>) -> (u64, f64) {
        if life.is_none() || life != self.life.as_deref() {
            self.life = life.map(Into::into);
            self.engine = memory.processes.iter().map(|(pid, _)| *pid).collect();
        }
        let others = memory.processes.iter().filter(|(pid, _)| !self.engine.contains(pid));
        match others.fold(0, |sum: u64, (_, bytes)| sum.saturating_add(*bytes)) {
            0 => (0, 1.0),
            others => (others, memory.free as f64 / (memory.free as f64 + others as f64)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_others_take_after_the_engine_is_up_is_pressure() {
        let mut room = GpuRoom::default();
        let mut measure = |free, processes: &[(u32, u64)], life| {
            room.measure(&Memory { free, processes: processes.into() }, life)
        };
        assert_eq!(measure(80, &[], None), (0, 1.0));
        assert_eq!(measure(8, &[(1, 72)], Some("first")), (0, 1.0));
        assert_eq!(measure(0, &[(1, 80)], Some("first")), (0, 1.0));
        assert_eq!(measure(2, &[(1, 72), (2, 6)], Some("first")), (6, 0.25));
        assert_eq!(measure(1, &[(3, 79)], Some("second")), (0, 1.0));
    }
}
