//! Wakes and rests the engines on demand, as the router plans it.

mod hook;
mod look;
mod notes;
mod output;
mod process;
mod processes;
mod sleep;
mod switch;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use self::process::{Process, ProcessRecord};
pub(crate) use self::processes::Processes;
use super::Fleet;
use crate::model::Millis;

/// Plans come no closer than this, however many requests ask for one, and no further apart.
const SHORTEST_GAP: Duration = Duration::from_millis(2);
const LONGEST_GAP: Millis = Millis::seconds(1.0);
const ORPHANS_EVERY: Duration = Duration::from_secs(2);
const WITHDRAWAL_EVERY: Duration = Duration::from_millis(10);
/// For a `stop` command, when the gateway itself stops.
const LAST_STOP: Duration = Duration::from_secs(15);

pub(super) async fn run(fleet: Arc<Fleet>) {
    let orphans = async {
        loop {
            sleep(ORPHANS_EVERY).await;
            fleet.end_orphans(&[]);
        }
    };
    join(follow_plans(&fleet), orphans).await;
}

async fn follow_plans(fleet: &Arc<Fleet>) {
    let (router, mut rng) = (&fleet.router, Rng::new());
    loop {
        let plan = router.plan_switches(fleet.clock.now(), &mut rng);
        for observer in plan.changed.iter().filter_map(|it| fleet.observer(&it.id)) {
            observer.switched.notify_waiters();
        }
        for switch in plan.switches {
            let fleet = fleet.clone();
            tokio::spawn(async move {
                let end = switch::carry_out(&fleet, &switch).await;
                fleet.router.end_switch(&switch, end, fleet.clock.now(), &mut Rng::new());
            });
        }
        sleep(SHORTEST_GAP).await;
        let is_due = poll_fn(|context| {
            if router.switcher().is_plan_due(context.waker()) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        let _ = timeout((plan.next_at - fleet.clock.now()).min(LONGEST_GAP).as_duration(), is_due)
            .await;
    }
}

impl Fleet {
    /// Ends the processes whose backends have left the config, once their requests have. Returns
    /// whether one on these devices still runs.
    fn end_orphans(&self, devices: &[String]) -> bool {
        let mut is_in_the_way = false;
        let backends = self.router.backends();
        self.processes.release_others_than(&backends);
        // One that no backend names any more may have been renamed.
        let may_be_ours = |device: &String| {
            devices.contains(device) || !backends.iter().any(|it| it.member().spec.is_on(device))
        };
        for (record, process) in self.processes.others_than(&backends) {
            if !process.is_claimed() && !process.is_ending() {
                log::info!("engine {} is stopped, as no backend has it any more", record.id);
                process.expect_end();
                tokio::spawn(async move { process.end().await });
            }
            is_in_the_way |= record.devices.iter().any(may_be_ours);
        }
        is_in_the_way
    }

    /// For a gateway that stops. Other gateways may have requests on the processes that it keeps.
    pub(crate) async fn withdraw_processes(&self) {
        self.router.switcher().stand_back(true);
        let withdraw = async |(_, process): (ProcessRecord, Arc<Process>)| {
            while let Some(backend) = process.backend.as_ref().filter(|_| process.runs())
                && !self.router.switcher().withdraw_engine(backend, self.clock.now())
            {
                // Another gateway may be the one to end it.
                process.expect_end();
                sleep(WITHDRAWAL_EVERY).await;
            }
        };
        join_all(self.processes.others_than(&[]).into_iter().map(withdraw)).await;
    }

    /// For a process that is about to exit. If it is the gateway's last, the engines end with it.
    pub(crate) async fn end_processes(&self) {
        self.router.switcher().stand_back(true);
        if !self.processes.leave() {
            return;
        }
        let end = async |(record, process): (ProcessRecord, Arc<Process>)| {
            process.expect_end();
            if let Some(spec) = process.backend.as_ref().map(|it| it.member().spec.clone())
                && let Some(stop) = spec.on_demand.as_ref().and_then(|it| it.stop.as_ref())
            {
                let _ = timeout(LAST_STOP, hook::run(stop, "stop", &spec, &Arc::default())).await;
            }
            if !process.end().await {
                log::error!("the process of engine {} does not end", record.id);
            }
        };
        join_all(self.processes.others_than(&[]).into_iter().map(end)).await;
        // With none running, this removes their files.
        self.processes.others_than(&[]);
    }
}
