//! Weighted sums of shards, with the widest vector instructions that the processor has.

mod portable;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use crate::SHARDS_MAX;

/// The factor of each source in one output shard.
pub(crate) type Weights = [u8; SHARDS_MAX];

/// One call's shards, which are all equally long. Each row makes one output.
pub(crate) struct Sums<'a, 'b> {
    pub rows: &'a [Weights],
    pub sources: &'a [&'a [u8]],
    pub outputs: &'a mut [&'b mut [u8]],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernel {
    Portable,
    #[cfg(target_arch = "x86_64")]
    X86(x86::Kernel),
}

impl Kernel {
    /// Those that this processor can run, the fastest first.
    fn supported() -> Vec<Self> {
        let mut kernels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        kernels.extend(x86::Kernel::supported().map(Self::X86));
        kernels.extend([Self::Portable]);
        kernels
    }

    /// Wrong parity would show only when a drive fails, and no test machine has every kind of
    /// processor. So a kernel is used only after it has agreed with the portable one here.
    pub fn best() -> Self {
        static BEST: LazyLock<Kernel> = LazyLock::new(|| {
            let expected = Kernel::Portable.sample();
            let mut kernels = Kernel::supported().into_iter();
            let sound = kernels.find(|kernel| kernel.sample() == expected);
            sound.unwrap_or(Kernel::Portable)
        });
        *BEST
    }

    /// Two outputs, from sources that hold every byte value.
    fn sample(self) -> [[u8; 256]; 2] {
        let sources: [[u8; 256]; 6] = [1, 3, 5, 7, 9, 11]
            .map(|step: usize| std::array::from_fn(|at| (at * step + step) as u8));
        let rows = [37, 91].map(|step: usize| std::array::from_fn(|at| (at * step + 2) as u8));
        let mut outputs = [[0; 256]; 2];
        self.run(&mut Sums {
            rows: &rows,
            sources: &sources.each_ref().map(|source| &source[..]),
            outputs: &mut outputs.each_mut().map(|output| &mut output[..]),
        });
        outputs
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::X86(kernel) => kernel.name(),
        }
    }

    pub fn run(self, sums: &mut Sums<'_, '_>) {
        let done = match self {
            Self::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Self::X86(kernel) => kernel.run(sums),
        };
        portable::finish(sums, done);
    }
}
