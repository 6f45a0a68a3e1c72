//! The batches of a recording, from a gateway and from the processes that take over from it.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::channel::Channel;
use super::client::ControlClient;
use super::messages::{ControlError, ControlRequest};
use crate::trace::TraceBatch;

const PATIENCE: Duration = Duration::from_secs(10);
/// A successor has its control socket before the old process closes its listeners.
const TRIES_FOR_SUCCESSOR: usize = 10;

pub(crate) struct Feed(mpsc::Receiver<Vec<u8>>);

impl Feed {
    pub(crate) async fn open(ControlClient(socket): ControlClient) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel(1);
        follow(connect(&socket).await?, socket, sender);
        Ok(Self(receiver))
    }

    /// `None` once no process is left.
    pub(crate) async fn next(&mut self) -> Option<Vec<u8>> {
        self.0.recv().await
    }
}

async fn connect(socket: &std::path::Path) -> io::Result<Channel> {
    let opening = async {
        let mut channel = Channel::connect(socket).await?;
        channel.send(&ControlRequest::Record).await?;
        channel.receive::<Result<u32, ControlError>>().await?.map_err(io::Error::other)?;
        Ok(channel)
    };
    timeout(PATIENCE, opening).await?
}

fn follow(mut channel: Channel, socket: PathBuf, batches: mpsc::Sender<Vec<u8>>) {
    tokio::spawn(async move {
        let mut socket = Some(socket);
        while let Ok(bytes) = channel.receive_bytes().await {
            if let Some(socket) = socket.take_if(|_| TraceBatch::is_closing(&bytes)) {
                tokio::spawn(follow_successor(socket, batches.clone()));
            }
            if batches.send(bytes).await.is_err() {
                return;
            }
        }
    });
}

async fn follow_successor(socket: PathBuf, batches: mpsc::Sender<Vec<u8>>) {
    for _ in 0..TRIES_FOR_SUCCESSOR {
        if let Ok(channel) = connect(&socket).await {
            return follow(channel, socket, batches);
        }
        sleep(Duration::from_millis(100)).await;
    }
}
