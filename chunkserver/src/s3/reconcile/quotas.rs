//! Giving the quotas their head, without which no put would heed them.

use super::scan::put;
use crate::Result;
use crate::api::index::{Content, Index};
use crate::s3::model::names::Kind;
use crate::s3::model::quota::{Head, head_key};
use crate::s3::model::records::Records;

pub(super) async fn repair(index: &dyn Index) -> Result<()> {
    let first = Records::of_kind(index, Kind::Quota).next().await?;
    match first.filter(|first| first.chunk.key != head_key()) {
        Some(quota) => {
            let repair = put(head_key(), &Head {}, &quota.chunk, Content::Empty);
            index.apply(vec![repair]).await
        }
        None => Ok(()),
    }
}
