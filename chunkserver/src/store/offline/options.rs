//! What the tools for a stopped pool may use.

use std::path::PathBuf;

use crate::Result;
use crate::store::options::StoreOptions;
use crate::store::pages::scratch_file;

/// The memory and the scratch folder of the tools. The functions of this module take the defaults.
#[derive(Clone, Debug, Default)]
pub struct Tools {
    index_limit: Option<u64>,
    scratch: Option<PathBuf>,
}

impl Tools {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`StoreOptions::index_limit`].
    pub fn index_limit(mut self, bytes: u64) -> Self {
        self.index_limit = Some(bytes);
        self
    }

    /// Where to keep what does not fit that limit. The files there have no names, and end with the
    /// process. Default: the system's temporary folder.
    pub fn scratch(mut self, folder: impl Into<PathBuf>) -> Self {
        self.scratch = Some(folder.into());
        self
    }

    /// A folder that was named is tried at once, and not hours later.
    pub(super) fn store_options(&self) -> Result<StoreOptions> {
        self.scratch.as_deref().map(scratch_file).transpose()?;
        let mut options = StoreOptions::new();
        options.settings.index_limit = self.index_limit;
        options.settings.scratch = Some(self.scratch.clone().unwrap_or_else(std::env::temp_dir));
        Ok(options)
    }
}
