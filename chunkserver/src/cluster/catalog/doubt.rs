//! Storing that the catalog is behind the nodes, as it is after a restore from a backup.

/// How far the catalog has come. The nodes keep it, so that an older catalog is noticed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub epoch: i64,
    /// About the greatest version of that time.
    pub number: i64,
}

/// Takes the epoch and the number of a mark.
pub const DOUBT: &str = "
    update cluster set doubt = case when epoch < $1
        then format('the nodes have seen epoch %s, and the catalog was at epoch %s', $1, epoch)
        else 'its tables were made anew, or on another server' end
    where doubt is null and (epoch < $1 or home <> catalog_home())
    returning doubt, skip_numbers($2)";
