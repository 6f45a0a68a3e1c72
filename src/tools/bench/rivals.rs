//! Two other rules for when to swap. Each model has one device, and no request ever times out.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rival {
    /// Every request for the loaded model goes in, and the device is swapped once it is idle.
    LlamaSwap,
    /// None passes one that waits. After a swap, all that wait for the new model go in together.
    InOrder,
}

pub(crate) struct Swapper {
    rival: Rival,
    /// The device of each model.
    placement: Vec<usize>,
    devices: Vec<DeviceLine>,
}

#[derive(Clone, Default)]
struct DeviceLine {
    loaded: Option<usize>,
    is_swapping: bool,
    running: usize,
    /// Requests, each with its model.
    waiting: VecDeque<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Move {
    Admit(usize),
    /// To be reported to [`Swapper::swapped`].
    Swap {
        device: usize,
        from: Option<usize>,
        to: usize,
    },
}

impl Rival {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::LlamaSwap => "llama-swap's",
            Self::InOrder => "first come, first served",
        }
    }
}

impl Swapper {
    pub(crate) fn new(rival: Rival, placement: &[usize]) -> Self {
        let devices = placement.iter().max().map_or(0, |last| last + 1);
        Self { rival, placement: placement.into(), devices: vec![DeviceLine::default(); devices] }
    }

    pub(crate) fn arrived(&mut self, request: usize, model: usize) -> Vec<Move> {
        let device = self.placement[model];
        let line = &mut self.devices[device];
        let may_pass = self.rival == Rival::LlamaSwap || line.waiting.is_empty();
        if line.loaded == Some(model) && !line.is_swapping && may_pass {
            line.running += 1;
            return vec![Move::Admit(request)];
        }
        line.waiting.push_back((request, model));
        self.swap_if_idle(device)
    }

    pub(crate) fn ended(&mut self, model: usize) -> Vec<Move> {
        let device = self.placement[model];
        self.devices[device].running -= 1;
        self.swap_if_idle(device)
    }

    pub(crate) fn swapped(&mut self, device: usize) -> Vec<Move> {
        let line = &mut self.devices[device];
        let (admitted, left) =
            line.waiting.iter().partition(|(_, model)| line.loaded == Some(*model));
        (line.is_swapping, line.waiting) = (false, left);
        line.running += VecDeque::<(usize, usize)>::len(&admitted);
        admitted.into_iter().map(|(request, _)| Move::Admit(request)).collect()
    }

    fn swap_if_idle(&mut self, device: usize) -> Vec<Move> {
        let line = &mut self.devices[device];
        let next = line.waiting.front().filter(|_| line.running == 0 && !line.is_swapping);
        let Some(&(_, to)) = next else { return Vec::new() };
        line.is_swapping = true;
        vec![Move::Swap { device, from: line.loaded.replace(to), to }]
    }
}
