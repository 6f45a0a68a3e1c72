//! More models than the devices hold: which engines on demand are awake, and when that changes.
//!
//! The shell calls `Router::plan_switches` whenever its waker is woken, carries out the switches,
//! and reports their ends and what its looks find. Requests never come here: they see only whether
//! a backend is away, and wait in their line like any other.

mod board;
mod by_hand;
mod handover;
mod life;
mod looks;
mod peers;
mod plan;
mod reports;
mod roster;
mod rule;
mod switcher;
mod taking_back;
mod view;
mod wants;

pub(super) use self::board::Switchboard;
pub(crate) use self::by_hand::{Wish, WishProgress};
pub(crate) use self::life::SwitchFailure;
pub(crate) use self::looks::BeingSwitched;
pub(crate) use self::peers::{Lease, NewsSource, SwitchNews};
pub(crate) use self::plan::SwitchPlan;
pub(crate) use self::plan::{Switch, SwitchStep};
pub(crate) use self::reports::{Sight, SwitchEnd};
pub(crate) use self::roster::LifeChange;
pub(super) use self::switcher::Switcher;
pub(crate) use self::view::{DeviceView, SwitchingView, WaitView};
