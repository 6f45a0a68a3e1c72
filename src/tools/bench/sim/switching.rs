//! The simulator's part as the gateway's shell that wakes and rests engines, or as a rival's.

use std::task::Waker;

use super::{Event, World};
use crate::routing::{SwitchEnd, SwitchStep};
use crate::tools::bench::Ms;
use crate::tools::bench::rivals::Move;

/// As the shell has them: plans come no closer than this.
const SHORTEST_GAP: Ms = 2.0;

impl World<'_> {
    /// Call after each event.
    pub(super) fn ask_for_plans(&mut self) {
        if self.scenario.swapping.is_some()
            && self.routers.iter().any(|it| it.switcher().is_plan_due(Waker::noop()))
        {
            self.plan_in(SHORTEST_GAP);
        }
    }

    fn plan_in(&mut self, after: Ms) {
        if self.now + after < self.plan_at {
            self.plan_at = self.now + after;
            self.schedule(after, Event::Plan);
        }
    }

    pub(super) fn plan(&mut self) {
        let Some(swapping) = self.scenario.swapping.as_ref().filter(|_| self.now >= self.plan_at)
        else {
            return;
        };
        self.plan_at = Ms::INFINITY;
        for (gateway, router) in self.routers.iter().enumerate() {
            let plan = router.plan_switches(self.instant(), &mut self.rng);
            for switch in plan.switches {
                let is_wake = matches!(switch.step, SwitchStep::Wake { .. });
                let takes = if is_wake { swapping.wake_time() } else { swapping.sleep_time() };
                self.schedule(takes, Event::SwitchEnd(self.switches.len()));
                self.switches.push((gateway, switch));
            }
            if self.calls.any_open() {
                self.plan_in((plan.next_at - self.instant()).0.max(SHORTEST_GAP));
            }
        }
        self.collect_released();
    }

    pub(super) fn end_switch(&mut self, index: usize) {
        let (now, (gateway, switch)) = (self.instant(), &self.switches[index]);
        let is_wake = matches!(switch.step, SwitchStep::Wake { .. });
        if let Some(node) =
            self.nodes.iter_mut().find(|it| *it.member.spec.id == *switch.backend.id)
        {
            node.is_asleep = !is_wake;
            node.engine.drop_cache(true);
        }
        let end = if is_wake { SwitchEnd::Awake } else { SwitchEnd::Asleep };
        self.routers[*gateway].end_switch(switch, end, now, &mut self.rng);
        self.collect_released();
    }

    /// A rival has each model's only engine at the model's index.
    pub(super) fn carry_out(&mut self, moves: Vec<Move>) {
        let Some(swapping) = &self.scenario.swapping else { return };
        for next in moves {
            match next {
                Move::Admit(request) => self.advance(request),
                Move::Swap { device, from, .. } => {
                    from.into_iter().for_each(|model| self.nodes[model].engine.drop_cache(true));
                    let takes = if from.is_some() { swapping.switch } else { swapping.wake_time() };
                    self.schedule(takes, Event::Swapped(device));
                }
            }
        }
    }
}
