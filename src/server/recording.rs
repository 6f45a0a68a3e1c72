//! The gateway's side of `dio record`. The command writes the file, since the gateway's user may
//! write nowhere, and no disk can then hold up a request.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::timeout;

use super::control::{Channel, ControlError};
use crate::gateway::Gateway;

/// Well under the quiet that a process keeps before it exits, so that its last requests get out.
const PERIOD: Duration = Duration::from_millis(100);
const BATCHES_BETWEEN_FLEETS: u64 = 20;

pub(super) async fn feed(gateway: &Gateway, mut channel: Channel) -> io::Result<()> {
    let Some(tap) = gateway.tap.open() else {
        let refusal = ControlError("another `dio record` is running on this gateway".into());
        return channel.send(&Err::<u32, _>(refusal)).await;
    };
    channel.send(&Ok::<_, ControlError>(std::process::id())).await?;
    for number in 0.. {
        let fleet = (number % BATCHES_BETWEEN_FLEETS == 0).then(|| gateway.fleet_for_recording());
        channel.send_bytes(&tap.take().encode(gateway.closing.load(Relaxed), fleet)).await?;
        if timeout(PERIOD, channel.hung_up()).await.is_ok() {
            break;
        }
    }
    Ok(())
}
