//! Naming chunks in messages.

/// Lists the first few of some chunks for a message, and S3's by their objects.
pub(crate) fn name_chunks<'a>(keys: impl ExactSizeIterator<Item = &'a str>) -> String {
    const NAMED_MAX: usize = 20;
    let name = |key: &str| {
        #[cfg(feature = "s3")]
        let key = crate::s3::describe(key);
        format!("{key:?}")
    };
    let more = if keys.len() > NAMED_MAX { ", ..." } else { "" };
    let mut names: Vec<_> = keys.take(NAMED_MAX).map(name).collect();
    names.dedup();
    names.join(", ") + more
}
