//! Optional flags and settings, applied to the library's builders.

pub(crate) trait Builder: Sized {
    /// Calls a builder's method only for a value that is present.
    fn with<T>(self, value: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => method(self, value),
            None => self,
        }
    }
}

impl<T> Builder for T {}
