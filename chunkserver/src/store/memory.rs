//! The budget for buffers.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// A waiter with an [`Urgency`] is passed by no more than this many younger ones.
const PASSES_MAX: usize = 64;

/// Tells, whenever it is asked, how many bytes wait at the least busy drive that a read would use.
pub type Urgency = Box<dyn Fn() -> u64 + Send>;

/// What memory is for.
///
/// Each of the cleaner's two uses has a sixteenth of the budget to itself, since uploads may hold
/// their memory while they wait for the cleaner. All uses compete for the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Write,
    Read,
    CleanerRead,
    CleanerWrite,
}

impl Use {
    fn is_cleaners(self) -> bool {
        matches!(self, Self::CleanerRead | Self::CleanerWrite)
    }
}

#[derive(Clone)]
pub struct Memory(Arc<Inner>);

struct Inner {
    budget: u64,
    books: Mutex<Books>,
    /// Raised when someone has to wait.
    short: Arc<Notify>,
}

#[derive(Default)]
struct Books {
    used: [u64; 4],
    next_ticket: u64,
    waiting: [Line; 4],
}

/// The waiters for one use, by ticket and then by arrival.
type Line = BTreeMap<(u64, u64), Waiter>;

struct Waiter {
    bytes: u64,
    reply: oneshot::Sender<Permit>,
    urgency: Option<Urgency>,
    /// How many younger waiters have been served before it.
    passes: usize,
}

/// A share of the budget, until it is dropped.
pub struct Permit {
    memory: Memory,
    purpose: Use,
    bytes: u64,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.memory
            .settle(|books| books.used[self.purpose as usize] -= self.bytes);
    }
}

impl Permit {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Moves `bytes` of this permit to a new one.
    pub fn split(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self {
            memory: self.memory.clone(),
            purpose: self.purpose,
            bytes,
        }
    }
}

impl Memory {
    pub fn new(budget: u64, short: Arc<Notify>) -> Self {
        Self(Arc::new(Inner {
            budget,
            books: Mutex::default(),
            short,
        }))
    }

    /// The most that one use may hold. Reads can go on when writers hold all they may.
    pub fn cap(&self, purpose: Use) -> u64 {
        let sixteenths = match purpose {
            Use::Write => 12,
            Use::Read => 14,
            Use::CleanerRead | Use::CleanerWrite => 5,
        };
        self.0.budget / 16 * sixteenths
    }

    pub fn used(&self, purpose: Use) -> u64 {
        self.0.books.lock().used[purpose as usize]
    }

    pub fn used_in_all(&self) -> u64 {
        self.0.books.lock().used.iter().sum()
    }

    /// Whether a client's request is waiting.
    pub fn is_short(&self) -> bool {
        self.0.books.lock().waiting[..2]
            .iter()
            .any(|waiting| !waiting.is_empty())
    }

    /// A place in line. A request that keeps its ticket goes ahead of all younger ones.
    pub fn ticket(&self) -> u64 {
        self.0.books.lock().ticket()
    }

    pub async fn take(&self, purpose: Use, bytes: u64, ticket: u64) -> Permit {
        self.wait(purpose, bytes, ticket, None).await
    }

    /// Among reads that wait together, those for drives that are running out of work go first.
    pub async fn take_for_read(&self, bytes: u64, urgency: Option<Urgency>) -> Permit {
        self.wait(Use::Read, bytes, self.ticket(), urgency).await
    }

    async fn wait(
        &self,
        purpose: Use,
        bytes: u64,
        ticket: u64,
        urgency: Option<Urgency>,
    ) -> Permit {
        if let Some(permit) = self.try_take(purpose, bytes) {
            return permit;
        }
        let (reply, answer) = oneshot::channel();
        self.settle(|books| {
            let arrival = books.ticket();
            let waiter = Waiter {
                bytes,
                reply,
                urgency,
                passes: 0,
            };
            books.waiting[purpose as usize].insert((ticket, arrival), waiter);
        });
        self.0.short.notify_one();
        answer.await.expect("a waiter is kept until it is served")
    }

    /// Takes memory if it is there and nobody is waiting for it.
    pub fn try_take(&self, purpose: Use, bytes: u64) -> Option<Permit> {
        let mut books = self.0.books.lock();
        let rivals = if !purpose.is_cleaners() {
            0..2
        } else {
            purpose as usize..purpose as usize + 1
        };
        let free = books.waiting[rivals].iter().all(BTreeMap::is_empty)
            && self.within_cap(&books, purpose, bytes)
            && self.within_pool(&books, purpose, bytes);
        free.then(|| self.grant(&mut books, purpose, bytes))
    }

    /// Takes memory even past the cap, for work that holds some already and must not wait for
    /// more. Others then wait for it to be paid back.
    pub fn overdraw(&self, purpose: Use, bytes: u64) -> Permit {
        self.grant(&mut self.0.books.lock(), purpose, bytes)
    }

    fn grant(&self, books: &mut Books, purpose: Use, bytes: u64) -> Permit {
        books.used[purpose as usize] += bytes;
        Permit {
            memory: self.clone(),
            purpose,
            bytes,
        }
    }

    fn within_cap(&self, books: &Books, purpose: Use, bytes: u64) -> bool {
        let used = books.used[purpose as usize];
        used == 0 || used + bytes <= self.cap(purpose)
    }

    /// Whether the budget as a whole has room. A request larger than that goes ahead alone.
    fn within_pool(&self, books: &Books, purpose: Use, bytes: u64) -> bool {
        let own_share = self.0.budget / 16;
        let [write, read, cleaner_read, cleaner_write] = books.used;
        let taken = write + read + cleaner_read.max(own_share) + cleaner_write.max(own_share);
        let fits = taken + bytes <= self.0.budget;
        if !purpose.is_cleaners() {
            return fits || write + read == 0;
        }
        let used = books.used[purpose as usize];
        let may_borrow = fits && books.waiting[Use::Read as usize].is_empty();
        may_borrow || used == 0 || used + bytes <= own_share
    }

    /// Changes the books, then serves whoever can be served.
    fn settle(&self, change: impl FnOnce(&mut Books)) {
        let mut served = Vec::new();
        let mut books = self.0.books.lock();
        change(&mut books);
        for rivals in [
            &[Use::Write, Use::Read][..],
            &[Use::CleanerRead],
            &[Use::CleanerWrite],
        ] {
            while let Some((purpose, waiter)) = self.next_served(&mut books, rivals) {
                served.push((waiter.reply, self.grant(&mut books, purpose, waiter.bytes)));
            }
        }
        drop(books);
        for (reply, permit) in served {
            let _ = reply.send(permit);
        }
    }

    fn next_served(&self, books: &mut Books, rivals: &[Use]) -> Option<(Use, Waiter)> {
        for &purpose in rivals {
            while let Some(first) = books.waiting[purpose as usize].first_entry()
                && first.get().reply.is_closed()
            {
                first.remove();
            }
        }
        let heads = rivals.iter().filter_map(|&purpose| {
            let (&order, waiter) = books.waiting[purpose as usize].first_key_value()?;
            self.within_cap(books, purpose, waiter.bytes)
                .then_some((order, purpose, waiter.bytes))
        });
        let (order, purpose, bytes) = heads.min_by_key(|&(order, ..)| order)?;
        if !self.within_pool(books, purpose, bytes) {
            return None;
        }
        let line = &mut books.waiting[purpose as usize];
        let chosen = most_urgent(line, bytes).unwrap_or(order);
        (line.range_mut(..chosen)).for_each(|(_, passed)| passed.passes += 1);
        Some((purpose, line.remove(&chosen)?))
    }
}

/// The waiter near the front that most needs the `bytes` which the first could have now.
fn most_urgent(line: &Line, bytes: u64) -> Option<(u64, u64)> {
    // The first has been passed at least as often as any other.
    let (_, first) = line.first_key_value()?;
    let near = line
        .iter()
        .take(PASSES_MAX)
        .filter(|_| first.passes < PASSES_MAX);
    let ranked = near.map_while(|(&order, waiter)| Some((order, waiter, waiter.urgency.as_ref()?)));
    let fitting = ranked.filter(|(_, waiter, _)| waiter.bytes <= bytes);
    let (_, order) = fitting
        .map(|(order, _, urgency)| (urgency(), order))
        .min()?;
    Some(order)
}

impl Books {
    fn ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn the_oldest_writer_goes_first_and_readers_pass_writers_at_their_cap() {
        let memory = Memory::new(1600, Arc::default());
        let (old, young) = (memory.ticket(), memory.ticket());
        let held = [600, 600].map(|bytes| memory.try_take(Use::Write, bytes).unwrap());
        let mut second = memory.take(Use::Write, 600, young).boxed();
        let mut first = memory.take(Use::Write, 600, old).boxed();
        assert!((&mut second).now_or_never().is_none() && (&mut first).now_or_never().is_none());
        assert!(
            memory
                .take(Use::Read, 200, memory.ticket())
                .now_or_never()
                .is_some()
        );

        let [released, _kept] = held;
        drop(released);
        let served = first.now_or_never();
        assert!(served.is_some() && second.now_or_never().is_none());
    }

    #[test]
    fn reads_for_idle_drives_go_first_but_no_read_is_passed_for_ever() {
        let memory = Memory::new(1600, Arc::default());
        let mut held = memory.try_take(Use::Read, 1400);
        let read = |backlog: u64| {
            let mut read = (memory.take_for_read(1400, Some(Box::new(move || backlog)))).boxed();
            assert!((&mut read).now_or_never().is_none());
            read
        };
        let mut at_busy_drives = read(9);
        for _ in 0..PASSES_MAX {
            let at_idle_drives = read(0);
            drop(held);
            held = at_idle_drives.now_or_never();
            assert!(held.is_some() && (&mut at_busy_drives).now_or_never().is_none());
        }
        let _at_idle_drives = read(0);
        drop(held);
        assert!(at_busy_drives.now_or_never().is_some());
    }

    #[test]
    fn the_cleaner_borrows_only_what_clients_leave_and_always_has_its_own_share() {
        let memory = Memory::new(1600, Arc::default());
        let borrowed = [100, 400].map(|bytes| memory.try_take(Use::CleanerRead, bytes).unwrap());
        assert!(memory.try_take(Use::CleanerRead, 1).is_none());
        let _write = memory.try_take(Use::Write, 1000).unwrap();
        assert!(memory.try_take(Use::Read, 1).is_none());

        drop(borrowed);
        let _read = memory.try_take(Use::Read, 400).unwrap();
        let _own = [50, 50].map(|bytes| memory.try_take(Use::CleanerWrite, bytes).unwrap());
        assert!(memory.try_take(Use::CleanerWrite, 1).is_none());
    }
}
