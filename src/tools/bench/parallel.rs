//! Runs that share nothing, side by side.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The results are in the order of `items`. After a failure, no further item is begun.
pub(crate) fn each<T: Sync, R: Send, E: Send>(
    items: &[T],
    threads: usize,
    run: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let next = AtomicUsize::new(0);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let results = taken.map_while(|index| Some((index, run(items.get(index)?))));
        Vec::from_iter(results.inspect(|(_, result)| {
            if result.is_err() {
                next.store(items.len(), Relaxed);
            }
        }))
    };
    let mut results = std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads.min(items.len())).map(|_| scope.spawn(work)));
        let joined = workers.into_iter().map(|worker| worker.join());
        Vec::from_iter(
            joined.flat_map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        )
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
