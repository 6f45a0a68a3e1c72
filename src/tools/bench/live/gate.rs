//! A rival's rule over HTTP. It is in the client, so it pays for no proxy.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::client::Client;
use crate::tools::bench::rivals::{Move, Swapper};

pub(super) struct Gate {
    swapper: RefCell<Swapper>,
    /// By model, to its one engine.
    clients: Rc<[Client]>,
    /// By conversation.
    waiting: RefCell<HashMap<usize, oneshot::Sender<()>>>,
}

impl Gate {
    pub(super) fn new(swapper: Swapper, clients: Rc<[Client]>) -> Rc<Self> {
        Rc::new(Self { swapper: swapper.into(), clients, waiting: RefCell::default() })
    }

    pub(super) async fn enter(self: &Rc<Self>, conversation: usize, model: usize) {
        let (admit, admitted) = oneshot::channel();
        self.waiting.borrow_mut().insert(conversation, admit);
        self.act(|swapper| swapper.arrived(conversation, model));
        let _ = admitted.await;
    }

    pub(super) fn leave(self: &Rc<Self>, model: usize) {
        self.act(|swapper| swapper.ended(model));
    }

    fn act(self: &Rc<Self>, event: impl FnOnce(&mut Swapper) -> Vec<Move>) {
        let moves = event(&mut self.swapper.borrow_mut());
        for next in moves {
            match next {
                Move::Admit(conversation) => {
                    _ = self.waiting.borrow_mut().remove(&conversation).map(|it| it.send(()))
                }
                Move::Swap { device, from, to } => {
                    _ = tokio::task::spawn_local(self.clone().swap(device, from, to))
                }
            }
        }
    }

    async fn swap(self: Rc<Self>, device: usize, from: Option<usize>, to: usize) {
        if let Some(from) = from {
            self.clients[from].post_to_root("sleep?reset_connector=false").await;
        }
        self.clients[to].post_to_root("wake_up").await;
        self.act(|swapper| swapper.swapped(device));
    }
}
