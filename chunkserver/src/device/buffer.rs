//! Block-aligned buffers for direct I/O, recycled so that their pages stay mapped.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use tokio_uring::buf::{IoBuf, IoBufMut};

/// Idle mappings by size. A miss unmaps as much as it maps, so the process never holds much
/// more than it once had in use, and the store's budget bounds that.
static IDLE: Mutex<BTreeMap<usize, Vec<Mapping>>> = Mutex::new(BTreeMap::new());

/// This much may lie idle whatever its sizes, or mixed sizes would keep evicting each other.
const IDLE_BYTES_FREE: usize = 32 << 20;

/// Buffers of this size ask for huge pages, which fault less and make shorter scatter lists.
const HUGE_PAGE_BYTES: usize = 2 << 20;

struct Mapping {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: a mapping is plain memory that only its owner can reach.
unsafe impl Send for Mapping {}
// SAFETY: shared access only ever reads.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(size: usize) -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: an anonymous mapping at an address of the kernel's choice aliases nothing.
        let mapped =
            unsafe { mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE) };
        let Some(start) = mapped
            .ok()
            .and_then(|start| NonNull::new(start.cast::<u8>()))
        else {
            handle_alloc_error(Layout::array::<u8>(size).expect("a buffer's size"))
        };
        if size >= HUGE_PAGE_BYTES {
            // SAFETY: the range is the new mapping, and this advice changes none of its bytes.
            let _ = unsafe { madvise(start.as_ptr().cast(), size, Advice::LinuxHugepage) };
        }
        Self { start, size }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.size) };
    }
}

/// A page-aligned buffer whose address never changes. It starts with arbitrary old contents.
pub(crate) struct AlignedBuf {
    mapping: Option<Mapping>,
    length: usize,
}

impl AlignedBuf {
    pub(crate) fn new(length: usize) -> Self {
        let size = Self::footprint(length);
        let mut evicted = Vec::new();
        let mut idle = IDLE.lock();
        let recycled = idle.get_mut(&size).and_then(Vec::pop);
        let idle_bytes = || {
            idle.iter()
                .map(|(size, mappings)| size * mappings.len())
                .sum::<usize>()
        };
        if recycled.is_none() && idle_bytes() > IDLE_BYTES_FREE {
            let mut freed = 0;
            for mappings in idle.values_mut().rev() {
                while freed < size
                    && let Some(mapping) = mappings.pop()
                {
                    freed += mapping.size;
                    evicted.push(mapping);
                }
            }
        }
        drop(idle);
        drop(evicted);
        let mapping = Some(recycled.unwrap_or_else(|| Mapping::new(size)));
        Self { mapping, length }
    }

    /// The memory that a buffer of `length` takes: sizes come in eight steps per doubling.
    pub(crate) fn footprint(length: usize) -> usize {
        let step = (length.next_power_of_two() / 16).max(super::BLOCK_BYTES);
        length.max(1).next_multiple_of(step)
    }

    /// The parts in one buffer of `length`, padded with zeros. A part that is all of it already
    /// is not copied.
    pub(crate) fn join(parts: Vec<Bytes>, length: usize) -> Bytes {
        if let [whole] = &parts[..]
            && whole.len() == length
        {
            return whole.clone();
        }
        let mut buffer = Self::new(length);
        let mut filled = 0;
        for part in parts {
            buffer[filled..][..part.len()].copy_from_slice(&part);
            filled += part.len();
        }
        buffer[filled..].fill(0);
        buffer.freeze()
    }

    /// Shares the buffer. It is recycled when the last slice of it goes.
    pub(crate) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn start(&self) -> *mut u8 {
        self.mapping
            .as_ref()
            .expect("held until drop")
            .start
            .as_ptr()
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is at least `length` long, and the kernel initialised it.
        unsafe { std::slice::from_raw_parts(self.start(), self.length) }
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.length) }
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

// SAFETY: the mapping stays where it is when the buffer moves, and all of it is initialised.
unsafe impl IoBuf for AlignedBuf {
    fn stable_ptr(&self) -> *const u8 {
        self.start()
    }

    fn bytes_init(&self) -> usize {
        self.length
    }

    fn bytes_total(&self) -> usize {
        self.length
    }
}

// SAFETY: as for `IoBuf`.
unsafe impl IoBufMut for AlignedBuf {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.start()
    }

    unsafe fn set_init(&mut self, _: usize) {}
}

impl Drop for AlignedBuf {
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            IDLE.lock().entry(mapping.size).or_default().push(mapping);
        }
    }
}
