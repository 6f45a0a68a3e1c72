//! Every request that waits in the gateway, and who goes next.

pub(super) mod dispatch;
pub(super) mod line;
pub(super) mod peer_lines;
pub(super) mod view;
pub(super) mod waiting;
