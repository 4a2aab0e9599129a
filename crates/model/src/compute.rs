//! One thread per core for work that would otherwise hold up the async runtime.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Schemas, and the libraries that walk them, recurse once or more per level of nesting.
pub const STACK_BYTES: usize = 32 << 20;

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .thread_name(|index| format!("compute-{index}"))
        .stack_size(STACK_BYTES)
        .build()
        .expect("the system allows one thread per core")
});

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Starts `work` at once; the future only collects its result.
pub fn compute<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (sender, receiver) = tokio::sync::oneshot::channel();
    POOL.spawn_fifo(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    async { receiver.await.expect("the pool runs every job").unwrap_or_else(|panic| resume_unwind(panic)) }
}

/// A task that runs whether or not it is polled, and ends when it is dropped.
pub struct Task<T>(tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: std::pin::Pin<&mut Self>, context: &mut std::task::Context<'_>) -> std::task::Poll<T> {
        let joined = std::pin::Pin::new(&mut self.0).poll(context);
        joined.map(|result| result.unwrap_or_else(|error| resume_unwind(error.into_panic())))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
