//! Storing that the catalog is behind the nodes, as it is after a restore from a backup.

use super::connection::Connection;
use crate::Result;

/// How far the catalog has come. The nodes keep it, so that an older catalog is noticed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub epoch: i64,
    /// About the greatest version of that time.
    pub number: i64,
}

const DOUBT: &str = "
    update cluster set doubt = case when epoch < $1
        then format('the nodes have seen epoch %s, and the catalog was at epoch %s', $1, epoch)
        else 'its tables were made anew, or on another server' end
    where doubt is null and (epoch < $1 or home <> catalog_home())
    returning doubt, skip_numbers($2)";

impl Connection {
    /// Puts the catalog in doubt if it has not reached `mark`, or has moved.
    pub async fn compare(&mut self, mark: Mark) -> Result<()> {
        if let Some(row) = self
            .query(DOUBT, &[&mark.epoch, &mark.number])
            .await?
            .first()
        {
            let cause: &str = row.get(0);
            tracing::error!(
                cause,
                "the catalog seems to be restored from a backup, so nothing is deleted until `chunkserver cluster accept-catalog`"
            );
        }
        Ok(())
    }
}
