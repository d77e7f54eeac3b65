//! Threads for one drive's blocking calls.

use std::io;

use tokio::runtime::{Builder, Runtime};

const THREADS_MAX: usize = 16;

/// Starts threads as they are needed, and ends them when they idle.
///
/// This is the blocking pool of a runtime that never runs anything else. On the caller's pool a
/// hung drive would take the threads of healthy ones, and hold up that runtime's shutdown.
pub(in crate::device::host) struct Workers(Option<Runtime>);

impl Workers {
    pub fn new() -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .max_blocking_threads(THREADS_MAX)
            .thread_name("drive")
            .build()?;
        Ok(Self(Some(runtime)))
    }

    /// Whatever `call` captured has been dropped by the time that this returns.
    pub async fn run<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> T {
        let runtime = self.0.as_ref().expect("held until drop");
        match runtime.spawn_blocking(call).await {
            Ok(value) => value,
            Err(error) => std::panic::resume_unwind(error.into_panic()),
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_hung_drive_holds_up_neither_other_drives_nor_its_own_closing() {
        let (hung, healthy) = (Workers::new().unwrap(), Workers::new().unwrap());
        let hang = |_| {
            let (release, released) = mpsc::channel::<()>();
            assert!(hung.run(move || released.recv()).now_or_never().is_none());
            release
        };
        let releases: Vec<_> = (0..2 * THREADS_MAX).map(hang).collect();
        assert_eq!(healthy.run(|| 7).await, 7);
        drop(hung);
        drop(releases);
    }
}
