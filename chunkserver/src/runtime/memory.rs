//! The budget for buffers, in a store, a server or a gateway.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
#[cfg(feature = "grpc")]
use tokio::time::Instant;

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
    /// For a client's stream, in a budget that has no other use.
    ///
    /// The stream that has waited longest and the one that came last take turns. So none waits for
    /// ever, and a newcomer need not wait until each of a crowd of stalled clients has had its
    /// memory and lost it.
    Stream,
}

impl Use {
    /// The uses whose waiters are served in one order with this one's.
    fn rivals(self) -> &'static [Self] {
        match self {
            Self::Write | Self::Read => &[Self::Write, Self::Read],
            Self::CleanerRead => &[Self::CleanerRead],
            Self::CleanerWrite => &[Self::CleanerWrite],
            Self::Stream => &[Self::Stream],
        }
    }
}

#[derive(Clone)]
pub struct Budget(Arc<Inner>);

struct Inner {
    budget: u64,
    ledger: Mutex<Ledger>,
    /// Raised when someone has to wait.
    short: Arc<Notify>,
}

#[derive(Default)]
struct Ledger {
    used: [u64; 5],
    next_ticket: u64,
    waiting: [Line; 5],
    is_turn_of_newest_stream: bool,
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
    memory: Budget,
    purpose: Use,
    bytes: u64,
    /// When its holder's time to use it began.
    #[cfg(feature = "grpc")]
    pub(super) since: Instant,
}

/// Takes a waiter out of its line when it gives up.
struct Withdrawal<'a> {
    memory: &'a Budget,
    purpose: Use,
    order: (u64, u64),
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let mut ledger = self.memory.0.ledger.lock();
        if ledger.waiting[self.purpose as usize]
            .remove(&self.order)
            .is_some()
        {
            drop(ledger);
            self.memory.settle(|_| {});
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.memory
            .settle(|ledger| ledger.used[self.purpose as usize] -= self.bytes);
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
            bytes,
            ..*self
        }
    }

    /// Whether a client's request waits for memory of the same budget.
    #[cfg(feature = "grpc")]
    pub(super) fn is_awaited(&self) -> bool {
        self.memory.is_short()
    }
}

impl Budget {
    pub fn new(budget: u64, short: Arc<Notify>) -> Self {
        Self(Arc::new(Inner {
            budget,
            ledger: Mutex::default(),
            short,
        }))
    }

    /// The most that one use may hold. Reads can go on when writers hold all they may.
    pub fn cap(&self, purpose: Use) -> u64 {
        let sixteenths = match purpose {
            Use::Write => 12,
            Use::Read => 14,
            Use::CleanerRead | Use::CleanerWrite => 5,
            Use::Stream => return self.0.budget,
        };
        self.0.budget / 16 * sixteenths
    }

    pub fn used(&self, purpose: Use) -> u64 {
        self.0.ledger.lock().used[purpose as usize]
    }

    pub fn used_in_all(&self) -> u64 {
        self.0.ledger.lock().used.iter().sum()
    }

    /// Whether a client's request is waiting.
    pub fn is_short(&self) -> bool {
        let ledger = self.0.ledger.lock();
        let mut uses = [Use::Write, Use::Read, Use::Stream].into_iter();
        uses.any(|purpose| !ledger.waiting[purpose as usize].is_empty())
    }

    /// A place in line. A request that keeps its ticket goes ahead of all younger ones.
    pub fn ticket(&self) -> u64 {
        self.0.ledger.lock().ticket()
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
        let order = (ticket, self.ticket());
        let _withdrawal = Withdrawal {
            memory: self,
            purpose,
            order,
        };
        self.settle(|ledger| {
            let waiter = Waiter {
                bytes,
                reply,
                urgency,
                passes: 0,
            };
            ledger.waiting[purpose as usize].insert(order, waiter);
        });
        self.0.short.notify_one();
        answer.await.expect("a waiter is kept until it is served")
    }

    /// Takes memory if it is there and nobody is waiting for it.
    pub fn try_take(&self, purpose: Use, bytes: u64) -> Option<Permit> {
        let mut ledger = self.0.ledger.lock();
        let mut rivals = purpose.rivals().iter();
        let free = rivals.all(|&rival| ledger.waiting[rival as usize].is_empty())
            && self.within_cap(&ledger, purpose, bytes)
            && self.within_budget(&ledger, purpose, bytes);
        free.then(|| self.grant(&mut ledger, purpose, bytes))
    }

    /// Takes memory even past the cap, for work that holds some already and must not wait for
    /// more. Others then wait for it to be paid back.
    pub fn overdraw(&self, purpose: Use, bytes: u64) -> Permit {
        self.grant(&mut self.0.ledger.lock(), purpose, bytes)
    }

    fn grant(&self, ledger: &mut Ledger, purpose: Use, bytes: u64) -> Permit {
        ledger.used[purpose as usize] += bytes;
        Permit {
            memory: self.clone(),
            purpose,
            bytes,
            #[cfg(feature = "grpc")]
            since: Instant::now(),
        }
    }

    fn within_cap(&self, ledger: &Ledger, purpose: Use, bytes: u64) -> bool {
        let used = ledger.used[purpose as usize];
        used == 0 || used + bytes <= self.cap(purpose)
    }

    /// Whether the budget as a whole has room. A request larger than that goes ahead alone.
    fn within_budget(&self, ledger: &Ledger, purpose: Use, bytes: u64) -> bool {
        let own_share = self.0.budget / 16;
        let [write, read, cleaner_read, cleaner_write, _] = ledger.used;
        let taken = write + read + cleaner_read.max(own_share) + cleaner_write.max(own_share);
        let fits = taken + bytes <= self.0.budget;
        if matches!(purpose, Use::Write | Use::Read | Use::Stream) {
            return fits || write + read == 0;
        }
        let used = ledger.used[purpose as usize];
        let may_borrow = fits && ledger.waiting[Use::Read as usize].is_empty();
        may_borrow || used == 0 || used + bytes <= own_share
    }

    /// Changes the ledger, then serves whoever can be served.
    fn settle(&self, change: impl FnOnce(&mut Ledger)) {
        let mut served = Vec::new();
        let mut ledger = self.0.ledger.lock();
        change(&mut ledger);
        for rivals in
            [Use::Write, Use::CleanerRead, Use::CleanerWrite, Use::Stream].map(Use::rivals)
        {
            while let Some((purpose, waiter)) = self.next_served(&mut ledger, rivals) {
                served.push((waiter.reply, self.grant(&mut ledger, purpose, waiter.bytes)));
            }
        }
        drop(ledger);
        for (reply, permit) in served {
            let _ = reply.send(permit);
        }
    }

    fn next_served(&self, ledger: &mut Ledger, rivals: &[Use]) -> Option<(Use, Waiter)> {
        let heads = rivals.iter().filter_map(|&purpose| {
            let line = &ledger.waiting[purpose as usize];
            let (&order, waiter) = match purpose {
                Use::Stream if ledger.is_turn_of_newest_stream => line.last_key_value(),
                _ => line.first_key_value(),
            }?;
            self.within_cap(ledger, purpose, waiter.bytes)
                .then_some((order, purpose, waiter.bytes))
        });
        let (order, purpose, bytes) = heads.min_by_key(|&(order, ..)| order)?;
        if !self.within_budget(ledger, purpose, bytes) {
            return None;
        }
        let line = &mut ledger.waiting[purpose as usize];
        if purpose == Use::Stream {
            ledger.is_turn_of_newest_stream = !ledger.is_turn_of_newest_stream && line.len() > 1;
            return Some((purpose, line.remove(&order)?));
        }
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

impl Ledger {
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
        let memory = Budget::new(1600, Arc::default());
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
        let memory = Budget::new(1600, Arc::default());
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
        let memory = Budget::new(1600, Arc::default());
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
