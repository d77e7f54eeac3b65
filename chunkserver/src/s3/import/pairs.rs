//! The versions of each key at the source and at the destination.

use super::bucket::{ATTEMPTS_MAX, BucketPass};
use crate::s3::client::{Entry, Lister, Outcome};

/// Each list has the newest first.
pub(super) struct Pair {
    pub key: String,
    pub theirs: Vec<Entry>,
    pub ours: Vec<Entry>,
}

/// Holds a page of each side, and the versions of one key.
pub(super) struct Pairs<'a> {
    pass: &'a BucketPass<'a>,
    theirs: Lister,
    ours: Lister,
    /// The greatest key so far.
    last_key: String,
}

impl BucketPass<'_> {
    fn listers(&self, prefix: &str) -> [Lister; 2] {
        [
            (&self.source, self.source_listing),
            (&self.destination, self.destination_listing()),
        ]
        .map(|(bucket, listing)| Lister::new(bucket, listing, prefix, ATTEMPTS_MAX))
    }

    pub fn pairs(&self) -> Pairs<'_> {
        let [theirs, ours] = self.listers("");
        Pairs {
            pass: self,
            theirs,
            ours,
            last_key: String::new(),
        }
    }

    /// Lists one key anew.
    pub async fn pair_of(&self, key: String) -> Outcome<Pair> {
        let [theirs, ours] = self.listers(&key);
        let (theirs, ours) = tokio::try_join!(biased; theirs.only_key(), ours.only_key())?;
        Ok(Pair { key, theirs, ours })
    }
}

async fn versions_if(lister: &mut Lister, is_next: bool) -> Outcome<Vec<Entry>> {
    let next = if is_next {
        lister.next_key().await?
    } else {
        None
    };
    Ok(next.map(|(_, versions)| versions).unwrap_or_default())
}

impl Pairs<'_> {
    pub async fn next(&mut self) -> Outcome<Option<Pair>> {
        let (theirs, ours) =
            tokio::try_join!(biased; self.theirs.peek_key(), self.ours.peek_key())?;
        let Some(key) = theirs.into_iter().chain(ours).min().map(String::from) else {
            return Ok(None);
        };
        let [is_theirs, is_ours] = [theirs, ours].map(|next| next == Some(&key));
        let theirs = versions_if(&mut self.theirs, is_theirs).await?;
        let ours = versions_if(&mut self.ours, is_ours).await?;
        // Some servers list a few keys out of order, such as those that end in a slash.
        if key <= self.last_key {
            return self.pass.pair_of(key).await.map(Some);
        }
        self.last_key = key.clone();
        Ok(Some(Pair { key, theirs, ours }))
    }
}
