//! The threads that serve clients. Each has a runtime and a pool of backend connections of its own.
//!
//! A request thus never leaves its thread. Pingora's two kinds of runtime both cross threads, one to
//! steal work and one to watch a pooled connection, and waking a thread costs much of a request.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures_util::future::{AbortHandle, abortable};
use parking_lot::Mutex;
use pingora::server::{ListenFds, ShutdownWatch};
use pingora::services::Service;
use slab::Slab;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;

pub(in crate::server) struct Workers(Vec<Arc<Worker>>);

#[derive(Default)]
struct Worker {
    runtime: SetOnce<Handle>,
    connections: AtomicUsize,
    tasks: Mutex<Slab<AbortHandle>>,
}

/// The worker of a new connection, which counts as one of its connections while this lives.
pub(super) struct ChosenWorker {
    worker: Arc<Worker>,
    pub(super) index: usize,
}

impl Workers {
    pub(in crate::server) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self((0..threads.max(1)).map(|_| Arc::default()).collect()))
    }

    /// One for each worker. The server gives each its thread.
    pub(in crate::server) fn services(&self) -> impl Iterator<Item = impl Service + use<>> {
        let service =
            |(index, worker)| WorkerService { name: format!("dio proxy {index}"), worker };
        self.0.iter().cloned().enumerate().map(service)
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn connections(&self) -> usize {
        self.0.iter().map(|worker| worker.connections.load(Relaxed)).sum()
    }

    /// The worker with the fewest connections.
    pub(super) fn least_busy(&self) -> ChosenWorker {
        let load = |&index: &usize| self.0[index].connections.load(Relaxed);
        let index = (0..self.0.len()).min_by_key(load).unwrap_or(0);
        self.0[index].connections.fetch_add(1, Relaxed);
        ChosenWorker { worker: self.0[index].clone(), index }
    }

    /// Has every connection dropped, and with it the requests that are open on it.
    pub(in crate::server) fn cut_connections(&self) {
        for worker in &self.0 {
            worker.tasks.lock().iter().for_each(|(_, task)| task.abort());
        }
    }

    /// Runs `check` on each worker in turn. Returns whether it ended on all.
    pub(in crate::server) async fn run_on_each(
        &self,
        check: impl Fn() + Clone + Send + 'static,
    ) -> bool {
        for worker in &self.0 {
            let check = check.clone();
            if worker.runtime.wait().await.spawn(async move { check() }).await.is_err() {
                return false;
            }
        }
        true
    }
}

impl ChosenWorker {
    /// Starts `connection` on the worker, where it counts until it ends.
    pub(super) async fn spawn(self, connection: impl Future<Output: Send> + Send + 'static) {
        // Boxed, or the task would keep room for it twice.
        let (worker, (connection, task)) = (self.worker.clone(), abortable(Box::pin(connection)));
        let place = worker.tasks.lock().insert(task);
        worker.runtime.wait().await.spawn(async move {
            let _ = connection.await;
            self.worker.tasks.lock().try_remove(place);
            drop(self);
        });
    }
}

impl Drop for ChosenWorker {
    fn drop(&mut self) {
        self.worker.connections.fetch_sub(1, Relaxed);
    }
}

struct WorkerService {
    name: String,
    worker: Arc<Worker>,
}

#[async_trait]
impl Service for WorkerService {
    async fn start_service(&mut self, _: Option<ListenFds>, mut stop: ShutdownWatch, _: usize) {
        // A service is started only once.
        let _ = self.worker.runtime.set(Handle::current());
        let _ = stop.changed().await;
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn threads(&self) -> Option<usize> {
        Some(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_goes_to_the_worker_with_the_fewest() {
        let workers = Workers::new(3);
        let mut chosen: Vec<_> = (0..6).map(|_| workers.least_busy()).collect();
        assert_eq!(
            chosen.iter().map(|worker| worker.index).collect::<Vec<_>>(),
            [0, 1, 2, 0, 1, 2]
        );
        chosen.retain(|worker| worker.index != 1);
        assert_eq!((workers.connections(), workers.least_busy().index), (4, 1));
    }
}
