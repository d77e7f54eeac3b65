//! Faults that strike single requests.

use std::collections::BTreeMap;

use rand::RngExt;

use super::Rng;
use super::request::Request;

/// What can go wrong with one request. See [`SimDrive::inject`](super::SimDrive::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// A read fails.
    ReadError,
    /// A read succeeds with one wrong bit. The medium is unharmed.
    WrongRead,
    /// A write fails, and nothing lands.
    WriteError,
    /// A write fails after some of its blocks have landed.
    TornWrite,
    /// A write lands whole, and reports failure.
    LandedWriteError,
    /// A write succeeds and moves the pointer, but its bytes land on another zone's data.
    MisdirectedWrite,
    /// A flush fails, and unflushed writes may be lost or garbled: pointers move back.
    FlushError,
    /// A reset fails, having happened or not.
    ResetError,
    /// A finish fails, having happened or not.
    FinishError,
    /// A zone report fails.
    ReportError,
}

impl Fault {
    fn strikes(self, request: &Request) -> bool {
        match self {
            Self::ReadError | Self::WrongRead => matches!(request, Request::Read { .. }),
            Self::WriteError
            | Self::TornWrite
            | Self::LandedWriteError
            | Self::MisdirectedWrite => matches!(request, Request::Write { .. }),
            Self::FlushError => matches!(request, Request::Flush),
            Self::ResetError => matches!(request, Request::Reset { .. }),
            Self::FinishError => matches!(request, Request::Finish { .. }),
            Self::ReportError => matches!(request, Request::Report),
        }
    }
}

/// The faults that await one drive's requests.
#[derive(Clone, Default)]
pub(super) struct FaultPlan {
    pub counts: BTreeMap<Fault, u32>,
    pub rates: BTreeMap<Fault, f64>,
}

impl FaultPlan {
    pub(super) fn draw(&mut self, request: &Request, rng: &mut Rng) -> Option<Fault> {
        for (&fault, count) in &mut self.counts {
            if *count > 0 && fault.strikes(request) {
                *count -= 1;
                return Some(fault);
            }
        }
        let mut rates = self.rates.iter();
        let struck = rates.find(|(fault, rate)| fault.strikes(request) && rng.random_bool(**rate));
        struck.map(|(&fault, _)| fault)
    }
}

/// How often each fault has had an effect, by name.
#[derive(Clone, Default)]
pub(super) struct Events(pub BTreeMap<String, u64>);

impl Events {
    pub(super) fn count(&mut self, name: impl Into<String>) {
        *self.0.entry(name.into()).or_default() += 1;
    }
}
