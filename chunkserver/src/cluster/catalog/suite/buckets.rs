//! The case of the suite on the sums of S3's buckets.

use super::rig::{BLOB_BYTES, Suite};
use crate::cluster::catalog::Recount;
use crate::meta::{BucketChange, BucketTotals, counter};
use crate::{Attributes, Result};

impl Suite {
    /// The buckets, each with how many objects of one blob it has.
    async fn assert_objects(&self, expected: &[(&str, i64)]) -> Result<()> {
        let totals = self.hasty.bucket_totals().await?.totals;
        for prefix in ["", "a", "ab", "b"] {
            assert_eq!(self.hasty.bucket_sizes(prefix).await?, totals.sizes(prefix));
        }
        let mut found = Vec::new();
        for (bucket, counts) in totals.iter() {
            let objects = counts[&counter::OBJECTS];
            assert_eq!(counts[&counter::BYTES], objects * BLOB_BYTES as i64);
            found.push((bucket.as_str(), objects));
        }
        assert_eq!(found, expected);
        Ok(())
    }

    /// Seals a step of a count that finds one object.
    async fn count_object(&self, bucket: &str, is_first: bool, is_last: bool) -> Result<()> {
        let key = format!("\u{1}o/{bucket}/1");
        let chunk = (BLOB_BYTES, &Attributes::new());
        let mut added = BucketTotals::default();
        added.extend(BucketChange::of(&key, None, Some(chunk)));
        let step = Recount {
            is_first,
            added,
            is_last,
        };
        self.seal_with(Some(step)).await.map(drop)
    }

    pub async fn keeps_the_sums_of_buckets(&self) -> Result<()> {
        let [first, second, other] = ["\u{1}o/a/1", "\u{1}o/a/2", "\u{1}o/b/1"];
        self.put(first, 40).await?;
        self.put(other, 41).await?;
        self.assert_objects(&[("a", 1), ("b", 1)]).await?;
        self.seal().await?;
        self.assert_objects(&[("a", 1), ("b", 1)]).await?;
        self.put(second, 42).await?;
        self.delete(other).await?;
        self.assert_objects(&[("a", 2)]).await?;
        self.seal().await?;
        self.assert_objects(&[("a", 2)]).await?;

        self.put(other, 43).await?;
        // A count shows only at its end, and has nothing of an earlier count that was given up.
        for bucket in ["x", "a"] {
            self.count_object(bucket, true, false).await?;
            self.assert_objects(&[("a", 2), ("b", 1)]).await?;
        }
        self.count_object("a", false, true).await?;
        self.assert_objects(&[("a", 2)]).await?;
        for key in [first, second, other] {
            self.delete(key).await?;
        }

        let work = ["\u{1}w/a/1", "\u{1}w/a/2"];
        self.put(work[0], 44).await?;
        self.seal().await?;
        self.put(work[1], 45).await?;
        assert_eq!(
            self.hasty.bucket_backlogs().await?,
            [("a".into(), 2)].into()
        );
        for key in work {
            self.delete(key).await?;
        }
        assert_eq!(self.hasty.bucket_backlogs().await?, [].into());
        self.collect().await.map(drop)
    }
}
