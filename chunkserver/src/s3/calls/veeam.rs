//! The two objects of Veeam's Smart Object Storage API. Every bucket has them, and no listing shows them.

use bytes::Bytes;
use chunkserver_ec::md5::Md5;

use super::Call;
use super::quota::Allowance;
use crate::private::Purpose;
use crate::s3::error::Result;
use crate::s3::model::history::History;
use crate::s3::model::names::ObjectName;
use crate::s3::model::version::Version;

const FOLDER: &str = ".system-d26a9498-cb7c-4a87-a44a-8ae204f5ba6c/";
const DECLARATION: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;

/// Veeam expects the quotes. Its default blocks of 1 MB would make four times as many objects.
const SYSTEM: &str = concat!(
    r#"<SystemInfo><ProtocolVersion>"1.0"</ProtocolVersion>"#,
    r#"<ModelName>"chunkserver "#,
    env!("CARGO_PKG_VERSION"),
    r#""</ModelName>"#,
    "<ProtocolCapabilities><CapacityInfo>true</CapacityInfo>",
    "<UploadSessions>false</UploadSessions><IAMSTS>false</IAMSTS></ProtocolCapabilities>",
    "<SystemRecommendations><KbBlockSize>4096</KbBlockSize></SystemRecommendations></SystemInfo>"
);

/// An object that is made for each request.
pub(super) struct Generated {
    /// Has only the ETag and the date.
    pub version: Version,
    pub bytes: Bytes,
}

/// `None` if the name is not that of either object, a client has stored an object under it, or the
/// request is not signed.
pub(super) async fn generate(call: &Call, name: &ObjectName) -> Result<Option<Generated>> {
    let Some(file @ ("system.xml" | "capacity.xml")) = name.key.strip_prefix(FOLDER) else {
        return Ok(None);
    };
    let history =
        retrying!(History::load_to_read(call.backend(), name, None, Purpose::Describe).await)?;
    call.permission.renew(&history.bucket).await?;
    // A public bucket does not tell everyone how large the store is.
    if history.current.is_some() || call.caller.key.is_none() {
        return Ok(None);
    }
    let document = match file {
        "system.xml" => SYSTEM.into(),
        _ => capacity(call, &name.bucket).await?,
    };
    let bytes = Bytes::from(format!("{DECLARATION}\n{document}"));
    let mut md5 = Md5::default();
    md5.add(&bytes);
    let version = Version {
        etag: hex::encode(md5.finish()),
        modified: Some(call.now().shown),
        ..Version::default()
    };
    Ok(Some(Generated { version, bytes }))
}

/// Without a quota, a bucket may grow by all free space.
async fn capacity(call: &Call, bucket: &str) -> Result<String> {
    let backend = call.backend();
    let free = backend.info().await?.writable_bytes;
    let allowance = Allowance::of_bucket(call, bucket).await?;
    let (capacity, used) = match allowance.tightest(backend).await? {
        Some(quota) => (quota.quota_bytes, quota.used_bytes),
        None => {
            let size = backend.bucket_sizes(bucket).await?.remove(bucket);
            let used = size.unwrap_or(0).max(0) as u64;
            (used + free, used)
        }
    };
    let available = capacity.saturating_sub(used).min(free);
    Ok(format!(
        "<CapacityInfo><Capacity>{capacity}</Capacity><Available>{available}</Available>\
         <Used>{used}</Used></CapacityInfo>"
    ))
}
