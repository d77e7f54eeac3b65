//! The MD5s of the bodies that are arriving, computed side by side and apart from their I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use chunkserver_ec::md5::Md5;
use futures::future::{self, Either, Ready};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::error::Result;

/// A shorter piece is hashed sooner than it is handed over.
const SHARED_BYTES_MIN: usize = 4 << 10;
/// A longer piece is a signed chunk, whose share of the budget ends when the next one is read.
const DEFERRED_BYTES_MAX: usize = 512 << 10;

/// Where the pieces of a server's bodies meet. While any wait, one task is gathering them.
#[derive(Clone, Default)]
pub(super) struct Md5Lanes(Arc<Mutex<VecDeque<Job>>>);

struct Job {
    state: Md5,
    piece: Bytes,
    reply: oneshot::Sender<Md5>,
}

impl Md5Lanes {
    fn push(&self, job: Job) {
        let mut waiting = self.0.lock();
        waiting.push_back(job);
        if waiting.len() == 1 {
            drop(waiting);
            self.start_gathering();
        }
    }

    fn start_gathering(&self) {
        tokio::spawn(self.clone().hash_some());
    }

    /// Lets other tasks run for as long as that brings more pieces. So a busy server fills its
    /// lanes, and an idle one does not wait.
    async fn hash_some(self) {
        let lanes = Md5::lanes();
        let mut seen = 0;
        loop {
            let count = self.0.lock().len();
            if count >= lanes || std::mem::replace(&mut seen, count) == count {
                break;
            }
            tokio::task::yield_now().await;
        }
        let mut waiting = self.0.lock();
        let count = waiting.len().min(lanes);
        let mut jobs: Vec<_> = waiting.drain(..count).collect();
        let has_more = !waiting.is_empty();
        drop(waiting);
        if has_more {
            self.start_gathering();
        }
        jobs.retain(|job| !job.reply.is_closed());
        Md5::add_together(jobs.iter_mut().map(|job| (&mut job.state, &job.piece[..])));
        for job in jobs {
            drop(job.piece);
            let _ = job.reply.send(job.state);
        }
    }
}

/// The MD5 of one body. Its last piece may still be waiting or being hashed.
pub(super) struct Md5Stream {
    lanes: Md5Lanes,
    state: Either<Ready<Result<Md5, oneshot::error::RecvError>>, oneshot::Receiver<Md5>>,
}

impl Md5Stream {
    pub fn new(lanes: &Md5Lanes) -> Self {
        Self {
            lanes: lanes.clone(),
            state: Either::Left(future::ok(Md5::default())),
        }
    }

    /// Waits only for the piece before this one, unless this one is long. After an error the stream can only be dropped.
    pub async fn add(&mut self, piece: Bytes) -> Result<()> {
        let mut state = self.caught_up().await?;
        self.state = if piece.len() < SHARED_BYTES_MIN {
            state.add(&piece);
            Either::Left(future::ok(state))
        } else {
            let (reply, answer) = oneshot::channel();
            let is_deferred = piece.len() <= DEFERRED_BYTES_MAX;
            self.lanes.push(Job {
                state,
                piece,
                reply,
            });
            match is_deferred {
                true => Either::Right(answer),
                false => Either::Left(future::ready(answer.await)),
            }
        };
        Ok(())
    }

    pub async fn finish(mut self) -> Result<[u8; 16]> {
        Ok(self.caught_up().await?.finish())
    }

    async fn caught_up(&mut self) -> Result<Md5> {
        ((&mut self.state).await).map_err(|_| refusal!(InternalError, "hashing the body failed"))
    }
}

#[cfg(test)]
mod tests {
    use s3s::crypto::{self, Checksum};
    use tokio::task::JoinSet;

    use super::*;

    #[tokio::test]
    async fn a_long_piece_is_let_go_before_the_next_one_is_read() {
        let mut stream = Md5Stream::new(&Md5Lanes::default());
        let piece = Bytes::from(vec![7; DEFERRED_BYTES_MAX + 1]);
        stream.add(piece.clone()).await.unwrap();
        assert!(piece.is_unique());
        let expected = crypto::Md5::checksum(&piece);
        assert_eq!(stream.finish().await.unwrap(), expected);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn bodies_that_arrive_together_each_get_their_own_md5_even_if_some_break_off() {
        let lanes = Md5Lanes::default();
        let upload = |number: usize| {
            let mut stream = Md5Stream::new(&lanes);
            let body: Bytes = (0..9_001 * number)
                .map(|at| (at * number % 251) as u8)
                .collect();
            async move {
                let mut rest = body.clone();
                for size in [70_001, 3, 5_000 + number].into_iter().cycle().take(60) {
                    stream
                        .add(rest.split_to(size.min(rest.len())))
                        .await
                        .unwrap();
                    if number % 5 == 4 {
                        return;
                    }
                }
                assert_eq!(stream.finish().await.unwrap(), crypto::Md5::checksum(&body));
            }
        };
        let uploads: JoinSet<_> = (0..30).map(upload).collect();
        uploads.join_all().await;
    }
}
